"""Normalizations of each sample on its own, over axes that an attribute names."""

from __future__ import annotations

from sardonyx.errors import ModelError
from sardonyx.ir import dtypes
from sardonyx.ir.builder import Builder, Value
from sardonyx.ir.dtypes import FLOAT16, FLOAT32, FLOAT64, Array, DType
from sardonyx.ir.types import TensorType, normalize_axes, normalize_axis
from sardonyx.ops.building import sum_along, widened
from sardonyx.ops.checks import check_broadcasts_to, check_inputs
from sardonyx.ops.operator import Backward, Operator
from sardonyx.ops.registry import register
from sardonyx.ops.statistics import arrays
from sardonyx.ops.statistics.graphs import Reducer, rescaling, wide_square, wide_type
from sardonyx.ops.statistics.standardize import input_gradient, standardize, standardize_with_variance


class StashTypeNormalization(Operator):
    """A normalization with a `stash_type`. That is treated as a minimum precision, so float64 stays float64."""

    epsilon: float
    stash_type: int = 1

    def validate(self) -> None:
        if not dtypes.is_float(dtypes.from_code(self.stash_type)):
            raise ModelError(f"stash_type must be a floating-point type, not {dtypes.from_code(self.stash_type)}")

    def precision(self, dtype: DType) -> DType:
        return FLOAT64 if dtypes.from_code(self.stash_type) == FLOAT64 else dtypes.working(dtype)

    def stashed(self, b: Builder, x: Value) -> Value:
        """`x` as the input of `standardize`, which widens narrow types by itself."""
        return b.cast(x, FLOAT64) if self.precision(x.dtype) == FLOAT64 else x


class OverLastAxes(StashTypeNormalization):
    broadcasts = True
    axis: int

    def axes(self, x: TensorType) -> tuple[int, ...]:
        """The normalized axes as negative numbers, which need no known rank if `axis` is negative."""
        if x.shape is None and self.axis < 0:
            return tuple(range(self.axis, 0))
        return tuple(range(normalize_axis(self.axis, x.rank) - x.rank, 0))

    def checked_axes(self, x: Array, *parameters: Array | None) -> tuple[int, ...]:
        check_inputs(self, x, *parameters)
        return self.axes(TensorType(x.dtype, x.shape))


@register
class LayerNormalization(OverLastAxes):
    def reference(self, x: Array, scale: Array, bias: Array | None = None) -> tuple[Array, ...]:
        axes, stash = self.checked_axes(x, scale, bias), dtypes.from_code(self.stash_type)
        result, mean, inverse, _ = arrays.standardize(x.astype(self.precision(x.dtype), copy=False), axes, self.epsilon)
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

    def decompose(self, b: Builder, x: Value, scale: Value, bias: Value | None = None) -> tuple[Value, ...]:
        standard, mean, inverse = standardize(b, self.stashed(b, x), self.axes(x.tensor), self.epsilon)
        result = standard * b.cast(scale, standard.dtype)
        if bias is not None:
            result = result + b.cast(bias, standard.dtype)
        statistics = (mean, inverse)[: len(self.node.outputs) - 1]
        return b.cast(result, x.dtype), *(b.cast(each, dtypes.from_code(self.stash_type)) for each in statistics)

    def gradient(
        self, b: Builder, back: Backward, x: Value, scale: Value, bias: Value | None = None
    ) -> tuple[Value, ...]:
        axes = self.axes(x.tensor)
        result = standardize(b, self.stashed(b, x), axes, self.epsilon)
        grad = b.cast(back.grad, result.y.dtype)
        to_x = input_gradient(b, result, [grad * b.cast(scale, grad.dtype), *back.grads[1:]], axes)
        return (b.cast(to_x, x.dtype), b.cast(grad * result.y, x.dtype), back.grad)[: len(self.node.inputs)]


@register
class RMSNormalization(OverLastAxes):
    def reference(self, x: Array, scale: Array) -> Array:
        axes, wide = self.checked_axes(x, scale), x.astype(self.precision(x.dtype), copy=False)
        result: Array = arrays.standardize(wide, axes, self.epsilon, centers=False).y * dtypes.widen(scale)
        return result.astype(scale.dtype, copy=False)

    def infer(self, x: TensorType, scale: TensorType) -> TensorType:
        if x.shape is not None:
            self.axes(x)
            check_broadcasts_to(scale.shape, x.dims, "scale")
        return x.with_dtype(scale.dtype)

    def decompose(self, b: Builder, x: Value, scale: Value) -> Value:
        y = standardize(b, self.stashed(b, x), self.axes(x.tensor), self.epsilon, centers=False).y
        factor = widened(b, scale)
        return b.cast(b.cast(y, factor.dtype) * factor, scale.dtype)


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
        result, _ = standardize_with_variance(b, x, self._axes(x.rank), self.epsilon, epsilon_outside=True)
        return b.cast(result.y, x.dtype)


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
        scale, norm, _ = self._scaled_norm(b, x)
        scaled = widened(b, x) if scale is None else widened(b, x) * scale
        return b.cast(scaled / norm if self.p == 1 else scaled * b.Reciprocal(norm), x.dtype)

    def gradient(self, b: Builder, back: Backward, x: Value) -> Value:
        """It is written in terms of the output, so no step holds a square of `x`. A row of zeros gets zeros."""
        scale, norm, is_zero = self._scaled_norm(b, x)
        grad, y = widened(b, back.grad), widened(b, back.output)
        direction = b.Sign(widened(b, x)) if self.p == 1 else y
        to_x = (grad - direction * sum_along(b, grad * y, [self.axis])) * b.Where(is_zero, 0.0, b.Reciprocal(norm))
        return to_x if scale is None else to_x * scale

    def _scaled_norm(self, b: Builder, x: Value) -> tuple[Value | None, Value, Value]:
        """A scale for each row (None is 1), the norm of the scaled row, and whether that is zero and was made 1.

        The norm of a row need not fit its type, and nor need its reciprocal; those of the scaled row do.
        """
        reducer, wide, scale = Reducer.over(b, [self.axis]), wide_type(x.dtype), None
        if x.dtype == FLOAT64:
            scale = rescaling(b, reducer.reduce("ReduceMax", b.Abs(x)), FLOAT64)
            x = x * scale
        power_sum = reducer.sum(b.Abs(b.cast(x, wide)) if self.p == 1 else wide_square(b, x, wide))
        is_zero = b.Equal(power_sum, 0.0)
        power_sum = b.Where(is_zero, 1.0, power_sum)
        norm = power_sum if self.p == 1 else b.Sqrt(power_sum)
        if x.dtype not in (FLOAT16, FLOAT64):
            scale = rescaling(b, norm, FLOAT32)
            scale, norm = b.cast(scale, FLOAT32), b.cast(norm * scale, FLOAT32)
        return scale, norm, is_zero
