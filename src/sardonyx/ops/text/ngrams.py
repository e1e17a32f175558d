"""Counting n-grams."""

from __future__ import annotations

import itertools
from functools import cached_property

import numpy as np

from sardonyx.errors import ModelError, ShapeError
from sardonyx.ir.dtypes import FLOAT32, INT64, STRING, Array
from sardonyx.ir.types import TensorType
from sardonyx.ops.checks import check_inputs
from sardonyx.ops.keys import KeyTable
from sardonyx.ops.operator import Operator
from sardonyx.ops.registry import register


class _Grams:
    """The n-grams of one length, as a trie. Words are numbers, and an unknown word is -1.

    A prefix is numbered by the last n-gram that has it. `first` is the number of the first n-gram among all lengths.
    """

    def __init__(self, words: Array, first: int, vocabulary_size: int) -> None:
        self.length, self._radix = words.shape[1], vocabulary_size + 1
        self.numbers = slice(first, first + len(words))
        self._by_first_word = np.full(self._radix, -1)
        np.maximum.at(self._by_first_word, words[:, 0], np.arange(len(words)))
        self._levels: list[KeyTable] = []
        prefixes = self._by_first_word[words[:, 0]]
        for word in words.T[1:]:
            keys = prefixes * self._radix + word
            self._levels.append(KeyTable(keys))
            prefixes = self._levels[-1](keys)

    def find(self, words: Array, stride: int) -> tuple[Array, Array]:
        """The row and the position in this trie of each n-gram that is found with `stride` between its words."""
        prefixes = self._by_first_word[words[:, : max(words.shape[1] - (self.length - 1) * stride, 0)]]
        rows, starts = found = (prefixes >= 0).nonzero()
        prefixes = prefixes[found]
        for offset, level in enumerate(self._levels, 1):
            prefixes = level(prefixes * self._radix + words[rows, starts + offset * stride])
            is_found = prefixes >= 0
            rows, starts, prefixes = rows[is_found], starts[is_found], prefixes[is_found]
        return rows, prefixes


@register
class TfIdfVectorizer(Operator):
    grows = True
    max_gram_length: int
    max_skip_count: int
    min_gram_length: int
    ngram_counts: tuple[int, ...]
    ngram_indexes: tuple[int, ...]
    pool_int64s: tuple[int, ...] | None
    pool_strings: tuple[str, ...] | None
    weights: tuple[float, ...] | None

    def validate(self) -> None:
        self.weighting = self.choice("mode", ("TF", "IDF", "TFIDF"))
        if bool(self.pool_strings) == bool(self.pool_int64s):
            raise ModelError("it needs exactly one of 'pool_strings' and 'pool_int64s'")
        if not 1 <= self.min_gram_length <= self.max_gram_length:
            raise ModelError(f"gram lengths cannot run from {self.min_gram_length} to {self.max_gram_length}")
        if self.max_skip_count < 0 or min(self.ngram_indexes, default=-1) < 0:
            raise ModelError("max_skip_count and ngram_indexes cannot be negative, nor ngram_indexes empty")
        if self.weights and len(self.weights) != len(self.ngram_indexes):
            raise ModelError(f"there are {len(self.weights)} weights for {len(self.ngram_indexes)} n-grams")
        self.width = max(self.ngram_indexes) + 1

    @cached_property
    def tables(self) -> tuple[KeyTable, list[_Grams]]:
        """A number for each word, and the n-grams of each wanted length."""
        pool = np.array(self.pool_strings, STRING) if self.pool_strings else np.array(self.pool_int64s, INT64)
        vocabulary, first, grams = KeyTable(pool), 0, []
        for length, (start, stop) in enumerate(itertools.pairwise((*self.ngram_counts, len(pool))), 1):
            count, rest = divmod(stop - start, length)
            if rest or not 0 <= start <= stop <= len(pool) or first + count > len(self.ngram_indexes):
                raise ModelError(f"ngram_counts {list(self.ngram_counts)} does not fit the pool and ngram_indexes")
            if count and self.min_gram_length <= length <= self.max_gram_length:
                grams.append(_Grams(vocabulary(pool[start:stop]).reshape(count, length), first, len(pool)))
            first += count
        return vocabulary, grams

    @cached_property
    def columns_and_weights(self) -> tuple[Array, Array]:
        weights = self.weights if self.weights and self.weighting != "TF" else [1] * len(self.ngram_indexes)
        return np.array(self.ngram_indexes), np.array(weights, FLOAT32)

    def reference(self, x: Array) -> Array:
        if x.ndim not in (1, 2) or (x.dtype == STRING) != bool(self.pool_strings):
            check_inputs(self, x)
        vocabulary, all_grams = self.tables
        words = vocabulary(x if x.ndim == 2 else x[None])
        columns, weights = self.columns_and_weights
        result = np.zeros(len(words) * self.width, FLOAT32)
        for grams in all_grams:
            widest = 1 if grams.length == 1 else min(self.max_skip_count + 1, words.shape[1])
            for stride in range(1, widest + 1):
                rows, found = grams.find(words, stride)
                cells = rows * self.width + columns[grams.numbers][found]
                if self.weighting == "IDF":
                    result[cells] = weights[grams.numbers][found]
                else:
                    np.add.at(result, cells, weights[grams.numbers][found])
        return result.reshape(*x.shape[:-1], self.width)

    def infer(self, x: TensorType) -> TensorType:
        if x.dtype is not None and (x.dtype == STRING) != bool(self.pool_strings):
            raise ShapeError("the input and the pool must both be strings, or both be integers")
        if x.rank not in (1, 2):
            raise ShapeError(f"the input must have shape [C] or [N, C], but has rank {x.rank}")
        return TensorType(FLOAT32, (*x.dims[:-1], self.width))
