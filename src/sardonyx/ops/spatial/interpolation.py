"""Reading an image between its pixels, as a graph: which pixels to take, and with what weights."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from sardonyx.ir import dtypes
from sardonyx.ir.builder import Builder, Value
from sardonyx.ir.dtypes import FLOAT32, FLOAT64, INT64, DType
from sardonyx.ops.building import along, length


@dataclass(frozen=True)
class Tap:
    """Along one axis: the pixels to read, and their weights."""

    index: Value
    weight: Value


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


class Pixels:
    """An image to read by coordinates. Outside it, every pixel is zero."""

    def __init__(self, b: Builder, image: Value) -> None:
        self._b = b
        self._sizes = [length(b, image, axis) for axis in range(2, image.rank)]
        self._count = functools.reduce(operator.mul, self._sizes, b.size(image, 0))
        channels_last = b.Transpose(image, perm=[0, *range(2, image.rank), 1])
        # Reading outside finds an extra row of zeros. A weight of zero would not do: it makes NaN of an infinity.
        # The row is added to the flattened image, so that each pixel's channels also lie side by side in memory.
        flat = b.Pad(b.Reshape(channels_last, [-1]), [0, channels := b.size(image, 1)])
        self._rows = b.Reshape(flat, [self._count + 1, channels], allowzero=1)

    def at(self, batch: Value, indices: Sequence[Value]) -> Value:
        """The coordinates broadcast to one shape. The result has that shape, and then the channels."""
        row = batch
        for index, size in zip(indices, self._sizes, strict=True):
            row = row * size + index
        is_inside = functools.reduce(operator.and_, map(is_within, indices, self._sizes))
        return self._b.Gather(self._rows, self._b.Where(is_inside, row, self._count))

    def weighted(self, batch: Value, axes: Sequence[Sequence[Tap]]) -> Iterator[Value]:
        """One term for each choice of a tap on every axis; their sum interpolates."""
        for corner in itertools.product(*axes):
            weight = functools.reduce(operator.mul, (tap.weight for tap in corner))
            yield self.at(batch, [tap.index for tap in corner]) * along(self._b, weight, 1)


def is_within(index: Value, size: Value) -> Value:
    return (index >= 0) & (index < size)


def clamp(b: Builder, value: Value, size: Value) -> Value:
    """`value`, moved into an axis of this size."""
    return b.Min(b.Max(value, b.like(0, value)), size - 1)


def fractional(dtype: DType) -> DType:
    """The floating-point type in which elements of `dtype` are interpolated."""
    if dtypes.is_float(dtype):
        return dtypes.working(dtype)
    return FLOAT32 if dtype.itemsize <= 2 else FLOAT64
