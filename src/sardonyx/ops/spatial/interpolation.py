"""Reading an image between its pixels, as a graph: which pixels to take, and with what weights."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from sardonyx.graph import dtypes
from sardonyx.graph.builder import Builder, Value
from sardonyx.graph.dtypes import FLOAT32, FLOAT64, INT64, DType


class Tap(NamedTuple):
    """Along one axis: the pixels to read, and their weights. No weight means one."""

    index: Value
    weight: Value | None = None


def linear_taps(b: Builder, position: Value) -> list[Tap]:
    # Weights are polynomials in the fraction, not functions of |distance|, so that they have a slope on a pixel.
    floor = b.Floor(position)
    index, fraction = b.cast(floor, INT64), position - floor
    return [Tap(index, 1 - fraction), Tap(index + 1, fraction)]


def cubic_taps(b: Builder, position: Value, a: float) -> list[Tap]:
    floor = b.Floor(position)
    index, fraction = b.cast(floor, INT64), position - floor
    return [
        Tap(index - 1, cubic_far(fraction + 1, a)),
        Tap(index, cubic_near(fraction, a)),
        Tap(index + 1, cubic_near(1 - fraction, a)),
        Tap(index + 2, cubic_far(2 - fraction, a)),
    ]


def cubic_near(distance: Value, a: float) -> Value:
    """Keys' cubic kernel, for distances up to 1."""
    return ((a + 2) * distance - (a + 3)) * distance * distance + 1


def cubic_far(distance: Value, a: float) -> Value:
    """Keys' cubic kernel, for distances from 1 to 2."""
    return a * (distance - 1) * (distance - 2) * (distance - 2)


def weighted_pixels(b: Builder, image: Value, batch: Value, axes: Sequence[Sequence[Tap]]) -> Iterator[Value]:
    """One term for each choice of a tap on every axis; their sum interpolates. Outside the image is zero.

    `batch` and the taps broadcast to one shape, and each term has that shape with the channels last.
    """
    sizes = [length(b, image, axis) for axis in range(2, image.rank)]
    count = functools.reduce(operator.mul, sizes, b.size(image, 0))
    pixels = b.Reshape(b.Transpose(image, perm=[0, *range(2, image.rank), 1]), [count, b.size(image, 1)], allowzero=1)
    # Reading outside finds an extra row of zeros. A weight of zero would not do: it makes NaN of an infinity.
    pixels = b.Pad(pixels, [0, 0, 1, 0])
    checked = [[(tap, is_within(tap.index, size)) for tap in taps] for taps, size in zip(axes, sizes, strict=True)]
    for corner in itertools.product(*checked):
        row = batch
        for (tap, _), size in zip(corner, sizes, strict=True):
            row = row * size + tap.index
        is_inside = functools.reduce(operator.and_, (is_inside for _, is_inside in corner))
        term = b.Gather(pixels, b.Where(is_inside, row, count))
        weights = [tap.weight for tap, _ in corner if tap.weight is not None]
        yield term * b.Unsqueeze(functools.reduce(operator.mul, weights), [-1]) if weights else term


def total(terms: Iterable[Value]) -> Value:
    return functools.reduce(operator.add, terms)


def is_within(index: Value, size: Value) -> Value:
    return (index >= 0) & (index < size)


def clamp(b: Builder, value: Value, size: Value) -> Value:
    """`value`, moved into an axis of this size."""
    return b.Min(b.Max(value, b.like(0, value)), size - 1)


def length(b: Builder, value: Value, axis: int) -> Value:
    """The length of an axis, as a scalar."""
    return b.Squeeze(b.size(value, axis), [0])


def along(b: Builder, vector: Value, trailing: int) -> Value:
    """`vector`, shaped to broadcast along the axis that has so many others after it."""
    return b.Unsqueeze(vector, range(-trailing, 0)) if trailing else vector


def positions(b: Builder, count: Value, trailing: int = 0, dtype: DType = INT64) -> Value:
    """0, 1, ... below the scalar `count`; see `along`."""
    return along(b, b.cast(b.Range(0, count, 1), dtype), trailing)


def fractional(dtype: DType) -> DType:
    """The floating-point type in which elements of `dtype` are interpolated."""
    if dtypes.is_float(dtype):
        return dtypes.working(dtype)
    return FLOAT32 if dtype.itemsize <= 2 else FLOAT64
