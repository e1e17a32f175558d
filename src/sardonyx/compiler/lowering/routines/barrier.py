"""Lowering of the optimization barrier."""

from __future__ import annotations

from collections.abc import Sequence

from sardonyx.compiler.loop_ir.steps import RoutineStep
from sardonyx.compiler.loop_ir.tensors import Tensor
from sardonyx.compiler.lowering.emitter import Emitter
from sardonyx.compiler.lowering.operands import Operands
from sardonyx.compiler.lowering.routines import lower_routine
from sardonyx.ir.routines.barrier import Barrier


@lower_routine.register
def _barrier(routine: Barrier, emitter: Emitter, operands: Operands) -> Sequence[Tensor | None]:
    x = operands[0]
    if not x.is_constant:
        emitter.steps.append(RoutineStep(routine, [x], [x]))
    return [x]
