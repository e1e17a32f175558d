import logging

import pytest


@pytest.fixture
def specializations(caplog):
    """Counts how often the test has compiled a graph, or loaded one from the cache."""
    caplog.set_level(logging.DEBUG, "sardonyx")
    return lambda: sum(record.msg.startswith(("compiling", "loaded")) for record in caplog.records)
