"""One block of memory for all the intermediate values of a run."""

from __future__ import annotations

import bisect
import heapq
import operator
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sardonyx.errors import LimitError
from sardonyx.formats.alignment import ALIGNMENT
from sardonyx.ir.dtypes import Array

_MOST_EARLY = 8
_LARGE = 16 << 20


class Lifetime(NamedTuple):
    """The first and the last step that use a buffer."""

    first: int
    last: int


def lay_out(lifetimes: Sequence[Lifetime], sizes: Sequence[int]) -> tuple[list[int], int]:
    """Offsets for buffers in order of first use, and the total. The lowest gap that fits is likely still cached.

    The largest are placed first, such as an embedding's gradient: by their turn no gap would be wide enough.
    """
    sizes = [-(-size // ALIGNMENT) * ALIGNMENT for size in sizes]
    offsets = [0] * len(sizes)
    early = [
        index for index in heapq.nlargest(_MOST_EARLY, range(len(sizes)), sizes.__getitem__) if sizes[index] >= _LARGE
    ]
    placed: list[tuple[int, int, Lifetime]] = []
    for index in (*early, *(index for index in range(len(sizes)) if index not in early)):
        first, last = lifetimes[index]
        if index not in early:
            placed = [entry for entry in placed if entry[2].last >= first]
        offset = 0
        for start, end, other in placed:
            if other.first <= last and other.last >= first:
                if start - offset >= sizes[index]:
                    break
                offset = max(offset, end)
        bisect.insort(placed, (offset, offset + sizes[index], lifetimes[index]))
        offsets[index] = offset
    return offsets, max(map(operator.add, offsets, sizes), default=0)


def take(idle: list[Array], size: int) -> Array:
    """An idle arena, or a larger one in its place."""
    try:
        memory = idle.pop()
    except IndexError:
        return allocate(size)
    if len(memory) >= size + ALIGNMENT:
        return memory
    del memory  # So that the two are never held at once.
    return allocate(size)


def allocate(size: int) -> Array:
    """At least `size` bytes after the first aligned address."""
    try:
        return np.empty(size + ALIGNMENT, np.uint8)
    except (MemoryError, ValueError, OverflowError) as error:
        raise LimitError(f"the run needs {size:,} bytes for its intermediate values, which is too much") from error
