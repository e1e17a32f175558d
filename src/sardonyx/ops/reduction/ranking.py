"""Operators that find the largest or the smallest elements."""

from __future__ import annotations

from typing import ClassVar

import numpy as np

from sardonyx.errors import ShapeError
from sardonyx.graph import dims, dtypes
from sardonyx.graph.builder import Builder, Value
from sardonyx.graph.dtypes import INT64, Array
from sardonyx.graph.types import TensorType, Unknown, normalize_axis
from sardonyx.ops.building import positions, widened
from sardonyx.ops.checks import check_inputs, size_from
from sardonyx.ops.operator import Backward, Operator
from sardonyx.ops.registry import register


class ArgExtremum(Operator):
    """A NaN wins, as it does in ReduceMax and ReduceMin."""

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
        pick, never = ("ReduceMax", -1) if self.select_last_index else ("ReduceMin", dims.UNREACHABLE)
        return b.op(pick, b.Where(wins, positions(b, data, self.axis), never), [self.axis], keepdims=self.keepdims)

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
        keys = _ordered_integers(np.moveaxis(x, axis, -1))
        indices = np.moveaxis(_smallest(~keys if self.largest else keys, count), -1, axis)
        return np.take_along_axis(x, indices, axis), indices.astype(INT64, copy=False)

    def infer(self, x: TensorType, k: TensorType) -> tuple[TensorType, TensorType]:
        axis = normalize_axis(self.axis, x.rank)
        count = size_from(self, "K", k, least=0)
        if dims.at_most(count, x.dims[axis]) is False:
            raise ShapeError(f"K is {count}, but axis {self.axis} has {x.dims[axis]} elements")
        values = x.with_shape((*x.dims[:axis], count, *x.dims[axis + 1 :]))
        return values, values.with_dtype(INT64)

    def upgrade(self, b: Builder, x: Value) -> tuple[Value, ...]:
        return tuple(b.multi("TopK", x, [self.attributes["k"]], outputs=2, axis=self.axis))

    def gradient(self, b: Builder, back: Backward, x: Value, k: Value) -> Value:
        return b.ScatterElements(b.full_like(x, 0), back.outputs[1], back.grad, axis=self.axis)


def _ordered_integers(x: Array) -> Array:
    """Integers that compare as the elements of `x` do, so that `~` reverses their order without exceptions."""
    if not dtypes.is_float(x.dtype):
        return x
    x = dtypes.widen(x)
    magnitude = np.where(np.isnan(x), np.nan, np.abs(x)).view(f"i{x.itemsize}")
    return np.where(x < 0, -magnitude, magnitude)


def _smallest(keys: Array, count: int) -> Array:
    """Where the `count` smallest keys are on the last axis, in a stable order."""
    if not keys.size or not 0 < count < keys.shape[-1] // 4:
        return np.argsort(keys, stable=True)[..., :count]
    # A partition is much faster than a sort, but settles ties at will. So it only supplies the last key to take.
    last = np.partition(keys, count - 1)[..., count - 1 : count]
    below, tied = keys < last, keys == last
    taken = below | (tied & (tied.cumsum(-1) <= count - below.sum(-1, keepdims=True)))
    indices = np.nonzero(taken)[-1].reshape(*keys.shape[:-1], count)
    return np.take_along_axis(indices, np.argsort(np.take_along_axis(keys, indices, -1), stable=True), -1)
