"""Calls for each kind of step."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from sardonyx.backends.cpu.plan.steps import Fallback, Loop, Repeat, Selection, Step
from sardonyx.backends.cpu.schedule.blocking import Machine
from sardonyx.backends.cpu.schedule.calls import Call
from sardonyx.backends.cpu.schedule.loops import loop_call
from sardonyx.backends.cpu.schedule.products import PackNow, ProductScheduler, Setting
from sardonyx.backends.cpu.schedule.recurrences import RecurrenceScheduler
from sardonyx.backends.cpu.schedule.selection import selection_call
from sardonyx.backends.cpu.target import Target


class Scheduler:
    def __init__(self, target: Target, threads: int, pool: int, pack_now: PackNow) -> None:
        """`pool` is the address of the thread pool."""
        self._machine, self._pool = Machine(threads, target.lanes, target.cache_bytes), pool
        self._target, self._pack_now = target, pack_now

    def schedule(self, steps: Sequence[Step], setting: Setting | None = None) -> list[Call | Fallback]:
        setting = setting or Setting(self._machine, {})
        scheduled: list[Call | Fallback] = []
        for step in _with_recurrences_grouped(steps):
            if isinstance(step, list):
                scheduled += RecurrenceScheduler(self.schedule, self._pool, setting).calls(step)
            elif isinstance(step, Fallback):
                scheduled.append(step)
            elif isinstance(step, Selection):
                scheduled.append(selection_call(step, setting.machine))
            elif step.product:
                scheduled += ProductScheduler(self._target, self._pack_now, setting).calls(step)
            else:
                scheduled.append(loop_call(step, setting.machine))
        return scheduled


def _with_recurrences_grouped(steps: Sequence[Step]) -> Iterator[Loop | Selection | Fallback | list[Repeat]]:
    """Those in a group are independent."""
    group: list[Repeat] = []
    for step in steps:
        if group and not (
            isinstance(step, Repeat) and all(set(each.writes()).isdisjoint(step.reads()) for each in group)
        ):
            yield group
            group = []
        if isinstance(step, Repeat):
            group.append(step)
        else:
            yield step
    if group:
        yield group
