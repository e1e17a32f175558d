"""Short formulas that must compile as one map. As separate nodes, fusion could store the values between them."""

from __future__ import annotations

from dataclasses import replace

from sardonyx.ir.builder import Builder, Value
from sardonyx.ir.dims import broadcast_shapes
from sardonyx.ir.dtypes import FLOAT64
from sardonyx.ir.primitives import Map
from sardonyx.ir.scalar import Scalar
from sardonyx.ir.types import TensorType
from sardonyx.ops.gradients import or_zeros
from sardonyx.ops.operator import Backward, Operator
from sardonyx.ops.registry import register
from sardonyx.ops.statistics.graphs import DOMAIN


@register
class WideSquare(Operator):
    """x * x, computed in float64."""

    domain = DOMAIN

    def infer(self, x: TensorType) -> TensorType:
        return x.with_dtype(FLOAT64)

    def lower(self, x: TensorType) -> Map:
        return Map.of(lambda element: (wide := element.astype(FLOAT64)) * wide, x)

    def decompose(self, b: Builder, x: Value) -> Value:
        wide = b.cast(x, FLOAT64)
        return wide * wide

    def gradient(self, b: Builder, back: Backward, x: Value) -> Value:
        return back.grad * (b.cast(x, FLOAT64) * 2)


@register
class HalvedDeviation(Operator):
    """x / 2 - half_mean. Unlike x - mean, it cannot overflow."""

    domain = DOMAIN

    def infer(self, x: TensorType, half_mean: TensorType) -> TensorType:
        is_known = x.shape is not None and half_mean.shape is not None
        return x.with_shape(broadcast_shapes(x.dims, half_mean.dims) if is_known else None)

    def lower(self, x: TensorType, half_mean: TensorType) -> Map:
        def formula(element: Scalar, half: Scalar) -> Scalar:
            return replace(element * 0.5, detail="unrounded") - half  # So it is one fused multiply-add.

        return Map.of(formula, x, half_mean)

    def decompose(self, b: Builder, x: Value, half_mean: Value) -> Value:
        return x * 0.5 - half_mean


@register
class WithScaledCopy(Operator):
    """x, and x * scale. Reductions of the two fuse into one pass over x, because one loop produces both."""

    domain = DOMAIN
    scale: float

    def infer(self, x: TensorType) -> tuple[TensorType, TensorType]:
        return x.plain(), x.plain()

    def lower(self, x: TensorType) -> Map:
        return Map.of(lambda element: (element, element * self.scale), x)

    def decompose(self, b: Builder, x: Value) -> tuple[Value, Value]:
        return b.Identity(x), x * self.scale

    def gradient(self, b: Builder, back: Backward, x: Value) -> Value:
        plain, scaled = (or_zeros(grad, x) for grad in back.grads)
        return plain + scaled * self.scale
