"""One block of memory for all the intermediate values of a run."""

from __future__ import annotations

import bisect
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sardonyx.devices.cpu.codegen.runner import ARENA_ALIGNMENT
from sardonyx.errors import LimitError
from sardonyx.graph.dtypes import Array


class Lifetime(NamedTuple):
    """The first and the last step that use a buffer."""

    first: int
    last: int


def lay_out(lifetimes: Sequence[Lifetime], sizes: Sequence[int]) -> tuple[list[int], int]:
    """Offsets for buffers in order of first use, and the total. The lowest gap that fits is likely still cached."""
    offsets, total = [], 0
    live: list[tuple[int, int, int]] = []
    for (first, last), size in zip(lifetimes, sizes, strict=True):
        size = -(-size // ARENA_ALIGNMENT) * ARENA_ALIGNMENT
        live = [entry for entry in live if entry[2] >= first]
        offset = 0
        for start, end, _ in live:
            if start - offset >= size:
                break
            offset = max(offset, end)
        bisect.insort(live, (offset, offset + size, last))
        offsets.append(offset)
        total = max(total, offset + size)
    return offsets, total


def allocate(size: int) -> Array:
    """At least `size` bytes after the first aligned address."""
    try:
        return np.empty(size + ARENA_ALIGNMENT, np.uint8)
    except (MemoryError, ValueError, OverflowError) as error:
        raise LimitError(f"the run needs {size:,} bytes for its intermediate values, which is too much") from error


def aligned(memory: Array) -> Array:
    return memory[-memory.ctypes.data % ARENA_ALIGNMENT :]
