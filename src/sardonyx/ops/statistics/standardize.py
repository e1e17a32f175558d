"""Standardization, the core of the layer, RMS, instance, group and batch normalizations."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from sardonyx.ir import dtypes
from sardonyx.ir.builder import Builder, Value
from sardonyx.ir.dtypes import FLOAT16, FLOAT64, Array
from sardonyx.ir.types import TensorType, normalize_axes
from sardonyx.ops.building import count_along, mean_along
from sardonyx.ops.operator import Backward, Operator
from sardonyx.ops.registry import register
from sardonyx.ops.statistics import arrays
from sardonyx.ops.statistics.graphs import DOMAIN, Reducer, rescaling, wide_square, wide_type
from sardonyx.ops.statistics.root_mean_square import root_mean_square

#: With at least this epsilon, the inverse deviation fits float32, and subnormal differences are negligible.
_LEAST_EPSILON = 1e-30


class Standardized(NamedTuple):
    """`y` is `(x - mean) * inverse`. All have the working type of `x`."""

    y: Value
    mean: Value
    inverse: Value


def standardize(b: Builder, x: Value, axes: Sequence[int], epsilon: float, *, centers: bool = True) -> Standardized:
    """`arrays.standardize` as a node."""
    attributes = {"axes": list(axes), "epsilon": epsilon, "centers": centers}
    return Standardized(*b.multi("Standardize", x, outputs=3, domain=DOMAIN, **attributes))


def standardize_with_variance(
    b: Builder, x: Value, axes: Sequence[int], epsilon: float, *, epsilon_outside: bool = False
) -> tuple[Standardized, Value]:
    """As `standardize`, and the variance in float64."""
    attributes = {"axes": list(axes), "epsilon": epsilon, "epsilon_outside": epsilon_outside}
    *results, variance = b.multi("Standardize", x, outputs=4, domain=DOMAIN, **attributes)
    return Standardized(*results), variance


def input_gradient(
    b: Builder, result: Standardized, grads: Sequence[Value | None], axes: Sequence[int], *, centers: bool = True
) -> Value:
    """The gradient of `x`, from those of `y`, which must be given, and of the statistics.

    It is written in terms of `y`, so no step holds a square of `x`.
    """
    y, _, inverse = result
    grad, of_mean, of_inverse, of_variance = (
        None if each is None else b.cast(each, y.dtype) for each in (*grads, None, None, None)[:4]
    )
    assert grad is not None
    slope = mean_along(b, grad * y, axes)
    if of_inverse is not None:
        slope += of_inverse * inverse / count_along(b, y, axes)
    if of_variance is not None:
        slope -= of_variance / inverse * 2 / (inverse * count_along(b, y, axes))
    if centers:
        offset = mean_along(b, grad, axes)
        grad -= offset if of_mean is None else offset - of_mean / (inverse * count_along(b, y, axes))
    return (grad - y * slope) * inverse


@register
class Standardize(Operator):
    """See `arrays.standardize`. It is an operator so that it has a gradient rule: that of its parts overflows.

    The fourth output, the variance, is for a node that `centers`. One with `epsilon_outside` must have it.
    """

    domain = DOMAIN
    axes: tuple[int, ...]
    epsilon: float
    centers: int = 1
    #: If this is set, only the first output is differentiated.
    epsilon_outside: int = 0

    def reference(self, x: Array) -> arrays.StandardizedArrays:
        options = {"centers": bool(self.centers), "epsilon_outside": bool(self.epsilon_outside)}
        return arrays.standardize(dtypes.widen(x), normalize_axes(self.axes, x.ndim), self.epsilon, **options)

    def infer(self, x: TensorType) -> tuple[TensorType, ...]:
        y = statistic = x.with_dtype(None if x.dtype is None else dtypes.working(x.dtype))
        if x.shape is not None:
            axes = normalize_axes(self.axes, x.rank)
            statistic = y.with_shape(1 if axis in axes else dim for axis, dim in enumerate(x.shape))
        return y, statistic, statistic, statistic.with_dtype(FLOAT64)

    def decompose(self, b: Builder, x: Value) -> tuple[Value, ...]:
        working = dtypes.working(x.dtype)
        if x.dtype == FLOAT64 and (self.wants(3) or self.epsilon < _LEAST_EPSILON):
            results = self._rescaled(b, x)
        elif x.dtype == FLOAT16 or self.epsilon < _LEAST_EPSILON:
            results = self._direct(b, b.cast(x, wide_type(x.dtype)))
        else:
            results = self._from_statistics(b, b.cast(x, working))
        return tuple(map(b.cast, results, (working, working, working, FLOAT64)[: len(self.node.outputs)]))

    def gradient(self, b: Builder, back: Backward, x: Value) -> Value:
        result = Standardized._make(back.outputs[:3])
        if not self.epsilon_outside:
            return input_gradient(b, result, [back.grad, *back.grads[1:]], self.axes, centers=bool(self.centers))
        # The root's slope is 1 / (2 * deviation), without epsilon. Where there is no deviation, y is 0.
        variance = back.outputs[3]
        assert variance is not None
        deviation = b.Sqrt(b.Where(variance > 0, variance, 1.0))
        slope = mean_along(b, back.grad * result.y, self.axes)
        slope = b.cast(b.cast(slope, FLOAT64) * (1 + self.epsilon / deviation), slope.dtype)
        return (back.grad - mean_along(b, back.grad, self.axes) - result.y * slope) * result.inverse

    def _direct(self, b: Builder, x: Value) -> tuple[Value, ...]:
        """For data whose squares fit its type."""
        mean, deviation, variance = self._moments(b, x)
        inverse = self._inverse(b, variance)
        return deviation * inverse, mean, inverse, variance

    def _from_statistics(self, b: Builder, x: Value) -> tuple[Value, ...]:
        """The usual way. A mean and a root mean square stay in range by themselves, so nothing needs a wider type."""
        if not self.centers:
            inverse = b.Reciprocal(root_mean_square(b, x, self.axes, self.epsilon))
            return x * inverse, b.full_like(inverse, 0), inverse
        mean = Reducer.over(b, self.axes).reduce("ReduceMean", x)
        halved = b.op("HalvedDeviation", x, mean * 0.5, domain=DOMAIN)
        if not self.wants(3):
            doubled_inverse = b.Reciprocal(root_mean_square(b, halved, self.axes, self.epsilon / 4))
            return halved * doubled_inverse, mean, doubled_inverse * 0.5
        variance = wide_square(b, root_mean_square(b, halved, self.axes, 0), FLOAT64) * 4
        inverse = self._inverse(b, variance)
        return halved * b.cast(inverse * 2, x.dtype), mean, inverse, variance

    def _rescaled(self, b: Builder, x: Value) -> tuple[Value, ...]:
        """For float64. Tiny data is scaled up only without an epsilon, beside which its variance is negligible."""
        largest = Reducer.over(b, self.axes).reduce("ReduceMax", b.Abs(x))
        scale = rescaling(b, largest, FLOAT64, scales_up=not self.epsilon)
        mean, deviation, variance = self._moments(b, x * scale)
        unit = b.Where(b.Equal(variance, 0.0), 1.0, scale)  # Only epsilon is left there, and it must not underflow.
        inverse = self._inverse(b, variance, unit)
        return deviation * inverse, mean / scale, inverse * unit, variance / unit / unit

    def _moments(self, b: Builder, x: Value) -> tuple[Value, Value, Value]:
        """The mean, the deviations from it, and the variance. Two passes keep a large mean from swamping the rest."""
        if not self.centers:
            variance = mean_along(b, x * x, self.axes)
            return b.full_like(variance, 0), x, variance
        mean = mean_along(b, x, self.axes)
        deviation = x - mean
        return mean, deviation, mean_along(b, deviation * deviation, self.axes)

    def _inverse(self, b: Builder, variance: Value, scale: Value | None = None) -> Value:
        """The inverse deviation of data that was multiplied by `scale`."""
        epsilon = b.like(self.epsilon, variance)
        if scale is not None:
            epsilon = epsilon * scale if self.epsilon_outside else epsilon * scale * scale
        return b.Reciprocal(b.Sqrt(variance) + epsilon if self.epsilon_outside else b.Sqrt(variance + epsilon))
