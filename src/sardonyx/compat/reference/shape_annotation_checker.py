"""Checks the values of a run against the types that the model declares for them."""

from __future__ import annotations

from typing import Any

import onnx

from sardonyx.compat.reference._errors import ShapeAnnotationError, error
from sardonyx.formats.from_proto import is_placeholder_name
from sardonyx.ir import dtypes

__all__ = ["ShapeAnnotationError", "SymbolBindings", "check_value_against_type"]


class SymbolBindings:
    """The size that each symbolic dimension first had in one run, subgraphs and functions included."""

    def __init__(self) -> None:
        self._sizes: dict[str, int] = {}

    def check_and_bind(self, dim: onnx.TensorShapeProto.Dimension, actual: int, *, context: str) -> None:
        if dim.HasField("dim_value") and dim.dim_value != actual:
            raise error(ShapeAnnotationError, f"{context}: the declared dimension is {dim.dim_value}, not {actual}")
        if is_placeholder_name(dim.dim_param):
            return
        if (bound := self._sizes.setdefault(dim.dim_param, actual)) != actual:
            raise error(
                ShapeAnnotationError, f"{context}: symbolic dimension {dim.dim_param!r} is {bound}, not {actual}"
            )


def check_value_against_type(
    type_proto: onnx.TypeProto | None, value: Any, bindings: SymbolBindings, name: str
) -> None:
    """Raise `ShapeAnnotationError` if a tensor has another element type or shape. Other values pass."""
    if type_proto is None or not type_proto.HasField("tensor_type") or not hasattr(value, "shape"):
        return
    declared = type_proto.tensor_type
    if declared.elem_type:
        wanted, actual = dtypes.onnx_name(dtypes.from_code(declared.elem_type)), dtypes.onnx_name(value.dtype)
        if wanted != actual:
            raise error(ShapeAnnotationError, f"Value {name!r}: the declared element type is {wanted}, not {actual}")
    if declared.HasField("shape"):
        if (rank := len(declared.shape.dim)) != len(value.shape):
            raise error(
                ShapeAnnotationError, f"Value {name!r}: the declared rank is {rank}, but its shape is {value.shape}"
            )
        for axis, dim in enumerate(declared.shape.dim):
            bindings.check_and_bind(dim, value.shape[axis], context=f"Value {name!r}, axis {axis}")
