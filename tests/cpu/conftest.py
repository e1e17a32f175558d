import pytest

from sardonyx.backends.cpu.execution import Fault
from sardonyx.backends.cpu.plan.planner import Planner


@pytest.fixture
def plans(monkeypatch):
    """Every plan that is made during the test."""
    made, plan = [], Planner.plan

    def recorded(planner):
        made.append(plan(planner))
        return made[-1]

    monkeypatch.setattr(Planner, "plan", recorded)
    return made


@pytest.fixture
def no_faults(monkeypatch):
    """After a fault the reference gives the answer, which would hide a wrong kernel."""
    monkeypatch.setattr(Fault, "__init__", lambda _: pytest.fail("the run faulted"))
