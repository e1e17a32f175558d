"""Helpers for the gradients of operators that only copy elements, which send each gradient back to its source."""

from __future__ import annotations

from collections.abc import Callable

from sardonyx.ir.builder import Builder, Value
from sardonyx.ir.dtypes import INT64


def shaped_like(b: Builder, value: Value, model: Value) -> Value:
    return b.Reshape(value, b.shape(model), allowzero=1)


def add_rows(b: Builder, target: Value, indices: Value, rows: Value) -> Value:
    """`target` with each of `rows` added at its index along the first axis."""
    return b.ScatterND(target, b.Unsqueeze(b.cast(indices, INT64), [-1]), rows, reduction="add")


def embed(b: Builder, part: Value, whole: Value, axis: int, start: Value) -> Value:
    """`part`, with zeros around it along `axis`, so that it begins at `start` and is as long as `whole`."""
    after = b.size(whole, axis) - start - b.size(part, axis)
    return b.Pad(part, [start, after], None, [axis])


def route_back(b: Builder, grad: Value, data: Value, move: Callable[[Value], Value]) -> Value:
    """The gradient of any `move` that only copies elements, found by applying it to their flat indices."""
    numbers = b.Range(0, b.Size(data), 1)
    sources = move(shaped_like(b, numbers, data))
    return shaped_like(b, add_rows(b, b.Expand(b.like(0, grad), b.shape(numbers)), sources, grad), data)
