"""Arrays that start on a cache line. NumPy's own need not, and then many a vector straddles two."""

from __future__ import annotations

import math
import mmap

import numpy as np

from sardonyx.ir.dtypes import Array, DType

ALIGNMENT = 64
LARGE_BYTES = 128 << 10
_SLAB_BYTES = 64 << 20
#: Below these sizes a mapping wastes too much of its last page, and above them NumPy asks for huge pages.
_OWN_MAPPING_BYTES = 16 << 10, 4 << 20


def aligned(memory: Array) -> Array:
    """The bytes of `memory` from its first cache line on."""
    return memory[-memory.ctypes.data % ALIGNMENT :]


def aligned_bytes(size: int) -> Array:
    """Uninitialized memory that starts on a cache line."""
    return aligned(np.empty(size + ALIGNMENT, np.uint8))[:size]


def weight_bytes(size: int) -> Array:
    """As `aligned_bytes`, for a weight that packing may free. malloc would keep the memory of a small one."""
    if not _OWN_MAPPING_BYTES[0] <= size < _OWN_MAPPING_BYTES[1]:
        return aligned_bytes(size)
    return np.frombuffer(mmap.mmap(-1, size, access=mmap.ACCESS_COPY), np.uint8)


class Slabs:
    """Memory for arrays that live equally long, such as a model's weights.

    Large ones are cut from slabs, which the system can back with huge pages: streaming through small pages costs a
    page walk every four kilobytes.
    """

    def __init__(self) -> None:
        self._rest = np.empty(0, np.uint8)

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Array:
        size = math.prod(shape) * dtype.itemsize
        if not LARGE_BYTES <= size <= _SLAB_BYTES // 4:
            return np.ndarray(shape, dtype, aligned_bytes(size))
        if len(self._rest) < size:
            self._rest = aligned(np.empty(_SLAB_BYTES, np.uint8))
        memory, self._rest = self._rest, aligned(self._rest[size:])
        return np.ndarray(shape, dtype, memory)

    def filled(self, shape: tuple[int, ...], dtype: DType, elements: Array | float) -> Array:
        array = self.empty(shape, dtype)
        array[...] = elements
        return array
