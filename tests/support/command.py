"""The `sardonyx` command, run in this process."""

from typing import NamedTuple

import pytest

from sardonyx.cli import main


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


def run_command(capsys, *arguments):
    with pytest.raises(SystemExit) as stop:
        main([str(each) for each in arguments])
    outcome = Outcome(stop.value.code, *capsys.readouterr())
    assert "Traceback" not in outcome.err, outcome.err  # A bug exits with 2, as a refusal does.
    return outcome
