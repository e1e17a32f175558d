"""A small language for element-wise math, which any device can turn into code.

Every device provides these functions. Anything else is composed from them. A formula is a plain function:

    def swish(x: Scalar) -> Scalar:
        return x / (1 + scalar.exp(-x))
"""

from __future__ import annotations

from collections.abc import Callable

from sardonyx.ir.dtypes import BOOL, is_float
from sardonyx.ir.scalar import Scalar, apply, argument, constant, position, unify

__all__ = [
    "Scalar",
    "argument",
    "ceil",
    "constant",
    "cos",
    "erf",
    "exp",
    "expm1",
    "floor",
    "is_nan",
    "log",
    "log1p",
    "maximum",
    "minimum",
    "position",
    "power",
    "remainder",
    "round_even",
    "sin",
    "sqrt",
    "tanh",
    "where",
]


def _of_floats(operation: str) -> Callable[[Scalar], Scalar]:
    def function(x: Scalar) -> Scalar:
        if not is_float(x.dtype):
            raise TypeError(f"{operation} needs a floating-point operand, not {x.dtype}")
        return apply(operation, x)

    return function


exp, expm1, log, log1p = map(_of_floats, ("exp", "expm1", "log", "log1p"))
sqrt, erf, tanh, sin, cos = map(_of_floats, ("sqrt", "erf", "tanh", "sin", "cos"))
floor, ceil, round_even = map(_of_floats, ("floor", "ceil", "round_even"))


def maximum(left: Scalar | float, right: Scalar | float) -> Scalar:
    """The larger operand; NaN if either is NaN."""
    return apply("maximum", left, right)


def minimum(left: Scalar | float, right: Scalar | float) -> Scalar:
    """The smaller operand; NaN if either is NaN."""
    return apply("minimum", left, right)


def power(base: Scalar | float, exponent: Scalar | float) -> Scalar:
    """C's `pow` for floats. For integers the exponent counts as unsigned, and the result wraps."""
    return apply("power", base, exponent)


def remainder(dividend: Scalar | float, divisor: Scalar | float) -> Scalar:
    """What a truncating division leaves: it has the sign of the dividend."""
    return apply("remainder", dividend, divisor)


def is_nan(x: Scalar) -> Scalar:
    return ~x.equals(x)


def where(condition: Scalar, if_true: Scalar | float, if_false: Scalar | float) -> Scalar:
    """Both sides are computed, and one is taken. At least one must be a `Scalar`, to give the type."""
    if condition.dtype != BOOL:
        raise TypeError(f"a condition must be boolean, not {condition.dtype}")
    sides = unify((if_true, if_false))
    return Scalar("where", sides[0].dtype, (condition, *sides))
