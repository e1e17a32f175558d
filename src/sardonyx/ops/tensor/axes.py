"""Operators that reorder, add or drop axes."""

from __future__ import annotations

from typing import ClassVar

import numpy as np

from sardonyx.errors import ModelError, ShapeError
from sardonyx.graph.builder import Builder, Value
from sardonyx.graph.dtypes import Array
from sardonyx.graph.types import TensorType, normalize_axes
from sardonyx.ops.kinds import Reshaping, View, Walk
from sardonyx.ops.operator import Backward, Operator
from sardonyx.ops.registry import register


@register
class Transpose(Operator):
    perm: tuple[int, ...] | None
    moves = slice(1)

    def validate(self) -> None:
        if self.perm is not None and sorted(self.perm) != list(range(len(self.perm))):
            raise ModelError(f"perm {list(self.perm)} is not a permutation")

    def order(self, rank: int) -> tuple[int, ...]:
        if self.perm is not None and len(self.perm) != rank:
            raise ShapeError(f"perm {list(self.perm)} does not fit rank {rank}")
        return tuple(reversed(range(rank))) if self.perm is None else self.perm

    def reference(self, data: Array) -> Array:
        return data.transpose(self.order(data.ndim))

    def infer(self, data: TensorType) -> TensorType:
        if data.shape is None and self.perm is not None:
            return data.with_shape(self.unknown_shape(len(self.perm)))
        return data.with_shape(data.dims[axis] for axis in self.order(data.rank))

    def lower(self, data: TensorType) -> View:
        return View((tuple(Walk(axis) for axis in self.order(data.rank)),))

    def gradient(self, b: Builder, back: Backward, data: Value) -> Value:
        return b.Transpose(back.grad, perm=None if self.perm is None else np.argsort(self.perm).tolist())


@register
class Unsqueeze(Operator):
    since = 13
    promoted: ClassVar = {"axes": 1}
    moves = slice(1)

    def reference(self, data: Array, axes: Array) -> Array:
        return np.expand_dims(data, tuple(axes.flat))

    def infer(self, data: TensorType, axes: TensorType) -> TensorType:
        if axes.constant is None and isinstance(count := axes.size, int):
            return data.with_shape(self.unknown_shape(data.rank + count))
        rank = data.rank + len(axes.ints())
        added = set(normalize_axes(axes.ints(), rank))
        if len(added) < len(axes.ints()):
            raise ShapeError(f"axes {list(axes.ints())} repeat")
        kept = iter(data.dims)
        return data.with_shape([1 if axis in added else next(kept) for axis in range(rank)])

    def lower(self, data: TensorType, axes: TensorType) -> Reshaping:
        return Reshaping()

    def gradient(self, b: Builder, back: Backward, data: Value, axes: Value) -> Value:
        return b.Reshape(back.grad, b.shape(data), allowzero=1)
