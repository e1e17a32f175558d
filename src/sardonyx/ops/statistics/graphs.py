"""Sums and norms as graphs without branches, so that each fuses into one loop.

A type narrower than float64 is summed in a type whose range holds every square. float64 has no such type, so its
elements are first multiplied by a power of two, which is exact.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from sardonyx.ir import dtypes
from sardonyx.ir.builder import Builder, Value
from sardonyx.ir.dtypes import FLOAT16, FLOAT32, FLOAT64, DType
from sardonyx.ops.building import total
from sardonyx.ops.statistics.arrays import MOST_TERMS

#: The domain of the operators that only decompositions use.
DOMAIN = "sardonyx.internal"

#: For each type that needs it, the magnitude beyond which (and below whose reciprocal) data is rescaled, and by how
#: much. After that, a float32 norm and its reciprocal are normal numbers, and so is a float64 sum of squares.
_RESCALING = {FLOAT32: (2.0**100, 2.0**32), FLOAT64: (2.0**400, 2.0**600)}


@dataclass(frozen=True)
class Reducer:
    """The axes that a statistic is taken over."""

    #: `reduce(op_type, x)` applies a Reduce operator over them.
    reduce: Callable[[str, Value], Value]
    #: Shapes a result of `reduce` to broadcast against its input.
    restore: Callable[[Value], Value] = lambda reduced: reduced

    @staticmethod
    def over(b: Builder, axes: Sequence[int]) -> Reducer:
        """`axes` are kept with length 1. There may be none."""
        return Reducer(lambda op_type, x: b.op(op_type, x, axes) if axes else x)

    def sum(self, x: Value) -> Value:
        return self.reduce("ReduceSum", x)


def wide_type(dtype: DType) -> DType:
    """The type in which sums of elements of `dtype`, and of their squares, stay in range. float64 has none."""
    return FLOAT32 if dtype == FLOAT16 else FLOAT64


def wide_square(b: Builder, x: Value, wide: DType) -> Value:
    if x.dtype != wide and wide == FLOAT64:
        return b.op("WideSquare", x, domain=DOMAIN)
    x = b.cast(x, wide)
    return x * x


def rescaling(b: Builder, magnitude: Value, dtype: DType, *, scales_up: bool = True) -> Value:
    """A power of two that brings data of `dtype` and of this magnitude well within range. Ordinary data gets 1."""
    limit, factor = _RESCALING[dtype]
    scale = b.like(1, magnitude)
    if scales_up:
        scale = b.Where(magnitude < 1 / limit, factor, scale)
    return b.Where(magnitude > limit, 1 / factor, scale)


def scaled_sum(b: Builder, x: Value, reducer: Reducer) -> tuple[Value, Value | None]:
    """The sum of floats as a product `part * unit`, neither of which overflows. A unit of None is 1."""
    if x.dtype != FLOAT64:
        return reducer.sum(b.cast(x, wide_type(x.dtype))), None
    # The second sum is used only where the first overflows, because its smallest terms underflow.
    plain, scaled = map(reducer.sum, b.multi("WithScaledCopy", x, outputs=2, domain=DOMAIN, scale=1 / MOST_TERMS))
    is_finite = b.Abs(plain) < math.inf
    return b.Where(is_finite, plain, scaled), b.Where(is_finite, b.like(1, x), MOST_TERMS)


def divided_sum(b: Builder, x: Value, reducer: Reducer, divisor: Callable[[Value], Value]) -> Value:
    """The sum of floats divided by `divisor(sum)`, in their `wide_type`."""
    part, unit = scaled_sum(b, x, reducer)
    quotient = part / divisor(part)
    return quotient if unit is None else quotient * unit


def p_norm(b: Builder, parts: Sequence[Value], p: float, reducer: Reducer, source: DType | None = None) -> Value:
    """The p-norm over all of `parts`, which broadcast, and over the axes of `reducer`. It may have a wider type.

    `source` is the type whose range bounds the parts, if that is narrower than theirs. At zero, where the norm has a
    corner, its gradient is zero.
    """
    dtype = parts[0].dtype

    def root_of_sum(terms: Sequence[Value], wide: DType) -> Value:
        powers = (wide_square(b, each, wide) if p == 2 else b.Abs(b.cast(each, wide)) ** float(p) for each in terms)
        power_sum = reducer.sum(total(powers))
        is_positive = power_sum > 0
        safe = b.Where(is_positive, power_sum, 1.0)
        return b.Where(is_positive, b.Sqrt(safe) if p == 2 else safe ** (1 / p), power_sum)

    if p == 1:  # It overflows only if its result does.
        return reducer.sum(total(b.Abs(b.cast(each, dtypes.working(dtype))) for each in parts))
    if wide := _type_for_powers(source or dtype, p):
        return root_of_sum(parts, wide)
    parts = [b.cast(each, FLOAT64) for each in parts]
    largest = reducer.reduce("ReduceMax", b.Max(*map(b.Abs, parts)))
    if p == 2:
        scale = rescaling(b, largest, FLOAT64)
        return root_of_sum([each * reducer.restore(scale) for each in parts], FLOAT64) / scale
    unit = b.Where((largest > 0) & (largest < math.inf), largest, 1.0)
    return root_of_sum([each / reducer.restore(unit) for each in parts], FLOAT64) * unit


def _type_for_powers(dtype: DType, p: float) -> DType | None:
    """The narrowest type in which the p-th power of every number of `dtype` is a normal number, if there is one."""
    if dtype == FLOAT64:
        return None
    binades = p * (24 if dtype == FLOAT16 else 149)
    return FLOAT32 if binades <= 96 else FLOAT64 if binades <= 960 else None
