"""Counting n-grams."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from sardonyx.errors import ModelError, ShapeError
from sardonyx.ir.dtypes import FLOAT32, STRING, Array
from sardonyx.ir.types import TensorType
from sardonyx.ops.checks import check_inputs
from sardonyx.ops.operator import Operator
from sardonyx.ops.registry import register

#: The column and the weight of each n-gram of one length. A single word is its own key, and several are a tuple.
_Grams: TypeAlias = dict[Any, tuple[int, float]]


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
    def grams(self) -> dict[int, _Grams]:
        """The n-grams that are counted, by length."""
        pool: Sequence[Any] = self.pool_strings or self.pool_int64s or ()
        weights = self.weights if self.weights and self.weighting != "TF" else itertools.repeat(1.0)
        entries, grams = zip(self.ngram_indexes, weights, strict=False), {}
        for length, (start, stop) in enumerate(itertools.pairwise((*self.ngram_counts, len(pool))), 1):
            count, rest = divmod(stop - start, length)
            if rest or not 0 <= start <= stop <= len(pool) or len(own := [*itertools.islice(entries, count)]) < count:
                raise ModelError(f"ngram_counts {list(self.ngram_counts)} does not fit the pool and ngram_indexes")
            if count and self.min_gram_length <= length <= self.max_gram_length:
                words = [pool[start + offset : stop : length] for offset in range(length)]
                grams[length] = dict(zip(words[0] if length == 1 else zip(*words, strict=True), own, strict=True))
        return grams

    def found(self, words: list[Any]) -> list[tuple[int, float]]:
        """The column and the weight of each occurrence of an n-gram."""
        found: list[tuple[int, float]] = []
        for length, grams in self.grams.items():
            if length == 1:
                found += filter(None, map(grams.get, words))
                continue
            for stride in range(1, min(self.max_skip_count + 1, len(words)) + 1):
                shifted = [words[offset * stride :] for offset in range(length)]
                found += filter(None, map(grams.get, zip(*shifted, strict=False)))
        return found

    def reference(self, x: Array) -> Array:
        if x.ndim not in (1, 2) or x.dtype.hasobject != bool(self.pool_strings):
            check_inputs(self, x)
        return self.count(x.tolist()) if x.ndim == 2 else self.count([x.tolist()])[0]

    def count(self, rows: Sequence[list[Any]]) -> Array:
        """In plain Python: the words are looked up in a dict either way, and calls of NumPy would outlast one text."""
        width = self.width
        result = np.zeros(len(rows) * width, FLOAT32)
        for index, words in enumerate(rows):
            cells: Any = result.data[index * width :]
            if self.weighting == "IDF":
                for column, weight in self.found(words):
                    cells[column] = weight
            else:
                for column, weight in self.found(words):
                    cells[column] += weight
        return result.reshape(-1, width)

    def infer(self, x: TensorType) -> TensorType:
        if x.dtype is not None and (x.dtype == STRING) != bool(self.pool_strings):
            raise ShapeError("the input and the pool must both be strings, or both be integers")
        if x.rank not in (1, 2):
            raise ShapeError(f"the input must have shape [C] or [N, C], but has rank {x.rank}")
        return TensorType(FLOAT32, (*x.dims[:-1], self.width))
