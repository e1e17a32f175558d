"""Operators whose elements decide how large the output is."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from sardonyx.ir import dtypes
from sardonyx.ir.builder import Builder, Value
from sardonyx.ir.dims import Dim
from sardonyx.ir.dtypes import INT64, Array
from sardonyx.ir.routines.selections import DistinctItems, TruePositions
from sardonyx.ir.types import TensorType, Unknown, normalize_axis
from sardonyx.ops.checks import check_least_rank, check_rank
from sardonyx.ops.operator import Backward, Operator
from sardonyx.ops.registry import register
from sardonyx.ops.tensor.parameters import checked_indices, replaced, zero
from sardonyx.ops.tensor.routing import route_back


class Selection(Operator):
    """An operator that is compiled even though the size of its result depends on data."""

    def operations(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> Dim:
        raise Unknown("work that depends on data")


@register
class NonZero(Selection):
    def reference(self, data: Array) -> Array:
        return np.argwhere(data != zero(data.dtype)).T.astype(INT64, copy=False)

    def infer(self, data: TensorType) -> TensorType:
        if data.constant is not None:
            return TensorType(INT64, self.reference(data.constant).shape)
        return TensorType(INT64, (self.unknown() if data.shape is None else data.rank, self.unknown()))

    def lower(self, data: TensorType) -> TruePositions:
        return TruePositions()

    def gradient(self, b: Builder, back: Backward, data: Value) -> None:
        return None


class _AlongAxis(Selection):
    """Keeps some slices along an axis or, without one, some elements of the flattened input."""

    axis: int | None

    def source(self, data: Array) -> tuple[Array, int]:
        """The array to select from, and its axis."""
        return (data.reshape(-1), 0) if self.axis is None else (data, normalize_axis(self.axis, data.ndim))

    def selected(self, data: TensorType, count: Dim) -> TensorType:
        if self.axis is None:
            return data.with_shape((count,))
        if data.shape is None:
            return data.plain()
        return data.with_shape(replaced(data.shape, normalize_axis(self.axis, data.rank), count))


@register
class Compress(_AlongAxis):
    moves = slice(1)

    def reference(self, data: Array, condition: Array) -> Array:
        check_rank(condition.shape, 1, "the condition")
        data, axis = self.source(data)
        return data.take(checked_indices(np.flatnonzero(condition), data.shape[axis], axis), axis)

    def infer(self, data: TensorType, condition: TensorType) -> TensorType:
        check_rank(condition.shape, 1, "the condition")
        check_least_rank(data.shape, 1, "the input")
        known = condition.constant
        return self.selected(data, self.unknown() if known is None else int(np.count_nonzero(known)))

    def decompose(self, b: Builder, data: Value, condition: Value) -> Value:
        positions = b.Squeeze(b.NonZero(condition), [0])
        is_flat = data.tensor.shape is not None and data.rank == 1
        return b.Gather(b.Reshape(data, [-1]) if self.axis is None and not is_flat else data, positions, axis=self.axis)

    def gradient(self, b: Builder, back: Backward, data: Value, condition: Value) -> Value:
        return route_back(b, back.grad, data, lambda numbers: b.Compress(numbers, condition, axis=self.axis))


@register
class Unique(_AlongAxis):
    sorted: int

    def reference(self, data: Array) -> tuple[Array, ...]:
        data, axis = self.source(data)
        keys = dtypes.widen(data)
        if data.ndim > 1:
            # NumPy cannot compare slices of every type, but the ranks of their elements sort in the same way.
            ranks = np.unique(np.moveaxis(keys, axis, 0).reshape(-1), return_inverse=True)[1]
            keys = ranks.reshape(data.shape[axis], math.prod(data.shape[:axis] + data.shape[axis + 1 :]))
        _, first, inverse, counts = np.unique(
            keys, return_index=True, return_inverse=True, return_counts=True, axis=0 if keys.ndim > 1 else None
        )
        if not self.sorted:
            order = np.argsort(first)
            first, inverse, counts = first[order], np.argsort(order)[inverse], counts[order]
        return data.take(first, axis), *(each.reshape(-1).astype(INT64) for each in (first, inverse, counts))

    def infer(self, data: TensorType) -> tuple[TensorType, ...]:
        count = self.unknown() if data.constant is None else len(self.reference(data.constant)[1])
        values, per_value = self.selected(data, count), TensorType(INT64, (count,))
        total = self.unknown() if data.shape is None else data.size if self.axis is None else data.shape[self.axis]
        return values, per_value, TensorType(INT64, (total,)), per_value

    def lower(self, data: TensorType) -> DistinctItems:
        return DistinctItems(self.axis, bool(self.sorted))

    def gradient(self, b: Builder, back: Backward, data: Value) -> Value:
        _, first = b.multi("Unique", data, outputs=2, **self.attributes)

        def move(numbers: Value) -> Value:
            return b.Gather(b.Reshape(numbers, [-1]) if self.axis is None else numbers, first, axis=self.axis)

        return route_back(b, back.grad, data, move)
