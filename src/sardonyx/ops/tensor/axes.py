"""Operators that reorder, add or drop axes."""

from __future__ import annotations

from typing import ClassVar

import numpy as np

from sardonyx.errors import ModelError, ShapeError
from sardonyx.ir import dims
from sardonyx.ir.builder import Builder, Value
from sardonyx.ir.dtypes import Array
from sardonyx.ir.primitives import AxisSlice, View
from sardonyx.ir.types import TensorType, Unknown, normalize_axes, static
from sardonyx.ops.operator import Backward, Operator
from sardonyx.ops.registry import register
from sardonyx.ops.tensor.parameters import distinct_axes
from sardonyx.ops.tensor.shapes import Rearrangement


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
        return View((tuple(AxisSlice(axis) for axis in self.order(data.rank)),))

    def gradient(self, b: Builder, back: Backward, data: Value) -> Value:
        if self.perm is None and data.tensor.shape is None:
            return b.Transpose(back.grad)
        rank, source = data.rank if self.perm is None else len(self.perm), b.producer(back.grad)
        inverse = np.argsort(self.order(rank)).tolist()
        if inverse[-1:] == [rank - 2] and source and (source.domain, source.op_type) == ("", "MatMul"):
            sides = [*map(b.value, source.inputs)]
            if all(len(side.tensor.shape or ()) == rank for side in sides):
                # (A @ B)^T is B^T @ A^T, which has the layout of `data` (say a weight) without a transpose.
                swap = [*range(rank - 2), rank - 1, rank - 2]
                left, right = (b.Transpose(side, perm=swap) for side in sides)
                rest = [swap[axis] for axis in inverse]
                return right @ left if rest == sorted(rest) else b.Transpose(right @ left, perm=rest)
        return b.Transpose(back.grad, perm=inverse)


@register
class Unsqueeze(Rearrangement):
    since = 13
    promoted: ClassVar = {"axes": 1}

    def reference(self, data: Array, axes: Array) -> Array:
        return np.expand_dims(data, distinct_axes(axes.flat, data.ndim + axes.size))

    def infer(self, data: TensorType, axes: TensorType) -> TensorType:
        rank = data.rank + static(axes.size)
        if axes.constant is None:
            return data.with_shape(self.unknown_shape(rank))
        added = distinct_axes(axes.ints(), rank)
        kept = iter(data.dims)
        return data.with_shape([1 if axis in added else next(kept) for axis in range(rank)])


@register
class Squeeze(Rearrangement):
    since = 13
    promoted: ClassVar = {"axes": 1}

    def reference(self, data: Array, axes: Array | None = None) -> Array:
        return data.squeeze(None if axes is None else _unit_axes(data.shape, axes))

    def infer(self, data: TensorType, axes: TensorType | None = None) -> TensorType:
        if axes is None:
            are_ones = [dims.equal(size, 1) for size in data.dims]
            if None in are_ones:
                raise Unknown("which axes have length 1")
            return data.with_shape(size for size, is_one in zip(data.dims, are_ones, strict=True) if not is_one)
        if axes.constant is None:
            return data.with_shape(self.unknown_shape(data.rank - static(axes.size)))
        dropped = _unit_axes(data.dims, axes.constant)
        return data.with_shape(size for axis, size in enumerate(data.dims) if axis not in dropped)


def _unit_axes(shape: dims.Shape, axes: Array) -> tuple[int, ...]:
    chosen = tuple(set(normalize_axes(axes.reshape(-1).tolist(), len(shape))))
    for axis in chosen:
        if dims.equal(shape[axis], 1) is False:
            raise dims.DimensionClash(f"axis {axis} must have length 1, but has {shape[axis]}", shape[axis])
    return chosen
