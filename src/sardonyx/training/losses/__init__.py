"""Losses, and finding the one that the user names."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from numbers import Integral, Real
from typing import TypeAlias

import numpy as np
from google.protobuf.message import Message

from sardonyx.errors import InputError
from sardonyx.formats.feeds import as_array
from sardonyx.formats.load import Source
from sardonyx.ir.builder import Value
from sardonyx.ir.dtypes import Array
from sardonyx.training.losses.base import Loss
from sardonyx.training.losses.cross_entropy import CrossEntropy
from sardonyx.training.losses.ctc import Ctc
from sardonyx.training.losses.custom import Custom, OwnOutput, from_graph
from sardonyx.training.losses.next_token import NextToken
from sardonyx.training.losses.pointwise import BinaryCrossEntropy, Pointwise, absolute_error, squared_error

LossSource: TypeAlias = Source | Callable[[Value, Value], Value] | None

#: The built-in losses, and the options that each takes.
NAMES = {
    "cross_entropy": ("class_axis", "class_weights", "label_smoothing"),
    "mse": (),
    "l1": (),
    "bce_with_logits": (),
    "next_token": ("class_weights", "label_smoothing"),
    "ctc": ("class_axis", "blank"),
}


def find_loss(
    loss: LossSource,
    *,
    ignore_index: int,
    class_axis: int | None,
    class_weights: Sequence[float] | Array | None,
    label_smoothing: float,
    blank: int,
) -> Loss:
    if not isinstance(ignore_index, int | Integral):
        raise InputError(f"ignore_index must be an integer, not {ignore_index!r}")
    if not isinstance(class_axis, int | Integral | None):
        raise InputError(f"class_axis must be an integer or None, not {class_axis!r}")
    if not (isinstance(label_smoothing, Real) and 0 <= label_smoothing <= 1):
        raise InputError(f"label_smoothing must be between 0 and 1, not {label_smoothing!r}")
    if not (isinstance(blank, int | Integral) and blank >= 0):
        raise InputError(f"blank must be the number of a class, not {blank!r}")
    ignored, axis = int(ignore_index), None if class_axis is None else int(class_axis)
    name = loss if isinstance(loss, str) else ""
    _check_options(
        NAMES.get(name, () if loss is None else ("class_axis",)),
        class_axis=axis is not None,
        class_weights=class_weights is not None,
        label_smoothing=bool(label_smoothing),
        blank=bool(blank),
    )
    weights = None if class_weights is None else _checked_weights(class_weights)
    if name == "next_token":
        return NextToken(ignored, -1, weights, float(label_smoothing))
    if name == "cross_entropy":
        return CrossEntropy(ignored, axis, weights, float(label_smoothing))
    if name == "ctc":
        return Ctc(ignored, axis, int(blank))
    if name == "bce_with_logits":
        return BinaryCrossEntropy()
    if name in ("mse", "l1"):
        return Pointwise(squared_error if name == "mse" else absolute_error)
    if loss is None:
        return OwnOutput()
    if callable(loss):
        return Custom(loss, ignored, axis)
    if not isinstance(loss, str | os.PathLike | bytes | Message):
        raise InputError(f"loss must be a name, a function or an ONNX graph, not {loss!r:.80}")
    if isinstance(loss, str) and not os.path.exists(loss):
        raise InputError(f"loss {loss!r} is not one of {', '.join(NAMES)}, an output of the model, or a file")
    return from_graph(loss, ignored, axis)


def _check_options(taken: Sequence[str], **is_given: bool) -> None:
    for option in is_given:
        if is_given[option] and option not in taken:
            takers = " or ".join(name for name, options in NAMES.items() if option in options)
            raise InputError(f"{option} applies only to the loss {takers}")


def _checked_weights(given: Sequence[float] | Array) -> Array:
    weights = as_array("class_weights", given)
    if weights.ndim != 1 or weights.dtype.kind not in "iuf" or not (np.isfinite(weights) & (weights >= 0)).all():
        raise InputError(f"class_weights must list a number that is not negative for each class, not {given!r:.80}")
    return weights.astype(np.float64)
