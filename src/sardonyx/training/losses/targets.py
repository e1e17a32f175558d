"""Lining a target up with the model's output: the shape that it must have, and the axis of the classes."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from sardonyx.errors import InputError
from sardonyx.ir import dims, dtypes
from sardonyx.ir.builder import Value
from sardonyx.ir.dtypes import Array
from sardonyx.training.losses.logits import feature_axis, logits_of


def fitted_shape(shape: dims.Shape | None, target: Array) -> dims.Shape:
    """The shape that the target must have. Axes of length 1 may be left out, and a last one added."""
    if shape is None:
        return tuple(dims.unknown("the target") for _ in target.shape)
    ones = [axis for axis, dim in enumerate(shape) if dim == 1]
    if 0 < (missing := len(shape) - target.ndim) <= len(ones):
        return tuple(dim for axis, dim in enumerate(shape) if axis not in ones[-missing:])
    return (*shape, 1) if target.ndim == len(shape) + 1 else shape


def find_class_axis(output: Value, shape: Sequence[dims.Dim], target: Array) -> int:
    """PyTorch's losses have the classes on axis 1; Keras and sequence models have them last."""
    if (softmax_axis := logits_of(output).axis) is not None:
        return softmax_axis
    if len(shape) == 2:
        return -1
    layer_axis = feature_axis(output)
    axes = {1 - len(shape), -1, layer_axis or -1}
    if dtypes.is_float(target.dtype):
        known = [dim if isinstance(dim, int) else -1 for dim in shape]
        whole = target.reshape(known) if target.ndim < len(shape) and np.prod(known) == target.size else target
        fitting = {axis for axis in axes if whole.ndim == len(shape) and is_distribution(whole, axis)}
    else:
        fitting = {axis for axis in axes if _matches(label_shape(tuple(shape), axis, target), target)}
    if len(fitting) == 1:
        return fitting.pop()
    if layer_axis is not None:
        return layer_axis
    if len(long := [axis for axis in axes if shape[axis] != 1]) == 1:
        return long[0]
    if not fitting and not dtypes.is_float(target.dtype):
        return -1  # The check of the target's shape will say what is wrong.
    raise InputError(
        f"the output is {list(shape)} and the target is {list(target.shape)}, so the classes could lie on axis 1 or "
        "on the last axis: say which with class_axis=1 or class_axis=-1 (--class-axis)"
    )


def checked_axis(class_axis: int, rank: int) -> int:
    """The user's axis, counted from the end."""
    if not -rank <= class_axis < rank:
        raise InputError(f"class_axis is {class_axis}, but the output has {rank} axes")
    return class_axis % rank - rank


def is_distribution(target: Array, axis: int) -> bool:
    """Whether the target holds probabilities along `axis`. A position that is to be ignored has only zeros."""
    if not dtypes.is_float(target.dtype) or target.shape[axis] == 1:
        return False
    sums = target.sum(axis, np.float64)
    return bool(sums.any() and ((np.abs(sums - 1) < 1e-2) | (sums == 0)).all())


def label_shape(shape: dims.Shape | None, axis: int, target: Array) -> dims.Shape:
    """The output's shape without the axis of the classes, or with a length of 1 there."""
    if shape is None:
        return fitted_shape(None, target)
    before, after = shape[:axis], shape[axis:][1:]
    keeps_axis = target.ndim == len(shape) and target.shape[axis] == 1
    return (*before, 1, *after) if keeps_axis else fitted_shape((*before, *after), target)


def _matches(shape: dims.Shape, target: Array) -> bool:
    pairs = zip(shape, target.shape, strict=False)
    return len(shape) == target.ndim and all(dim == size or not isinstance(dim, int) for dim, size in pairs)
