"""Arenas: one block of memory for all the intermediate values of a run."""

from __future__ import annotations

from contextlib import suppress
from threading import get_ident

import numpy as np

from sardonyx.errors import LimitError
from sardonyx.formats.alignment import ALIGNMENT, aligned
from sardonyx.ir.dtypes import Array


class ArenaPool:
    """Keeps arenas for reuse. Once no run is active, only those of the last run are kept."""

    def __init__(self) -> None:
        #: Each idle arena, with the thread that returned it. `_active` only counts the arenas in use. Appending and
        #: popping are atomic and need no lock, which would cost a small model 2% of its time.
        self._idle: list[tuple[int, Array]] = []
        self._active: list[None] = []

    def take(self, size: int) -> Array:
        """An arena of at least `size` bytes, aligned to a cache line."""
        try:
            arena: Array | None = self._idle.pop()[1]
        except IndexError:
            arena = None
        if arena is None or len(arena) < size:
            arena = None  # Free the small arena before allocating the larger one.
            arena = allocate(size)
        self._active.append(None)
        return arena

    def give_back(self, arena: Array) -> None:
        self._idle.append((thread := get_ident(), arena))
        self._active.pop()
        if len(self._idle) > 1 and not self._active:  # A run with subgraphs has several, all from one thread.
            idle, self._idle = self._idle, []
            with suppress(IndexError):
                while entry := idle.pop(0):
                    if entry[0] == thread:
                        self._idle.append(entry)


def allocate(size: int) -> Array:
    try:
        return aligned(np.empty(size + ALIGNMENT, np.uint8))
    except MemoryError as error:
        raise LimitError(f"the run needs {size:,} bytes for its intermediate values, which is too much") from error
