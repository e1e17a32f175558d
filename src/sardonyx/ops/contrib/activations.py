"""The forms of GELU."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

from sardonyx.ir.builder import Builder, Value
from sardonyx.ir.types import TensorType
from sardonyx.ops.composite import Sizes
from sardonyx.ops.contrib.base import Contrib
from sardonyx.ops.registry import register


class GeluForm(Contrib):
    input_names: ClassVar[Sequence[str]] = ("X", "bias")
    output_names = ("Y",)
    approximation: ClassVar = "none"

    def infer(self, x: TensorType, bias: TensorType | None = None) -> TensorType:
        Sizes(self).match("bias", bias, x.shape[-1] if x.shape else "width")
        return x.plain()

    def build(self, b: Builder, x: Value, bias: Value | None = None) -> Value:
        return b.Gelu(x if bias is None else x + bias, approximate=self.approximation)


@register
class Gelu(GeluForm):
    input_names = ("X",)


@register
class BiasGelu(GeluForm):
    pass


@register
class FastGelu(GeluForm):
    optional_inputs = ("bias",)
    approximation = "tanh"


@register
class QuickGelu(Contrib):
    input_names = ("X",)
    output_names = ("Y",)
    alpha: float = 1.7020000219345093  # 1.702 as float32, which is what a file holds.

    def build(self, b: Builder, x: Value) -> Value:
        return x * b.Sigmoid(x * self.alpha)
