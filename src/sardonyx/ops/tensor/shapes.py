"""Operators that read a tensor's shape, or give its elements another one."""

from __future__ import annotations

import math
from typing import Any, ClassVar

import numpy as np

from sardonyx.errors import ShapeError
from sardonyx.ir import dims
from sardonyx.ir.builder import Builder, Value
from sardonyx.ir.dims import Dim
from sardonyx.ir.dtypes import INT64, Array
from sardonyx.ir.primitives import Reshaping
from sardonyx.ir.types import TensorType, ValueType, static
from sardonyx.ops.operator import Backward, Operator
from sardonyx.ops.registry import register
from sardonyx.ops.tensor.parameters import entries
from sardonyx.ops.tensor.routing import shaped_like


@register
class Identity(Operator):
    def reference(self, value: Any) -> Any:
        return value

    def infer(self, value: ValueType) -> ValueType:
        return value

    def lower(self, value: ValueType) -> Reshaping | None:
        return Reshaping() if isinstance(value, TensorType) else None

    def gradient(self, b: Builder, back: Backward, value: Value) -> Value:
        return back.grad


@register
class Shape(Operator):
    start: int = 0
    end: int | None = None

    def reference(self, data: Array) -> Array:
        return np.array(data.shape[self.start : self.end], INT64)

    def infer(self, data: TensorType) -> TensorType:
        if data.shape is None:
            return TensorType(INT64, (self.unknown(),))
        return TensorType.holding(data.shape[self.start : self.end])

    def gradient(self, b: Builder, back: Backward, data: Value) -> None:
        return None


@register
class Size(Operator):
    def reference(self, data: Array) -> Array:
        return np.array(data.size, INT64)

    def infer(self, data: TensorType) -> TensorType:
        return TensorType(INT64, ()) if data.shape is None else TensorType.holding(data.size)

    def gradient(self, b: Builder, back: Backward, data: Value) -> None:
        return None


class Rearrangement(Operator):
    """An operator whose output has the first input's elements, in the same order."""

    moves = slice(1)

    def lower(self, data: TensorType, *parameters: TensorType | None) -> Reshaping | None:
        # Run-time parameters need checking even if the output's shape is known, so such a node is not lowered.
        return Reshaping() if all(each is None or each.value is not None for each in parameters) else None

    def gradient(self, b: Builder, back: Backward, data: Value, *parameters: Value | None) -> Value:
        return shaped_like(b, back.grad, data)


@register
class Reshape(Rearrangement):
    since = 5
    promoted: ClassVar = {"shape": 1}
    allowzero: int = 0

    def reference(self, data: Array, shape: Array) -> Array:
        return data.reshape([static(size) for size in self.resolve(data.shape, tuple(shape.reshape(-1).tolist()))])

    def infer(self, data: TensorType, shape: TensorType) -> TensorType:
        if shape.shape is not None and shape.rank > 1:
            raise ShapeError(f"shape must be a vector, but is {shape}")
        return data.with_shape(self.resolve(data.shape, entries(self, shape, signed=True)))

    def resolve(self, source: dims.Shape | None, target: dims.Shape) -> dims.Shape:
        """The shape that `target` stands for, with its 0 and -1 worked out."""
        if target.count(-1) > 1 or any(isinstance(entry, int) and entry < -1 for entry in target):
            raise ShapeError(f"shape {list(target)} may have one negative entry at most, and that must be -1")
        sizes = [self.stated_size(source, target, axis) for axis in range(len(target))]
        stated = dims.product(size for size in sizes if size is not None)
        if stated == 0 and -1 in target:
            raise ShapeError(f"the -1 in shape {list(target)} could be any size, as the others leave no elements")
        if source is not None:
            total = dims.product(source)
            if sizes.count(None) == 1:
                axis = sizes.index(None)
                sizes[axis] = rest = _remaining_size(target[axis], stated, total)
                stated *= 1 if rest is None else rest
            if None not in sizes and dims.equal(total, stated) is False:
                message = f"shape {list(target)} cannot hold the {total} elements of shape {list(source)}"
                raise dims.DimensionClash(message, total, stated)
        return tuple(self.unknown() if size is None else size for size in sizes)

    def stated_size(self, source: dims.Shape | None, target: dims.Shape, axis: int) -> Dim | None:
        """The size that one entry gives by itself, if it does.

        A symbolic entry that cannot be negative is taken as the size, though it would copy another if it were 0.
        """
        entry = target[axis]
        if entry == 0 and not self.allowzero:
            if source is not None and axis >= len(source):
                raise ShapeError(f"the 0 at position {axis} of shape {list(target)} has no axis to copy")
            return None if source is None else source[axis]
        if dims.is_nonnegative(entry):
            return entry
        # Whether it is 0 or not, an entry that repeats the input's size at its place gives that size.
        repeats = source is not None and source[axis : axis + 1] == (entry,)
        return entry if repeats or dims.at_most(0 if self.allowzero else 1, entry) else None


def _remaining_size(entry: Dim, others: Dim, total: Dim) -> Dim | None:
    """The size for the one entry of a shape that is, or may be, -1."""
    if entry != -1 and entry * others == total:
        return entry
    # If the others may be 0, the number of elements determines the entry only if it is known to be -1.
    return total // others if entry == -1 or dims.is_nonnegative(others - 1) else None


@register
class Flatten(Rearrangement):
    axis: int

    def boundary(self, rank: int) -> int:
        if not -rank <= self.axis <= rank:
            raise ShapeError(f"axis {self.axis} is out of range for rank {rank}")
        return self.axis + rank if self.axis < 0 else self.axis

    def reference(self, data: Array) -> Array:
        axis = self.boundary(data.ndim)
        return data.reshape(math.prod(data.shape[:axis]), math.prod(data.shape[axis:]))

    def infer(self, data: TensorType) -> TensorType:
        if data.shape is None:
            return data.with_shape((self.unknown() if self.axis else 1, self.unknown()))
        axis = self.boundary(data.rank)
        return data.with_shape((dims.product(data.shape[:axis]), dims.product(data.shape[axis:])))
