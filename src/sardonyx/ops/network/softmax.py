"""Softmax, LogSoftmax and Hardmax."""

from __future__ import annotations

import numpy as np

from sardonyx.ir import dims, dtypes
from sardonyx.ir.builder import Builder, Value
from sardonyx.ir.dtypes import Array
from sardonyx.ir.types import TensorType, normalize_axis
from sardonyx.ops.building import positions, widened
from sardonyx.ops.operator import Backward, Operator
from sardonyx.ops.registry import register


def _shifted(x: Array, axis: int) -> Array:
    """A new array in the working type, with each row's largest element at zero."""
    x = dtypes.widen(x)
    return np.asarray(x - x.max(normalize_axis(axis, x.ndim), keepdims=True, initial=-np.inf))


def _rounded(wide: Array, dtype: dtypes.DType) -> Array:
    """`wide` at the precision of `dtype`, but not limited to its range: a long row's sum may exceed float16's."""
    if wide.dtype == dtype:
        return wide
    rounded = wide.astype(dtype).astype(wide.dtype)
    return np.where(np.isinf(rounded), wide, rounded)


def log_softmax(x: Array, axis: int) -> Array:
    """The logarithm of the softmax, in the working type.

    The largest element adds exactly 1 to the sum of exponentials, and would round the others away when they are
    tiny. So the ones are counted apart, and the logarithm is taken as log1p of the rest.
    """
    result = _shifted(x, axis)
    weights = np.exp(result)
    ones = np.floor(weights)
    weights -= ones
    result -= np.log1p(weights.sum(axis, keepdims=True) + (ones.sum(axis, keepdims=True) - 1))
    return result


class RowFunction(Operator):
    """A function of each row along `axis`, whose result has the shape of the input."""

    since = 13
    axis: int

    def infer(self, x: TensorType) -> TensorType:
        normalize_axis(self.axis, x.rank)
        return x.plain()

    def upgrade(self, b: Builder, x: Value) -> Value:
        """Before opset 13, all the axes from `axis` on form one row."""
        rank = None if x.tensor.shape is None else x.rank
        if self.axis == -1 or (rank is not None and normalize_axis(self.axis, rank) == rank - 1):
            return b.op(self.op_type, x, axis=-1)
        rows = b.op(self.op_type, b.Flatten(x, axis=self.axis), axis=-1)
        return b.Reshape(rows, b.shape(x), allowzero=1)

    def shifted(self, b: Builder, x: Value) -> Value:
        x = widened(b, x)
        return x - b.ReduceMax(x, [self.axis])


@register
class Softmax(RowFunction):
    def reference(self, x: Array) -> Array:
        """The standard defines Softmax as a function, whose exponentials and their sum have the input's type."""
        result = _shifted(x, self.axis)
        result = _rounded(np.exp(result, out=result), x.dtype)
        result /= _rounded(result.sum(self.axis, keepdims=True), x.dtype)
        return result.astype(x.dtype, copy=False)

    def decompose(self, b: Builder, x: Value) -> Value:
        weights = b.Exp(self.shifted(b, x))
        if weights.dtype == x.dtype:
            return weights * b.Reciprocal(b.ReduceSum(weights, [self.axis]))
        weights = widened(b, b.cast(weights, x.dtype))
        total = b.ReduceSum(weights, [self.axis])
        rounded = widened(b, b.cast(total, x.dtype))
        return b.cast(weights / b.Where(b.IsInf(rounded), total, rounded), x.dtype)

    def gradient(self, b: Builder, back: Backward, x: Value) -> Value:
        return back.output * (back.grad - b.ReduceSum(back.grad * back.output, [self.axis]))


@register
class LogSoftmax(RowFunction):
    def reference(self, x: Array) -> Array:
        return log_softmax(x, self.axis).astype(x.dtype, copy=False)

    def decompose(self, b: Builder, x: Value) -> Value:
        """As in `log_softmax`."""
        shifted = self.shifted(b, x)
        weights = b.Exp(shifted)
        ones = b.Floor(weights)
        rest = b.ReduceSum(weights - ones, [self.axis]) + (b.ReduceSum(ones, [self.axis]) - 1)
        total = rest + 1
        log1p = b.Log(total) + (rest - (total - 1)) / total  # The second term restores what `total` rounded off.
        return b.cast(shifted - log1p, x.dtype)

    def gradient(self, b: Builder, back: Backward, x: Value) -> Value:
        return back.grad - b.Exp(back.output) * b.ReduceSum(back.grad, [self.axis])


@register
class Hardmax(RowFunction):
    def reference(self, x: Array) -> Array:
        axis, result = normalize_axis(self.axis, x.ndim), np.zeros(x.shape, x.dtype)
        if x.size:
            np.put_along_axis(result, dtypes.widen(x).argmax(axis, keepdims=True), 1, axis)
        return result

    def decompose(self, b: Builder, x: Value) -> Value:
        if dims.equal(x.dims[self.axis], 0):
            return x
        return b.cast(b.Equal(positions(b, x, self.axis), b.ArgMax(x, axis=self.axis)), x.dtype)

    def gradient(self, b: Builder, back: Backward, x: Value) -> None:
        return None
