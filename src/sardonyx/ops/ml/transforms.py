"""What `post_transform` does to a row of scores: in NumPy, and in operators for the models that decompose."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from sardonyx.ir.builder import Builder, Value
from sardonyx.ir.dtypes import Array

#: SOFTMAX_ZERO takes a score this small for zero, and leaves it out unless the whole row is zero.
NEGLIGIBLE = 1e-7
#: The constant in Winitzki's formula for the inverse of erf. The formula is good to only three digits, but it is
#: what PROBIT means in other engines.
WINITZKI = 0.147


class Transform(NamedTuple):
    compute: Callable[[Array], Array]
    build: Callable[[Builder, Value], Value]


def logistic(scores: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-scores)))


def _softmax(scores: Array) -> Array:
    powers = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return np.asarray(powers / powers.sum(axis=-1, keepdims=True))


def _softmax_of_nonzero(scores: Array) -> Array:
    is_zero = np.abs(scores) <= NEGLIGIBLE
    return _softmax(np.where(is_zero & ~is_zero.all(axis=-1, keepdims=True), -np.inf, scores))


def _build_softmax_of_nonzero(b: Builder, scores: Value) -> Value:
    sizes = b.Abs(scores)
    return b.Softmax(b.Where((sizes <= NEGLIGIBLE) & (b.ReduceMax(sizes, [-1]) > NEGLIGIBLE), -np.inf, scores))


def _probit(scores: Array) -> Array:
    centred = 2 * scores - 1
    logarithm = np.log1p(-(centred**2))
    middle = 2 / (np.pi * WINITZKI) + logarithm / 2
    return np.asarray(np.copysign(np.sqrt(2 * (np.sqrt(middle**2 - logarithm / WINITZKI) - middle)), centred))


def _build_probit(b: Builder, scores: Value) -> Value:
    centred = 2 * b.cast(scores, np.dtype(np.float64)) - 1  # In float32 the roots would cancel near one half.
    logarithm = b.Log(1 - centred * centred)
    middle = 2 / (np.pi * WINITZKI) + logarithm / 2
    return b.Sign(centred) * b.Sqrt(2 * (b.Sqrt(middle * middle - logarithm / WINITZKI) - middle))


#: In the order in which TreeEnsemble numbers them.
TRANSFORMS = {
    "NONE": Transform(np.asarray, lambda b, scores: scores),
    "SOFTMAX": Transform(_softmax, lambda b, scores: b.Softmax(scores)),
    "LOGISTIC": Transform(logistic, lambda b, scores: b.Sigmoid(scores)),
    "SOFTMAX_ZERO": Transform(_softmax_of_nonzero, _build_softmax_of_nonzero),
    "PROBIT": Transform(_probit, _build_probit),
}
