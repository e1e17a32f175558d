"""The four reductions that lower directly to the `Reduction` primitive."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import ClassVar

import numpy as np

from sardonyx.ir import dims, dtypes
from sardonyx.ir.builder import Builder, Value
from sardonyx.ir.dims import Dim
from sardonyx.ir.dtypes import Array, DType
from sardonyx.ir.primitives import Combine, Reduction, Reshaping
from sardonyx.ir.types import TensorType
from sardonyx.ops.reduction.family import Reduce
from sardonyx.ops.registry import register

_ON_DIMS: dict[Combine, Callable[[Dim, Dim], Dim]] = {
    "add": operator.add,
    "multiply": operator.mul,
    "maximum": dims.maximum,
    "minimum": dims.minimum,
}


class PrimitiveReduce(Reduce):
    #: Also the name of NumPy's function.
    combine: ClassVar[Combine]

    def identity(self, dtype: DType) -> float:
        """The result for no elements."""
        return getattr(np, self.combine).identity  # type: ignore[no-any-return]

    def reduce(self, data: Array, axes: tuple[int, ...]) -> Array:
        function: np.ufunc = getattr(np, self.combine)
        return np.asarray(function.reduce(data, axes, data.dtype, keepdims=True, initial=self.identity(data.dtype)))

    def infer(self, data: TensorType, axes: TensorType | None = None) -> TensorType:
        result = super().infer(data, axes)
        if data.is_symbolic and result.shape is not None and result.size == 1 and data.elements():
            total = functools.reduce(_ON_DIMS[self.combine], data.elements())
            return TensorType.holding(np.full((1,) * result.rank, total, object), data.dtype)
        return result

    def lower(self, data: TensorType, axes: TensorType | None = None) -> Reduction | Reshaping:
        chosen = self.known_axes(data, axes)
        return Reduction(self.combine, chosen) if chosen else Reshaping()


@register
class ReduceSum(PrimitiveReduce):
    since = 13
    combine = "add"

    def spread(self, b: Builder, grad: Value, result: Value, data: Value, axes: Value | None) -> Value:
        return b.Expand(grad, b.shape(data))


@register
class ReduceProd(PrimitiveReduce):
    combine = "multiply"

    def spread(self, b: Builder, grad: Value, result: Value, data: Value, axes: Value | None) -> Value:
        # The product of the others: that of the non-zero ones, times that of the zeros. The latter is written as
        # the one other zero where there is just one, so that the second derivative is right as well.
        is_zero = b.Equal(data, 0.0)
        nonzero, zero, mark = b.Where(is_zero, 1.0, data), b.Where(is_zero, data, 0.0), b.cast(is_zero, data.dtype)
        other_zeros = self.along(b, "ReduceSum", mark, axes, keep=True) - mark
        lone_zero = self.along(b, "ReduceSum", zero, axes, keep=True) - zero
        of_zeros = b.Where(other_zeros < 1, 1.0, b.Where(other_zeros > 1, 0.0, lone_zero))
        return grad * self.along(b, "ReduceProd", nonzero, axes, keep=True) / nonzero * of_zeros


class ExtremumReduce(PrimitiveReduce):
    def identity(self, dtype: DType) -> float:
        if dtypes.is_integer(dtype):
            return np.iinfo(dtype).min if self.combine == "maximum" else np.iinfo(dtype).max
        if dtype == dtypes.BOOL:
            return self.combine == "minimum"
        return -np.inf if self.combine == "maximum" else np.inf

    def spread(self, b: Builder, grad: Value, result: Value, data: Value, axes: Value | None) -> Value:
        """Ties share the gradient equally."""
        winners = b.cast(b.Equal(data, result), data.dtype)
        return winners * (grad / self.along(b, "ReduceSum", winners, axes, keep=True))


@register
class ReduceMax(ExtremumReduce):
    combine = "maximum"


@register
class ReduceMin(ExtremumReduce):
    combine = "minimum"
