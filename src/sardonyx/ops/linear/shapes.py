"""Checks on the shapes of an operator's parameters. What is not known passes."""

from __future__ import annotations

from sardonyx.errors import ShapeError
from sardonyx.graph import dims
from sardonyx.graph.dims import Shape
from sardonyx.graph.dtypes import Array
from sardonyx.graph.types import TensorType, type_of
from sardonyx.ops.operator import Operator


def check_inputs(operator: Operator, *inputs: Array | None) -> None:
    """Hold arrays to the operator's shape rule, where NumPy would broadcast or index them without complaint."""
    operator.infer(*(None if each is None else type_of(each) for each in inputs))


def check_rank(tensor: TensorType, rank: int, name: str) -> None:
    if tensor.shape is not None and tensor.rank != rank:
        raise ShapeError(f"{name} must have rank {rank}, but has rank {tensor.rank}")


def agreed_shape(tensor: TensorType, shape: Shape, name: str) -> Shape:
    """`shape`, which `tensor` must have, with each dimension in the better known of its two forms."""
    check_rank(tensor, len(shape), name)
    return tuple(
        dims.agree(wanted, given, f"the expected and the actual length of axis {axis} of {name}")
        for axis, (wanted, given) in enumerate(zip(shape, tensor.shape or shape, strict=True))
    )


def check_broadcasts_to(tensor: TensorType, shape: Shape, name: str) -> None:
    """Refuse a `tensor` that broadcasting cannot stretch to exactly `shape`."""
    if tensor.shape is None:
        return
    pairs = zip(reversed(tensor.dims), reversed(shape), strict=False)
    if tensor.rank > len(shape) or any(
        given != 1 and dims.equal(given, wanted) is False and dims.equal(given, 1) is False for given, wanted in pairs
    ):
        raise ShapeError(f"{name}, {tensor}, does not broadcast to [{', '.join(map(str, shape))}]")
