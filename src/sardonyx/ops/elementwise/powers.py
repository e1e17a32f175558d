"""Powers, roots, exponentials and logarithms."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from sardonyx import scalar
from sardonyx.errors import RunError
from sardonyx.ir import dtypes
from sardonyx.ir.builder import Builder, Value
from sardonyx.ir.dtypes import FLOAT64, INT64, Array, DType
from sardonyx.ir.primitives import Map
from sardonyx.ir.types import TensorType
from sardonyx.ops.elementwise.conversion import convert
from sardonyx.ops.elementwise.family import LegacyBroadcasting, Unary
from sardonyx.ops.elementwise.truncation import truncate_scalar
from sardonyx.ops.operator import Backward
from sardonyx.ops.registry import register
from sardonyx.scalar import Scalar

#: Whole exponents up to this size become multiplications; beyond it their rounding errors would add up.
_MOST_FACTORS = 8


@register
class Pow(LegacyBroadcasting):
    def evaluate(self, base: Array, exponent: Array) -> Any:
        power = _sole_element(exponent)
        if _is_product(power, base.dtype):
            return _product(base, power).reshape(np.broadcast_shapes(base.shape, exponent.shape))
        if not dtypes.is_float(base.dtype) and not dtypes.is_float(exponent.dtype):
            return _integer_power(base, exponent)
        common = _common_type(base.dtype, exponent.dtype)
        result = np.power(base.astype(common, copy=False), exponent.astype(common, copy=False))
        if (exponent == 0.5).all():  # NumPy then takes a square root; see `_root`.
            result = np.where(base == -np.inf, np.inf, np.abs(result))
        return result if dtypes.is_float(base.dtype) else convert(np.asarray(result), base.dtype)

    def lower(self, base: TensorType, exponent: TensorType) -> Map | None:
        power = _sole_element(exponent.constant)
        if _is_product(power, base.element):
            return Map.of(lambda x: _product(x, power), base)
        if not dtypes.is_float(base.element):
            return Map.of(_power_of_integer, base, exponent)
        if power in (0.5, -0.5):
            return Map.of(lambda x: _root(x) if power > 0 else 1 / _root(x), base)
        common = _common_type(base.element, exponent.element)
        return Map.of(lambda x, y: scalar.power(x.astype(common), y.astype(common)).astype(x.dtype), base, exponent)

    def gradient(self, b: Builder, back: Backward, base: Value, exponent: Value) -> tuple[Value, Value | None]:
        zero = b.like(0, base)
        power = b.CastLike(exponent, base)
        if _sole_element(exponent.constant) == 2:
            slope = base * power
        else:
            # A zero exponent has no slope, even at zero, where a power of -1 would be infinite.
            slope = power * base ** b.Where(b.Equal(power, zero), zero, power - 1)
        if not back.needed[1]:
            return back.grad * slope, None
        is_flat = b.Equal(base, zero) & (power >= 0)
        return back.grad * slope, b.CastLike(back.grad * back.output * b.Log(b.Where(is_flat, 1.0, base)), exponent)


@register
class Sqrt(Unary):
    since = 6
    evaluate = np.sqrt
    formula = staticmethod(scalar.sqrt)

    def gradient(self, b: Builder, back: Backward, x: Value) -> Value:
        return back.grad / (2 * back.output)


@register
class Exp(Unary):
    since = 6
    evaluate = np.exp
    formula = staticmethod(scalar.exp)

    def derivative(self, b: Builder, x: Value, y: Value) -> Value:
        return y


@register
class Expm1(Unary):
    evaluate = np.expm1
    formula = staticmethod(scalar.expm1)

    def derivative(self, b: Builder, x: Value, y: Value) -> Value:
        return b.Exp(x)


@register
class Log(Unary):
    since = 6
    evaluate = np.log
    formula = staticmethod(scalar.log)

    def gradient(self, b: Builder, back: Backward, x: Value) -> Value:
        return back.grad / x


@register
class Log1p(Unary):
    evaluate = np.log1p
    formula = staticmethod(scalar.log1p)

    def gradient(self, b: Builder, back: Backward, x: Value) -> Value:
        return back.grad / (1 + x)


def _sole_element(array: Array | None) -> float:
    """The value of a one-element constant. For anything else NaN, which equals no special case."""
    return math.nan if array is None or array.size != 1 else float(array.item())


def _is_product(power: float, base: DType) -> bool:
    if not (power.is_integer() and 1 <= abs(power) <= _MOST_FACTORS):
        return False
    return dtypes.is_float(base) or power > 0


def _product(base: Any, power: float) -> Any:
    """`base` to a whole power other than 0, by repeated squaring. It is an array or a `Scalar`."""
    if power < 0:
        return 1 / _product(base, -power)
    if power == 1:
        return base
    half = _product(base, power // 2)
    return half * half * base if power % 2 else half * half


def _root(x: Scalar) -> Scalar:
    """C's `pow(x, 0.5)`, which unlike the square root is positive at -0 and at minus infinity."""
    return scalar.where(x.equals(-math.inf), math.inf, abs(scalar.sqrt(x)))


def _common_type(base: DType, exponent: DType) -> DType:
    """A float type that holds both operands exactly enough that an odd exponent stays odd."""
    return dtypes.working(base) if dtypes.working(base) == dtypes.working(exponent) else FLOAT64


def _power_of_integer(base: Scalar, exponent: Scalar) -> Scalar:
    if dtypes.is_float(exponent.dtype):
        return truncate_scalar(scalar.power(base.astype(FLOAT64), exponent.astype(FLOAT64)), base.dtype)
    count = exponent.astype(INT64)
    if exponent.dtype.kind == "i":  # The reciprocal is 1, -1 or 0, or else a division by zero.
        base, count = scalar.where(count < 0, 1 / scalar.where(count < 0, base, 1), base), abs(count)
    return scalar.power(base.astype(INT64), count).astype(base.dtype)


def _integer_power(base: Array, exponent: Array) -> Array:
    """The exact power, wrapped. A negative exponent gives a reciprocal, truncated like any quotient."""
    is_reciprocal = exponent < 0
    if (is_reciprocal & (base == 0)).any():
        raise RunError(f"integer division by zero: 0 is raised to a negative power, down to {exponent.min()}")
    count = np.where(is_reciprocal, exponent & 1, exponent).astype(np.uint64)
    result = np.power(base.astype(np.uint64), count).astype(base.dtype)
    return np.where(is_reciprocal & (np.abs(base) != 1), 0, result)
