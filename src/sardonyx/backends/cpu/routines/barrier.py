"""The optimization barrier, which needs no kernel."""

from __future__ import annotations

from sardonyx.backends.cpu.routines import schedule_routine
from sardonyx.backends.cpu.schedule.calls import KernelCall
from sardonyx.backends.cpu.schedule.context import Context
from sardonyx.compiler.loop_ir.steps import RoutineStep
from sardonyx.ir.routines.barrier import Barrier


@schedule_routine.register
def _schedule(routine: Barrier, step: RoutineStep, context: Context) -> list[KernelCall]:
    return []
