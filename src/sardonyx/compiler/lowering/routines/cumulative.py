"""Lowering of running totals, which keep the layout of their input."""

from __future__ import annotations

from collections.abc import Sequence

from sardonyx.compiler.loop_ir.steps import RoutineStep
from sardonyx.compiler.loop_ir.tensors import Tensor
from sardonyx.compiler.lowering.emitter import Emitter
from sardonyx.compiler.lowering.operands import Operands
from sardonyx.compiler.lowering.routines import lower_routine
from sardonyx.ir import dims
from sardonyx.ir.routines.cumulative import RunningTotal


@lower_routine.register
def _running_total(primitive: RunningTotal, emitter: Emitter, operands: Operands) -> Sequence[Tensor | None]:
    order = operands[0].memory_order()
    source = emitter.arranged(operands[0], order)
    result = Tensor.fresh(source.dtype, source.shape, order)
    shape, axis = source.permuted(order).shape, order.index(primitive.axis)
    axes = Tensor.fresh(source.dtype, (dims.product(shape[:axis]), shape[axis], dims.product(shape[axis + 1 :]))).axes
    emitter.steps.append(RoutineStep(primitive, [source.with_axes(axes)], [result.with_axes(axes)]))
    return [result]
