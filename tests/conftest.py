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


@pytest.fixture(params=["reference", "cpu"])
def device(request):
    return request.param
