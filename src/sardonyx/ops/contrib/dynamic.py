"""Products of quantized weights that give floats, as `quantize_dynamic` and ONNX Runtime's optimizer write them.

All multiply in integers, with MatMulInteger, and scale the sums afterwards.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from sardonyx.ir.builder import Builder, Value
from sardonyx.ir.types import TensorType
from sardonyx.ops.checks import check_broadcasts_to, check_scalar
from sardonyx.ops.composite import Sizes
from sardonyx.ops.contrib.base import Contrib
from sardonyx.ops.contrib.multi_head import Attention
from sardonyx.ops.linear.matmul import product_shape
from sardonyx.ops.quantization.qoperator import check_bytes
from sardonyx.ops.registry import register


class Quantized(NamedTuple):
    """A tensor that stands for `(levels - zero_point) * scale`."""

    levels: Value
    scale: Value
    zero_point: Value | None = None


def quantize_dynamically(b: Builder, x: Value) -> Quantized:
    return Quantized(*b.multi("DynamicQuantizeLinear", x, outputs=3))


def integer_product(b: Builder, left: Quantized, right: Quantized, bias: Value | None = None) -> Value:
    for name, side in (("the left operand", left), ("the right operand", right)):
        check_bytes(name, side.levels.tensor.dtype, None if side.zero_point is None else side.zero_point.tensor.dtype)
    sums = b.MatMulInteger(left.levels, right.levels, left.zero_point, right.zero_point)
    y = b.cast(sums, right.scale.dtype) * (b.cast(left.scale, right.scale.dtype) * right.scale)
    return y if bias is None else y + bias


class ScaledProduct(Contrib):
    output_names = ("Y",)

    def product_type(
        self, left: TensorType, right: TensorType, bias: TensorType | None, **scales: TensorType
    ) -> TensorType:
        result = TensorType(scales["b_scale"].dtype)
        if left.shape is None or right.shape is None:
            return result
        shape = product_shape(left.dims, right.dims)
        for name, scale in scales.items():
            check_broadcasts_to(scale.shape, shape, name)
        Sizes(self).match("bias", bias, *shape[-1:])
        return result.with_shape(shape)


@register
class MatMulIntegerToFloat(ScaledProduct):
    input_names = ("A", "B", "a_scale", "b_scale", "a_zero_point", "b_zero_point", "bias")
    optional_inputs = input_names[4:]
    integer_inputs = ("A", "B", "a_zero_point", "b_zero_point")

    def infer(self, *inputs: TensorType | None) -> TensorType:
        left, right, left_scale, right_scale, _, _, bias = self.all_inputs(inputs)
        return self.product_type(left, right, bias, a_scale=left_scale, b_scale=right_scale)

    def build(self, b: Builder, *inputs: Value | None) -> Value:
        left, right, left_scale, right_scale, left_zero, right_zero, bias = self.all_inputs(inputs)
        return integer_product(
            b, Quantized(left, left_scale, left_zero), Quantized(right, right_scale, right_zero), bias
        )


@register
class DynamicQuantizeMatMul(ScaledProduct):
    input_names = ("A", "B", "b_scale", "b_zero_point", "bias")
    optional_inputs = input_names[3:]
    integer_inputs = ("B", "b_zero_point")

    def infer(self, *inputs: TensorType | None) -> TensorType:
        left, right, scale, _, bias = self.all_inputs(inputs)
        return self.product_type(left, right, bias, b_scale=scale)

    def build(self, b: Builder, *inputs: Value | None) -> Value:
        left, right, scale, zero_point, bias = self.all_inputs(inputs)
        return integer_product(b, quantize_dynamically(b, left), Quantized(right, scale, zero_point), bias)


@register
class QAttention(Attention):
    """Attention whose input projection is quantized. The scores and the softmax are not."""

    input_names = (
        *("input", "weight", "bias", "input_scale", "weight_scale"),
        *("mask_index", "input_zero_point", "weight_zero_point", "past"),
    )
    optional_inputs = input_names[5:]
    unsupported_inputs = ()
    integer_inputs = ("input", "weight", "mask_index", "input_zero_point", "weight_zero_point")

    def infer(self, *inputs: Any) -> tuple[TensorType, TensorType]:
        x, weights, bias, x_scale, weight_scale, mask, _, _, past = self.all_inputs(inputs)
        check_scalar(x_scale.shape, "input_scale")
        if weights.shape is not None:
            check_broadcasts_to(weight_scale.shape, weights.shape[-1:], "weight_scale")
        return super().infer(x.with_dtype(bias.dtype), weights, bias, mask, past)

    def build(self, b: Builder, *inputs: Any) -> tuple[Value, Value | None]:
        x, weights, bias, x_scale, weight_scale, mask, x_zero, weight_zero, past = self.all_inputs(inputs)
        projected = integer_product(
            b, Quantized(x, x_scale, x_zero), Quantized(weights, weight_scale, weight_zero), bias
        )
        return self.attend(b, projected, mask, past)
