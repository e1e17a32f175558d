"""Lowering of the routines whose results have a size that depends on data."""

from __future__ import annotations

from collections.abc import Sequence
from functools import singledispatch

from sardonyx.compiler.loop_ir.plan import Bounded, capacity_for
from sardonyx.compiler.loop_ir.steps import RoutineStep
from sardonyx.compiler.loop_ir.tensors import Tensor
from sardonyx.compiler.lowering.emitter import Emitter, require
from sardonyx.compiler.lowering.operands import Operands
from sardonyx.ir import dims
from sardonyx.ir.dtypes import BOOL, FLOAT32, INT64
from sardonyx.ir.narrow import NARROW_FLOATS
from sardonyx.ir.primitives import Primitive
from sardonyx.ir.routines.selections import BoxSuppression, DistinctItems, TruePositions
from sardonyx.ir.types import normalize_axis

#: The kernels number items and boxes in 32 bits.
_MAX_ITEMS = 2**31 - 1


@singledispatch
def lower_selection(primitive: Primitive, emitter: Emitter, operands: Operands) -> Sequence[Tensor | Bounded]:
    raise NotImplementedError(primitive)


@lower_selection.register
def _positions(routine: TruePositions, emitter: Emitter, operands: Operands) -> Sequence[Tensor | Bounded]:
    mask = operands.optional(0)
    assert mask is not None
    if mask.dtype in NARROW_FLOATS and 0 not in mask.shape:
        require(emitter.capabilities.converts_float16, "float16, which this processor cannot convert")
        mask = emitter.mapped(mask, lambda each: each.astype(FLOAT32))
    if mask.dtype != BOOL and 0 not in mask.shape:
        mask = emitter.mapped(mask, lambda each: ~each.equals(0))
    rank, count = len(mask.shape), Tensor.fresh(INT64, ())
    capacity = capacity_for(rank * INT64.itemsize, mask.size)
    rows = Tensor.fresh(INT64, (max(rank, 1), capacity + routine.SLACK)).sliced(1, 0, capacity)
    emitter.steps.append(RoutineStep(routine, [_in_c_order(emitter, mask)], [rows, count]))
    return [Bounded(rows.sliced(0, 0, rank), 1, count)]


@lower_selection.register
def _distinct(routine: DistinctItems, emitter: Emitter, operands: Operands) -> Sequence[Tensor | Bounded]:
    data = operands.optional(0)
    assert data is not None
    if routine.axis is None:
        data = _in_c_order(emitter, data).with_axes([(data.size, 1)])
    axis = normalize_axis(routine.axis or 0, len(data.shape))
    order = sorted(range(len(data.shape)), key=lambda each: each != axis)
    total, width = data.shape[axis], dims.product(data.permuted(order).shape[1:])
    require(dims.at_most(total, _MAX_ITEMS), "the number of its items")
    items = _in_c_order(emitter, data.permuted(order)).with_axes([(total, width), (width, 1)])
    values, count = Tensor.fresh(data.dtype, data.shape, order), Tensor.fresh(INT64, ())
    firsts, inverse, counts = (Tensor.fresh(INT64, (total,)) for _ in range(3))
    emitter.steps.append(RoutineStep(routine, [items], [values, firsts, inverse, counts, count]))
    return [Bounded(values, axis, count), Bounded(firsts, 0, count), inverse, Bounded(counts, 0, count)]


@lower_selection.register
def _suppression(routine: BoxSuppression, emitter: Emitter, operands: Operands) -> Sequence[Tensor | Bounded]:
    boxes, scores, *limits = map(operands.optional, range(5))
    assert boxes is not None and scores is not None
    (images, classes, length), rank = scores.shape, len(boxes.shape)
    require(rank == 3 and all(map(dims.equal, boxes.shape, (images, length, 4))), "the shapes of boxes and scores")
    require(dims.at_most(length, _MAX_ITEMS), "the number of its boxes")
    require(all(dims.equal(each.size, 1) for each in limits if each), "a limit with several elements")
    if scores.strides[2] != 1:
        scores = _in_c_order(emitter, scores)
    selected = Tensor.fresh(INT64, (capacity_for(3 * INT64.itemsize, images * classes * length), 3))
    count = Tensor.fresh(INT64, ())
    emitter.steps.append(RoutineStep(routine, [boxes, scores, *limits], [selected, count]))
    return [Bounded(selected, 0, count)]


def _in_c_order(emitter: Emitter, tensor: Tensor) -> Tensor:
    return tensor if 0 in tensor.shape else emitter.arranged(tensor)
