"""Conversions to and from the `BYTE_CODED` types, as scalar formulas on their bits. They match `conversion`."""

from __future__ import annotations

import math

import numpy as np

from sardonyx import scalar
from sardonyx.ir import dtypes
from sardonyx.ir.dtypes import FLOAT32, FLOAT64, INT32, DType
from sardonyx.ir.narrow import INT8, UINT8
from sardonyx.ir.scalar import bitcast
from sardonyx.ir.types import Unknown
from sardonyx.ops.elementwise.conversion import E8M0, E8M0_BIAS, E8M0_NAN, bit_width, limits, truncation_bounds
from sardonyx.scalar import Scalar


def decode(x: Scalar) -> Scalar:
    """The same number as int8 or as float32."""
    kind = limits(x.dtype)
    if dtypes.is_integer(x.dtype):
        unused = 8 - bit_width(x.dtype)
        return (bitcast(x, INT8 if kind.min else UINT8) << unused >> unused).astype(INT8)
    code = bitcast(x, UINT8).astype(INT32)
    if x.dtype == E8M0:
        power = scalar.where(code.equals(0), 2.0**-E8M0_BIAS, bitcast(code << 23, FLOAT32))
        return scalar.where(code.equals(E8M0_NAN), math.nan, power)
    sign = 1 << (kind.bits - 1)
    magnitude = code & (sign - 1)
    normal = bitcast((magnitude << (23 - kind.nmant)) + ((126 + kind.minexp) << 23), FLOAT32)
    size = scalar.where(magnitude < 1 << kind.nmant, magnitude.astype(FLOAT32) * float(kind.smallest_subnormal), normal)
    size = scalar.where(magnitude > _code(float(kind.max), x.dtype), math.nan, size)
    if np.isinf(np.array(math.inf).astype(x.dtype)):
        size = scalar.where(magnitude.equals(_code(math.inf, x.dtype)), math.inf, size)
    number = scalar.where(code < sign, size, -size)
    return number if _code(-0.0, x.dtype) else scalar.where(code.equals(sign), math.nan, number)


def encode(x: Scalar, target: DType, *, saturate: bool, round_mode: str) -> Scalar:
    """`x` is of one of NumPy's own types, but not float16."""
    if dtypes.is_integer(target):
        if dtypes.is_float(x.dtype):
            below, above = truncation_bounds(target)
            x = scalar.where((x > below) & (x < above), x, 0).astype(INT32)
        code = x.astype(UINT8) & ((1 << bit_width(target)) - 1)
    elif target == E8M0:
        if dtypes.is_integer(x.dtype) and x.dtype.itemsize == 8:
            raise Unknown("integers that float64 would round")
        code = _power_of_two(x.astype(FLOAT64), saturate, round_mode)
    else:  # An integer that float32 rounds is beyond the range of any target.
        code = _rounded(x if x.dtype == FLOAT64 else x.astype(FLOAT32), target, saturate)
    return bitcast(code.astype(UINT8), target)


def _rounded(x: Scalar, target: DType, saturate: bool) -> Scalar:
    kind, wide, integers = limits(target), np.finfo(x.dtype), np.dtype(f"i{x.dtype.itemsize}")
    dropped, largest = wide.nmant - kind.nmant, float(kind.max)
    size = scalar.minimum(abs(x), largest if saturate else 2 * largest)
    # Adding a power of two whose last place is the target's rounds `size`, and leaves its significand in the low bits.
    lowest = bitcast(scalar.constant(float(kind.smallest_normal), x.dtype), integers)
    power = scalar.maximum(bitcast(size, integers) & -(1 << wide.nmant), lowest)
    rounder = power + (dropped << wide.nmant)
    magnitude = ((power - lowest) >> dropped) + (bitcast(size + bitcast(rounder, x.dtype), integers) - rounder)
    magnitude = scalar.where(magnitude > _code(largest, target), _code(math.inf, target), magnitude)

    is_negative, sign = bitcast(x, integers) < 0, 1 << (kind.bits - 1)
    has_sign = is_negative if _code(-0.0, target) else is_negative & (magnitude > 0)
    nan = scalar.where(is_negative, scalar.constant(_code(-math.nan, target), integers), _code(math.nan, target))
    return scalar.where(scalar.is_nan(x), nan, scalar.where(has_sign, magnitude | sign, magnitude))


def _power_of_two(x: Scalar, saturate: bool, round_mode: str) -> Scalar:
    size = abs(x)
    within = scalar.minimum(scalar.maximum(size, 2.0**-E8M0_BIAS), 2.0**E8M0_BIAS)
    carry = {"up": (1 << 52) - 1, "down": 0, "nearest": 1 << 51}[round_mode]
    code = ((bitcast(within, np.int64) + carry) >> 52) + (E8M0_BIAS - 1023)
    return scalar.where(scalar.is_nan(x) if saturate else ~within.equals(size), E8M0_NAN, code)


def _code(number: float, dtype: DType) -> int:
    with np.errstate(all="ignore"):
        return int(np.array(number).astype(dtype).view(UINT8))
