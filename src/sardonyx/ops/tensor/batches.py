"""Operators with one integer for each sequence of a batch: where to write, or how much to reverse."""

from __future__ import annotations

import numpy as np

from sardonyx.errors import ModelError, ShapeError
from sardonyx.ir import dims
from sardonyx.ir.builder import Builder, Value
from sardonyx.ir.dims import Shape
from sardonyx.ir.dtypes import Array
from sardonyx.ir.routines.attention import CacheUpdate
from sardonyx.ir.types import TensorType, normalize_axis
from sardonyx.ops.building import along, positions
from sardonyx.ops.checks import check_least_rank, check_rank
from sardonyx.ops.composite import check_counts
from sardonyx.ops.operator import Backward, Operator
from sardonyx.ops.registry import register


def _check_one_each(numbers: Shape | None, batch: dims.Dim, name: str) -> None:
    check_rank(numbers, 1, name)
    if numbers is not None:
        dims.agree(numbers[0], batch, f"the length of {name} and the batch size")


def _refuse_negative(b: Builder, numbers: Value) -> Value:
    """`numbers`, with negative ones so far out of range that the gather or scatter which follows fails."""
    return b.Where(numbers < 0, dims.UNREACHABLE, numbers)


@register
class TensorScatter(Operator):
    axis: int
    mode: str

    def validate(self) -> None:
        self.choice("mode", ("linear", "circular"))

    def sequence_axis(self, cache: Shape, update: Shape, starts: Shape | None) -> int:
        """Check that the shapes fit, and return the axis to write along."""
        if (axis := normalize_axis(self.axis, len(cache))) == 0:
            raise ShapeError(f"axis {self.axis} is the batch axis")
        check_rank(update, len(cache), "the update")
        for index, (size, written) in enumerate(zip(cache, update, strict=True)):
            if index != axis:
                dims.agree(size, written, f"the sizes of axis {index}")
            elif dims.at_most(written, size) is False:
                raise dims.DimensionClash(f"an update of length {written} exceeds the cache's {size}", written, size)
        _check_one_each(starts, cache[0], "write_indices")
        return axis

    def reference(self, cache: Array, update: Array, starts: Array | None = None) -> Array:
        starts = np.zeros(cache.shape[:1], int) if starts is None else starts
        axis = self.sequence_axis(cache.shape, update.shape, starts.shape)
        capacity, length = cache.shape[axis], update.shape[axis]
        if self.mode == "linear":
            check_counts("write_indices", starts, capacity - length)
        places = (starts[:, None] + np.arange(length)) % max(capacity, 1)
        result = cache.copy()
        np.moveaxis(result, axis, 1)[np.arange(len(cache))[:, None], places] = np.moveaxis(update, axis, 1)
        return result

    def infer(self, cache: TensorType, update: TensorType, starts: TensorType | None = None) -> TensorType:
        one_each = None if starts is None else starts.shape
        check_rank(one_each, 1, "write_indices")
        if (shape := cache.shape if update.shape is None else update.shape) is not None:
            self.sequence_axis(shape if cache.shape is None else cache.shape, shape, one_each)
        return cache.plain()

    def lower(self, cache: TensorType, update: TensorType, starts: TensorType | None = None) -> CacheUpdate | None:
        is_usual = self.mode == "linear" and cache.rank == 4 and normalize_axis(self.axis, 4) == 2
        return CacheUpdate(keeps_rest=True) if is_usual and starts is not None else None

    def decompose(self, b: Builder, cache: Value, update: Value, starts: Value | None = None) -> Value:
        axis = normalize_axis(self.axis, cache.rank)
        places = positions(b, update, axis)
        if starts is not None and self.mode == "linear":
            places = places + along(b, _refuse_negative(b, starts), cache.rank - 1)
        elif starts is not None:
            places = b.Mod(places + along(b, starts, cache.rank - 1), b.size(cache, axis))
        return b.ScatterElements(cache, b.Expand(places, b.shape(update)), update, axis=axis)


@register
class ReverseSequence(Operator):
    batch_axis: int
    time_axis: int

    def validate(self) -> None:
        if {self.batch_axis, self.time_axis} != {0, 1}:
            raise ModelError(f"batch_axis and time_axis must be 0 and 1, not {self.batch_axis} and {self.time_axis}")

    def check_shapes(self, data: Shape, lengths: Shape | None) -> None:
        check_least_rank(data, 2, "the input")
        _check_one_each(lengths, data[self.batch_axis], "sequence_lens")

    def reference(self, data: Array, lengths: Array) -> Array:
        self.check_shapes(data.shape, lengths.shape)
        check_counts("sequence_lens", lengths, data.shape[self.time_axis])
        index: list[Array] = list(np.indices(data.shape[:2], sparse=True))
        times, ends = index[self.time_axis], lengths[index[self.batch_axis]]
        index[self.time_axis] = np.where(times < ends, ends - 1 - times, times)
        return data[tuple(index)]

    def infer(self, data: TensorType, lengths: TensorType) -> TensorType:
        self.check_shapes(data.dims, lengths.shape)
        return data.plain()

    def decompose(self, b: Builder, data: Value, lengths: Value) -> Value:
        times = positions(b, data, self.time_axis)
        ends = along(b, _refuse_negative(b, lengths), data.rank - 1 - self.batch_axis)
        sources = b.Where(times < ends, ends - 1 - times, times)
        return b.GatherElements(data, b.Expand(sources, b.shape(data)), axis=self.time_axis)

    def gradient(self, b: Builder, back: Backward, data: Value, lengths: Value) -> Value:
        return b.ReverseSequence(back.grad, lengths, **self.attributes)
