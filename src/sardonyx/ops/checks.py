"""Checks that the rules of many operators share. An unknown rank or size passes every check."""

from __future__ import annotations

from collections.abc import Sequence

from sardonyx.errors import ModelError, RunError, ShapeError
from sardonyx.ir import dims
from sardonyx.ir.builder import Builder, Value
from sardonyx.ir.dims import Dim, Shape
from sardonyx.ir.dtypes import INT64, Array
from sardonyx.ir.types import TensorType, type_of
from sardonyx.ops.operator import Operator


def check_inputs(operator: Operator, *inputs: Array | None) -> None:
    """Check arrays against the operator's shape rule, where NumPy would broadcast or index them without complaint."""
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
    """Refuse a `shape` that does not broadcast to exactly `target`."""
    if shape is None:
        return
    pairs = zip(reversed(shape), reversed(target), strict=False)
    if len(shape) > len(target) or any(
        given != 1 and dims.equal(given, wanted) is False and dims.equal(given, 1) is False for given, wanted in pairs
    ):
        raise ShapeError(f"{name} must broadcast to {_spelled(target)}, but has shape {_spelled(shape)}")


def agreed_shape(tensor: TensorType | None, shape: Sequence[Dim | None], name: str) -> Shape:
    """Unify the shape of `tensor` with `shape`, in which None allows any size, and return the result."""
    if tensor is None or tensor.shape is None:
        return tuple(dims.unknown(name) if wanted is None else wanted for wanted in shape)
    check_rank(tensor.shape, len(shape), name)
    return tuple(
        given
        if wanted is None
        else dims.agree(wanted, given, f"the expected and the actual length of axis {axis} of {name}")
        for axis, (wanted, given) in enumerate(zip(shape, tensor.shape, strict=True))
    )


def size_from(operator: Operator, name: str, scalar: TensorType, least: int = 1) -> Dim:
    """The size that the input `name` holds, as far as it is known."""
    check_scalar(scalar.shape, name)
    size = operator.unknown() if scalar.value is None else scalar.elements()[0]
    if dims.at_most(least, size) is False:
        raise ShapeError(f"{name} must be at least {least}, but is {size}")
    return size


def require_positive(operator: Operator, *attributes: str) -> None:
    """Refuse anything but a positive number in those of these attributes that the node has."""
    for name in attributes:
        if (number := getattr(operator, name)) is not None and not number > 0:
            raise ModelError(f"{name} must be positive, but is {number}")


def require_together(**inputs: object) -> None:
    if len({each is None for each in inputs.values()}) > 1:
        raise ModelError(f"{' and '.join(inputs)} must be given together")


def checked(b: Builder, value: Value, is_valid: Value, requirement: str) -> Value:
    """`value`, with a run-time assertion that `is_valid` holds for each of its elements."""
    if value.constant is not None and is_valid.constant is not None:
        if not is_valid.constant.all():
            raise RunError(f"{requirement}, but one is {value.constant[~is_valid.constant][0]}")
        return value
    # ONNX has no assertion, but every device checks a gather's indices. Any failure makes this one out of range.
    faults = b.ReduceSum(b.cast(~is_valid, INT64), keepdims=0)
    return b.Gather(b.Unsqueeze(value, [0]), faults)


def _spelled(shape: Sequence[Dim]) -> str:
    return f"[{', '.join(map(str, shape))}]"
