"""The routines of the cpu device. Each file has a kernel and its schedule, and is found without being listed."""

from __future__ import annotations

from functools import singledispatch

from sardonyx.backends.cpu.schedule.calls import KernelCall
from sardonyx.backends.cpu.schedule.context import Context
from sardonyx.compiler.loop_ir.steps import RoutineStep
from sardonyx.ir.primitives import Routine


@singledispatch
def schedule_routine(routine: Routine, step: RoutineStep, context: Context) -> list[KernelCall]:
    raise NotImplementedError(routine)
