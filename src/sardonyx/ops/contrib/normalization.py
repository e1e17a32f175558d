"""Layer normalization, alone or fused with the residual sum before it."""

from __future__ import annotations

from typing import Any, ClassVar

from sardonyx.ir import dtypes
from sardonyx.ir.builder import Builder, Value
from sardonyx.ir.types import TensorType, normalize_axis
from sardonyx.ops.composite import Sizes
from sardonyx.ops.contrib.base import Contrib
from sardonyx.ops.registry import register
from sardonyx.ops.statistics.standardize import standardize


class Normalization(Contrib):
    epsilon: float = 9.999999960041972e-13  # 1e-12 as float32.
    centers: ClassVar = True

    def normalize(self, b: Builder, x: Value, scale: Value, shift: Value | None = None, axis: int = -1) -> Value:
        attributes: dict[str, Any] = {"axis": axis, "epsilon": self.epsilon, "stash_type": dtypes.to_code(x.dtype)}
        return b.op("LayerNormalization" if self.centers else "RMSNormalization", x, scale, shift, **attributes)

    def statistics(self, b: Builder, x: Value, axis: int = -1) -> tuple[Value, Value]:
        """The mean that is subtracted (zero for the RMS forms), and the inverse standard deviation."""
        axes = range(normalize_axis(axis, x.rank), x.rank)
        _, mean, inverse = standardize(b, x, axes, self.epsilon, centers=self.centers)
        return mean, inverse


@register
class SimplifiedLayerNormalization(Normalization):
    """The forerunner of RMSNormalization, which ONNX Runtime keeps in the default domain."""

    domain = ""
    input_names = ("X", "scale")
    output_names = ("Y", "inv_std_var")
    centers = False
    axis: int = -1
    epsilon: float = 9.999999747378752e-06  # 1e-5 as float32.
    stash_type: int = 1

    def infer(self, x: TensorType, scale: TensorType) -> tuple[TensorType, TensorType]:
        statistic = TensorType(dtypes.from_code(self.stash_type))
        if x.shape is not None:
            axis = normalize_axis(self.axis, x.rank)
            Sizes(self).match_broadcast("scale", scale, *x.shape)
            statistic = statistic.with_shape((*x.shape[:axis], *[1] * (x.rank - axis)))
        return scale.with_shape(x.shape), statistic

    def build(self, b: Builder, x: Value, scale: Value) -> tuple[Value, Value | None]:
        y = self.normalize(b, x, b.cast(scale, x.dtype), axis=self.axis)
        return y, self.statistics(b, x, self.axis)[1] if self.wants(1) else None


class SkipNormalization(Normalization):
    optional_inputs = ("beta", "bias")
    output_names = ("output", "mean", "inv_std_var", "input_skip_bias_sum")

    def infer(self, x: TensorType, skip: TensorType, *vectors: TensorType | None) -> tuple[TensorType, ...]:
        sizes, statistic = Sizes(self), TensorType(dtypes.FLOAT32)
        if x.shape is not None:
            sizes["width"] = x.shape[normalize_axis(-1, x.rank)]
            sizes.match_broadcast("skip", skip, *x.shape)
            statistic = statistic.with_shape((*x.shape[:-1], 1))
        for name, vector in zip(self.input_names[2:], vectors, strict=False):
            sizes.match(name, vector, "width")
        return x.plain(), statistic, statistic, x.plain()

    def build(self, b: Builder, x: Value, skip: Value, gamma: Value, *rest: Value | None) -> tuple[Value | None, ...]:
        given = dict(zip(self.input_names[3:], rest, strict=False))
        # Add the bias first, so that it fuses into the GEMM that computes x.
        total = (x if (bias := given.get("bias")) is None else x + bias) + skip
        statistics = self.statistics(b, total) if self.wants(1) or self.wants(2) else (None, None)
        return self.normalize(b, total, gamma, given.get("beta")), *statistics, total


@register
class SkipLayerNormalization(SkipNormalization):
    input_names = ("input", "skip", "gamma", "beta", "bias")


@register
class SkipSimplifiedLayerNormalization(SkipNormalization):
    input_names = ("input", "skip", "gamma", "bias")
    centers = False
