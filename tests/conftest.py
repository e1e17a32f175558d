import tempfile

import pytest


def pytest_configure(config):
    """Compiled code goes to a temporary folder, which parallel workers and child processes inherit."""
    if not hasattr(config, "workerinput"):
        folder, patch = tempfile.TemporaryDirectory(prefix="sardonyx-tests-"), pytest.MonkeyPatch()
        patch.setenv("SARDONYX_CACHE_DIR", folder.name)
        config.add_cleanup(folder.cleanup)
        config.add_cleanup(patch.undo)


@pytest.fixture(params=["reference", "cpu"])
def device(request):
    return request.param
