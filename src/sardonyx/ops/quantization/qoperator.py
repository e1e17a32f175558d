"""The QOperator form of quantization, in which one node does the work of a QDQ group."""

from __future__ import annotations

from sardonyx.errors import ModelError
from sardonyx.ir import dtypes
from sardonyx.ir.builder import Builder, Value
from sardonyx.ir.dtypes import DType
from sardonyx.ops.checks import check_scalar
from sardonyx.ops.operator import Operator
from sardonyx.ops.schemaless import Schemaless


class QOperator(Operator):
    """An operator that decomposes into the QDQ form, so that a rewrite can expand it and then match only that form.

    The decomposition is a DequantizeLinear for each quantized input, one standard operator on floats, and a
    QuantizeLinear. A change of layout, such as the Transposes for `channels_last`, is applied to the quantized
    tensors, outside that group. A lone QuantizeLinear or DequantizeLinear of another domain becomes the standard's.
    """


class ContribQOperator(Schemaless, QOperator):
    domain = "com.microsoft"
    output_names = ("Y",)


def check_bytes(name: str, dtype: DType | None, zero_point: DType | None = None) -> None:
    """Refuse a quantized tensor that is not int8 or uint8, or whose zero point has another type."""
    if dtype is not None and not (dtype.kind in "iu" and dtype.itemsize == 1):
        raise ModelError(f"{name} must hold int8 or uint8, but holds {dtypes.onnx_name(dtype)}")
    if dtype is not None and zero_point is not None and zero_point != dtype:
        raise ModelError(f"{name} holds {dtype}, but its zero point holds {dtypes.onnx_name(zero_point)}")


def dequantize(b: Builder, x: Value, scale: Value, zero_point: Value | None, axis: int | None = None) -> Value:
    """DequantizeLinear of bytes. Only with an `axis` may the scale and the zero point be vectors."""
    check_bytes("a quantized input", x.tensor.dtype, None if zero_point is None else zero_point.tensor.dtype)
    if axis is None:
        _check_per_tensor(scale, zero_point)
    return b.DequantizeLinear(x, scale, zero_point, axis=axis)


def quantize(b: Builder, y: Value, scale: Value, zero_point: Value | None, like: Value) -> Value:
    """QuantizeLinear to bytes, per tensor. Without a zero point the result has the element type of `like`."""
    _check_per_tensor(scale, zero_point)
    if zero_point is None:
        return b.QuantizeLinear(y, scale, b.constant(0, like.dtype))
    check_bytes("the output's zero point", zero_point.tensor.dtype)
    return b.QuantizeLinear(y, scale, zero_point)


def _check_per_tensor(scale: Value, zero_point: Value | None) -> None:
    check_scalar(scale.tensor.shape, "a scale")
    if zero_point is not None:
        check_scalar(zero_point.tensor.shape, "a zero point")
