"""Small pieces of graph that many decompositions are written with."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable

from sardonyx.graph.builder import Builder, Value
from sardonyx.graph.dtypes import INT64, DType


def reshape(b: Builder, x: Value, *shape: int | Value) -> Value:
    """A Reshape that also holds for empty tensors."""
    return b.Reshape(x, shape, allowzero=1)


def total(terms: Iterable[Value]) -> Value:
    return functools.reduce(operator.add, terms)


def length(b: Builder, value: Value, axis: int) -> Value:
    """The length of an axis, as a scalar."""
    return b.Squeeze(b.size(value, axis), [0])


def along(b: Builder, vector: Value, trailing: int) -> Value:
    """`vector`, shaped to broadcast along the axis that has so many others after it."""
    return b.Unsqueeze(vector, range(-trailing, 0)) if trailing else vector


def count_up(b: Builder, count: Value, trailing: int = 0, dtype: DType = INT64) -> Value:
    """0, 1, ... below the scalar `count`; see `along`."""
    return along(b, b.cast(b.Range(0, count, 1), dtype), trailing)
