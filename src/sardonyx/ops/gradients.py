"""Gradients as values. That of a sequence is a sequence, and that of an optional is that of its content."""

from __future__ import annotations

from sardonyx.ir import dtypes
from sardonyx.ir.builder import Value
from sardonyx.ir.types import OptionalType, SequenceType, TensorType, Unknown, ValueType


def is_continuous(value_type: ValueType) -> bool:
    """Whether a value of this type may hold floats, and so may have a gradient."""
    match value_type:
        case SequenceType(inner) | OptionalType(inner):
            return is_continuous(inner)
        case TensorType(dtype):
            return dtype is None or dtypes.is_float(dtype)
    return False


def zeros_like(value: Value) -> Value:
    b = value.builder
    if isinstance(value.type, OptionalType):
        raise Unknown(f"whether the optional {value.name!r} has a value")
    if isinstance(value.type, SequenceType):
        return b.map_items(zeros_like, value)
    return b.full_like(value, 0)


def or_zeros(grad: Value | None, value: Value) -> Value:
    return zeros_like(value) if grad is None else grad


def add(left: Value, right: Value) -> Value:
    return left.builder.map_items(add, left, right) if isinstance(left.type, SequenceType) else left + right
