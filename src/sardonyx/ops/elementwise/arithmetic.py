"""Sums, products and quotients. Integers wrap, and their division truncates."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from sardonyx import scalar
from sardonyx.errors import ModelError, RunError
from sardonyx.ir import dims, dtypes
from sardonyx.ir.builder import Builder, Value
from sardonyx.ir.dims import Dim
from sardonyx.ir.dtypes import Array
from sardonyx.ops.elementwise.family import Elementwise, LegacyBroadcasting, Unary
from sardonyx.ops.operator import Backward
from sardonyx.ops.registry import register
from sardonyx.scalar import Scalar


@register
class Add(LegacyBroadcasting):
    evaluate = formula = on_sizes = staticmethod(operator.add)

    def gradient(self, b: Builder, back: Backward, left: Value, right: Value) -> tuple[Value, Value]:
        return back.grad, back.grad


@register
class Sub(LegacyBroadcasting):
    evaluate = formula = on_sizes = staticmethod(operator.sub)

    def gradient(self, b: Builder, back: Backward, left: Value, right: Value) -> tuple[Value, Value]:
        return back.grad, -back.grad


@register
class Mul(LegacyBroadcasting):
    evaluate = formula = on_sizes = staticmethod(operator.mul)

    def gradient(self, b: Builder, back: Backward, left: Value, right: Value) -> tuple[Value, Value]:
        return back.grad * right, back.grad * left


@register
class Div(LegacyBroadcasting):
    formula = staticmethod(operator.truediv)

    def evaluate(self, dividend: Array, divisor: Array) -> Any:
        if dtypes.is_float(dividend.dtype):
            return dividend / divisor
        _check_divisor(dividend, divisor)
        return truncated_division(dividend, divisor)

    def on_sizes(self, dividend: Dim, divisor: Dim) -> Dim | None:
        return _truncated_quotient(dividend, divisor)

    def gradient(self, b: Builder, back: Backward, dividend: Value, divisor: Value) -> tuple[Value, Value]:
        scaled = back.grad / divisor
        return scaled, -scaled * back.output


@register
class Mod(Elementwise):
    fmod: int

    def validate(self) -> None:
        if self.fmod not in (0, 1):
            raise ModelError(f"fmod must be 0 or 1, not {self.fmod}")

    def evaluate(self, dividend: Array, divisor: Array) -> Any:
        if not dtypes.is_float(dividend.dtype):
            _check_divisor(dividend, divisor)
        return np.fmod(dividend, divisor) if self.fmod else np.mod(dividend, divisor)

    def formula(self, dividend: Scalar, divisor: Scalar) -> Scalar:
        rest = scalar.remainder(dividend, divisor)
        if self.fmod or rest.dtype.kind == "u":
            return rest
        # The result takes the divisor's sign; `abs` gives it to a floating-point zero too.
        if_negative = scalar.where(rest > 0, rest + divisor, -abs(rest) if dtypes.is_float(rest.dtype) else rest)
        if_positive = scalar.where(rest < 0, rest + divisor, abs(rest))
        return scalar.where(divisor < 0, if_negative, if_positive)

    def on_sizes(self, dividend: Dim, divisor: Dim) -> Dim | None:
        if not self.fmod:
            return dividend % divisor
        quotient = _truncated_quotient(dividend, divisor)
        return None if quotient is None else dividend - quotient * divisor

    def gradient(self, b: Builder, back: Backward, dividend: Value, divisor: Value) -> tuple[Value, Value]:
        return back.grad, back.grad * b.Round((back.output - dividend) / divisor)


@register
class Sum(Elementwise):
    since = 6

    def evaluate(self, *terms: Any) -> Any:
        return reduce(operator.add, terms)

    formula = evaluate

    def gradient(self, b: Builder, back: Backward, *terms: Value) -> tuple[Value, ...]:
        return (back.grad,) * len(terms)


@register
class Mean(Elementwise):
    since = 6

    def evaluate(self, *terms: Array) -> Any:
        return self._mean(np.where, terms)

    def formula(self, *terms: Scalar) -> Any:
        return self._mean(scalar.where, terms)

    @staticmethod
    def _mean(where: Any, terms: Sequence[Any]) -> Any:
        """Where the sum overflows, the terms are first divided by a power of two, which is exact."""
        count, unit = len(terms), 2.0 ** len(terms).bit_length()
        total = reduce(operator.add, terms)
        scaled = reduce(operator.add, (term * (1 / unit) for term in terms))
        return where(abs(total) < math.inf, total / count, scaled / (count / unit))

    def gradient(self, b: Builder, back: Backward, *terms: Value) -> tuple[Value, ...]:
        return (back.grad / len(terms),) * len(terms)


@register
class Neg(Unary):
    since = 6
    evaluate = formula = on_sizes = staticmethod(operator.neg)

    def gradient(self, b: Builder, back: Backward, x: Value) -> Value:
        return -back.grad


@register
class Abs(Unary):
    since = 6
    evaluate = formula = staticmethod(operator.abs)

    def on_sizes(self, x: Dim) -> Dim:
        return dims.maximum(x, -x)

    def derivative(self, b: Builder, x: Value, y: Value) -> Value:
        return b.Sign(x)


@register
class Reciprocal(Unary):
    since = 6

    def evaluate(self, x: Any) -> Any:
        return 1 / x

    formula = evaluate

    def derivative(self, b: Builder, x: Value, y: Value) -> Value:
        return -(y * y)


def truncated_division(dividend: Array, divisor: Array | int) -> Array:
    """The quotient of integers, rounded towards zero where NumPy's `//` rounds down."""
    return np.asarray((dividend - np.fmod(dividend, divisor)) // divisor)


def _check_divisor(dividend: Array, divisor: Array) -> None:
    if dividend.size and not divisor.all():
        place = np.argwhere(np.atleast_1d(divisor) == 0)[0].tolist()
        raise RunError(f"integer division by zero: the divisor is 0 at index {place}")


def _truncated_quotient(dividend: Dim, divisor: Dim) -> Dim | None:
    """`truncated_division` on dimensions: the dividend's positive and negative parts are divided separately."""
    is_positive = dims.at_most(0, divisor)
    if is_positive is None:
        return None
    if not is_positive:
        dividend, divisor = -dividend, -divisor
    above = dims.maximum(dividend, 0)
    below = above - dividend
    return above // divisor - below // divisor
