"""Laying records out as words; see `codegen.records` for the format."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from sardonyx.backends.cpu.codegen.records import WORD
from sardonyx.ir.dtypes import Array


class Table:
    """Words that are not numbers yet stay open. Each distinct one is worked out once, when the table is filled."""

    def __init__(self) -> None:
        self._words: list[int] = []
        self._open: dict[Hashable, int] = {}
        self._positions: list[int] = []
        self._sources: list[int] = []
        self._arrays: list[Array] = []

    def add(self, record: tuple[Any, ...], resolve: Callable[[Any], Hashable]) -> int:
        """Where the record starts, in bytes. `resolve` simplifies a word as far as it can without the sizes."""
        start = len(self._words)
        self._words += [0] * len(record)
        for position, word in enumerate(record, start):
            if isinstance(word, tuple):
                word = self.add(word, resolve) - start * WORD
            elif not isinstance(word, int):
                word = resolve(word)
            if isinstance(word, int):
                self._words[position] = word
            else:
                self._positions.append(position)
                self._sources.append(self._open.setdefault(word, len(self._open)))
        return start * WORD

    def fill(self, value_of: Callable[[Any], int]) -> Array:
        if not self._arrays:
            self._arrays = [np.array(each, np.int64) for each in (self._words, self._positions, self._sources)]
        words, positions, sources = self._arrays
        words = words.copy()
        words[positions] = np.array([value_of(word) for word in self._open], np.int64)[sources]
        return words
