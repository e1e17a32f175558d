"""Matrix products and convolutions of quantized numbers. Integer sums are exact, and wrap at 32 bits."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from sardonyx.ir import dims, dtypes
from sardonyx.ir.builder import Builder, Value
from sardonyx.ir.dims import Dim
from sardonyx.ir.dtypes import FLOAT32, FLOAT64, INT32, INT64, Array, DType
from sardonyx.ir.opsets import NEWEST
from sardonyx.ir.primitives import Contraction, IntegerConvolution
from sardonyx.ir.types import TensorType
from sardonyx.ops.building import along
from sardonyx.ops.checks import check_broadcasts_to
from sardonyx.ops.linear.matmul import MatMul, multiply_matrices, product_contraction, product_shape
from sardonyx.ops.operator import Backward, Operator
from sardonyx.ops.quantization.linear import as_scalar, is_single
from sardonyx.ops.registry import register
from sardonyx.ops.spatial.convolution import Conv

#: A sum of this many products of 8-bit differences stays below 2**24, so float32 holds it exactly.
_EXACT_TERMS = 2**24 // 255**2


def _on_floats(definition: type[Operator], operator: Operator) -> Any:
    """The floating-point counterpart of a quantized operator, with the same attributes."""
    node = operator.node
    return definition(replace(node, op_type=definition.op_type, inputs=node.inputs[:2], version=NEWEST[""]))


def _lined_up(b: Builder, parameter: Value, trailing: int, dtype: DType = FLOAT32) -> Value:
    """A scale or a zero point as `dtype`. A vector of them gets `trailing` more axes of length 1."""
    parameter = b.cast(parameter, dtype)
    if is_single(parameter.tensor):
        return as_scalar(b, parameter)
    return along(b, parameter, trailing) if parameter.rank == 1 else parameter


def _centred(b: Builder, x: Value, zero_point: Value | None, trailing: int, dtype: DType = FLOAT32) -> Value:
    real = b.cast(x, dtype)
    return real if zero_point is None else real - _lined_up(b, zero_point, trailing, dtype)


def _requantized(b: Builder, sums: Value, multiplier: Value, zero_point: Value) -> Value:
    scaled = b.cast(sums, FLOAT32) * multiplier
    return b.QuantizeLinear(scaled, 1.0, zero_point, axis=-1)


@register
class MatMulInteger(Operator):
    broadcasts = True

    def reference(
        self, left: Array, right: Array, left_zero: Array | None = None, right_zero: Array | None = None
    ) -> Array:
        zero_points = (None if each is None else TensorType(None, each.shape) for each in (left_zero, right_zero))
        shape: Any = self.infer(TensorType(None, left.shape), TensorType(None, right.shape), *zero_points).shape
        left, right = self.centred(left, left_zero, (-1, 1)), self.centred(right, right_zero, (-1,))
        right = right[:, None] if right.ndim == 1 else right
        total = np.zeros(shape, INT32)
        for start in range(0, left.shape[-1], _EXACT_TERMS):
            terms = slice(start, start + _EXACT_TERMS)
            total += multiply_matrices(left[..., terms], right[..., terms, :]).astype(INT32).reshape(shape)
        return total

    @staticmethod
    def centred(x: Array, zero_point: Array | None, vector_shape: tuple[int, ...]) -> Array:
        real = x.astype(FLOAT32)
        if zero_point is not None and zero_point.any():
            shape = () if zero_point.size == 1 else vector_shape if zero_point.ndim == 1 else zero_point.shape
            real -= zero_point.reshape(shape).astype(FLOAT32)
        return real

    def infer(
        self,
        left: TensorType,
        right: TensorType,
        left_zero: TensorType | None = None,
        right_zero: TensorType | None = None,
    ) -> TensorType:
        shape = product_shape(left.dims, right.dims)
        if left_zero is not None:
            rows = left.dims[-2:-1] or (1,)
            is_vector = len(left_zero.shape or ()) == 1
            check_broadcasts_to(left_zero.shape, rows if is_vector else (*left.dims[:-1], 1), "a_zero_point")
        if right_zero is not None:
            columns = (*right.dims[:-2], 1, right.dims[-1]) if right.rank > 1 else (1,)
            check_broadcasts_to(right_zero.shape, columns, "b_zero_point")
        return TensorType(INT32, shape)

    def lower(
        self,
        left: TensorType,
        right: TensorType,
        left_zero: TensorType | None = None,
        right_zero: TensorType | None = None,
    ) -> Contraction:
        zero_points = None if left_zero is None else 2, None if right_zero is None else 3
        return replace(product_contraction(left.rank, right.rank), zero_points=zero_points)

    def operations(self, inputs: Sequence[TensorType], outputs: Sequence[TensorType]) -> Dim:
        return 2 * outputs[0].size * inputs[0].dims[-1]

    def gradient(
        self,
        b: Builder,
        back: Backward,
        left: Value,
        right: Value,
        left_zero: Value | None = None,
        right_zero: Value | None = None,
    ) -> Any:
        operands = _centred(b, left, left_zero, 1), _centred(b, right, right_zero, 0)
        return _on_floats(MatMul, self).gradient(b, back, *operands)


@register
class QLinearMatMul(Operator):
    def infer(self, *inputs: TensorType) -> TensorType:
        left, _, _, right, _, _, _, zero_point = inputs
        return TensorType(zero_point.dtype, product_shape(left.dims, right.dims))

    def decompose(self, b: Builder, *inputs: Value) -> Value:
        left, left_scale, left_zero, right, right_scale, right_zero, scale, zero_point = inputs
        if dtypes.is_integer(left.dtype) and dtypes.is_integer(right.dtype):
            sums = b.MatMulInteger(left, right, left_zero, right_zero)
        else:
            sums = _centred(b, left, left_zero, 1) @ _centred(b, right, right_zero, 0)
        per_row = _lined_up(b, left_scale, int(right.rank > 1))
        return _requantized(b, sums, per_row * _lined_up(b, right_scale, 0) / _lined_up(b, scale, 0), zero_point)


class QuantizedConvolution(Operator):
    """It has the attributes of Conv, and leaves their checks and the output's shape to that operator."""

    def validate(self) -> None:
        self.convolution = _on_floats(Conv, self)

    def output_type(self, x: TensorType, w: TensorType, dtype: DType | None) -> TensorType:
        real: TensorType = self.convolution.infer(x.with_dtype(FLOAT32), w.with_dtype(FLOAT32))
        return real.with_dtype(dtype)


@register
class ConvInteger(QuantizedConvolution):
    def infer(self, x: TensorType, w: TensorType, *zero_points: TensorType | None) -> TensorType:
        return self.output_type(x, w, INT32)

    def lower(self, x: TensorType, w: TensorType, *zero_points: TensorType | None) -> IntegerConvolution:
        real = self.convolution.lower(x.with_dtype(FLOAT32), w.with_dtype(FLOAT32))
        return IntegerConvolution(real.window, real.groups)

    @staticmethod
    def operands(
        b: Builder, dtype: DType, x: Value, w: Value, x_zero: Value | None = None, w_zero: Value | None = None
    ) -> tuple[Value, Value]:
        return _centred(b, x, x_zero, x.rank - 2, dtype), _centred(b, w, w_zero, w.rank - 1, dtype)

    def decompose(self, b: Builder, x: Value, w: Value, *zero_points: Value | None) -> Value:
        channels, taps = w.dims[1], dims.product(w.dims[2:])
        # Where both channels and taps are many, a device may use Winograd's method, which is inexact.
        is_exact = 1 in (channels, taps) and dims.at_most(channels * taps, _EXACT_TERMS)
        sums = b.Conv(*self.operands(b, FLOAT32 if is_exact else FLOAT64, x, w, *zero_points), **self.attributes)
        return b.cast(sums if is_exact else b.cast(b.Round(sums), INT64), INT32)

    def gradient(self, b: Builder, back: Backward, *inputs: Any) -> Any:
        back = replace(back, needed=[*back.needed[:2], False])
        return self.convolution.gradient(b, back, *self.operands(b, FLOAT32, *inputs))[:2]


@register
class QLinearConv(QuantizedConvolution):
    def infer(self, *inputs: TensorType) -> TensorType:
        x, _, _, w, _, _, _, zero_point = inputs[:8]
        return self.output_type(x, w, zero_point.dtype)

    def decompose(self, b: Builder, *inputs: Any) -> Value:
        x, x_scale, x_zero, w, w_scale, w_zero, scale, zero_point = inputs[:8]
        bias = inputs[8] if len(inputs) > 8 else None
        spatial = w.rank - 2
        sums = b.ConvInteger(x, w, x_zero, w_zero, **self.attributes)
        if bias is not None:
            sums = sums + _lined_up(b, bias, spatial, INT32)
        multiplier = as_scalar(b, x_scale) * _lined_up(b, w_scale, spatial) / as_scalar(b, scale)
        return _requantized(b, sums, multiplier, as_scalar(b, zero_point))
