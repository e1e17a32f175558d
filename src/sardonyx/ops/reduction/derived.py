"""Reductions that are a sum with element-wise work before or after it."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from sardonyx.ir import dtypes
from sardonyx.ir.builder import Builder, Value
from sardonyx.ir.dtypes import FLOAT64, INT64, Array, DType
from sardonyx.ir.types import Unknown
from sardonyx.ops.building import count_along
from sardonyx.ops.elementwise.arithmetic import truncated_division
from sardonyx.ops.reduction.family import Reduce
from sardonyx.ops.registry import register


class Derived(Reduce):
    def accumulator(self, dtype: DType) -> DType:
        return dtypes.working(dtype)

    def compose(self, b: Builder, data: Value, axes: Value | None) -> Value:
        """The result, from `data` in the accumulator's type."""
        raise NotImplementedError

    def decompose(self, b: Builder, data: Value, axes: Value | None = None) -> Value:
        return b.cast(self.compose(b, b.cast(data, self.accumulator(data.dtype)), axes), data.dtype)


@register
class ReduceMean(Derived):
    def accumulator(self, dtype: DType) -> DType:
        """The mean of 32-bit integers fits their type even where their sum does not."""
        return INT64 if dtype.kind in "iu" and dtype.itemsize < 8 else dtypes.working(dtype)

    def reduce(self, data: Array, axes: tuple[int, ...]) -> Array:
        total: Array = data.sum(axes, self.accumulator(data.dtype), keepdims=True)
        count = math.prod(data.shape[axis] for axis in axes)
        if dtypes.is_float(data.dtype):
            return total / count
        return truncated_division(total, count or 1)

    def compose(self, b: Builder, data: Value, axes: Value | None) -> Value:
        total = self.along(b, "ReduceSum", data, axes)
        count = self._count(b, data, total, axes)
        return total / (count if dtypes.is_float(data.dtype) else b.Max(count, b.like(1, count)))

    def spread(self, b: Builder, grad: Value, result: Value, data: Value, axes: Value | None) -> Value:
        count = self._count(b, b.cast(data, self.accumulator(data.dtype)), result, axes)
        return b.Expand(b.cast(b.cast(grad, count.dtype) / count, data.dtype), b.shape(data))

    def _count(self, b: Builder, data: Value, result: Value, axes: Value | None) -> Value:
        try:
            return count_along(b, data, self.known_axes(data.tensor, None if axes is None else axes.tensor))
        except Unknown:
            return b.cast(b.Size(data) / b.Max(b.Size(result), 1), data.dtype)


@register
class ReduceL1(Derived):
    def reduce(self, data: Array, axes: tuple[int, ...]) -> Array:
        return np.asarray(np.abs(data).sum(axes, keepdims=True))

    def compose(self, b: Builder, data: Value, axes: Value | None) -> Value:
        return self.along(b, "ReduceSum", b.Abs(data), axes)

    def spread(self, b: Builder, grad: Value, result: Value, data: Value, axes: Value | None) -> Value:
        return grad * b.Sign(data)


@register
class ReduceSumSquare(Derived):
    def reduce(self, data: Array, axes: tuple[int, ...]) -> Array:
        return np.asarray(np.square(data).sum(axes, keepdims=True))

    def compose(self, b: Builder, data: Value, axes: Value | None) -> Value:
        return self.along(b, "ReduceSum", data * data, axes)

    def spread(self, b: Builder, grad: Value, result: Value, data: Value, axes: Value | None) -> Value:
        return data * (grad * 2)


@register
class ReduceL2(Derived):
    def accumulator(self, dtype: DType) -> DType:
        return dtypes.working(dtype) if dtypes.is_float(dtype) else FLOAT64

    def reduce(self, data: Array, axes: tuple[int, ...]) -> Array:
        return np.asarray(np.sqrt(np.square(data, dtype=self.accumulator(data.dtype)).sum(axes, keepdims=True)))

    def compose(self, b: Builder, data: Value, axes: Value | None) -> Value:
        return b.Sqrt(self.along(b, "ReduceSum", data * data, axes))

    def spread(self, b: Builder, grad: Value, result: Value, data: Value, axes: Value | None) -> Value:
        """At the origin, where the norm has a corner, the gradient is zero."""
        return data * (grad / b.Where(b.Equal(result, 0.0), 1.0, result))


class Logarithmic(Derived):
    since = 28

    def upgrade(self, b: Builder, data: Value, axes: Value | None = None) -> Any:
        """Older versions also take integers."""
        if not dtypes.is_integer(data.tensor.dtype):
            return super().upgrade(b, data, axes)
        (result,) = super().upgrade(b, b.cast(data, FLOAT64), axes)
        return b.cast(result, data.dtype)


@register
class ReduceLogSum(Logarithmic):
    def reduce(self, data: Array, axes: tuple[int, ...]) -> Array:
        return np.asarray(np.log(data.sum(axes, keepdims=True)))

    def compose(self, b: Builder, data: Value, axes: Value | None) -> Value:
        return b.Log(self.along(b, "ReduceSum", data, axes))

    def spread(self, b: Builder, grad: Value, result: Value, data: Value, axes: Value | None) -> Value:
        return b.Expand(grad / self.along(b, "ReduceSum", data, axes, keep=True), b.shape(data))


@register
class ReduceLogSumExp(Logarithmic):
    """The largest element is taken out first, unless it is infinite: subtracting that would give NaN."""

    def reduce(self, data: Array, axes: tuple[int, ...]) -> Array:
        largest = data.max(axes, keepdims=True, initial=-np.inf)
        shift = np.where(np.isfinite(largest), largest, 0)
        return np.asarray(np.log(np.exp(data - shift).sum(axes, keepdims=True)) + shift)

    def compose(self, b: Builder, data: Value, axes: Value | None) -> Value:
        largest = self.along(b, "ReduceMax", data, axes)
        shift = b.Where(b.Abs(largest) < math.inf, largest, 0.0)
        return b.Log(self.along(b, "ReduceSum", b.Exp(data - self.restore(b, shift, data, axes)), axes)) + shift

    def spread(self, b: Builder, grad: Value, result: Value, data: Value, axes: Value | None) -> Value:
        return grad * b.Exp(data - result)
