"""Lowering of a top-k: the routine finds the indices, and a gather the elements."""

from __future__ import annotations

from collections.abc import Sequence

from sardonyx.compiler.loop_ir.steps import RoutineStep
from sardonyx.compiler.loop_ir.tensors import Tensor
from sardonyx.compiler.lowering import lookups
from sardonyx.compiler.lowering.emitter import Emitter, require
from sardonyx.compiler.lowering.operands import Operands
from sardonyx.compiler.lowering.routines import lower_routine
from sardonyx.ir import dims, primitives
from sardonyx.ir.dtypes import INT64
from sardonyx.ir.routines.top_k import TopKSelect


@lower_routine.register
def _top_k(primitive: TopKSelect, emitter: Emitter, operands: Operands) -> Sequence[Tensor | None]:
    source, shape = operands[0], operands.output.dims
    length, axes = source.shape[primitive.axis], range(len(shape))
    require(
        dims.at_most(shape[primitive.axis], length) and dims.at_most(length, emitter.capabilities.longest_top_k),
        "the length of its axis",
    )
    order = sorted(axes, key=lambda axis: axis == primitive.axis)
    if source.strides[primitive.axis] != 1:
        source = emitter.arranged(source, order)
    indices = Tensor.fresh(INT64, shape, order)
    emitter.steps.append(RoutineStep(primitive, [source.permuted(order)], [indices.permuted(order)]))
    lookup = primitives.Lookup(
        tuple(primitives.Indexed() if axis == primitive.axis else axis for axis in axes), tuple(axes)
    )
    return [lookups.gather(emitter, lookup, source, indices, shape), indices]
