"""How far one value is from another."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from sardonyx.ir import dtypes
from sardonyx.ir.dtypes import Array, DType
from sardonyx.ir.types import TensorType

_RELATIVE = {"float64": 1e-7, "complex128": 1e-7, "float32": 1e-4, "complex64": 1e-4, "float16": 4e-3}
_RELATIVE_FOR_NARROWER = 3e-2
_SAMPLE = 4096
#: An element of this magnitude is taken for a part of a mask.
_HUGE = 1e9


@dataclass(frozen=True)
class Tolerance:
    """Floats agree within `atol + rtol * |expected|`. Other elements must be equal.

    By default `rtol` suits the element type, and `atol` is `rtol` times the tensor's median magnitude: small
    tensors are held as closely as large ones, and a few huge elements, as in a mask, loosen nothing.
    """

    rtol: float | None = None
    atol: float | None = None
    equal_nan: bool = True
    #: Whether a float may stand for a float of another width, as when a model was converted.
    any_float: bool = False

    def allowance(self, expected: Array, dtype: DType) -> Array:
        rtol = _RELATIVE.get(dtype.name, _RELATIVE_FOR_NARROWER) if self.rtol is None else self.rtol
        magnitudes: Array = np.abs(expected)
        if self.atol is not None:
            return self.atol + rtol * magnitudes
        sample = magnitudes[:: (magnitudes.size // _SAMPLE) | 1]
        sample = sample[(sample > 0) & (sample < _HUGE)]
        underflow = float(np.finfo(np.float32 if dtype.itemsize < 8 else np.float64).tiny)
        return rtol * (magnitudes + (float(np.median(sample)) if sample.size else 0)) + underflow


@dataclass(frozen=True)
class Difference:
    """The three errors are over the elements that are finite on both sides."""

    size: int = 0
    #: The largest absolute difference.
    absolute: float = 0.0
    #: The norm of the difference over the norm of the expected value.
    relative: float = 0.0
    #: One minus the cosine of the angle between the two.
    cosine: float = 0.0
    #: How many elements are out of tolerance, and the worst of them.
    bad: int = 0
    index: tuple[int, ...] | None = None
    expected: Any = None
    actual: Any = None
    #: Set if the types or shapes differ, so that no elements could be compared.
    mismatch: str = ""

    @property
    def differs(self) -> bool:
        return bool(self.bad or self.mismatch)

    def __str__(self) -> str:
        if self.mismatch or self.index is None:
            return self.mismatch or "all elements agree"
        return (
            f"{self.bad} of {self.size} elements differ; the worst is at {list(self.index)}: "
            f"{self.actual!r}, expected {self.expected!r}"
        )


def measure(expected: Any, actual: Any, tolerance: Tolerance, slack: Array | None = None) -> Difference:
    """`slack` widens the tolerance of each element, in the order of `elements`; infinite slack excuses anything."""
    forms = [describe(each, tolerance.any_float) for each in (expected, actual)]
    if forms[0] != forms[1]:
        mismatch = f"it is {describe(actual)}, expected {describe(expected)}"
        return Difference(absolute=math.inf, relative=math.inf, cosine=math.inf, mismatch=mismatch)
    left, right = elements(expected), elements(actual)
    with np.errstate(all="ignore"):
        excess = _excess(left, right, tolerance, slack)
        errors = _errors(numbers(left), numbers(right)) if left.dtype != dtypes.STRING else (0.0, 0.0, 0.0)
    if not (bad := int(np.count_nonzero(excess))):
        return Difference(left.size, *errors)
    worst = int(excess.argmax())
    index = np.unravel_index(worst, expected.shape) if isinstance(expected, np.ndarray) else (worst,)
    return Difference(left.size, *errors, bad, tuple(map(int, index)), _item(left, worst), _item(right, worst))


def deviation(expected: Any, actual: Any) -> float:
    """One number, found quickly: the relative error of floats, and for other elements the share that differ.

    It is infinite if the shapes differ, or if the two are NaN or infinite in different places. Elements that both
    sides mask with a huge negative number are left out: beside them, any error would look tiny.
    """
    if describe(expected, any_float=True) != describe(actual, any_float=True):
        return math.inf
    left, right = elements(expected), elements(actual)
    if not is_inexact(left.dtype):
        return np.count_nonzero(left != right) / max(left.size, 1)
    left, right = numbers(left), numbers(right)
    with np.errstate(all="ignore"):
        if (masked := (left.real <= -_HUGE) & (right.real <= -_HUGE)).any():
            rest = left[~masked]
            if rest.size and np.abs(rest).max() < _HUGE / 1000:  # Otherwise all the numbers are just large.
                left, right = rest, right[~masked]
        error, length = float(np.linalg.norm(right - left)), float(np.linalg.norm(left))
        if math.isfinite(error) and 0 < length < math.inf:
            return error / length
        return _errors(left, right)[1] if np.array_equal(np.isfinite(left), np.isfinite(right)) else math.inf


def describe(value: Any, any_float: bool = False) -> str:
    """All there is to a value besides its elements."""
    if isinstance(value, np.ndarray):
        dtype = dtypes.FLOAT64 if any_float and dtypes.is_float(value.dtype) else value.dtype
        return str(TensorType(dtype, value.shape))
    if isinstance(value, list):
        return f"[{', '.join(describe(item, any_float) for item in value)}]"
    return f"a map of {sorted(value)}" if isinstance(value, dict) else "nothing"


def elements(value: Any) -> Array:
    """The elements of a tensor, or of all the tensors in a container, in one row."""
    if isinstance(value, dict):
        value = [np.asarray(item, np.float32 if type(item) is float else None) for _, item in sorted(value.items())]
    if isinstance(value, list) and value:
        return np.concatenate([elements(item) for item in value])
    if not isinstance(value, np.ndarray):
        return np.empty(0)
    return value.ravel().astype(dtypes.STRING) if value.dtype.kind in "UT" else value.ravel()


def numbers(array: Array) -> Array:
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64, copy=False)


def precision(dtype: DType) -> float:
    """The gap between 1 and the next float."""
    return float(ml_dtypes.finfo(dtype).eps)  # type: ignore[no-untyped-call]


def is_inexact(dtype: DType) -> bool:
    return dtypes.is_float(dtype) or dtype.kind == "c"


def _excess(left: Array, right: Array, tolerance: Tolerance, slack: Array | None) -> Array:
    """Zero for each element that agrees; for the others, the worse the larger."""
    if left.dtype == dtypes.STRING:
        return np.asarray((left != right) & (slack is None or slack == 0), float)
    expected, actual = numbers(left), numbers(right)
    gap = np.abs(actual - expected)
    if is_inexact(left.dtype):
        allowed = tolerance.allowance(expected, min(left.dtype, right.dtype, key=lambda each: each.itemsize))
        same = (expected == actual) | (tolerance.equal_nan & np.isnan(expected) & np.isnan(actual))
    else:  # Integers can differ by less than float64 resolves.
        allowed, same, gap = np.zeros(()), left == right, np.maximum(gap, 1)
    allowed = np.where(np.isfinite(gap), allowed, 0) + (0 if slack is None else slack)
    gap = np.where(np.isfinite(gap), gap, np.inf)
    return np.where(same | (gap <= allowed), 0, gap - allowed)


def _errors(expected: Array, actual: Array) -> tuple[float, float, float]:
    finite = np.isfinite(expected) & np.isfinite(actual)
    if not finite.all():
        expected, actual = expected[finite], actual[finite]
    if not (absolute := float(np.abs(actual - expected).max(initial=0))):
        return 0.0, 0.0, 0.0
    scale = max(np.abs(expected).max(), np.abs(actual).max())  # So that no square overflows.
    expected, actual = expected / scale, actual / scale
    lengths = np.linalg.norm(expected), np.linalg.norm(actual)
    # Half the squared distance of the unit vectors is 1 - cos, without its cancellation.
    cosine = np.linalg.norm(actual / lengths[1] - expected / lengths[0]) ** 2 / 2 if all(lengths) else 1
    return absolute, float(np.linalg.norm(actual - expected) / lengths[0]), float(cosine)


def _item(array: Array, index: int) -> Any:
    """An element as a Python value that prints with no more digits than it has."""
    return float(str(array[index])) if dtypes.is_float(array.dtype) else array[index : index + 1].tolist()[0]
