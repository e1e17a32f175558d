"""What the operators of ONNX Runtime's own domain have in common."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

from sardonyx.errors import ModelError
from sardonyx.ir import dtypes
from sardonyx.ir.builder import Builder, Value
from sardonyx.ops.composite import Composite
from sardonyx.ops.schemaless import Schemaless


class Contrib(Schemaless, Composite):
    """A com.microsoft operator that decomposes into standard operators."""

    domain = "com.microsoft"
    #: The inputs that are, or may be, integers. All others are floats.
    integer_inputs: ClassVar[Sequence[str]] = ()

    def decompose(self, b: Builder, *inputs: Value | None) -> tuple[Value | None, ...]:
        for name, value in zip(self.input_names, inputs, strict=False):
            dtype = None if value is None else value.tensor.dtype
            if dtype is not None and not dtypes.is_float(dtype) and name not in self.integer_inputs:
                raise ModelError(f"input {name!r} must hold floats, but holds {dtypes.onnx_name(dtype)}")
        return super().decompose(b, *inputs)
