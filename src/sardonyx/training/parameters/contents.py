"""Telling tables that a formula made from weights. Learned numbers, and random initial ones, obey no exact law."""

from __future__ import annotations

from collections.abc import Iterator

import ml_dtypes
import numpy as np

from sardonyx.ir import dtypes
from sardonyx.ir.dtypes import Array

#: A test looks at no more than this many lines of a table, and this many elements of each.
_SAMPLE = 64


def is_filled(array: Array) -> bool:
    """Whether all elements are the same, as in a new gain or bias."""
    return bool(array.size and (array.flat[:_SAMPLE] == array.flat[0]).all() and (array == array.flat[0]).all())


def is_vector(array: Array) -> bool:
    return sum(size > 1 for size in array.shape) <= 1


def is_blocking(array: Array) -> bool:
    """Whether the array hides positions from a softmax, with huge negative numbers."""
    return not dtypes.widen(array).min() > -9e3


def is_binary(array: Array) -> bool:
    """Whether the array selects, with zeros and ones."""
    array = dtypes.widen(array)
    return bool(array.min() == 0 and array.max() == 1 and np.isin(array, (0, 1)).all())


def is_sinusoidal(array: Array) -> bool:
    """Whether the array samples sinusoids along an axis: position encodings, rotary tables, Fourier and DCT bases.

    Whatever their amplitude, frequency and phase, evenly spaced samples obey x[k - 1] + x[k + 1] = c * x[k].
    """
    tolerance = max(1e-5, 4 * _epsilon(array))
    for lines in _lines(array, shortest=4):
        lines = lines / np.abs(lines).max(0)
        middles, sums = lines[1:-1], lines[:-2] + lines[2:]
        has_same_factor = np.abs(sums[:-1] * middles[1:] - sums[1:] * middles[:-1]) <= tolerance
        obeys = has_same_factor.mean(0) >= 0.7
        is_curved = np.median(np.abs(sums - 2 * middles), 0) > 10 * tolerance
        if has_same_factor.size >= 3 and obeys.mean() >= 0.8 and (obeys & is_curved).any():
            return True
    return _starts_as_position_encoding(array)


def is_regular(array: Array) -> bool:
    """Whether the array is made of steps, ramps or round numbers, or is symmetric: masks, ALiBi, anchors, windows."""
    values = dtypes.widen(without_repeats(array))
    peak = np.abs(values).max()
    if values.size < 2 or np.ptp(values) < peak / 4:  # Gains that have barely moved are equal to within rounding.
        return False
    if array.ndim > 1 and (values * 8 % 1 == 0).all():
        return True
    tolerance = 4 * _epsilon(array) if array.itemsize > 2 else 0
    for lines in _lines(values, shortest=4):
        # Zeros prove nothing: pruned weights and unused rows have many.
        is_flat = (np.diff(lines, axis=0) == 0)[lines[1:] != 0]
        is_straight = (np.abs(np.diff(lines, 2, axis=0)) <= tolerance * peak)[lines[1:-1] != 0]
        if is_straight.sum() > max(1, is_straight.size / 2) or (not is_vector(values) and is_flat.mean() > 0.3):
            return True
    line = values.ravel()
    windows = (line, line[1:]) if is_vector(values) and line.size > 6 else ()
    return any(np.allclose(each, each[::-1], 0, 1e-5 * peak) for each in windows)


def is_fixed_filter(array: Array) -> bool:
    """Whether a matrix or kernel is a bank of mel filters, a blur, or the ramp that turns bins into a distance."""
    values = dtypes.widen(array)
    if is_filled(values) or values.min() < 0:
        return False
    if is_vector(values):
        return values.size >= 8 and np.array_equal(values.ravel(), np.arange(values.size))
    if values.ndim > 2 and len(values) > 1 and (values == values[0]).all():
        return True
    matrix = values.squeeze()
    return matrix.ndim == 2 and min(matrix.shape) >= 4 and (_is_filter_bank(matrix) or _is_filter_bank(matrix.T))


def _is_filter_bank(matrix: Array) -> bool:
    """Whether each row is one narrow band, and the bands move along the columns."""
    bands = matrix[matrix.any(1)] > 0
    starts, widths = bands.argmax(1), bands.sum(1)
    ends = bands.shape[1] - bands[:, ::-1].argmax(1)
    is_banded = (ends - starts == widths).all() and (np.diff(starts) >= 0).all() and starts[-1] > starts[0]
    return bool(is_banded and widths.max() > 1 and bands.mean() <= 0.6)


def _epsilon(array: Array) -> float:
    return float(ml_dtypes.finfo(array.dtype).eps)  # type: ignore[no-untyped-call]


def _starts_as_position_encoding(array: Array) -> bool:
    """For tables with too few rows for the recurrence: whether they begin with the sines or cosines of 0 and 1."""
    rows = array.reshape(-1, array.shape[-1])[:2].astype(np.float64) if array.ndim else np.empty(0)
    if len(rows) < 2 or not np.isin(rows[0], (0, 1)).all():
        return False
    return bool(abs(rows[1, 0] - (np.cos(1) if rows[0, 0] else np.sin(1))) < 2e-3)


def without_repeats(array: Array) -> Array:
    """The array before it was broadcast."""
    for axis in range(array.ndim):
        first = array.take([0], axis)
        array = first if (array == first).all() else array
    return array


def _lines(array: Array, shortest: int) -> Iterator[Array]:
    """For each axis that is long enough, a matrix whose columns sample the nonzero lines along that axis."""
    for axis, length in enumerate(array.shape):
        if length >= shortest:
            lines = np.moveaxis(array, axis, 0)[:_SAMPLE]
            lines = lines.reshape(len(lines), -1)
            lines = lines[:, :: -(-lines.shape[1] // _SAMPLE)].astype(np.float64)
            lines = lines[:, np.abs(lines[1:]).max(0) > 1e-6 * np.abs(lines).max()]
            if lines.size:
                yield lines
