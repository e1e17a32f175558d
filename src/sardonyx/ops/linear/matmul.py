"""Matrix products."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from sardonyx.errors import ShapeError
from sardonyx.ir import dims, dtypes
from sardonyx.ir.builder import Builder, Value
from sardonyx.ir.dims import Dim, Shape
from sardonyx.ir.dtypes import FLOAT64, Array, DType
from sardonyx.ir.primitives import Contraction
from sardonyx.ir.types import TensorType
from sardonyx.ops.checks import check_broadcasts_to, check_inputs, check_rank
from sardonyx.ops.elementwise.conversion import convert
from sardonyx.ops.operator import Backward, Operator
from sardonyx.ops.registry import register


def multiply_matrices(left: Array, right: Array) -> Array:
    """`left @ right`. A stack of rows times one matrix is a single BLAS call, where NumPy would make one each."""
    if left.ndim > 2 and right.ndim == 2:
        rows = left.reshape(math.prod(left.shape[:-1]), left.shape[-1])
        return np.asarray(rows @ right).reshape(*left.shape[:-1], right.shape[1])
    return np.asarray(left @ right)


def product_shape(left: Shape, right: Shape) -> Shape:
    """The shape of a matrix product, by NumPy's rules."""
    if not left or not right:
        raise ShapeError("a matrix product takes no scalars")
    dims.agree(left[-1], right[-2 if len(right) > 1 else 0], "the contracted dimensions")
    columns = right[-1:] if len(right) > 1 else ()
    return (*dims.broadcast_shapes(left[:-2], right[:-2]), *left[-2:-1], *columns)


def product_contraction(left_rank: int, right_rank: int) -> Contraction:
    """A matrix product as a contraction. Batch axes are labelled by their distance from the end."""
    rows, columns = ("row",) * (left_rank > 1), ("column",) * (right_rank > 1)
    return Contraction(
        (*range(-left_rank, -2), *rows, "inner"),
        (*range(-right_rank, -2), "inner", *columns),
        (*range(-max(left_rank, right_rank), -2), *rows, *columns),
    )


def transposed(b: Builder, x: Value) -> Value:
    """`x` with its last two axes swapped."""
    return b.Transpose(x, perm=[*range(x.rank - 2), x.rank - 1, x.rank - 2])


@register
class MatMul(Operator):
    broadcasts = True

    def reference(self, left: Array, right: Array) -> Array:
        if not (left.ndim and right.ndim and left.shape[-1] == right.shape[-2:][0]):
            product_shape(left.shape, right.shape)  # For its plainer message.
        return multiply_matrices(dtypes.widen(left), dtypes.widen(right)).astype(left.dtype, copy=False)

    def infer(self, left: TensorType, right: TensorType) -> TensorType:
        return TensorType(left.dtype or right.dtype, product_shape(left.dims, right.dims))

    def lower(self, left: TensorType, right: TensorType) -> Contraction:
        return product_contraction(left.rank, right.rank)

    def operations(self, inputs: Sequence[TensorType], outputs: Sequence[TensorType]) -> Dim:
        return 2 * outputs[0].size * inputs[0].dims[-1]

    def gradient(self, b: Builder, back: Backward, left: Value, right: Value) -> tuple[Value, Value]:
        grad, left_is_vector, right_is_vector = back.grad, left.rank == 1, right.rank == 1
        if right_is_vector:
            grad, right = b.Unsqueeze(grad, [-1]), b.Unsqueeze(right, [1])
        if left_is_vector:
            grad, left = b.Unsqueeze(grad, [-2]), b.Unsqueeze(left, [0])
        # A matrix shared by a whole batch gets its gradient from one GEMM over all the batch's rows.
        if left.rank == 2 < right.rank:
            to_left = sum_of_outer_products(b, transposed(b, grad), transposed(b, right))
        else:
            to_left = grad @ transposed(b, right)
        to_right = sum_of_outer_products(b, left, grad) if right.rank == 2 else transposed(b, left) @ grad
        return (
            b.Squeeze(to_left, [0]) if left_is_vector else to_left,
            b.Squeeze(to_right, [1]) if right_is_vector else to_right,
        )


def sum_of_outer_products(b: Builder, left: Value, right: Value) -> Value:
    """[..., m] and [..., n] give [m, n]."""
    left, right = (x if x.rank == 2 else b.Flatten(x, axis=x.rank - 1) for x in (left, right))
    return transposed(b, left) @ right


@register
class Gemm(Operator):
    since = 7
    alpha: float
    beta: float
    transA: int
    transB: int

    def _scaling_type(self, dtype: DType) -> DType:
        """Integers stay exact unless a factor is a fraction."""
        is_whole = all(float(factor).is_integer() for factor in (self.alpha, self.beta))
        return dtypes.working(dtype) if dtypes.is_float(dtype) or is_whole else FLOAT64

    def reference(self, left: Array, right: Array, bias: Array | None = None) -> Array:
        check_inputs(self, left, right, bias)
        dtype, scaling = left.dtype, self._scaling_type(left.dtype)
        left, right = dtypes.widen(left), dtypes.widen(right)
        left = left.mT if self.transA and left.ndim > 1 else left
        result = multiply_matrices(left, right.T if self.transB else right).astype(scaling, copy=False)
        if self.alpha != 1:
            result *= np.asarray(self.alpha).astype(scaling)
        if bias is not None and self.beta != 0:
            result += bias.astype(scaling, copy=False) * np.asarray(self.beta).astype(scaling)
        return convert(result, dtype)

    def infer(self, left: TensorType, right: TensorType, bias: TensorType | None = None) -> TensorType:
        check_rank(right.shape, 2, "B")
        takes_any_rank = self.node.version >= 29
        if not takes_any_rank:
            check_rank(left.shape, 2, "A")
        rows = left.dims if takes_any_rank else left.shape or self.unknown_shape(2)
        columns = right.shape or self.unknown_shape(2)
        shape = product_shape(
            (*rows[:-2], *reversed(rows[-2:])) if self.transA else rows, columns[::-1] if self.transB else columns
        )
        if bias is not None:
            check_broadcasts_to(bias.shape, shape, "C")
        return TensorType(left.dtype or right.dtype, shape)

    def decompose(self, b: Builder, left: Value, right: Value, bias: Value | None = None) -> Value:
        dtype, scaling = left.dtype, self._scaling_type(left.dtype)
        left, right = (b.cast(x, dtypes.working(dtype)) for x in (left, right))
        left = transposed(b, left) if self.transA and left.rank > 1 else left
        result = b.cast(left @ (b.Transpose(right, perm=[1, 0]) if self.transB else right), scaling)
        if self.alpha != 1:
            result = result * self.alpha
        if bias is not None and self.beta != 0:
            bias = b.cast(bias, scaling)
            result = result + (bias if self.beta == 1 else bias * self.beta)
        return b.cast(result, dtype)

    def upgrade(self, b: Builder, left: Value, right: Value, bias: Value) -> Value:
        check_rank(left.tensor.shape, 2, "A")
        return b.Gemm(left, right, bias, alpha=self.alpha, beta=self.beta, transA=self.transA, transB=self.transB)

    def operations(self, inputs: Sequence[TensorType], outputs: Sequence[TensorType]) -> Dim:
        return 2 * outputs[0].size * inputs[1].dims[1 if self.transB else 0]
