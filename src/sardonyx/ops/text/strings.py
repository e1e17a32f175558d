"""Joining, splitting and cleaning strings."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np

from sardonyx.errors import ShapeError
from sardonyx.ir import dims
from sardonyx.ir.dtypes import INT64, STRING, Array
from sardonyx.ir.types import TensorType
from sardonyx.ops.checks import check_inputs
from sardonyx.ops.operator import Operator
from sardonyx.ops.registry import register

_CASES: dict[str, Callable[[str], str]] = {"NONE": str, "LOWER": str.lower, "UPPER": str.upper}


def padded(rows: Sequence[Sequence[str]], shape: Sequence[int], filler: str) -> Array:
    """A row of strings for each element of a tensor of `shape`, along a new last axis as long as the longest."""
    if len(rows) == 1:
        return np.fromiter(rows[0], STRING, len(rows[0])).reshape(*shape, len(rows[0]))
    width = max(map(len, rows), default=0)
    flat: list[str] = []
    for row in rows:
        flat += row
        flat += [filler] * (width - len(row))
    return np.fromiter(flat, STRING, len(flat)).reshape(*shape, width)


@register
class StringConcat(Operator):
    def reference(self, left: Array, right: Array) -> Array:
        return np.asarray(left + right, STRING)

    def infer(self, left: TensorType, right: TensorType) -> TensorType:
        return TensorType(STRING, dims.broadcast_shapes(left.dims, right.dims))


@register
class StringSplit(Operator):
    delimiter: str | None
    maxsplit: int | None

    def split(self, text: str) -> list[str]:
        limit = -1 if self.maxsplit is None else self.maxsplit
        if not self.delimiter:
            return text.strip().split(None, limit)
        return text.split(self.delimiter, limit) if text else []

    def reference(self, x: Array) -> tuple[Array, Array]:
        rows = list(map(self.split, x.flat))
        return padded(rows, x.shape, ""), np.array(list(map(len, rows)), INT64).reshape(x.shape)

    def infer(self, x: TensorType) -> tuple[TensorType, TensorType]:
        return TensorType(STRING, (*x.dims, self.unknown())), x.with_dtype(INT64)


@register
class StringNormalizer(Operator):
    """Case follows Unicode's default rules, whatever the `locale`."""

    is_case_sensitive: int
    stopwords: tuple[str, ...] | None

    def validate(self) -> None:
        self.change_case = _CASES[self.choice("case_change_action", _CASES)]
        self.comparable = str if self.is_case_sensitive else str.lower

    @cached_property
    def dropped(self) -> frozenset[str]:
        return frozenset(map(self.comparable, self.stopwords or ()))

    def reference(self, x: Array) -> Array:
        if x.ndim != 1:
            check_inputs(self, x)
            return self.reference(x[0])[None]
        words = [word for word in x if self.comparable(word) not in self.dropped] if self.stopwords else x.tolist()
        return np.array([*map(self.change_case, words)] or [""], STRING)

    def infer(self, x: TensorType) -> TensorType:
        if x.rank not in (1, 2):
            raise ShapeError(f"the input must have shape [C] or [1, C], but has rank {x.rank}")
        rows = [dims.agree(dim, 1, "the number of rows and 1") for dim in x.dims[:-1]]
        return TensorType(STRING, (*rows, self.unknown() if self.stopwords else dims.maximum(x.dims[-1], 1)))
