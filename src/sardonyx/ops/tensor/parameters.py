"""Reading the small integer inputs that parameterize an operator: shapes, axes, bounds and indices."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from sardonyx.errors import RunError, ShapeError
from sardonyx.ir import dims
from sardonyx.ir.dims import Dim, Shape
from sardonyx.ir.dtypes import Array, DType
from sardonyx.ir.types import SMALL, TensorType, Unknown, normalize_axes, static
from sardonyx.ops.operator import Operator


def entries(operator: Operator, vector: TensorType, *, signed: bool = False) -> Shape:
    """The elements of an integer vector. If only their number is known, each is a fresh symbol."""
    if vector.value is not None:
        return vector.elements()
    if (count := static(vector.size)) > SMALL:
        raise Unknown("value")
    return tuple(operator.unknown(signed=signed) for _ in range(count))


def require_sizes(sizes: Iterable[Dim], name: str) -> Shape:
    """Check that none of `sizes` is negative, and return them."""
    sizes = tuple(sizes)
    if any(dims.at_most(0, size) is False for size in sizes):
        raise ShapeError(f"{name} must not be negative: {list(sizes)}")
    return sizes


def distinct_axes(axes: Iterable[int], rank: int) -> tuple[int, ...]:
    """`axes` counted from the front. None may occur twice."""
    given = [int(axis) for axis in axes]
    normalized = normalize_axes(given, rank)
    if len(set(normalized)) < len(normalized):
        raise ShapeError(f"axes {given} repeat")
    return normalized


def replaced(shape: Shape, axis: int, *sizes: Dim) -> Shape:
    """`shape` with `sizes` in place of one axis, which is counted from the front."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def window(data: Array, ranges: Iterable[slice]) -> Array:
    """A view of `data` with one range for each axis. Unlike `data[()]`, it is an array for a scalar too."""
    index: tuple[Any, ...] = (*ranges, ...)
    return np.asarray(data[index])


def checked_indices(indices: Array, size: int, axis: int) -> Array:
    """`indices` into an axis of this size, counted from its start."""
    indices = indices.astype(np.intp, copy=False)
    if not indices.size:
        return indices
    lowest = indices.min()
    if lowest < -size or indices.max() >= size:
        wrong = np.unique(indices[(indices < -size) | (indices >= size)]).tolist()
        listed = ", ".join(map(str, wrong[:8])) + (", ..." if len(wrong) > 8 else "")
        valid = f"takes {-size} to {size - 1}" if size else "is empty"
        raise RunError(f"indices [{listed}] are out of range: axis {axis} {valid}")
    return np.where(indices < 0, indices + size, indices) if lowest < 0 else indices


def zero(dtype: DType) -> Array:
    """The default fill value: 0, False or the empty string."""
    return np.array("", dtype) if dtype.kind in "OUS" else np.zeros((), dtype)
