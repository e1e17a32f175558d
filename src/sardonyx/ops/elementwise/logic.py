"""Comparisons, tests, and operators on truth values and bits."""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np

from sardonyx import scalar
from sardonyx.ir import dims
from sardonyx.ir.dims import Dim
from sardonyx.ir.dtypes import BOOL, Array
from sardonyx.ops.elementwise.family import LegacyBroadcasting, Predicate, Stepwise
from sardonyx.ops.registry import register
from sardonyx.scalar import Scalar


@register
class Equal(Predicate, LegacyBroadcasting):
    evaluate = np.equal
    formula = staticmethod(Scalar.equals)
    on_sizes = staticmethod(dims.equal)


@register
class Less(Predicate, LegacyBroadcasting):
    evaluate = formula = staticmethod(operator.lt)

    def on_sizes(self, left: Dim, right: Dim) -> bool | None:
        return dims.at_most(left + 1, right)


@register
class Greater(Predicate, LegacyBroadcasting):
    evaluate = formula = staticmethod(operator.gt)

    def on_sizes(self, left: Dim, right: Dim) -> bool | None:
        return dims.at_most(right + 1, left)


@register
class LessOrEqual(Predicate):
    evaluate = formula = staticmethod(operator.le)
    on_sizes = staticmethod(dims.at_most)


@register
class GreaterOrEqual(Predicate):
    evaluate = formula = staticmethod(operator.ge)

    def on_sizes(self, left: Dim, right: Dim) -> bool | None:
        return dims.at_most(right, left)


@register
class IsNaN(Predicate):
    evaluate = np.isnan
    formula = staticmethod(scalar.is_nan)


@register
class IsInf(Predicate):
    detect_negative: int
    detect_positive: int

    def evaluate(self, x: Array) -> Any:
        return np.isinf(x) & np.where(x < 0, bool(self.detect_negative), bool(self.detect_positive))

    def formula(self, x: Scalar) -> Scalar:
        if self.detect_negative and self.detect_positive:
            return abs(x).equals(math.inf)
        if self.detect_negative or self.detect_positive:
            return x.equals(math.inf if self.detect_positive else -math.inf)
        return scalar.constant(False, BOOL)


@register
class And(Predicate, LegacyBroadcasting):
    evaluate = formula = staticmethod(operator.and_)


@register
class Or(Predicate, LegacyBroadcasting):
    evaluate = formula = staticmethod(operator.or_)


@register
class Xor(Predicate, LegacyBroadcasting):
    evaluate = formula = staticmethod(operator.xor)


@register
class Not(Predicate):
    evaluate = formula = staticmethod(operator.invert)


@register
class BitwiseAnd(Stepwise):
    evaluate = formula = staticmethod(operator.and_)


@register
class BitwiseOr(Stepwise):
    evaluate = formula = staticmethod(operator.or_)


@register
class BitwiseXor(Stepwise):
    evaluate = formula = staticmethod(operator.xor)


@register
class BitwiseNot(Stepwise):
    evaluate = formula = staticmethod(operator.invert)


@register
class BitShift(Stepwise):
    """A count that is negative, or not below the width, shifts every bit out."""

    direction: str

    def validate(self) -> None:
        self.choice("direction", ("LEFT", "RIGHT"))

    def evaluate(self, x: Array, count: Array) -> Any:
        last = 8 * x.itemsize - 1
        is_valid = (count >= 0) & (count <= last)
        if self.direction == "LEFT":
            return np.where(is_valid, x << count, 0)
        return np.where(is_valid, x >> count, x >> last >> 1)

    def formula(self, x: Scalar, count: Scalar) -> Scalar:
        return x << count if self.direction == "LEFT" else x >> count
