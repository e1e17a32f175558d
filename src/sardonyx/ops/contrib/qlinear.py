"""Quantized element-wise operators, Softmax and Concat, as `quantize_static` writes them in the QOperator form."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

from sardonyx.ir.builder import Builder, Value
from sardonyx.ir.types import normalize_axis
from sardonyx.ops.building import reshape
from sardonyx.ops.quantization.qoperator import ContribQOperator, dequantize, quantize
from sardonyx.ops.registry import register


class LinearConversion(ContribQOperator):
    """ONNX Runtime had these for 4 and 16 bits before the standard did. They mean the same as the standard's."""

    input_names = ("x", "scale", "zero_point")
    optional_inputs = ("zero_point",)
    axis: int = 1

    def decompose(self, b: Builder, *inputs: Value | None) -> Value:
        return b.op(self.op_type, *inputs, axis=self.axis)


@register
class ContribQuantizeLinear(LinearConversion):
    op_type = "QuantizeLinear"


@register
class ContribDequantizeLinear(LinearConversion):
    op_type = "DequantizeLinear"


class QLinearUnary(ContribQOperator):
    input_names = ("X", "X_scale", "X_zero_point", "Y_scale", "Y_zero_point")
    optional_inputs: ClassVar[Sequence[str]] = ("X_zero_point", "Y_zero_point")

    def on_floats(self, b: Builder, x: Value) -> Value:
        return b.op(self.op_type.removeprefix("QLinear"), x, **self.attributes)

    def decompose(self, b: Builder, x: Value, *parameters: Any) -> Value:
        _, x_scale, x_zero, y_scale, y_zero = self.all_inputs([x, *parameters])
        return quantize(b, self.on_floats(b, dequantize(b, x, x_scale, x_zero)), y_scale, y_zero, x)


@register
class QLinearSigmoid(QLinearUnary):
    pass


@register
class QLinearLeakyRelu(QLinearUnary):
    alpha: float | None = None


@register
class QLinearSoftmax(QLinearUnary):
    optional_inputs = ("X_zero_point",)
    axis: int = -1
    #: The opset of the Softmax that was quantized. Before 13, `axis` stands for all the axes from there on.
    opset: int

    def is_flattened(self, x: Value) -> bool:
        return self.opset < 13 and self.axis != -1 and normalize_axis(self.axis, x.rank) < x.rank - 1

    def on_floats(self, b: Builder, x: Value) -> Value:
        return b.Softmax(x, axis=self.axis if self.opset >= 13 else -1)

    def decompose(self, b: Builder, x: Value, *parameters: Any) -> Value:
        if not self.is_flattened(x):
            return super().decompose(b, x, *parameters)
        return reshape(b, super().decompose(b, b.Flatten(x, axis=self.axis), *parameters), b.shape(x))


class QLinearBinary(ContribQOperator):
    input_names = ("A", "A_scale", "A_zero_point", "B", "B_scale", "B_zero_point", "C_scale", "C_zero_point")
    optional_inputs = ("A_zero_point", "B_zero_point", "C_zero_point")

    def decompose(self, b: Builder, *inputs: Any) -> Value:
        scale, zero_point = self.all_inputs(inputs)[6:]
        y = b.op(self.op_type.removeprefix("QLinear"), dequantize(b, *inputs[:3]), dequantize(b, *inputs[3:6]))
        return quantize(b, y, scale, zero_point, inputs[0])


@register
class QLinearAdd(QLinearBinary):
    pass


@register
class QLinearMul(QLinearBinary):
    pass


@register
class QLinearWhere(ContribQOperator):
    input_names = (
        *("condition", "X", "x_scale", "x_zero_point", "Y", "y_scale", "y_zero_point"),
        *("z_scale", "z_zero_point"),
    )

    def decompose(self, b: Builder, condition: Value, *inputs: Any) -> Value:
        scale, zero_point = inputs[6:]
        y = b.Where(condition, dequantize(b, *inputs[:3]), dequantize(b, *inputs[3:6]))
        return quantize(b, y, scale, zero_point, inputs[0])


@register
class QLinearConcat(ContribQOperator):
    input_names = ("Y_scale", "Y_zero_point", "X", "X_scale", "X_zero_point")
    repeated_inputs = 3
    axis: int

    def decompose(self, b: Builder, scale: Value, zero_point: Value, *inputs: Any) -> Value:
        parts = (dequantize(b, *inputs[start : start + 3]) for start in range(0, len(inputs), 3))
        return quantize(b, b.Concat(*parts, axis=self.axis), scale, zero_point, inputs[0])
