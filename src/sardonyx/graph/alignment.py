"""Arrays that start on a cache line. NumPy's own need not, and then many a vector straddles two."""

from __future__ import annotations

import math

import numpy as np

from sardonyx.graph.dtypes import Array, DType

ALIGNMENT = 64


def aligned(memory: Array) -> Array:
    """The bytes of `memory` from its first cache line on."""
    return memory[-memory.ctypes.data % ALIGNMENT :]


def aligned_array(shape: tuple[int, ...], dtype: DType, elements: Array | float) -> Array:
    memory = np.empty(math.prod(shape) * dtype.itemsize + ALIGNMENT, np.uint8)
    array: Array = np.ndarray(shape, dtype, aligned(memory))
    array[...] = elements
    return array
