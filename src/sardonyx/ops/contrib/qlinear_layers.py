"""Quantized matrix products, convolutions and poolings, in the QOperator form."""

from __future__ import annotations

from typing import Any

from sardonyx.ir import dims
from sardonyx.ir.builder import Builder, Value
from sardonyx.ops.checks import require_together
from sardonyx.ops.contrib.layout import Windowed, to_channels_first, to_channels_last
from sardonyx.ops.contrib.qlinear import QLinearUnary
from sardonyx.ops.quantization.linear import is_single
from sardonyx.ops.quantization.qoperator import ContribQOperator, dequantize, quantize
from sardonyx.ops.registry import register


def _dequantize_bias(b: Builder, bias: Value | None, x_scale: Value, w_scale: Value) -> Value | None:
    """An int32 bias is added to the integer sums, so it has their scale. Its last axis is the output channels."""
    if bias is None:
        return None
    if not is_single(w_scale.tensor) and not (bias.rank and dims.equal(bias.dims[-1], w_scale.dims[0])):
        bias = b.Expand(bias, b.shape(w_scale))
    return b.DequantizeLinear(bias, x_scale * w_scale, axis=max(bias.rank - 1, 0))


@register
class QGemm(ContribQOperator):
    """alpha * (A @ B + C). Without `y_scale` the result is not quantized."""

    input_names = ("A", "a_scale", "a_zero_point", "B", "b_scale", "b_zero_point", "C", "y_scale", "y_zero_point")
    optional_inputs = ("C", "y_scale", "y_zero_point")
    alpha: float = 1.0
    transA: int = 0
    transB: int = 0

    def decompose(self, b: Builder, *inputs: Any) -> Value:
        x, x_scale, x_zero, w, w_scale, w_zero, bias, y_scale, y_zero = self.all_inputs(inputs)
        require_together(y_scale=y_scale, y_zero_point=y_zero)
        y = b.Gemm(
            dequantize(b, x, x_scale, x_zero),
            dequantize(b, w, w_scale, w_zero, axis=0 if self.transB else 1),
            _dequantize_bias(b, bias, x_scale, w_scale),
            alpha=self.alpha,
            beta=self.alpha,
            transA=self.transA,
            transB=self.transB,
        )
        return y if y_scale is None else quantize(b, y, y_scale, y_zero, x)


@register
class ContribQLinearConv(ContribQOperator, Windowed):
    """The standard's QLinearConv, with a choice of layout for the images. The weights keep the standard's."""

    op_type = "QLinearConv"
    input_names = ("x", "x_scale", "x_zero_point", "w", "w_scale", "w_zero_point", "y_scale", "y_zero_point", "B")
    optional_inputs = ("B",)
    group: int = 1
    channels_last: int = 0

    def decompose(self, b: Builder, *inputs: Any) -> Value:
        x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero, bias = self.all_inputs(inputs)
        y = b.Conv(
            dequantize(b, to_channels_first(b, x) if self.channels_last else x, x_scale, x_zero),
            dequantize(b, w, w_scale, w_zero, axis=0),
            _dequantize_bias(b, bias, x_scale, w_scale),
            group=self.group,
            **self.window,
        )
        y = quantize(b, y, y_scale, y_zero, x)
        return to_channels_last(b, y) if self.channels_last else y


class QLinearPool(QLinearUnary):
    channels_last: int = 0

    def decompose(self, b: Builder, x: Value, *parameters: Any) -> Value:
        if not self.channels_last:
            return super().decompose(b, x, *parameters)
        return to_channels_last(b, super().decompose(b, to_channels_first(b, x), *parameters))


@register
class QLinearGlobalAveragePool(QLinearPool):
    def on_floats(self, b: Builder, x: Value) -> Value:
        return b.GlobalAveragePool(x)


@register
class QLinearAveragePool(QLinearPool, Windowed):
    """Unlike AveragePool's, its `count_include_pad` also counts the overhang of `ceil_mode`."""

    ceil_mode: int = 0
    count_include_pad: int = 0

    def on_floats(self, b: Builder, x: Value) -> Value:
        if self.ceil_mode and self.count_include_pad and self.strides and not self.auto_pad.startswith("SAME"):
            window = self.window | {"auto_pad": "NOTSET", "pads": self.pads_with_overhang(self.strides)}
            return b.AveragePool(x, count_include_pad=1, **window)
        return b.AveragePool(x, ceil_mode=self.ceil_mode, count_include_pad=self.count_include_pad, **self.window)

    def pads_with_overhang(self, strides: tuple[int, ...]) -> list[int]:
        """The pads that give the windows of `ceil_mode` without it. No window may start in the padding at the end."""
        rank = len(strides)
        pads, dilations = self.pads or (0,) * 2 * rank, self.dilations or (1,) * rank
        axes = zip(pads[rank:], strides, self.kernel_shape or (), dilations, strict=False)
        return [*pads[:rank], *(min(pad + stride - 1, (size - 1) * dilation) for pad, stride, size, dilation in axes)]


@register
class NhwcMaxPool(ContribQOperator, Windowed):
    """A maximum needs no scale, so this one works on the quantized numbers as they are."""

    input_names = ("x",)
    ceil_mode: int = 0

    def decompose(self, b: Builder, x: Value) -> Value:
        return to_channels_last(b, b.MaxPool(to_channels_first(b, x), ceil_mode=self.ceil_mode, **self.window))
