"""Refusing attributes, shapes and values that do not fit."""

from __future__ import annotations

from collections.abc import Sequence

from sardonyx.errors import ModelError, ShapeError
from sardonyx.graph import dims
from sardonyx.graph.builder import Builder, Value
from sardonyx.graph.dims import Dim, Shape
from sardonyx.graph.dtypes import INT64
from sardonyx.graph.types import TensorType


def check_image(shape: Sequence[Dim]) -> None:
    if len(shape) < 3:
        raise ShapeError(f"the input needs a batch, channels and a spatial axis, but has shape {list(shape)}")


def check_choice(name: str, value: object, choices: Sequence[object]) -> None:
    if value not in choices:
        raise ModelError(f"{name} must be one of {', '.join(map(str, choices))}, but is {value!r}")


def expect_shape(tensor: TensorType | None, shape: Sequence[Dim | None], name: str) -> Shape:
    """The better known of `tensor`'s dimensions and `shape`, which a run needs to agree. None allows any."""
    if tensor is None or tensor.shape is None:
        return tuple(dims.unknown(name) if dim is None else dim for dim in shape)
    if tensor.rank != len(shape):
        raise ShapeError(f"{name} must have rank {len(shape)}, but has shape {list(tensor.shape)}")
    return tuple(
        actual if wanted is None else dims.agree(actual, wanted, f"axis {axis} of {name} and the size it needs")
        for axis, (actual, wanted) in enumerate(zip(tensor.shape, shape, strict=True))
    )


def checked(b: Builder, value: Value, is_valid: Value) -> Value:
    """`value`, in such a way that a run fails unless all of `is_valid` holds.

    Every device checks the indices of a look-up. A compiling one then has the reference name the cause.
    """
    faults = b.ReduceSum(b.cast(~is_valid, INT64), keepdims=0)
    return b.Gather(b.Unsqueeze(value, [0]), faults)
