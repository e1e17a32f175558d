"""Converting arrays between element types, with the standard's rounding and saturation."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from sardonyx.errors import RunError
from sardonyx.ir import dtypes
from sardonyx.ir.dtypes import FLOAT64, INT64, STRING, Array, DType
from sardonyx.ops.elementwise.truncation import truncate_array

ROUND_MODES = ("up", "down", "nearest")

E8M0 = np.dtype(ml_dtypes.float8_e8m0fnu)
E8M0_BIAS, E8M0_NAN = 127, 255
_SPELLINGS = {"nan": "NaN", "inf": "INF", "-inf": "-INF"}


def limits(dtype: DType) -> Any:
    """The `min`, `max` and `bits` of an integer or floating-point type."""
    describe: Any = ml_dtypes.iinfo if dtypes.is_integer(dtype) else ml_dtypes.finfo
    return describe(dtype)


def bit_width(dtype: DType) -> int:
    """How many bits ONNX gives an element. In memory, each of the narrowest types still takes a byte."""
    return int(limits(dtype).bits) if dtypes.is_integer(dtype) or dtypes.is_float(dtype) else 8 * dtype.itemsize


def truncation_bounds(target: DType) -> tuple[float, float]:
    """A float between these is truncated and wrapped into `target`, an integer type narrower than a byte.

    Any other gives zero. ONNX leaves floats out of range undefined, but its test cases have them, and expect what the
    installed ml_dtypes gives. That wraps them before version 0.7, and gives zero from then on.
    """
    kind = limits(target)
    with np.errstate(invalid="ignore"):
        wraps = np.array(kind.max + 2, np.float32).astype(target) != 0
    return (-(2.0**31), 2.0**31) if wraps else (kind.min - 1.0, kind.max + 1.0)


def convert(x: Array, target: DType, *, saturate: bool = True, round_mode: str = "up") -> Array:
    """`x` as `target`. Floats round once, to nearest even; integers truncate and wrap."""
    if x.dtype == target:
        return x
    with np.errstate(all="ignore"):
        x = _parse(x, target) if x.dtype.kind in "OUST" else _native(x)
        if target == STRING:
            return _each(_spell, x)
        if target == E8M0:
            return _to_power_of_two(x.astype(FLOAT64), saturate, round_mode)
        if _is_native(target):
            is_truncated = dtypes.is_float(x.dtype) and dtypes.is_integer(target)
            return truncate_array(x, target) if is_truncated else x.astype(target, copy=False)
        if dtypes.is_integer(target):  # Narrower than a byte.
            if dtypes.is_float(x.dtype):
                below, above = truncation_bounds(target)
                x = np.where((x > below) & (x < above), x, 0)
            return x.astype(INT64).astype(target)
        x = x if dtypes.is_float(x.dtype) else _to_roundable(x)
        if saturate and target.itemsize == 1:
            largest = float(limits(target).max)
            x = np.asarray(x.clip(-largest, largest))
        return (_round_to_odd(x) if x.dtype == FLOAT64 else x).astype(target)


def _is_native(dtype: DType) -> bool:
    return dtype.type.__module__ == "numpy"


def _native(x: Array) -> Array:
    """The same values in one of NumPy's own types, from which every conversion exists."""
    return x.astype(np.int8) if dtypes.is_integer(x.dtype) and not _is_native(x.dtype) else dtypes.widen(x)


def _to_roundable(x: Array) -> Array:
    """Integers as float64. Bits that do not fit set a sticky bit, which avoids double rounding afterwards."""
    if x.itemsize < 8:
        return x.astype(FLOAT64)
    dropped = x & 0x7FF
    marked = np.where(dropped == 0, x, (x - dropped) | 0x800)
    return np.where(np.abs(x.astype(FLOAT64)) < 2.0**53, x, marked).astype(FLOAT64)


def _round_to_odd(x: Array) -> Array:
    """float64 as float32, whose last bit is set if any was lost, so that rounding it again gives the nearest value."""
    nearest = x.astype(np.float32)
    toward_zero = nearest.view(np.uint32) - (np.abs(nearest) > np.abs(x))
    return np.asarray(toward_zero | (nearest != x)).view(np.float32)


def _to_power_of_two(x: Array, saturate: bool, round_mode: str) -> Array:
    size = np.abs(x)
    within = size.clip(2.0**-E8M0_BIAS, 2.0**E8M0_BIAS)
    fraction, exponent = np.frexp(within)
    rounds_up = {"up": fraction > 0.5, "down": False, "nearest": fraction >= 0.75}[round_mode]
    is_nan = np.isnan(x) if saturate else within != size
    codes = np.where(is_nan, E8M0_NAN, exponent - 1 + rounds_up + E8M0_BIAS)
    return np.asarray(codes.astype(np.uint8).view(E8M0))


def _each(function: Callable[[Any], Any], x: Array) -> Array:
    return np.asarray(np.frompyfunc(function, 1, 1)(x), object)


def _spell(number: float) -> str:
    """Eight significant digits for a float, as in the standard's example and in ONNX Runtime."""
    text = f"{number:.8g}" if isinstance(number, float) else f"{number:d}"
    return _SPELLINGS.get(text, text)


def _parse(x: Array, target: DType) -> Array:
    is_whole = dtypes.is_integer(target)

    def number(text: str) -> float:
        try:
            return _parse_integer(text) % 2**64 if is_whole else float(text)
        except (OverflowError, ValueError):
            raise RunError(f"the string {text!r} cannot be read as {target}") from None

    return _each(number, x).astype(np.uint64 if is_whole else FLOAT64)


def _parse_integer(text: str) -> int:
    """Digits alone are read exactly. A fraction is dropped."""
    try:
        return int(text)
    except ValueError:
        return int(float(text))
