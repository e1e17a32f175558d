"""Circular and hyperbolic functions, and their inverses."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from sardonyx import scalar
from sardonyx.ir.builder import Builder, Value
from sardonyx.ir.dtypes import FLOAT64
from sardonyx.ops.elementwise.family import Unary
from sardonyx.ops.elementwise.saturation import tanh
from sardonyx.ops.registry import register
from sardonyx.scalar import Scalar

#: From here on, sqrt(x * x + 1) and sqrt(x * x - 1) are x in every float type, and the square may overflow.
_LARGE = 2.0**28
#: (f(x) - x) / x^3 as polynomials in x^2, lowest power first: of asin up to 1/2, and of atan up to 1. Those for float32
#: interpolate at Chebyshev's nodes, and are within 2e-8 of f. Those for float64 are Taylor series, atan's up to 1/5.
_ARCSINE = (0.166666724, 0.0749885507, 0.0450013801, 0.0265545422, 0.0380850236)
_ARCTANGENT = (
    *(-0.333333317, 0.199997393, -0.142785687, 0.110337641, -0.0865688042),
    *(0.0625016943, -0.0358715389, 0.0135077714, -0.0023869973),
)
_WIDE_ARCSINE = [math.comb(2 * term, term) / 4**term / (2 * term + 1) for term in range(1, 24)]
_WIDE_ARCTANGENT = [(-1) ** term / (2 * term + 1) for term in range(1, 11)]


@register
class Sin(Unary):
    evaluate = np.sin
    formula = staticmethod(scalar.sin)

    def derivative(self, b: Builder, x: Value, y: Value) -> Value:
        return b.Cos(x)


@register
class Cos(Unary):
    evaluate = np.cos
    formula = staticmethod(scalar.cos)

    def derivative(self, b: Builder, x: Value, y: Value) -> Value:
        return -b.Sin(x)


@register
class Tan(Unary):
    evaluate = np.tan

    def formula(self, x: Scalar) -> Scalar:
        return scalar.sin(x) / scalar.cos(x)

    def derivative(self, b: Builder, x: Value, y: Value) -> Value:
        return 1 + y * y


@register
class Asin(Unary):
    evaluate = np.arcsin

    def formula(self, x: Scalar) -> Scalar:
        angle = _reduced_arcsine(x)
        return scalar.where(abs(x) > 0.5, _with_sign(math.pi / 2 - 2 * angle, x), angle)

    def derivative(self, b: Builder, x: Value, y: Value) -> Value:
        return 1 / b.Sqrt((1 - x) * (1 + x))


@register
class Acos(Unary):
    evaluate = np.arccos

    def formula(self, x: Scalar) -> Scalar:
        angle = _reduced_arcsine(x)
        return scalar.where(abs(x) > 0.5, scalar.where(x < 0, math.pi - 2 * angle, 2 * angle), math.pi / 2 - angle)

    def derivative(self, b: Builder, x: Value, y: Value) -> Value:
        return -1 / b.Sqrt((1 - x) * (1 + x))


@register
class Atan(Unary):
    evaluate = np.arctan

    def formula(self, x: Scalar) -> Scalar:
        return _arctangent(x)

    def derivative(self, b: Builder, x: Value, y: Value) -> Value:
        return 1 / (1 + x * x)


@register
class Sinh(Unary):
    evaluate = np.sinh

    def formula(self, x: Scalar) -> Scalar:
        # 2 sinh(x/2) cosh(x/2), which neither cancels near zero nor overflows before the result does.
        grown = scalar.expm1(0.5 * abs(x))
        shrunk = 1 / (grown + 1)
        small = grown * (1 + shrunk)
        return _with_sign(0.5 * small * (grown + 1 + shrunk), x)

    def derivative(self, b: Builder, x: Value, y: Value) -> Value:
        return b.Cosh(x)


@register
class Cosh(Unary):
    evaluate = np.cosh

    def formula(self, x: Scalar) -> Scalar:
        # exp(x) itself overflows before half of it does.
        root = scalar.exp(0.5 * abs(x))
        return 0.5 * root * root + 0.5 / (root * root)

    def derivative(self, b: Builder, x: Value, y: Value) -> Value:
        return b.Sinh(x)


@register
class Tanh(Unary):
    since = 6
    evaluate = staticmethod(tanh)
    formula = staticmethod(scalar.tanh)

    def derivative(self, b: Builder, x: Value, y: Value) -> Value:
        return 1 - y * y


@register
class Asinh(Unary):
    evaluate = np.arcsinh

    def formula(self, x: Scalar) -> Scalar:
        size = abs(x)
        moderate = scalar.log1p(size + x * x / (1 + scalar.sqrt(1 + x * x)))
        return _with_sign(scalar.where(size > _LARGE, scalar.log(size) + math.log(2), moderate), x)

    def derivative(self, b: Builder, x: Value, y: Value) -> Value:
        return 1 / b.Sqrt(x * x + 1)


@register
class Acosh(Unary):
    evaluate = np.arccosh

    def formula(self, x: Scalar) -> Scalar:
        moderate = scalar.log1p(x - 1 + scalar.sqrt(x - 1) * scalar.sqrt(x + 1))
        return scalar.where(x > _LARGE, scalar.log(x) + math.log(2), moderate)

    def derivative(self, b: Builder, x: Value, y: Value) -> Value:
        return 1 / b.Sqrt((x - 1) * (x + 1))


@register
class Atanh(Unary):
    evaluate = np.arctanh

    def formula(self, x: Scalar) -> Scalar:
        return 0.5 * (scalar.log1p(x) - scalar.log1p(-x))

    def derivative(self, b: Builder, x: Value, y: Value) -> Value:
        return 1 / ((1 - x) * (1 + x))


def _reduced_arcsine(x: Scalar) -> Scalar:
    """asin(x) if |x| is at most 1/2, and otherwise half of acos(|x|)."""
    is_large = abs(x) > 0.5
    square = scalar.where(is_large, 0.5 - 0.5 * abs(x), x * x)
    sine = scalar.where(is_large, scalar.sqrt(square), x)
    return _odd_series(sine, square, _WIDE_ARCSINE if x.dtype == FLOAT64 else _ARCSINE)


def _arctangent(x: Scalar) -> Scalar:
    """The argument is reflected into [0, 1]. In float64, the angle is also halved twice."""
    size = abs(x)
    tangent = scalar.minimum(size, 1 / size)
    if x.dtype == FLOAT64:
        for _ in range(2):
            tangent = tangent / (1 + scalar.sqrt(1 + tangent * tangent))
        angle = 4 * _odd_series(tangent, tangent * tangent, _WIDE_ARCTANGENT)
    else:
        angle = _odd_series(tangent, tangent * tangent, _ARCTANGENT)
    return _with_sign(scalar.where(size > 1, math.pi / 2 - angle, angle), x)


def _odd_series(x: Scalar, square: Scalar, coefficients: Sequence[float]) -> Scalar:
    """x + x^3 P(x^2). Horner's rule on pairs of terms halves the chain of dependent operations."""
    fourth = square * square
    *lower, series = (
        pair[0] + square * pair[1] if len(pair) == 2 else scalar.constant(pair[0], x.dtype)
        for pair in (coefficients[start : start + 2] for start in range(0, len(coefficients), 2))
    )
    for pair in reversed(lower):
        series = pair + fourth * series
    return x + x * square * series


def _with_sign(size: Scalar, x: Scalar) -> Scalar:
    return scalar.where(x < 0, -size, size)
