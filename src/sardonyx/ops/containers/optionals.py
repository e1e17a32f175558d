"""Optional values. At run time one is None or its content."""

from __future__ import annotations

from typing import Any

import numpy as np

from sardonyx.errors import ModelError, RunError
from sardonyx.ir.builder import Builder, Value
from sardonyx.ir.dtypes import BOOL, Array
from sardonyx.ir.primitives import Map, Reshaping
from sardonyx.ir.scalar import constant
from sardonyx.ir.types import UNKNOWN, OptionalType, TensorType, ValueType
from sardonyx.ops.operator import Backward, Operator
from sardonyx.ops.registry import register


@register
class Optional(Operator):
    type: ValueType | None

    def validate(self) -> None:
        if self.type is None and not any(self.node.inputs):
            raise ModelError("it needs an input or the attribute 'type'")

    def reference(self, content: Any = None) -> Any:
        return content

    def infer(self, content: ValueType | None = None) -> OptionalType:
        return OptionalType(content or self.type or UNKNOWN)

    def gradient(self, b: Builder, back: Backward, content: Value) -> Value:
        return back.grad


@register
class OptionalHasElement(Operator):
    def reference(self, optional: Any = None) -> Array:
        return np.array(optional is not None)

    def infer(self, optional: ValueType | None = None) -> TensorType:
        return TensorType(BOOL, ())

    def lower(self, optional: ValueType | None = None) -> Map | None:
        is_tensor = isinstance(optional, TensorType) and optional.dtype is not None  # Else it may be anything.
        return Map((constant(True, BOOL),)) if is_tensor else None


@register
class OptionalGetElement(Operator):
    def reference(self, optional: Any) -> Any:
        if optional is None:
            raise RunError("the optional is empty")
        return optional

    def infer(self, optional: ValueType) -> ValueType:
        return optional.content if isinstance(optional, OptionalType) else optional

    def lower(self, optional: ValueType) -> Reshaping | None:
        return Reshaping() if isinstance(optional, TensorType) else None

    def gradient(self, b: Builder, back: Backward, optional: Value) -> Value:
        return back.grad
