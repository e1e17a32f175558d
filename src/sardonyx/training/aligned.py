"""Arrays that start on a cache line. NumPy's own need not, and then many a vector of an update straddles two."""

from __future__ import annotations

import math

import numpy as np

from sardonyx.graph.dtypes import Array, DType

_CACHE_LINE = 64


def aligned_array(shape: tuple[int, ...], dtype: DType, elements: Array | float) -> Array:
    memory = np.empty(math.prod(shape) * dtype.itemsize + _CACHE_LINE, np.uint8)
    array: Array = np.ndarray(shape, dtype, memory, -memory.ctypes.data % _CACHE_LINE)
    array[...] = elements
    return array
