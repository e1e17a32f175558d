"""Sizes that come as tensors of one element."""

from __future__ import annotations

from sardonyx.errors import ShapeError
from sardonyx.graph import dims
from sardonyx.graph.dims import Dim
from sardonyx.graph.types import TensorType
from sardonyx.ops.operator import Operator


def size_from(operator: Operator, name: str, scalar: TensorType, least: int = 1) -> Dim:
    """The size that the input `name` holds, as far as it is known."""
    if scalar.shape is not None and (scalar.rank > 1 or dims.equal(scalar.size, 1) is False):
        raise ShapeError(f"{name} must be a scalar, but is {scalar}")
    size = operator.unknown() if scalar.value is None else scalar.elements()[0]
    if isinstance(size, int) and size < least:
        raise ShapeError(f"{name} must be at least {least}, but is {size}")
    return size
