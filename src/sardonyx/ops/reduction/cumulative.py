"""Running totals along one axis."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar, Literal

import numpy as np

from sardonyx.ir import dtypes
from sardonyx.ir.builder import Builder, Value
from sardonyx.ir.dims import Dim
from sardonyx.ir.dtypes import FLOAT64, Array
from sardonyx.ir.routines.cumulative import RunningTotal
from sardonyx.ir.types import TensorType, normalize_axis
from sardonyx.ops.building import on_fed_axis, widened
from sardonyx.ops.checks import check_inputs, check_one_element
from sardonyx.ops.operator import Backward, Operator
from sardonyx.ops.registry import register

#: NumPy goes along the axis one element at a time. From this stride in bytes, whole slices are faster.
_LONG_SLICE = 1024


class Cumulative(Operator):
    combine: ClassVar[Literal["add", "multiply"]]
    exclusive: int
    reverse: int

    def reference(self, x: Array, axis: Array) -> Array:
        check_inputs(self, x, axis)
        wide, function = dtypes.widen(x), getattr(np, self.combine)
        result = np.full(x.shape, function.identity, wide.dtype)
        source, target = (
            np.moveaxis(each, axis.item(), -1)[..., :: -1 if self.reverse else 1] for each in (wide, result)
        )
        if self.exclusive:
            source, target = source[..., :-1], target[..., 1:]
        if source.ndim > 1 and source.size and abs(source.strides[-1]) >= _LONG_SLICE:
            target[..., 0] = source[..., 0]
            for index in range(1, source.shape[-1]):
                function(target[..., index - 1], source[..., index], out=target[..., index])
        else:
            function.accumulate(source, -1, wide.dtype, target)
        return result.astype(x.dtype, copy=False)

    def infer(self, x: TensorType, axis: TensorType) -> TensorType:
        check_one_element(axis.shape, "axis")
        if axis.constant is not None:
            normalize_axis(axis.ints()[0], x.rank)
        return x.plain()

    def lower(self, x: TensorType, axis: TensorType) -> RunningTotal:
        along = normalize_axis(axis.ints()[0], x.rank)
        return RunningTotal(self.combine, along, bool(self.exclusive), bool(self.reverse))

    def decompose(self, b: Builder, x: Value, axis: Value) -> Value:
        return on_fed_axis(b, axis, x.rank, x.rank, lambda each: b.op(self.op_type, x, each, **self.attributes))

    def operations(self, inputs: Sequence[TensorType], outputs: Sequence[TensorType]) -> Dim:
        return inputs[0].size

    def sum_backwards(self, b: Builder, x: Value, axis: Value) -> Value:
        """For each input position, the sum of `x` over the outputs that it went into."""
        return b.CumSum(x, axis, exclusive=self.exclusive, reverse=not self.reverse)


@register
class CumSum(Cumulative):
    combine = "add"

    def gradient(self, b: Builder, back: Backward, x: Value, axis: Value) -> Value:
        return self.sum_backwards(b, back.grad, axis)


@register
class CumProd(Cumulative):
    combine = "multiply"

    def gradient(self, b: Builder, back: Backward, x: Value, axis: Value) -> Value:
        # An element is divided out of the products that it went into. The first zero cannot be, so its products
        # are computed again without it; later zeros only went into products that the first one keeps at zero.
        is_zero = b.Equal(x, 0.0)
        is_first_zero = is_zero & (b.CumSum(b.cast(is_zero, dtypes.INT64), axis, reverse=self.reverse) < 2)
        without = b.CumProd(b.Where(is_first_zero, 1.0, x), axis, exclusive=self.exclusive, reverse=self.reverse)
        divided = self.sum_backwards(b, back.grad * back.output, axis) / b.Where(is_zero, 1.0, x)
        return b.Where(is_first_zero, self.sum_backwards(b, back.grad * without, axis), divided)


@register
class LogCumSumExp(Operator):
    axis: int

    def reference(self, x: Array) -> Array:
        # In float32, a long run of small terms would each be rounded away.
        return np.logaddexp.accumulate(x.astype(FLOAT64), normalize_axis(self.axis, x.ndim)).astype(x.dtype)

    def infer(self, x: TensorType) -> TensorType:
        normalize_axis(self.axis, x.rank)
        return x.plain()

    def lower(self, x: TensorType) -> RunningTotal:
        return RunningTotal("log add exp", normalize_axis(self.axis, x.rank))

    def operations(self, inputs: Sequence[TensorType], outputs: Sequence[TensorType]) -> Dim:
        return inputs[0].size

    def gradient(self, b: Builder, back: Backward, x: Value) -> Value:
        """The sum of grad[j] * exp(x[i] - y[j]) over j >= i, taken in logarithms for each sign of `grad`."""
        grad, wide, result = (widened(b, each) for each in (back.grad, x, back.output))
        # A prefix of minus infinities has no weight to share out.
        result = b.Where(b.Equal(result, -np.inf), np.inf, result)

        def flipped(value: Value) -> Value:
            return b.Slice(value, [-1], [np.iinfo(np.int64).min], [self.axis], [-1])

        def total(part: Value) -> Value:
            terms = b.Log(part + float(np.finfo(part.dtype).tiny)) - result
            return b.Exp(wide + flipped(b.LogCumSumExp(flipped(terms), axis=self.axis)))

        return b.cast(total(b.Where(grad < 0, 0.0, grad)) - total(b.Where(grad < 0, -grad, 0.0)), x.dtype)
