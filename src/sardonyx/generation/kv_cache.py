"""The keys and values of the tokens so far."""

from __future__ import annotations

import math
import mmap
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sardonyx.errors import LimitError
from sardonyx.generation.interface import State
from sardonyx.ir.dtypes import Array
from sardonyx.limits import Limits

_FIRST_CAPACITY = 256


class Filled(NamedTuple):
    length: int
    #: The states that are no buffers, as the last step returned them.
    passed: Sequence[Array]


class KVCache:
    """Ctrl-C may come between any two statements. So `filled` changes in one assignment, after the rows are written."""

    def __init__(self, passed: Sequence[State], buffered: Sequence[State], context: int | None, limits: Limits) -> None:
        self._passed, self._buffered, self._context, self._limits = passed, buffered, context, limits
        self.buffers = [np.zeros(state.shape, state.dtype) for state in buffered]
        self.capacity = 0
        self.filled = self._empty = Filled(0, [np.zeros(state.shape, state.dtype) for state in passed])

    def rewind(self, length: int) -> None:
        """Keeps at most the first `length` tokens. A state without a row for each token can only start again."""
        old, arrays = self.filled
        if length >= old:
            return
        pairs = list(zip(self._passed, arrays, strict=True))
        if length and all(state.axis is not None and array.shape[state.axis] == old for state, array in pairs):
            self.filled = Filled(length, [np.ascontiguousarray(array[state.first(length)]) for state, array in pairs])
        else:
            self.filled = self._empty

    def grow(self, length: int) -> None:
        """Doubles the capacity until it holds `length` tokens. Only one buffer at a time exists twice."""
        capacity, self.capacity = max(_FIRST_CAPACITY, 1 << (length - 1).bit_length()), 0
        capacity = min(capacity, max(self._context or capacity, length))
        total = sum(math.prod(state.shape_with(capacity)) * state.dtype.itemsize for state in self._buffered)
        self._limits.check_memory(total, "the KV cache")
        for index, state in enumerate(self._buffered):
            larger, rows = _untouched(state, capacity), state.first(self.filled.length)
            larger[rows] = self.buffers[index][rows]
            self.buffers[index] = larger
        self.capacity = capacity

    def fill(self, length: int, presents: Sequence[Array]) -> None:
        """Takes the results of a first step: the states that are passed, and then those for the buffers."""
        count = len(self._passed)
        for state, buffer, present in zip(self._buffered, self.buffers, presents[count:], strict=True):
            buffer[state.first(length)] = present
        self.filled = Filled(length, presents[:count])


def _untouched(state: State, capacity: int) -> Array:
    """Zeros straight from the system, whose pages take no memory until a token is written to them."""
    shape = state.shape_with(capacity)
    try:
        memory = mmap.mmap(-1, max(math.prod(shape) * state.dtype.itemsize, 1), access=mmap.ACCESS_COPY)
    except OSError as error:
        raise LimitError(f"there is not enough memory for a KV cache of {capacity:,} tokens") from error
    return np.ndarray(shape, state.dtype, memory)
