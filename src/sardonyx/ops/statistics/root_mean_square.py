"""The root mean square, as an operator that only decompositions use."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from sardonyx.ir.builder import Builder, Value
from sardonyx.ir.dims import Dim
from sardonyx.ir.primitives import Statistic
from sardonyx.ir.types import TensorType, normalize_axes
from sardonyx.ops.building import count_along
from sardonyx.ops.operator import Operator
from sardonyx.ops.registry import register
from sardonyx.ops.statistics.graphs import DOMAIN, Reducer, p_norm


def root_mean_square(b: Builder, x: Value, axes: Sequence[int], epsilon: float) -> Value:
    return b.op("RootMeanSquare", x, domain=DOMAIN, axes=list(axes), epsilon=epsilon)


@register
class RootMeanSquare(Operator):
    """sqrt(mean(x * x) + epsilon) over `axes`, which are kept with length 1. `x` is float32 or float64."""

    domain = DOMAIN
    axes: tuple[int, ...]
    epsilon: float

    def infer(self, x: TensorType) -> TensorType:
        if x.shape is None:
            return x.plain()
        axes = normalize_axes(self.axes, x.rank)
        return x.with_shape(1 if axis in axes else dim for axis, dim in enumerate(x.shape))

    def lower(self, x: TensorType) -> Statistic:
        return Statistic(tuple(normalize_axes(self.axes, x.rank)), "root mean square", self.epsilon)

    def decompose(self, b: Builder, x: Value) -> Value:
        """The norm of x / sqrt(count). It is computed at half its size, since rounding might take it out of range."""
        half = Reducer.over(b, self.axes).reduce("ReduceL2", x * (0.5 / b.Sqrt(count_along(b, x, self.axes))))
        half = p_norm(b, [half, b.like(math.sqrt(self.epsilon) / 2, x)], 2, Reducer.over(b, ()))
        result = b.Where(half < math.inf, b.Min(half * 2, float(np.finfo(x.dtype).max)), half)
        return b.cast(result, x.dtype)

    def operations(self, inputs: Sequence[TensorType], outputs: Sequence[TensorType]) -> Dim:
        return 2 * inputs[0].size + 3 * outputs[0].size
