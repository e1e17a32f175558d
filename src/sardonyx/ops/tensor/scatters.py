"""Operators that write elements at given indices."""

from __future__ import annotations

import contextlib
import sys

import numpy as np

from sardonyx.errors import ModelError, ShapeError
from sardonyx.ir import dims, dtypes, primitives
from sardonyx.ir.builder import Builder, Value
from sardonyx.ir.dims import Shape
from sardonyx.ir.dtypes import FLOAT64, INT64, Array
from sardonyx.ir.types import TensorType, Unknown
from sardonyx.ops.operator import Backward, Operator
from sardonyx.ops.registry import register
from sardonyx.ops.tensor.addressing import Addressing, AlongAxis, ByTuples

#: The values are also the names of NumPy's functions.
_COMBINATIONS: dict[str, primitives.Combine] = {"add": "add", "mul": "multiply", "max": "maximum", "min": "minimum"}


class _AddressedScatter(Operator):
    reduction: str = "none"

    @property
    def addressing(self) -> Addressing:
        raise NotImplementedError

    def gather(self, b: Builder, data: Value, indices: Value) -> Value:
        """The elements of `data` at the places that this node writes to."""
        raise NotImplementedError

    def validate(self) -> None:
        self.choice("reduction", ("none", *_COMBINATIONS, "mean"))

    def check_shapes(self, data: Shape, indices: Shape, updates: Shape) -> None:
        expected = self.addressing.selection(data, indices)
        if len(updates) != len(expected) or False in map(dims.equal, updates, expected):
            raise ShapeError(f"updates must have shape {list(expected)}, but have {list(updates)}")

    def reference(self, data: Array, indices: Array, updates: Array) -> Array:
        self.check_shapes(data.shape, indices.shape, updates.shape)
        table, rows = self.addressing.rows(data, indices)
        width = table.shape[1]
        if self.reduction == "none":
            result = table.copy()
            result[rows] = updates.reshape(len(rows), width)
            return result.reshape(data.shape)
        # `ufunc.at` is fast only on vectors.
        places = (rows[:, None] * width + np.arange(width)).reshape(-1)
        old, new = dtypes.widen(table.reshape(-1)), dtypes.widen(updates.reshape(-1))
        if self.reduction == "mean":
            result = _mean(old, places, new)
        else:
            result = _combine(getattr(np, _COMBINATIONS[self.reduction]), old, places, new)
        return result.astype(data.dtype, copy=False).reshape(data.shape)

    def infer(self, data: TensorType, indices: TensorType, updates: TensorType) -> TensorType:
        if self.reduction == "mean" and data.dtype is not None:
            _check_averageable(data.dtype)
        with contextlib.suppress(Unknown):
            self.check_shapes(data.dims, indices.dims, updates.dims)
        return data.plain()

    def lower(self, data: TensorType, indices: TensorType, updates: TensorType) -> primitives.Scatter | None:
        if self.reduction == "mean":
            return None
        return primitives.Scatter(self.addressing.lookup(data.dims, indices.dims), _COMBINATIONS.get(self.reduction))

    def scatter(self, b: Builder, data: Value, indices: Value, updates: Value, reduction: str) -> Value:
        """This node on other inputs, and with another reduction."""
        return b.op(self.op_type, data, indices, updates, **{**self.attributes, "reduction": reduction})

    def decompose(self, b: Builder, data: Value, indices: Value, updates: Value) -> Value:
        """`_mean` as a graph."""
        if self.reduction != "mean":
            raise Unknown("a reduction that is a primitive")
        wide = FLOAT64 if dtypes.is_float(data.dtype) else _widest_integer(data.dtype)
        old, new = b.cast(data, wide), b.cast(updates, wide)

        def summed(first: Value, others: Value) -> Value:
            return self.scatter(b, first, indices, others, "add")

        counts = summed(b.full_like(old, 1), b.full_like(new, 1))
        if dtypes.is_float(data.dtype) and data.dtype != FLOAT64:
            return b.cast(summed(old, new) / counts, data.dtype)
        shared_by = self.gather(b, counts, indices)
        if wide == FLOAT64:
            mean = summed(old, new) / counts
            return b.Where(b.Abs(mean) < np.inf, mean, summed(old / counts, new / shared_by))
        (old_whole, old_rest), (new_whole, new_rest) = _divmod(b, old, counts), _divmod(b, new, shared_by)
        return b.cast(summed(old_whole, new_whole) + summed(old_rest, new_rest) / counts, data.dtype)

    def gradient(
        self, b: Builder, back: Backward, data: Value, indices: Value, updates: Value
    ) -> tuple[Value, None, Value]:
        def gather(source: Value) -> Value:
            return self.gather(b, source, indices)

        def scatter(target: Value, new: Value, reduction: str) -> Value:
            return self.scatter(b, target, indices, new, reduction)

        grad = back.grad
        match self.reduction:
            case "none":
                return scatter(grad, b.full_like(updates, 0), "none"), None, gather(grad)
            case "add":
                return grad, None, gather(grad)
            case "mean":
                share = grad / scatter(b.full_like(data, 1), b.full_like(updates, 1), "add")
                return share, None, gather(share)
            case "mul":
                # The product of the other factors, which dividing the result would not give where one is zero.
                is_zero = b.CastLike(b.Equal(updates, b.like(0, updates)), updates)
                nonzero = updates + is_zero
                other_zeros = gather(scatter(b.full_like(data, 0), is_zero, "add")) - is_zero
                others = b.Where(other_zeros > 0, 0.0, gather(grad * scatter(data, nonzero, "mul")) / nonzero)
                return scatter(grad, updates, "mul"), None, others
        # The elements that tie for a maximum or a minimum share its gradient.
        data_wins = b.CastLike(b.Equal(data, back.output), data)
        update_wins = b.CastLike(b.Equal(updates, gather(back.output)), data)
        share = grad / scatter(data_wins, update_wins, "add")
        return share * data_wins, None, gather(share) * update_wins


def _combine(function: np.ufunc, old: Array, places: Array, new: Array) -> Array:
    result = old.copy()
    function.at(result, places, new)
    return result


def _check_averageable(dtype: dtypes.DType) -> None:
    if not (dtypes.is_float(dtype) or dtypes.is_integer(dtype)):
        raise ModelError(f"reduction 'mean' cannot take {dtypes.onnx_name(dtype)}")


def _widest_integer(dtype: dtypes.DType) -> dtypes.DType:
    return np.dtype(np.uint64) if dtype.kind == "u" else INT64


def _divmod(b: Builder, dividend: Value, divisor: Value) -> tuple[Value, Value]:
    """As in Python, for a positive divisor. Div itself truncates."""
    quotient = dividend / divisor
    quotient -= b.cast(dividend < quotient * divisor, dividend.dtype)
    return quotient, dividend - quotient * divisor


def _mean(old: Array, places: Array, new: Array) -> Array:
    """The mean of each old element and the new ones for its place. No intermediate sum overflows."""
    counts = np.bincount(places, minlength=old.size) + 1
    if dtypes.is_integer(old.dtype):
        wide = _widest_integer(old.dtype)
        old, new, counts = old.astype(wide), new.astype(wide), counts.astype(wide)
        wholes = _combine(np.add, old // counts, places, new // counts[places])
        return np.asarray(wholes + _combine(np.add, old % counts, places, new % counts[places]) // counts)
    _check_averageable(old.dtype)
    old, new = old.astype(FLOAT64), new.astype(FLOAT64)
    mean = _combine(np.add, old, places, new) / counts
    return np.where(np.isfinite(mean), mean, _combine(np.add, old / counts, places, new / counts[places]))


@register
class ScatterElements(_AddressedScatter):
    axis: int

    @property
    def addressing(self) -> Addressing:
        return AlongAxis(self.axis)

    def gather(self, b: Builder, data: Value, indices: Value) -> Value:
        return b.GatherElements(data, indices, axis=self.axis)


@register
class ScatterND(_AddressedScatter):
    @property
    def addressing(self) -> Addressing:
        return ByTuples()

    def gather(self, b: Builder, data: Value, indices: Value) -> Value:
        return b.GatherND(data, indices)


@register
class Scatter(Operator):
    """The former name of ScatterElements. The newest opset does not have it, so every node is upgraded."""

    since = sys.maxsize
    axis: int

    def upgrade(self, b: Builder, data: Value, indices: Value, updates: Value) -> Value:
        return b.ScatterElements(data, indices, updates, axis=self.axis)
