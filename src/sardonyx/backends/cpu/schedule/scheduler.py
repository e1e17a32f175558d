"""Turns each step of a plan into kernel calls."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from sardonyx.backends.cpu import routines
from sardonyx.backends.cpu.schedule.branches import branch_call
from sardonyx.backends.cpu.schedule.calls import KernelCall
from sardonyx.backends.cpu.schedule.context import Context
from sardonyx.backends.cpu.schedule.gemm import GemmScheduler
from sardonyx.backends.cpu.schedule.loops import loop_call
from sardonyx.backends.cpu.schedule.scans import ScanScheduler
from sardonyx.compiler.loop_ir.steps import Branch, Fallback, ForLoop, LoopNest, RoutineStep, Step
from sardonyx.host import import_submodules
from sardonyx.limits import check_time


def schedule(steps: Sequence[Step], context: Context) -> list[KernelCall | Fallback]:
    scheduled: list[KernelCall | Fallback] = []
    for step in _with_scans_grouped(steps):
        check_time()
        match step:
            case list():
                scheduled += ScanScheduler(_schedule_block, context).calls(step)
            case Branch():
                scheduled.append(branch_call(step, _schedule_block, context))
            case Fallback():
                scheduled.append(step)
            case RoutineStep():
                import_submodules(routines.__name__)
                scheduled += routines.schedule_routine(step.routine, step, context)
            case LoopNest():
                scheduled += GemmScheduler(context).calls(step) if step.gemm else [loop_call(step, context)]
    return scheduled


def _schedule_block(steps: Sequence[Step], context: Context) -> list[KernelCall]:
    calls = schedule(steps, context)
    assert all(isinstance(call, KernelCall) for call in calls)
    return [call for call in calls if isinstance(call, KernelCall)]


def _with_scans_grouped(
    steps: Sequence[Step],
) -> Iterator[LoopNest | RoutineStep | Branch | Fallback | list[ForLoop]]:
    """Neighbouring for loops that do not depend on each other form a group. One with a condition stays alone."""
    group: list[ForLoop] = []
    for step in steps:
        if group and not (
            isinstance(step, ForLoop)
            and not (step.condition or group[0].condition)
            and all(set(each.writes()).isdisjoint(step.reads()) for each in group)
        ):
            yield group
            group = []
        if isinstance(step, ForLoop):
            group.append(step)
        else:
            yield step
    if group:
        yield group
