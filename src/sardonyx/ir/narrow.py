"""The narrow element types that are compiled, and the scalar operation that makes bytes of floats."""

from __future__ import annotations

import ml_dtypes
import numpy as np

from sardonyx.ir.dtypes import FLOAT16
from sardonyx.ir.scalar import Scalar

INT8, UINT8, INT16, BFLOAT16 = map(np.dtype, (np.int8, np.uint8, np.int16, ml_dtypes.bfloat16))
NARROW_FLOATS = FLOAT16, BFLOAT16
#: The floats of at most 8 bits, and the integers of fewer. Each takes a byte, which kernels only move and bitcast.
BYTE_CODED = frozenset(
    np.dtype(getattr(ml_dtypes, name))
    for name in (
        *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"),
        *("float6_e2m3fn", "float6_e3m2fn", "float4_e2m1fn", "int4", "uint4", "int2", "uint2"),
    )
)


def quantize(value: Scalar, zero_point: Scalar) -> Scalar:
    """round_even(value) + zero_point for a float32, saturated to the zero point's 8-bit type. NaN gives the lowest."""
    return Scalar("quantize", zero_point.dtype, (value, zero_point))
