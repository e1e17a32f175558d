"""From a tensor to a sequence of its parts, and back."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

import numpy as np

from sardonyx.errors import ModelError, ShapeError
from sardonyx.ir import dims
from sardonyx.ir.builder import Builder, Value
from sardonyx.ir.dims import Dim
from sardonyx.ir.dtypes import Array
from sardonyx.ir.types import SMALL, SequenceType, TensorType, ValueType, normalize_axis
from sardonyx.ops.containers.sequences import SequenceOperator
from sardonyx.ops.operator import Backward
from sardonyx.ops.registry import register


@register
class SplitToSequence(SequenceOperator):
    axis: int
    keepdims: int

    def reference(self, data: Array, split: Array | None = None) -> list[Array]:
        axis = normalize_axis(self.axis, data.ndim)
        if split is None and not self.keepdims:
            moved = np.moveaxis(data, axis, 0)
            return [moved[index, ...] for index in range(len(moved))]
        if split is None or split.ndim == 0:
            sizes = _equal_parts(data.shape[axis], 1 if split is None else int(split))
        else:
            _check_parts(data.shape[axis], sizes := split.ravel().tolist(), split.ndim)
        return np.split(data, np.cumsum(sizes[:-1], dtype=int), axis) if sizes else []

    def infer(self, data: TensorType, split: TensorType | None = None) -> SequenceType:
        if data.shape is None:
            return SequenceType(data)
        axis = normalize_axis(self.axis, data.rank)
        length = data.dims[axis]

        def part(size: Dim) -> TensorType:
            kept = (size,) if self.keepdims or split is not None else ()
            return data.with_shape(data.dims[:axis] + kept + data.dims[axis + 1 :])

        sizes: Sequence[Dim]
        if split is not None and split.shape and split.value is not None:
            _check_parts(length, sizes := split.elements(), split.rank)
        elif split is not None and split.shape and isinstance(count := split.size, int) and count <= SMALL:
            sizes = self.unknown_shape(count)
        elif split is not None and split.constant is None:
            return SequenceType(part(self.unknown()))
        else:
            step = 1 if split is None else split.ints()[0]
            # With an unknown or a large number of parts, only what they share is kept.
            if not isinstance(length, int) or (step > 0 and length > step * SMALL):
                return SequenceType(part(step if step > 0 and length % step == 0 else self.unknown()))
            sizes = _equal_parts(length, step)
        return self.sequence_of(list(map(part, sizes))) if sizes else SequenceType(part(1), ())

    def gradient(self, b: Builder, back: Backward, data: Value, split: Value | None = None) -> Value:
        return b.ConcatFromSequence(back.grad, axis=self.axis, new_axis=split is None and not self.keepdims)


def _equal_parts(length: int, step: int) -> list[int]:
    if step <= 0:
        raise ShapeError(f"a scalar split must be positive, but is {step}")
    return [min(step, length - start) for start in range(0, length, step)]


def _check_parts(length: Dim, sizes: Sequence[Dim], rank: int) -> None:
    if rank > 1:
        raise ShapeError(f"split must be a scalar or a vector, but has rank {rank}")
    if any(isinstance(size, int) and size < 0 for size in sizes):
        raise ShapeError(f"split {list(sizes)} has a negative size")
    dims.agree(sum(sizes), length, "the sum of split and the length of the axis")


@register
class ConcatFromSequence(SequenceOperator):
    axis: int
    new_axis: int

    def validate(self) -> None:
        if self.new_axis not in (0, 1):
            raise ModelError(f"new_axis is 0 or 1, not {self.new_axis}")

    def reference(self, sequence: list[Array]) -> Array:
        if not sequence:
            raise ShapeError("the sequence is empty")
        axis = normalize_axis(self.axis, sequence[0].ndim + self.new_axis)
        return np.stack(sequence, axis) if self.new_axis else np.concatenate(sequence, axis)

    def infer(self, sequence: ValueType) -> ValueType:
        sequence = self.sequence_type(sequence)
        items = sequence.items or (sequence.any_item(str(self.node)),)
        ranked = [item for item in items if isinstance(item, TensorType) and item.shape is not None]
        if not ranked:
            return items[0]
        if len({item.rank for item in ranked}) > 1:
            raise ShapeError(f"the items must have one rank, but are {', '.join(map(str, ranked))}")
        axis = normalize_axis(self.axis, ranked[0].rank + self.new_axis)
        shapes = [(*item.dims[:axis], 1, *item.dims[axis:]) if self.new_axis else item.dims for item in ranked]
        columns = list(zip(*shapes, strict=True))
        lengths = columns.pop(axis)
        shape = [reduce(lambda left, right: dims.agree(left, right, "the items' sizes"), each) for each in columns]
        shape.insert(axis, sum(lengths) if sequence.items and len(ranked) == len(items) else self.unknown())
        return ranked[0].with_shape(shape)

    def gradient(self, b: Builder, back: Backward, sequence: Value) -> Value:
        if self.new_axis:
            return b.SplitToSequence(back.grad, axis=self.axis, keepdims=0)
        sizes = b.ConcatFromSequence(b.map_items(lambda item: b.size(item, self.axis), sequence), axis=0)
        return b.SplitToSequence(back.grad, sizes, axis=self.axis)
