"""Small pieces of graph that many decompositions and gradients are written with."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from sardonyx.ir import dims, dtypes
from sardonyx.ir.builder import Builder, Value
from sardonyx.ir.dtypes import INT64, DType
from sardonyx.ir.types import Unknown, normalize_axis
from sardonyx.ops.checks import checked


def reshape(b: Builder, x: Value, *shape: int | Value) -> Value:
    """A Reshape in which 0 is a size, so that it also works for empty tensors."""
    return b.Reshape(x, shape, allowzero=1)


def total(terms: Iterable[Value]) -> Value:
    return functools.reduce(operator.add, terms)


def length(b: Builder, value: Value, axis: int) -> Value:
    """The length of an axis, as a scalar."""
    return b.Squeeze(b.size(value, axis), [0])


def along(b: Builder, vector: Value, trailing: int) -> Value:
    """`vector`, with `trailing` axes of length 1 appended, so that it broadcasts along an earlier axis."""
    return b.Unsqueeze(vector, range(-trailing, 0)) if trailing > 0 else vector


def count_up(b: Builder, count: Value, trailing: int = 0, dtype: DType = INT64) -> Value:
    """The vector 0, 1, ..., `count` - 1, with `trailing` axes of length 1 appended."""
    return along(b, b.cast(b.Range(0, count, 1), dtype), trailing)


def widened(b: Builder, x: Value) -> Value:
    """`x` as float32 if it is a narrower float, and otherwise unchanged."""
    return b.cast(x, dtypes.working(x.dtype))


def count_along(b: Builder, x: Value, axes: Sequence[int], dtype: DType | None = None) -> Value:
    """How many elements a reduction over `axes` combines, as a scalar of `dtype` or else of the type of `x`."""
    dtype = x.dtype if dtype is None else dtype
    if x.tensor.shape is not None and isinstance(count := dims.product(x.dims[axis] for axis in axes), int):
        return b.constant(np.asarray(count).astype(dtype))
    return b.cast(b.ReduceProd(b.Gather(b.shape(x), axes), keepdims=0), dtype)


def sum_along(b: Builder, x: Value, axes: Sequence[int]) -> Value:
    """The sum over `axes`, which are kept with length 1."""
    return b.ReduceSum(x, axes) if axes else x


def mean_along(b: Builder, x: Value, axes: Sequence[int]) -> Value:
    return sum_along(b, x, axes) / count_along(b, x, axes)


def indices_along(b: Builder, x: Value, axis: int) -> Value:
    """The vector 0, 1, 2... for one axis of `x`, whose rank need not be known."""
    known = None if x.tensor.shape is None else x.dims[axis]
    return b.Range(0, known if isinstance(known, int) else b.Gather(b.shape(x), axis), 1)


def positions(b: Builder, x: Value, axis: int) -> Value:
    """0, 1, 2... along one axis of `x`, shaped to broadcast against it."""
    axis = normalize_axis(axis, x.rank)
    return along(b, indices_along(b, x, axis), x.rank - 1 - axis)


def on_fed_axis(b: Builder, axis: Value, rank: int, choices: int, build: Callable[[int], Value]) -> Value:
    """`build(axis)`, for an axis that only the run knows, which is one of the first `choices` of `rank`.

    Every choice is computed, and one is taken, so all must give one shape.
    """
    if axis.constant is not None or not choices:
        raise Unknown("an axis that leaves no choice")
    axis = b.Reshape(b.cast(axis, INT64), [])
    axis = b.Where(axis < 0, axis + rank, axis)
    axis = checked(b, axis, (axis >= 0) & (axis < choices), "the axis must be in range")
    # With a single choice, the Where only keeps the check alive.
    result = build(0)
    for choice in range(choices > 1, choices):
        result = b.Where(b.Equal(axis, choice), build(choice) if choice else result, result)
    return result
