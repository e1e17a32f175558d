"""Operators that repeat elements."""

from __future__ import annotations

import numpy as np

from sardonyx.ir import dims
from sardonyx.ir.builder import Builder, Value
from sardonyx.ir.dtypes import INT64, Array
from sardonyx.ir.primitives import AxisSlice, View
from sardonyx.ir.types import TensorType, static
from sardonyx.ops.checks import check_rank
from sardonyx.ops.operator import Backward, Operator
from sardonyx.ops.registry import register
from sardonyx.ops.tensor.parameters import entries, require_sizes


@register
class Expand(Operator):
    grows = True
    moves = slice(1)
    broadcasts = True

    def reference(self, data: Array, shape: Array) -> Array:
        sizes = dims.broadcast_shapes(data.shape, require_sizes(shape.reshape(-1).tolist(), "the shape"))
        return np.broadcast_to(data, [static(size) for size in sizes])

    def infer(self, data: TensorType, shape: TensorType) -> TensorType:
        check_rank(shape.shape, 1, "the shape")
        return data.with_shape(dims.broadcast_shapes(data.dims, require_sizes(entries(self, shape), "the shape")))

    def lower(self, data: TensorType, shape: TensorType) -> View:
        # `elements` raises `Unknown` for a run-time shape: even if the output's shape is known, it needs checking.
        added = max(len(shape.elements()) - data.rank, 0)
        return View(((*[None] * added, *map(AxisSlice, range(data.rank))),))

    def gradient(self, b: Builder, back: Backward, data: Value, shape: Value) -> Value:
        return back.grad


@register
class Tile(Operator):
    grows = True
    since = 6
    moves = slice(1)

    def reference(self, data: Array, repeats: Array) -> Array:
        dims.agree(repeats.size, data.ndim, "the number of repeats and the rank")
        require_sizes(repeats.reshape(-1).tolist(), "repeats")
        return np.tile(data, repeats.reshape(-1).tolist())

    def infer(self, data: TensorType, repeats: TensorType) -> TensorType:
        check_rank(repeats.shape, 1, "repeats")
        if data.shape is None:
            return data.with_shape(self.unknown_shape(static(repeats.size)))
        if repeats.shape is not None:
            dims.agree(repeats.size, data.rank, "the number of repeats and the rank")
        counts = self.unknown_shape(data.rank) if repeats.value is None else repeats.elements()
        pairs = zip(data.shape, require_sizes(counts, "repeats"), strict=True)
        return data.with_shape(size * count for size, count in pairs)

    def decompose(self, b: Builder, data: Value, repeats: Value) -> Value:
        if data.rank == 0:
            return b.Identity(data)
        spaced = b.Unsqueeze(data, range(0, 2 * data.rank, 2))
        copies = b.Expand(spaced, _interleave(b, repeats, b.shape(data)))
        return b.Reshape(copies, repeats * b.shape(data), allowzero=1)

    def gradient(self, b: Builder, back: Backward, data: Value, repeats: Value) -> Value:
        copies = b.Reshape(back.grad, _interleave(b, repeats, b.shape(data)), allowzero=1)
        even_axes = b.Range(0, b.Size(repeats) * 2, 2)
        return b.ReduceSum(copies, even_axes, keepdims=0, noop_with_empty_axes=1)

    def upgrade(self, b: Builder, data: Value, tiles: Value, axis: Value) -> Value:
        """The first version repeats along one axis, and takes both numbers in the data's type."""
        ones = b.Expand(1, b.shape(b.shape(data)))
        place, count = (b.Reshape(b.cast(each, INT64), [1]) for each in (axis, tiles))
        return b.Tile(data, b.ScatterElements(ones, place, count))


def _interleave(b: Builder, first: Value, second: Value) -> Value:
    return b.Reshape(b.Concat(b.Unsqueeze(first, [1]), b.Unsqueeze(second, [1]), axis=1), [-1])
