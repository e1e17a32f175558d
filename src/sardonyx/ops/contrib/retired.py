"""Operators of the default domain that the standard's opsets lack, but that ONNX Runtime runs.

Some were experiments that the standard withdrew, and which old converters wrote. Others are early forms of operators
that it adopted later: ONNX Runtime's optimizers write LayerNormalization into models of any opset.
"""

from __future__ import annotations

from typing import ClassVar

from sardonyx.errors import ModelError, ShapeError
from sardonyx.ir import dims, dtypes
from sardonyx.ir.builder import Builder, Value
from sardonyx.ir.dims import Dim
from sardonyx.ir.types import TensorType
from sardonyx.ops.building import along, mean_along
from sardonyx.ops.checks import agreed_shape, check_least_rank
from sardonyx.ops.contrib.base import Contrib
from sardonyx.ops.registry import register, register_early


class Retired(Contrib):
    domain = ""
    input_names: ClassVar[tuple[str, ...]] = ("X",)
    output_names: ClassVar[tuple[str, ...]] = ("Y",)


@register
class Affine(Retired):
    alpha: float = 1.0
    beta: float = 0.0

    def build(self, b: Builder, x: Value) -> Value:
        return x * self.alpha + self.beta


@register
class Scale(Retired):
    scale: float = 1.0

    def build(self, b: Builder, x: Value) -> Value:
        return x * self.scale


@register
class ScaledTanh(Retired):
    alpha: float
    beta: float

    def build(self, b: Builder, x: Value) -> Value:
        return b.Tanh(x * self.beta) * self.alpha


@register
class ParametricSoftplus(Retired):
    alpha: float
    beta: float

    def build(self, b: Builder, x: Value) -> Value:
        return b.Softplus(x * self.beta) * self.alpha


@register
class ImageScaler(Retired):
    scale: float = 1.0
    #: One for each channel.
    bias: tuple[float, ...] = ()

    def infer(self, x: TensorType) -> TensorType:
        return x.with_shape(agreed_shape(x, (None, len(self.bias) or None, None, None), "the image"))

    def build(self, b: Builder, x: Value) -> Value:
        return x * self.scale + along(b, b.like(self.bias, x), 2) if self.bias else x * self.scale


@register
class Crop(Retired):
    #: Left, top, right and bottom.
    border: tuple[int, ...]
    #: The height and the width of the result. If given, they replace the bottom and right borders.
    scale: tuple[int, ...] = ()

    def validate(self) -> None:
        super().validate()
        if len(self.border) != 4 or len(self.scale) not in (0, 2) or min(self.border + self.scale) < 0:
            raise ModelError(
                f"it needs four borders and optionally two sizes, none negative, "
                f"but has border={list(self.border)} and scale={list(self.scale)}"
            )

    def infer(self, x: TensorType) -> TensorType:
        batch, channels, *image = agreed_shape(x, [None] * 4, "the image")
        left, top, right, bottom = self.border
        sizes: list[Dim] = [*self.scale] or [image[0] - top - bottom, image[1] - left - right]
        for start, size, whole in zip((top, left), sizes, image, strict=True):
            if dims.at_most(0, size) is False or dims.at_most(start + size, whole) is False:
                raise ShapeError(f"the crop does not fit in an image of {image[0]} x {image[1]}")
        return x.with_shape((batch, channels, *sizes))

    def build(self, b: Builder, x: Value) -> Value:
        left, top, right, bottom = self.border
        if not self.scale:
            return b.Pad(x, [-top, -left, -bottom, -right], None, [2, 3])
        return b.Slice(x, [top, left], [top + self.scale[0], left + self.scale[1]], [2, 3])


@register
class DynamicSlice(Retired):
    input_names = ("data", "starts", "ends", "axes")
    optional_inputs = ("axes",)

    def decompose(self, b: Builder, *inputs: Value | None) -> tuple[Value]:
        return (b.Slice(*inputs),)


@register_early
class EarlyThresholdedRelu(Retired):
    op_type = "ThresholdedRelu"
    alpha: float = 1.0

    def build(self, b: Builder, x: Value) -> Value:
        return b.ThresholdedRelu(x, alpha=self.alpha)


@register_early
class EarlyMeanVarianceNormalization(Retired):
    op_type = "MeanVarianceNormalization"
    across_channels: int = 0
    normalize_variance: int = 1

    def build(self, b: Builder, x: Value) -> Value:
        check_least_rank(x.dims, 2, "the input")
        axes = [axis for axis in range(x.rank) if axis != 1 or self.across_channels]
        return b.MeanVarianceNormalization(x, axes=axes) if self.normalize_variance else x - mean_along(b, x, axes)


@register_early
class EarlyLayerNormalization(Retired):
    """Unlike the standard's, its scale and bias may have another type than X. Y has theirs."""

    op_type = "LayerNormalization"
    input_names = ("X", "Scale", "B")
    optional_inputs = ("B",)
    output_names = ("Y", "Mean", "InvStdDev")
    axis: int | None = None
    epsilon: float | None = None
    stash_type: int | None = None

    def decompose(self, b: Builder, *inputs: Value | None) -> tuple[Value, ...]:
        x, scale, bias = self.all_inputs(inputs)
        if x.tensor.dtype is None or scale.tensor.dtype is None or x.dtype == scale.dtype:
            return tuple(b.multi(self.op_type, *inputs, outputs=len(self.node.outputs), **self.attributes))
        common = max(dtypes.working(x.dtype), dtypes.working(scale.dtype), key=lambda dtype: dtype.itemsize)
        operands = (None if each is None else b.cast(each, common) for each in (x, scale, bias))
        y, *statistics = b.multi(self.op_type, *operands, outputs=len(self.node.outputs), **self.attributes)
        return b.cast(y, scale.dtype), *statistics
