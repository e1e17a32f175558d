"""From floats to integers, with one result on every device and processor.

ONNX leaves NaN and values out of range undefined, and processors differ. Here they do what they do on x86-64: a
float is truncated to a signed *carrier* of 32 or 64 bits, and that wraps into the target. Whatever the carrier
cannot hold becomes its lowest value.
"""

from __future__ import annotations

from types import ModuleType
from typing import Any

import numpy as np

from sardonyx import scalar
from sardonyx.ir.dtypes import INT32, INT64, Array, DType
from sardonyx.scalar import Scalar


def truncate_array(x: Array, target: DType) -> Array:
    """`x` is float32 or float64, and `target` one of NumPy's own integer types."""
    try:
        # IEEE 754 has the processor flag what it cannot convert, so the common case needs no range check.
        with np.errstate(invalid="raise"):
            carried = x.astype(_carrier(target))
    except FloatingPointError:
        carried = _within_carrier(np, x, target).astype(_carrier(target))
    return carried.view(target) if carried.itemsize == target.itemsize else carried.astype(target)


def truncate_scalar(x: Scalar, target: DType) -> Scalar:
    within: Scalar = _within_carrier(scalar, x, target)
    return within.astype(_carrier(target)).astype(target)


def _carrier(target: DType) -> DType:
    return INT32 if np.can_cast(target, INT32) else INT64


def _within_carrier(functions: ModuleType, x: Any, target: DType) -> Any:
    """`x`, replaced where necessary by a float that the carrier can hold. `functions` is `numpy` or `scalar`."""
    if target == np.uint64:  # No carrier holds its upper half, but these negative numbers have the same bits.
        x = functions.where(x >= 2.0**63, x - 2.0**64, x)
    lowest = float(np.iinfo(_carrier(target)).min)
    return functions.where(abs(x) < -lowest, x, lowest)
