"""Statistics in NumPy. Each is computed directly, and again on rescaled data only if that left the type's range."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from sardonyx.ir.dtypes import FLOAT64, Array

#: No tensor has this many elements, so terms divided by it cannot overflow their sum.
MOST_TERMS = 2.0**64


def without_overflow(average: Callable[[Array], Array], x: Array) -> Array:
    """`average(x)`, for a linear function of floats that sums before it divides."""
    result = np.asarray(average(x))
    if (is_finite := np.isfinite(result)).all():
        return result
    return np.where(is_finite, result, average(x / MOST_TERMS) * MOST_TERMS)


def mean(x: Array, axes: tuple[int, ...]) -> Array:
    """The mean of floats over `axes`, which are kept with length 1."""
    count = math.prod(x.shape[axis] for axis in axes)
    return without_overflow(lambda terms: terms.sum(axes, keepdims=True) / count, x)


def euclidean_norm(x: Array, axes: tuple[int, ...]) -> Array:
    """The 2-norm of floats over `axes`, which are kept with length 1."""
    squares = np.square(x).sum(axes, keepdims=True)
    if _is_in_range(squares):
        return np.asarray(np.sqrt(squares))
    exponent = _exponent(x, axes)
    squares = np.square(np.ldexp(x.astype(FLOAT64), -exponent)).sum(axes, keepdims=True)
    return np.asarray(np.ldexp(np.sqrt(squares), exponent))


class StandardizedArrays(NamedTuple):
    """`y` is `(x - mean) * inverse`. The variance is float64, and the others have the type of `x`."""

    y: Array
    mean: Array
    inverse: Array
    variance: Array


def standardize(
    x: Array, axes: tuple[int, ...], epsilon: float, *, centers: bool = True, epsilon_outside: bool = False
) -> StandardizedArrays:
    """`(x - mean) / sqrt(variance + epsilon)`, or with `epsilon_outside`, `(x - mean) / (sqrt(variance) + epsilon)`.

    Unless it `centers`, the mean is taken to be zero.
    """

    def moments(x: Array) -> tuple[Array, Array, Array]:
        if not centers:
            variance = mean(np.square(x), axes)
            return np.zeros_like(variance), x, variance
        center = mean(x, axes)
        deviation = x - center
        return center, deviation, mean(np.square(deviation), axes)

    center, deviation, variance = moments(x)
    if _is_in_range(variance + (epsilon**2 if epsilon_outside else epsilon)):
        inverse = 1 / (np.sqrt(variance) + epsilon if epsilon_outside else np.sqrt(variance + epsilon))
        return StandardizedArrays(deviation * inverse, center, inverse, variance.astype(FLOAT64))

    # Tiny data is scaled up only without an epsilon, which would overflow, and beside which it is negligible.
    exponent = np.maximum(_exponent(x, axes), 0) if epsilon else _exponent(x, axes)
    center, deviation, variance = moments(np.ldexp(x.astype(FLOAT64), -exponent))
    center = np.ldexp(center, exponent)
    exponent = np.where(variance == 0, 0, exponent)  # Only epsilon is left there, and it must not underflow.
    if epsilon_outside:
        inverse = 1 / (np.sqrt(variance) + np.ldexp(epsilon, -exponent))
    else:
        inverse = 1 / np.sqrt(variance + np.ldexp(epsilon, -2 * exponent))
    narrow = (each.astype(x.dtype) for each in (deviation * inverse, center, np.ldexp(inverse, -exponent)))
    return StandardizedArrays._make((*narrow, np.ldexp(variance, 2 * exponent)))


def _is_in_range(squares: Array) -> bool:
    """Whether no sum of squares has overflowed, or is so small that terms which underflowed could matter."""
    return bool(((squares < np.inf) & (squares > math.sqrt(np.finfo(squares.dtype).tiny))).all())


def _exponent(x: Array, axes: tuple[int, ...]) -> Array:
    """The binary exponent of the largest magnitude over `axes`; 0 where that is not finite."""
    largest = np.abs(x).max(axes, keepdims=True, initial=0)
    return np.asarray(np.frexp(np.where(np.isfinite(largest), largest, 0))[1])
