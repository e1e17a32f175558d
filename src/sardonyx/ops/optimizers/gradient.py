"""Gradient."""

from __future__ import annotations

from typing import Any

from sardonyx.errors import ModelError, UnsupportedError
from sardonyx.ir.types import TensorType
from sardonyx.ops.operator import Operator
from sardonyx.ops.registry import register


@register
class Gradient(Operator):
    """It refers to the graph around it, so `autodiff` replaces the node when a model is loaded."""

    domain = "ai.onnx.preview.training"
    xs: tuple[str, ...]
    zs: tuple[str, ...] = ()

    def validate(self) -> None:
        if len(self.node.inputs) != len(self.xs) + len(self.zs) or not all(self.node.inputs):
            raise ModelError(f"it needs an input for each of {[*self.xs, *self.zs]}, but has {list(self.node.inputs)}")
        if len(self.node.outputs) > len(self.xs):
            raise ModelError(f"it has {len(self.node.outputs)} outputs, but xs is {list(self.xs)}")

    def reference(self, *inputs: Any) -> Any:
        raise UnsupportedError("Gradient works in a model's main graph only, not in a subgraph or a function")

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        return tuple(each.plain() for each in inputs[: len(self.xs)])
