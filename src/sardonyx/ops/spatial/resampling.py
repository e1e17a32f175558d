"""Resampling one axis, as Gathers and a weighted sum.

The tables of indices and weights are graphs on the sizes alone, so where those are static they fold to constants.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from sardonyx.ir.builder import Builder, Value
from sardonyx.ir.dtypes import FLOAT64, INT64, STRING
from sardonyx.ops.building import along, count_up, total
from sardonyx.ops.spatial.interpolation import Tap, clamp, cubic_far, cubic_near, cubic_taps, is_within, linear_taps

ROUNDINGS = "round_prefer_floor", "round_prefer_ceil", "floor", "ceil"
_CENTERED = "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel"
TRANSFORMATIONS = *_CENTERED, "align_corners", "asymmetric", "tf_half_pixel_for_nn", "tf_crop_and_resize"

#: A position this close to the middle between two elements counts as a tie, since a scale such as 6/5 is inexact.
_TIE = 1e-6


@dataclass(frozen=True)
class ResizedAxis:
    """An axis that goes from `size` to `count` elements. All values are scalars; `start` and `end` bound a crop."""

    axis: int
    size: Value
    count: Value
    scale: Value
    start: Value
    end: Value
    #: Whether the axis is unchanged, if that is known only at run time. Such an axis is copied exactly.
    stays: Value | None


@dataclass(frozen=True)
class Resampler:
    mode: str
    transformation: str
    rounding: str
    cubic_coefficient: float
    antialias: bool
    exclude_outside: bool
    extrapolation: float

    def resample(self, b: Builder, x: Value, changes: Sequence[ResizedAxis]) -> Value:
        repeats = {each.axis: count for each in changes if (count := self._repeats(each))}
        # The innermost axis is the slowest to gather along, so it is resized when the image is smallest: after the axes
        # that shrink, and before those that grow.
        shrinking = {each.axis for each in changes if each.scale.constant is not None and each.scale.constant < 1}
        for resized in sorted(changes, key=lambda each: (0, each.axis) if each.axis in shrinking else (1, -each.axis)):
            x = x if resized.axis in repeats else self._along_one_axis(b, x, resized)
        return _repeated(b, x, repeats) if repeats else x

    def _along_one_axis(self, b: Builder, x: Value, resized: ResizedAxis) -> Value:
        if self.mode == "nearest":
            return self._nearest(b, x, resized)
        source, scale = self._source(b, resized), resized.scale.constant
        if self.antialias and (scale is None or scale < 1):
            return self._filtered(b, x, resized, source)
        taps = linear_taps(b, source) if self.mode == "linear" else cubic_taps(b, source, self.cubic_coefficient)
        taps = [_copying(b, resized, tap, 1 / len(taps)) for tap in taps]
        weights = [self._masked(b, tap.index, tap.weight, resized) for tap in taps]
        if self.exclude_outside:
            weight_sum = _nonzero(b, total(weights))
            weights = [weight / weight_sum for weight in weights]
        return total(
            b.Gather(x, clamp(b, tap.index, resized.size), axis=resized.axis)
            * along(b, weight, x.rank - 1 - resized.axis)
            for tap, weight in zip(taps, weights, strict=True)
        )

    def extrapolate(self, b: Builder, y: Value, changes: Sequence[ResizedAxis]) -> Value:
        """`y`, with the extrapolation value wherever a crop has left the image."""
        if self.transformation == "tf_crop_and_resize":
            fill = b.like("" if y.dtype == STRING else self.extrapolation, y)
            for resized in changes:
                source = self._source(b, resized)
                is_outside = b.Or(source < 0, source > b.cast(resized.size - 1, source.dtype))
                y = b.Where(along(b, is_outside, y.rank - 1 - resized.axis), fill, y)
        return y

    def _source(self, b: Builder, resized: ResizedAxis) -> Value:
        """Where each element of the result lies on the input's axis."""
        target = count_up(b, resized.count, dtype=resized.scale.dtype)
        source = self._transformed(b, resized, target)
        return source if resized.stays is None else b.Where(resized.stays, target, source)

    def _transformed(self, b: Builder, resized: ResizedAxis, target: Value) -> Value:
        scale, start, end = resized.scale, resized.start, resized.end
        size, count = b.cast(resized.size, scale.dtype), b.cast(resized.count, scale.dtype)
        match self.transformation:
            case "asymmetric":
                return target / scale
            case "tf_half_pixel_for_nn":
                return (target + 0.5) / scale
            case "align_corners":
                return target * (size - 1) / b.Max(count - 1, 1.0)
            case "tf_crop_and_resize":
                spread = start * (size - 1) + target * (end - start) * (size - 1) / b.Max(count - 1, 1.0)
                return b.Where(count > 1, spread, 0.5 * (start + end) * (size - 1))
            case "half_pixel_symmetric":
                # The offset often cancels the half pixel, and in float32 the sum could fall just short of an element.
                offset, wide_scale = b.cast(size / 2 * (1 - count / (scale * size)), FLOAT64), b.cast(scale, FLOAT64)
                return b.cast(offset + (b.cast(target, FLOAT64) + 0.5) / wide_scale - 0.5, scale.dtype)
            case "pytorch_half_pixel":
                return b.Where(count > 1, (target + 0.5) / scale - 0.5, 0.0)
        return (target + 0.5) / scale - 0.5

    def _nearest(self, b: Builder, x: Value, resized: ResizedAxis) -> Value:
        source = self._source(b, resized)
        if self.rounding.startswith("round"):
            threshold = 0.5 + _TIE if self.rounding == "round_prefer_floor" else 0.5 - _TIE
            floor = b.Floor(source)
            index = b.Where(source - floor > threshold, floor + 1, floor)
        else:
            index = b.Floor(source) if self.rounding == "floor" else b.Ceil(source)
        return b.Gather(x, clamp(b, b.cast(index, INT64), resized.size), axis=resized.axis)

    def _repeats(self, resized: ResizedAxis) -> int | None:
        """The scale, if it is whole and just repeats each element, which needs no table and sums in its gradient."""
        if self.rounding == "floor":
            is_even = self.transformation in ("asymmetric", "tf_half_pixel_for_nn")
        else:
            is_even = self.rounding != "ceil" and self.transformation in _CENTERED
        scale = resized.scale.constant
        return int(scale) if self.mode == "nearest" and is_even and scale is not None and scale % 1 == 0 else None

    def _filtered(self, b: Builder, x: Value, resized: ResizedAxis, source: Value) -> Value:
        """Against aliasing the kernel widens as the axis shrinks, so the taps get an axis of their own."""
        shrink, support = b.Min(resized.scale, 1.0), 1 if self.mode == "linear" else 2
        radius = b.cast(b.Ceil(support / _nonzero(b, shrink)), INT64)
        index = b.cast(b.Floor(source), INT64) + along(b, b.Range(1 - radius, radius + 1, 1), 1)
        distance = b.Min(b.Abs(b.cast(index, source.dtype) - source) * shrink, float(support))
        if self.mode == "linear":
            weights = 1 - distance
        else:
            a = self.cubic_coefficient
            weights = b.Where(distance < 1, cubic_near(distance, a), cubic_far(distance, a))
        tap = _copying(b, resized, Tap(index, weights), 1.0)
        weights = self._masked(b, tap.index, tap.weight, resized)
        weights /= _nonzero(b, b.ReduceSum(weights, [0]))
        taps = b.Gather(x, clamp(b, tap.index, resized.size), axis=resized.axis)
        return b.ReduceSum(taps * along(b, weights, x.rank - 1 - resized.axis), [resized.axis], keepdims=0)

    def _masked(self, b: Builder, index: Value, weight: Value, resized: ResizedAxis) -> Value:
        return b.Where(is_within(index, resized.size), weight, 0.0) if self.exclude_outside else weight


def _repeated(b: Builder, x: Value, repeats: Mapping[int, int]) -> Value:
    """`x`, with each element repeated so many times along some axes, in a single copy."""
    added = {axis + 1 + earlier: repeats[axis] for earlier, axis in enumerate(sorted(repeats))}
    spread = b.Expand(b.Unsqueeze(x, [*added]), [added.get(axis, 1) for axis in range(x.rank + len(added))])
    return b.Reshape(spread, [b.size(x, axis) * repeats.get(axis, 1) for axis in range(x.rank)], allowzero=1)


def _copying(b: Builder, resized: ResizedAxis, tap: Tap, share: float) -> Tap:
    """On an axis that stays, all taps read the element itself: a weight of zero would not hide a neighbour's NaN."""
    if resized.stays is None:
        return tap
    own = count_up(b, resized.count)
    return Tap(b.Where(resized.stays, own, tap.index), b.Where(resized.stays, share, tap.weight))


def _nonzero(b: Builder, divisor: Value) -> Value:
    return b.Where(b.Equal(divisor, 0.0), 1.0, divisor)
