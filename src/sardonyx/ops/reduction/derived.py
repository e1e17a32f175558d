"""Reductions that are a sum with element-wise work before or after it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from sardonyx.ir import dtypes
from sardonyx.ir.builder import Builder, Value
from sardonyx.ir.dims import Dim
from sardonyx.ir.dtypes import FLOAT64, INT64, Array, DType
from sardonyx.ir.primitives import Statistic
from sardonyx.ir.types import TensorType, Unknown
from sardonyx.ops.building import count_along, widened
from sardonyx.ops.elementwise.arithmetic import truncated_division
from sardonyx.ops.reduction.family import Reduce
from sardonyx.ops.registry import register
from sardonyx.ops.statistics import arrays
from sardonyx.ops.statistics.graphs import Reducer, divided_sum, p_norm, rescaling, scaled_sum


class DerivedReduce(Reduce):
    def compose(self, b: Builder, data: Value, axes: Value | None) -> Value:
        """The result, in any type that holds it."""
        raise NotImplementedError

    def decompose(self, b: Builder, data: Value, axes: Value | None = None) -> Value:
        return b.cast(self.compose(b, data, axes), data.dtype)

    def reducer(self, b: Builder, data: Value, axes: Value | None, *, keep: bool = False) -> Reducer:
        def reduce(op_type: str, x: Value) -> Value:
            return self.along(b, op_type, x, axes, keep=keep)

        return Reducer(reduce) if keep else Reducer(reduce, lambda reduced: self.restore(b, reduced, data, axes))


@register
class ReduceMean(DerivedReduce):
    def reduce(self, data: Array, axes: tuple[int, ...]) -> Array:
        if dtypes.is_float(data.dtype):
            return arrays.mean(data, axes)
        total = data.sum(axes, _integer_accumulator(data.dtype), keepdims=True)
        return truncated_division(total, math.prod(data.shape[axis] for axis in axes) or 1)

    def lower(self, data: TensorType, axes: TensorType | None = None) -> Statistic | None:
        return Statistic(self.known_axes(data, axes), "mean") if dtypes.is_float(data.element) else None

    def compose(self, b: Builder, data: Value, axes: Value | None) -> Value:
        if dtypes.is_float(data.dtype):
            return divided_sum(b, data, self.reducer(b, data, axes), lambda total: self._count(b, data, total, axes))
        total = self.along(b, "ReduceSum", b.cast(data, _integer_accumulator(data.dtype)), axes)
        return total / b.Max(self._count(b, data, total, axes), b.like(1, total))

    def spread(self, b: Builder, grad: Value, result: Value, data: Value, axes: Value | None) -> Value:
        grad = widened(b, grad)
        return b.Expand(b.cast(grad / self._count(b, data, grad, axes), data.dtype), b.shape(data))

    def _count(self, b: Builder, data: Value, result: Value, axes: Value | None) -> Value:
        """How many elements each element of `result` combines, in the type of `result`."""
        try:
            known = self.known_axes(data.tensor, None if axes is None else axes.tensor)
        except Unknown:
            return b.cast(b.Size(data) / b.Max(b.Size(result), 1), result.dtype)
        return count_along(b, data, known, result.dtype)


def _integer_accumulator(dtype: DType) -> DType:
    """The mean of 32-bit integers fits their type even where their sum does not."""
    return INT64 if dtype.itemsize < 8 else dtype


@register
class ReduceL1(DerivedReduce):
    def reduce(self, data: Array, axes: tuple[int, ...]) -> Array:
        return np.asarray(np.abs(data).sum(axes, keepdims=True))

    def compose(self, b: Builder, data: Value, axes: Value | None) -> Value:
        return self.along(b, "ReduceSum", b.Abs(widened(b, data)), axes)

    def spread(self, b: Builder, grad: Value, result: Value, data: Value, axes: Value | None) -> Value:
        return grad * b.Sign(data)


@register
class ReduceSumSquare(DerivedReduce):
    def reduce(self, data: Array, axes: tuple[int, ...]) -> Array:
        return np.asarray(np.square(data).sum(axes, keepdims=True))

    def compose(self, b: Builder, data: Value, axes: Value | None) -> Value:
        data = widened(b, data)
        return self.along(b, "ReduceSum", data * data, axes)

    def spread(self, b: Builder, grad: Value, result: Value, data: Value, axes: Value | None) -> Value:
        return data * (grad * 2)


@register
class ReduceL2(DerivedReduce):
    def reduce(self, data: Array, axes: tuple[int, ...]) -> Array:
        return arrays.euclidean_norm(data if dtypes.is_float(data.dtype) else data.astype(FLOAT64), axes)

    def lower(self, data: TensorType, axes: TensorType | None = None) -> Statistic | None:
        return Statistic(self.known_axes(data, axes), "norm") if dtypes.is_float(data.element) else None

    def operations(self, inputs: Sequence[TensorType], outputs: Sequence[TensorType]) -> Dim:
        return 2 * inputs[0].size + outputs[0].size

    def compose(self, b: Builder, data: Value, axes: Value | None) -> Value:
        if dtypes.is_float(data.dtype):
            return p_norm(b, [data], 2, self.reducer(b, data, axes))
        data = b.cast(data, FLOAT64)
        return b.Sqrt(self.along(b, "ReduceSum", data * data, axes))

    def spread(self, b: Builder, grad: Value, result: Value, data: Value, axes: Value | None) -> Value:
        """`grad * data / result`, in an order that stays in range. At the origin, a corner, the gradient is zero."""
        grad, result, data = (widened(b, each) for each in (grad, result, data))
        norm = b.Where(b.Equal(result, 0.0), 1.0, result)
        scale = rescaling(b, norm, norm.dtype)
        return data * scale * b.Reciprocal(norm * scale) * grad


class Logarithmic(DerivedReduce):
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
        total = data.sum(axes, keepdims=True)
        if (is_finite := np.isfinite(total)).all():
            return np.asarray(np.log(total))
        scaled = (data / arrays.MOST_TERMS).sum(axes, keepdims=True)
        return np.asarray(np.where(is_finite, np.log(total), np.log(scaled) + math.log(arrays.MOST_TERMS)))

    def compose(self, b: Builder, data: Value, axes: Value | None) -> Value:
        part, unit = scaled_sum(b, data, self.reducer(b, data, axes))
        return b.Log(part) if unit is None else b.Log(part) + b.Log(unit)

    def spread(self, b: Builder, grad: Value, result: Value, data: Value, axes: Value | None) -> Value:
        part, unit = scaled_sum(b, data, self.reducer(b, data, axes, keep=True))
        share = b.cast(grad, part.dtype) / part
        return b.Expand(b.cast(share if unit is None else share / unit, data.dtype), b.shape(data))


@register
class ReduceLogSumExp(Logarithmic):
    """The largest element is taken out first, unless it is infinite: subtracting that would give NaN."""

    def reduce(self, data: Array, axes: tuple[int, ...]) -> Array:
        largest = data.max(axes, keepdims=True, initial=-np.inf)
        shift = np.where(np.isfinite(largest), largest, 0)
        return np.asarray(np.log(np.exp(data - shift).sum(axes, keepdims=True)) + shift)

    def compose(self, b: Builder, data: Value, axes: Value | None) -> Value:
        data = widened(b, data)
        largest = self.along(b, "ReduceMax", data, axes)
        shift = b.Where(b.Abs(largest) < math.inf, largest, 0.0)
        return b.Log(self.along(b, "ReduceSum", b.Exp(data - self.restore(b, shift, data, axes)), axes)) + shift

    def spread(self, b: Builder, grad: Value, result: Value, data: Value, axes: Value | None) -> Value:
        return grad * b.Exp(data - result)
