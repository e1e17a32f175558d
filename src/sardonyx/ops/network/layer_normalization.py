"""Normalizations of each sample on its own, over axes that an attribute names."""

from __future__ import annotations

import math

import numpy as np

from sardonyx.errors import ModelError
from sardonyx.ir import dtypes
from sardonyx.ir.builder import Builder, Value
from sardonyx.ir.dtypes import FLOAT64, Array, DType
from sardonyx.ir.types import TensorType, normalize_axes, normalize_axis
from sardonyx.ops.building import count_along, mean_along, moments, sum_along, widened
from sardonyx.ops.checks import check_broadcasts_to, check_inputs
from sardonyx.ops.operator import Backward, Operator
from sardonyx.ops.registry import register


class Stashing(Operator):
    """A normalization whose `stash_type` sets a precision. That is taken as a least one: doubles stay doubles."""

    epsilon: float
    stash_type: int = 1

    def validate(self) -> None:
        if not dtypes.is_float(dtypes.from_code(self.stash_type)):
            raise ModelError(f"stash_type must be a floating-point type, not {dtypes.from_code(self.stash_type)}")

    def precision(self, dtype: DType) -> DType:
        return FLOAT64 if dtypes.from_code(self.stash_type) == FLOAT64 else dtypes.working(dtype)


class OverLastAxes(Stashing):
    broadcasts = True
    axis: int

    def axes(self, x: TensorType) -> tuple[int, ...]:
        """Counted from the end, which needs no rank if `axis` is."""
        if x.shape is None and self.axis < 0:
            return tuple(range(self.axis, 0))
        return tuple(range(normalize_axis(self.axis, x.rank) - x.rank, 0))

    def checked_axes(self, x: Array, *parameters: Array | None) -> tuple[int, ...]:
        check_inputs(self, x, *parameters)
        return self.axes(TensorType(x.dtype, x.shape))


def _row_mean(x: Array, axes: tuple[int, ...]) -> Array:
    return np.asarray(x.sum(axes, keepdims=True) / math.prod(x.shape[axes[0] :]))


@register
class LayerNormalization(OverLastAxes):
    def reference(self, x: Array, scale: Array, bias: Array | None = None) -> tuple[Array, ...]:
        axes, stash = self.checked_axes(x, scale, bias), dtypes.from_code(self.stash_type)
        wide = x.astype(self.precision(x.dtype), copy=False)
        mean = _row_mean(wide, axes)
        result = wide - mean
        inverse = 1 / np.sqrt(_row_mean(np.square(result), axes) + self.epsilon)
        result *= inverse
        result *= dtypes.widen(scale)
        if bias is not None:
            result += dtypes.widen(bias)
        return result.astype(x.dtype, copy=False), mean.astype(stash), inverse.astype(stash)

    def infer(self, x: TensorType, scale: TensorType, bias: TensorType | None = None) -> tuple[TensorType, ...]:
        statistic = TensorType(dtypes.from_code(self.stash_type))
        if x.shape is not None:
            for name, parameter in (("scale", scale), ("bias", bias)):
                if parameter is not None:
                    check_broadcasts_to(parameter.shape, x.dims, name)
            count = len(self.axes(x))
            statistic = statistic.with_shape((*x.dims[:-count], *(1,) * count))
        return x.with_dtype(x.dtype or scale.dtype), statistic, statistic

    def _standardize(self, b: Builder, x: Value) -> tuple[Value, Value, Value]:
        mean, deviation, variance = moments(b, b.cast(x, self.precision(x.dtype)), self.axes(x.tensor))
        inverse = b.Reciprocal(b.Sqrt(variance + self.epsilon))
        return deviation * inverse, mean, inverse

    def decompose(self, b: Builder, x: Value, scale: Value, bias: Value | None = None) -> tuple[Value, ...]:
        standard, mean, inverse = self._standardize(b, x)
        result = standard * b.cast(scale, standard.dtype)
        if bias is not None:
            result = result + b.cast(bias, standard.dtype)
        statistics = (mean, inverse)[: len(self.node.outputs) - 1]
        return b.cast(result, x.dtype), *(b.cast(each, dtypes.from_code(self.stash_type)) for each in statistics)

    def gradient(
        self, b: Builder, back: Backward, x: Value, scale: Value, bias: Value | None = None
    ) -> tuple[Value, ...]:
        axes = self.axes(x.tensor)
        standard, _, inverse = self._standardize(b, x)
        grad = b.cast(back.grad, standard.dtype)
        scaled = grad * b.cast(scale, standard.dtype)
        offset, slope = mean_along(b, scaled, axes), mean_along(b, scaled * standard, axes)
        of_mean, of_inverse = (*back.grads[1:], None, None)[:2]
        if of_mean is not None:
            offset = offset - b.cast(of_mean, standard.dtype) / (inverse * count_along(b, standard, axes))
        if of_inverse is not None:
            slope = slope + b.cast(of_inverse, standard.dtype) * inverse / count_along(b, standard, axes)
        to_x = (scaled - offset - standard * slope) * inverse
        return (b.cast(to_x, x.dtype), b.cast(grad * standard, x.dtype), back.grad)[: len(self.node.inputs)]


@register
class RMSNormalization(OverLastAxes):
    def reference(self, x: Array, scale: Array) -> Array:
        axes, wide = self.checked_axes(x, scale), x.astype(self.precision(x.dtype), copy=False)
        result: Array = wide / np.sqrt(_row_mean(np.square(wide), axes) + self.epsilon) * dtypes.widen(scale)
        return result.astype(scale.dtype, copy=False)

    def infer(self, x: TensorType, scale: TensorType) -> TensorType:
        if x.shape is not None:
            self.axes(x)
            check_broadcasts_to(scale.shape, x.dims, "scale")
        return x.with_dtype(scale.dtype)

    def decompose(self, b: Builder, x: Value, scale: Value) -> Value:
        x, factor = b.cast(x, self.precision(x.dtype)), widened(b, scale)
        inverse = b.Reciprocal(b.Sqrt(mean_along(b, x * x, self.axes(x.tensor)) + self.epsilon))
        return b.cast(b.cast(x * inverse, factor.dtype) * factor, scale.dtype)


@register
class MeanVarianceNormalization(Operator):
    axes: tuple[int, ...]
    #: Fixed at this value until opset 29 made it an attribute.
    epsilon: float = 1e-9

    def _axes(self, rank: int) -> list[int]:
        return sorted(set(normalize_axes(self.axes or range(rank), rank)))

    def infer(self, x: TensorType) -> TensorType:
        self._axes(x.rank)
        return x.plain()

    def decompose(self, b: Builder, x: Value) -> Value:
        _, deviation, variance = moments(b, widened(b, x), self._axes(x.rank))
        return b.cast(deviation * b.Reciprocal(b.Sqrt(variance) + self.epsilon), x.dtype)


@register
class LpNormalization(Operator):
    axis: int
    p: int

    def validate(self) -> None:
        if self.p not in (1, 2):
            raise ModelError(f"p must be 1 or 2, not {self.p}")

    def infer(self, x: TensorType) -> TensorType:
        normalize_axis(self.axis, x.rank)
        return x.plain()

    def decompose(self, b: Builder, x: Value) -> Value:
        wide = widened(b, x)
        total = sum_along(b, b.Abs(wide) if self.p == 1 else wide * wide, [self.axis])
        # A row of norm zero gives zeros. It is set aside before the root, whose slope there is infinite.
        is_zero = b.Equal(total, 0.0)
        total = b.Where(is_zero, 1.0, total)
        # The reciprocal of a subnormal 1-norm would overflow; that of a root cannot.
        result = wide / total if self.p == 1 else wide * b.Reciprocal(b.Sqrt(total))
        return b.cast(b.Where(is_zero, 0.0, result), x.dtype)
