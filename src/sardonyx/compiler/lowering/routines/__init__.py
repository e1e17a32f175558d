"""Lowering of routines. Most need no file here; one that does is found without being listed."""

from __future__ import annotations

from collections.abc import Sequence
from functools import singledispatch

from sardonyx.compiler.loop_ir.steps import RoutineStep
from sardonyx.compiler.loop_ir.tensors import Tensor
from sardonyx.compiler.lowering.emitter import Emitter
from sardonyx.compiler.lowering.operands import Operands
from sardonyx.ir.primitives import Routine


@singledispatch
def lower_routine(routine: Routine, emitter: Emitter, operands: Operands) -> Sequence[Tensor | None]:
    """Unless a routine registers another lowering, its step has the node's inputs and outputs, all in C order."""
    inputs = [operands.optional(index) and emitter.arranged(operands[index]) for index in range(operands.count)]
    outputs = [Tensor.fresh(each.element, each.dims) if each else None for each in operands.outputs]
    emitter.steps.append(RoutineStep(routine, inputs, outputs))
    return outputs
