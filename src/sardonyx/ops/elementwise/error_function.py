"""The error function, which NumPy lacks."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache

import numpy as np

from sardonyx import scalar
from sardonyx.ir import dtypes
from sardonyx.ir.builder import Builder, Value
from sardonyx.ir.dtypes import FLOAT32, FLOAT64, Array
from sardonyx.ops.elementwise.family import Unary
from sardonyx.ops.elementwise.saturation import saturate
from sardonyx.ops.registry import register
from sardonyx.scalar import Scalar

#: Elements taken at a time, so that the passes over them stay in the cache.
_BLOCK = 1 << 15
_SINGLE_SATURATION = 3.9192

#: erf(x) = tanh(x * P(x * x)) on [-4, 4]. P, highest power first, is a minimax fit of the relative error.
_TANH_ARGUMENT = (1.4185207e-07, -5.6684726e-06, 8.76373e-05, -0.0006197846, -0.00019183091, 0.102769054, 1.1283792)

#: In float64, erf is 1 from here on. Below, Taylor series start at every multiple of 1 / _STEPS.
_SATURATION, _STEPS, _TERMS = 6, 128, 8


@register
class Erf(Unary):
    """Opset 9 also took integers, whose results are truncated."""

    def evaluate(self, x: Array) -> Array:
        return erf(x)

    def formula(self, x: Scalar) -> Scalar:
        return scalar.erf(x) if dtypes.is_float(x.dtype) else scalar.erf(x.astype(FLOAT64)).astype(x.dtype)

    def derivative(self, b: Builder, x: Value, y: Value) -> Value:
        return 2 / math.sqrt(math.pi) * b.Exp(-(x * x))


def erf(x: Array) -> Array:
    """In float32, within 3e-7 of the true value, relatively. Any other type gives float64, within 5e-16."""
    if x.dtype == FLOAT32:
        return _in_blocks(_single, x)
    return _in_blocks(_double, x.astype(FLOAT64, copy=False))


def _in_blocks(function: Callable[[Array, Array], None], x: Array) -> Array:
    source = np.ravel(x)
    result = np.empty_like(source)
    for start in range(0, source.size, _BLOCK):
        function(source[start : start + _BLOCK], result[start : start + _BLOCK])
    return result.reshape(np.shape(x))


def _single(x: Array, out: Array) -> None:
    x = x.clip(-5, 5)
    square = x * x
    np.multiply(square, _TANH_ARGUMENT[0], out=out)
    for coefficient in _TANH_ARGUMENT[1:-1]:
        out += coefficient
        out *= square
    out += _TANH_ARGUMENT[-1]
    out *= x
    np.tanh(out, out=out)
    saturate(out, x, _SINGLE_SATURATION)


def _double(x: Array, out: Array) -> None:
    size = np.minimum(np.abs(x), _SATURATION)
    nearest = np.rint(np.nan_to_num(size) * _STEPS).astype(np.intp)
    offset = size - nearest / _STEPS
    total = np.zeros_like(x)
    for coefficients in _taylor_table()[::-1]:
        total *= offset
        total += coefficients[nearest]
    np.copysign(total, x, out=out)


@cache
def _taylor_table() -> Array:
    """Row n holds the nth Taylor coefficient at each starting point, from the equation f'' = -2 x f'."""
    points = np.arange(_SATURATION * _STEPS + 1) / _STEPS
    rows = [np.array([math.erf(point) for point in points]), 2 / math.sqrt(math.pi) * np.exp(-points * points)]
    for n in range(2, _TERMS):
        rows.append(-2 * (points * (n - 1) * rows[-1] + (n - 2) * rows[-2]) / (n * (n - 1)))
    return np.array(rows)
