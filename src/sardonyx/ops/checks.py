"""Checks that the shape rules of many operators share. What is not known passes."""

from __future__ import annotations

from collections.abc import Sequence

from sardonyx.errors import ShapeError
from sardonyx.graph import dims
from sardonyx.graph.dims import Dim, Shape
from sardonyx.graph.dtypes import Array
from sardonyx.graph.types import TensorType, type_of
from sardonyx.ops.operator import Operator


def check_inputs(operator: Operator, *inputs: Array | None) -> None:
    """Hold arrays to the operator's shape rule, where NumPy would broadcast or index them without complaint."""
    operator.infer(*(None if each is None else type_of(each) for each in inputs))


def check_rank(shape: Shape | None, rank: int, name: str) -> None:
    if shape is not None and len(shape) != rank:
        raise ShapeError(f"{name} must have rank {rank}, but has shape {_spelled(shape)}")


def check_least_rank(shape: Shape | None, rank: int, name: str) -> None:
    if shape is not None and len(shape) < rank:
        raise ShapeError(f"{name} must have rank {rank} or more, but has shape {_spelled(shape)}")


def check_one_element(shape: Shape | None, name: str) -> None:
    if shape is not None and any(dims.equal(dim, 1) is False for dim in shape):
        raise ShapeError(f"{name} must have one element, but has shape {_spelled(shape)}")


def check_scalar(shape: Shape | None, name: str) -> None:
    """A vector of one element passes too, since exporters write scalars that way."""
    if shape and (len(shape) > 1 or dims.equal(shape[0], 1) is False):
        raise ShapeError(f"{name} must be a scalar or a vector of one element, but has shape {_spelled(shape)}")


def check_broadcasts_to(shape: Shape | None, target: Shape, name: str) -> None:
    """Refuse a `shape` that broadcasting cannot stretch to exactly `target`."""
    if shape is None:
        return
    pairs = zip(reversed(shape), reversed(target), strict=False)
    if len(shape) > len(target) or any(
        given != 1 and dims.equal(given, wanted) is False and dims.equal(given, 1) is False for given, wanted in pairs
    ):
        raise ShapeError(f"{name} must broadcast to {_spelled(target)}, but has shape {_spelled(shape)}")


def agreed_shape(tensor: TensorType, shape: Shape, name: str) -> Shape:
    """`shape`, which `tensor` must have, with each dimension in the better known of its two forms."""
    check_rank(tensor.shape, len(shape), name)
    return tuple(
        dims.agree(wanted, given, f"the expected and the actual length of axis {axis} of {name}")
        for axis, (wanted, given) in enumerate(zip(shape, tensor.shape or shape, strict=True))
    )


def size_from(operator: Operator, name: str, scalar: TensorType, least: int = 1) -> Dim:
    """The size that the input `name` holds, as far as it is known."""
    check_scalar(scalar.shape, name)
    size = operator.unknown() if scalar.value is None else scalar.elements()[0]
    if dims.at_most(least, size) is False:
        raise ShapeError(f"{name} must be at least {least}, but is {size}")
    return size


def _spelled(shape: Sequence[Dim]) -> str:
    return f"[{', '.join(map(str, shape))}]"
