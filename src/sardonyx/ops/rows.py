"""Pieces for decompositions and gradients that count, reduce or broadcast along an axis."""

from __future__ import annotations

from collections.abc import Sequence

from sardonyx.graph import dims, dtypes
from sardonyx.graph.builder import Builder, Value
from sardonyx.graph.types import normalize_axis


def widened(b: Builder, x: Value) -> Value:
    """`x` in its working type."""
    return b.cast(x, dtypes.working(x.dtype))


def count_along(b: Builder, x: Value, axes: Sequence[int]) -> Value:
    """How many elements a reduction over `axes` combines, as a scalar of the type of `x`."""
    if x.tensor.shape is not None and isinstance(count := dims.product(x.dims[axis] for axis in axes), int):
        return b.like(count, x)
    return b.cast(b.ReduceProd(b.Gather(b.shape(x), axes), keepdims=0), x.dtype)


def sum_along(b: Builder, x: Value, axes: Sequence[int]) -> Value:
    """The sum over `axes`, which are kept with length 1."""
    return b.ReduceSum(x, axes) if axes else x


def mean_along(b: Builder, x: Value, axes: Sequence[int]) -> Value:
    return sum_along(b, x, axes) / count_along(b, x, axes)


def moments(b: Builder, x: Value, axes: Sequence[int]) -> tuple[Value, Value, Value]:
    """The mean, the deviations from it, and the variance. Two passes keep a large mean from swamping the rest."""
    mean = mean_along(b, x, axes)
    deviation = x - mean
    return mean, deviation, mean_along(b, deviation * deviation, axes)


def laid_along(b: Builder, vector: Value, axis: int, rank: int) -> Value:
    """`vector`, shaped to broadcast along one of `rank` axes, which is counted from the front."""
    return b.Unsqueeze(vector, range(1, rank - axis)) if axis < rank - 1 else vector


def indices_along(b: Builder, x: Value, axis: int) -> Value:
    """The vector 0, 1, 2... for one axis of `x`, whose rank need not be known."""
    length = None if x.tensor.shape is None else x.dims[axis]
    return b.Range(0, length if isinstance(length, int) else b.Gather(b.shape(x), axis), 1)


def positions(b: Builder, x: Value, axis: int) -> Value:
    """0, 1, 2... along one axis of `x`, shaped to broadcast against it."""
    axis = normalize_axis(axis, x.rank)
    return laid_along(b, indices_along(b, x, axis), axis, x.rank)
