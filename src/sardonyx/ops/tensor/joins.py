"""Operators that join tensors along an axis, or cut one apart."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from sardonyx.errors import ModelError, ShapeError
from sardonyx.ir import dims
from sardonyx.ir.builder import Builder, Value
from sardonyx.ir.dims import Dim, Shape
from sardonyx.ir.dtypes import INT32, INT64, Array
from sardonyx.ir.primitives import AxisSlice, Concatenation, View
from sardonyx.ir.types import SMALL, TensorType, normalize_axis
from sardonyx.ops.gradients import or_zeros
from sardonyx.ops.operator import Backward, Operator
from sardonyx.ops.registry import register
from sardonyx.ops.tensor.parameters import entries, replaced, require_sizes


@register
class Concat(Operator):
    since = 4
    moves = slice(None)
    axis: int = 1

    def reference(self, *parts: Array) -> Array:
        self.joined([part.shape for part in parts])
        return np.concatenate(parts, self.axis)

    def infer(self, *parts: TensorType) -> TensorType:
        dtype = next((part.dtype for part in parts if part.dtype is not None), None)
        shapes = [part.shape for part in parts if part.shape is not None]
        if not shapes:
            return TensorType(dtype)
        shape = self.joined(shapes)
        if len(shapes) < len(parts):
            return TensorType(dtype, replaced(shape, self.axis % len(shape), self.unknown()))
        is_short = len(shape) == 1 and isinstance(shape[0], int) and shape[0] <= SMALL
        if is_short and dtype in (INT32, INT64) and any(part.value is not None for part in parts):
            # This is probably building a shape, so keep the known entries and give the others fresh symbols.
            return TensorType.holding([each for part in parts for each in entries(self, part, signed=True)], dtype)
        return TensorType(dtype, shape)

    def joined(self, shapes: Sequence[Shape]) -> Shape:
        result, *others = shapes
        axis = normalize_axis(self.axis, len(result))
        for other in others:
            if len(other) != len(result):
                raise ShapeError(f"inputs must have one rank, but have {len(result)} and {len(other)}")
            result = tuple(
                left + right if index == axis else dims.agree(left, right, f"the sizes of axis {index}")
                for index, (left, right) in enumerate(zip(result, other, strict=True))
            )
        return result

    def lower(self, *parts: TensorType) -> Concatenation:
        return Concatenation(normalize_axis(self.axis, parts[0].rank))

    def gradient(self, b: Builder, back: Backward, *parts: Value) -> tuple[Value, ...]:
        sizes = [b.size(part, self.axis) for part in parts]
        return tuple(b.multi("Split", back.grad, sizes, outputs=len(parts), axis=self.axis))

    def upgrade(self, b: Builder, *parts: Value) -> Value:
        return b.Concat(*parts, axis=self.axis)


@register
class Split(Operator):
    since = 18
    moves = slice(1)
    axis: int = 0
    num_outputs: int | None = None

    def validate(self) -> None:
        if self.is_outdated:
            return
        if any(self.node.inputs[1:]) == (self.num_outputs is not None):
            raise ModelError("it needs either the input 'split' or the attribute 'num_outputs', and not both")
        if self.num_outputs not in (None, len(self.node.outputs)):
            raise ModelError(f"num_outputs is {self.num_outputs}, but it has {len(self.node.outputs)} outputs")

    def lengths(self, total: Dim, split: Shape | None) -> Shape:
        count = len(self.node.outputs)
        if split is None:
            chunk = dims.ceil_divide(total, count)
            split = (*[chunk] * (count - 1), total - chunk * (count - 1))
        dims.agree(len(split), count, "the numbers of lengths and of outputs")
        dims.agree(sum(split), total, f"the sum of the lengths {list(split)} and the size of the axis")
        return require_sizes(split, "the lengths of the parts")

    def reference(self, data: Array, split: Array | None = None) -> tuple[Array, ...]:
        axis = normalize_axis(self.axis, data.ndim)
        lengths = self.lengths(data.shape[axis], None if split is None else tuple(split.reshape(-1).tolist()))
        return tuple(np.split(data, np.cumsum(np.array(lengths[:-1], int)), axis))

    def infer(self, data: TensorType, split: TensorType | None = None) -> tuple[TensorType, ...]:
        axis = normalize_axis(self.axis, data.rank)
        if split is not None and split.value is None:
            lengths = tuple(self.unknown() for _ in self.node.outputs)
        else:
            lengths = self.lengths(data.dims[axis], None if split is None else split.elements())
        return tuple(data.with_shape(replaced(data.dims, axis, length)) for length in lengths)

    def lower(self, data: TensorType, split: TensorType | None = None) -> View:
        axis = normalize_axis(self.axis, data.rank)
        lengths = self.lengths(data.dims[axis], None if split is None else split.elements())
        starts = itertools.accumulate((0, *lengths[:-1]))
        return View(
            tuple(tuple(AxisSlice(each, start if each == axis else 0) for each in range(data.rank)) for start in starts)
        )

    def gradient(self, b: Builder, back: Backward, data: Value, split: Value | None = None) -> Value:
        parts: Sequence[Value | None] = back.outputs
        if None in parts:  # An output without a name still takes up room.
            parts = b.multi("Split", data, split, outputs=len(parts), **self.attributes)
        grads = []
        for part, grad in zip(parts, back.grads, strict=True):
            assert part is not None
            grads.append(or_zeros(grad, part))
        return b.Concat(*grads, axis=self.axis)

    def upgrade(self, b: Builder, data: Value, split: Value | None = None) -> tuple[Value, ...]:
        count = len(self.node.outputs)
        lengths = (self.attributes.get("split") or None) if split is None else b.cast(split, INT64)
        if lengths is None and data.tensor.shape is not None:
            total = data.dims[normalize_axis(self.axis, data.rank)]
            if dims.equal(total % count, 0) is False:
                raise ShapeError(f"an axis of length {total} cannot be split into {count} equal parts")
        evenly = count if lengths is None else None
        return tuple(b.multi("Split", data, lengths, outputs=count, axis=self.axis, num_outputs=evenly))
