import logging
import tempfile

import pytest


def pytest_configure(config):
    """The cache is a temporary folder, and the IR is verified after each pass. Workers and children inherit both."""
    if not hasattr(config, "workerinput"):
        folder, patch = tempfile.TemporaryDirectory(prefix="sardonyx-tests-"), pytest.MonkeyPatch()
        patch.setenv("SARDONYX_CACHE_DIR", folder.name)
        patch.setenv("SARDONYX_VERIFY", "1")
        config.add_cleanup(folder.cleanup)
        config.add_cleanup(patch.undo)


@pytest.fixture(autouse=True)
def no_graph_runs_whole_on_numpy(request, caplog):
    """After a trap the reference gives the answer, which would hide a wrong kernel from any test."""
    caplog.set_level(logging.INFO, "sardonyx")
    yield
    if not request.node.get_closest_marker("traps"):
        assert not [each.getMessage() for each in caplog.get_records("call") if "the whole graph" in str(each.msg)]


@pytest.fixture(params=["reference", "cpu"])
def device(request):
    return request.param
