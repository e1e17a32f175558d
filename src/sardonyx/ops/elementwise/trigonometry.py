"""Circular and hyperbolic functions, and their inverses."""

from __future__ import annotations

import math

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
        return _arctangent(x / scalar.sqrt((1 - x) * (1 + x)))

    def derivative(self, b: Builder, x: Value, y: Value) -> Value:
        return 1 / b.Sqrt((1 - x) * (1 + x))


@register
class Acos(Unary):
    evaluate = np.arccos

    def formula(self, x: Scalar) -> Scalar:
        return 2 * _arctangent(scalar.sqrt((1 - x) / (1 + x)))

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


def _arctangent(x: Scalar) -> Scalar:
    """Reflected into [0, 1] and halved twice, the angle is small enough for a short Taylor series."""
    size = abs(x)
    tangent = scalar.minimum(size, 1 / size)
    for _ in range(2):
        tangent = tangent / (1 + scalar.sqrt(1 + tangent * tangent))
    square, series = tangent * tangent, scalar.constant(0, x.dtype)
    for term in reversed(range(11 if x.dtype == FLOAT64 else 5)):
        series = 1 / (2 * term + 1) - square * series
    angle = 4 * tangent * series
    return _with_sign(scalar.where(size > 1, math.pi / 2 - angle, angle), x)


def _with_sign(size: Scalar, x: Scalar) -> Scalar:
    return scalar.where(x < 0, -size, size)
