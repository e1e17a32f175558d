"""Operators that find the largest or the smallest elements."""

from __future__ import annotations

from typing import ClassVar

import numpy as np

from sardonyx.errors import ShapeError
from sardonyx.ir import dims, dtypes
from sardonyx.ir.builder import Builder, Value
from sardonyx.ir.dtypes import INT32, INT64, Array
from sardonyx.ir.routines.top_k import TopKSelect
from sardonyx.ir.types import TensorType, Unknown, normalize_axis
from sardonyx.ops.building import positions, widened
from sardonyx.ops.checks import check_inputs, size_from
from sardonyx.ops.operator import Backward, Operator
from sardonyx.ops.registry import register


class ArgExtremum(Operator):
    """A NaN counts as the extremum, as it does in ReduceMax and ReduceMin."""

    largest: ClassVar[bool]
    axis: int
    keepdims: int
    select_last_index: int = 0

    def reference(self, data: Array) -> Array:
        axis = normalize_axis(self.axis, data.ndim)
        if not data.shape[axis]:
            raise ShapeError(f"axis {self.axis} is empty, so no index can be chosen")
        data = dtypes.widen(np.flip(data, axis) if self.select_last_index else data)
        found = (np.argmax if self.largest else np.argmin)(data, axis, keepdims=bool(self.keepdims))
        return np.asarray(data.shape[axis] - 1 - found if self.select_last_index else found, INT64)

    def infer(self, data: TensorType) -> TensorType:
        axis = normalize_axis(self.axis, data.rank)
        return TensorType(INT64, (*data.dims[:axis], *(1,) * bool(self.keepdims), *data.dims[axis + 1 :]))

    def decompose(self, b: Builder, data: Value) -> Value:
        if dims.equal(data.dims[self.axis], 0) or data.dtype in (np.int16, np.uint16):
            raise Unknown("ReduceMax and ReduceMin take no 16-bit integers, and do not refuse an empty axis")
        data = widened(b, data)
        wins = b.Equal(data, b.op("ReduceMax" if self.largest else "ReduceMin", data, [self.axis]))
        if dtypes.is_float(data.dtype):
            wins = wins | b.IsNaN(data)
        # A vector holds twice as many int32, and before AVX-512 it has no minimum of int64.
        dtype = INT32 if dims.at_most(data.dims[self.axis], np.iinfo(INT32).max) else INT64
        pick, never = ("ReduceMax", -1) if self.select_last_index else ("ReduceMin", np.iinfo(dtype).max)
        candidates = b.Where(wins, b.cast(positions(b, data, self.axis), dtype), b.constant(never, dtype))
        return b.cast(b.op(pick, candidates, [self.axis], keepdims=self.keepdims), INT64)

    def gradient(self, b: Builder, back: Backward, data: Value) -> None:
        return None


@register
class ArgMax(ArgExtremum):
    largest = True


@register
class ArgMin(ArgExtremum):
    largest = False


@register
class TopK(Operator):
    """The result is always sorted. Of equal elements the earlier comes first, and NaN is larger than any number."""

    since = 10
    axis: int
    largest: int = 1

    def reference(self, x: Array, k: Array) -> tuple[Array, Array]:
        check_inputs(self, x, k)
        axis, count = normalize_axis(self.axis, x.ndim), k.item()
        indices = np.moveaxis(_top(dtypes.widen(np.moveaxis(x, axis, -1)), count, bool(self.largest)), -1, axis)
        return np.take_along_axis(x, indices, axis), indices.astype(INT64, copy=False)

    def infer(self, x: TensorType, k: TensorType) -> tuple[TensorType, TensorType]:
        axis = normalize_axis(self.axis, x.rank)
        # Detectors ask for min(n, limit) of their n candidates, so K may be 0 where there are none.
        count = size_from(self, "K", k, least=0)
        if count == 0 and dims.equal(x.dims[axis], 0) is False:
            raise ShapeError(f"K must be at least 1 for an axis of {x.dims[axis]} elements, but is 0")
        if dims.at_most(count, x.dims[axis]) is False:
            raise ShapeError(f"K is {count}, but axis {self.axis} has {x.dims[axis]} elements")
        values = x.with_shape((*x.dims[:axis], count, *x.dims[axis + 1 :]))
        return values, values.with_dtype(INT64)

    def lower(self, x: TensorType, k: TensorType) -> TopKSelect:
        return TopKSelect(normalize_axis(self.axis, x.rank), bool(self.largest))

    def upgrade(self, b: Builder, x: Value) -> tuple[Value, ...]:
        return tuple(b.multi("TopK", x, [self.attributes["k"]], outputs=2, axis=self.axis))

    def gradient(self, b: Builder, back: Backward, x: Value, k: Value) -> Value:
        return b.ScatterElements(b.full_like(x, 0), back.outputs[1], back.grad, axis=self.axis)


def _top(x: Array, count: int, largest: bool) -> Array:
    """Where the top `count` elements are on the last axis, in a stable order."""
    length, groups = x.shape[-1], max(4 * count, 64)
    if not x.size or not count or length < 2 * groups:
        return np.argsort(_keys(x, largest), stable=True)[..., :count]
    # At least `count` groups have a best element as good as `bound`, so few others need sorting.
    rows = x.reshape(-1, length)
    grouped = rows[:, : length - length % groups].reshape(len(rows), -1, groups)
    best = np.sort(grouped.max(1) if largest else np.fmin.reduce(grouped, 1))
    bound = best[:, -count if largest else count - 1, None]
    row, place = np.divmod(np.flatnonzero(~(rows < bound if largest else rows > bound)), length)
    order = np.lexsort((_keys(rows[row, place], largest), row))
    firsts = np.searchsorted(row, np.arange(len(rows)))
    indices: Array = place[order[firsts[:, None] + np.arange(count)]]
    return indices.reshape(*x.shape[:-1], count)


def _keys(x: Array, largest: bool) -> Array:
    """Integers that put the top elements first. Unlike a minus, `~` reverses their order without exceptions."""
    if dtypes.is_float(x.dtype):
        magnitude = np.where(np.isnan(x), np.nan, np.abs(x)).view(f"i{x.itemsize}")
        x = np.where(x < 0, -magnitude, magnitude)
    return ~x if largest else x
