"""From maps to tensors, and back. A map becomes one row of features, which is what the next operator expects."""

from __future__ import annotations

import operator
from collections import deque
from functools import cached_property
from itertools import repeat
from typing import Any

import numpy as np

from sardonyx.errors import RunError
from sardonyx.ir import dims
from sardonyx.ir.dtypes import FLOAT32, INT64, STRING, Array, DType
from sardonyx.ir.types import MapType, SequenceType, TensorType, ValueType, type_of
from sardonyx.ops.checks import check_inputs, require_positive
from sardonyx.ops.ml.base import MLOperator, check_rows
from sardonyx.ops.registry import register

_CASTS = {"TO_FLOAT": FLOAT32, "TO_STRING": STRING, "TO_INT64": INT64}
_MANY_ROWS = 16


def _item_dtype(mapping: ValueType) -> DType | None:
    return mapping.item.dtype if isinstance(mapping, MapType) and isinstance(mapping.item, TensorType) else None


@register
class DictVectorizer(MLOperator):
    @cached_property
    def vocabulary(self) -> list[Any]:
        return list(self.required_table("string_vocabulary", "int64_vocabulary").tolist())

    def reference(self, mapping: dict[Any, Any]) -> Array:
        dtype = _item_dtype(type_of(mapping))
        absent = "" if dtype == STRING else 0
        return np.array([[mapping.get(key, absent) for key in self.vocabulary]], dtype)

    def infer(self, mapping: ValueType) -> TensorType:
        return TensorType(_item_dtype(mapping), (1, len(self.vocabulary)))


@register
class CastMap(MLOperator):
    max_map: int

    def validate(self) -> None:
        self.dtype = _CASTS[self.choice("cast_to", _CASTS)]
        self.is_sparse = self.choice("map_form", ("DENSE", "SPARSE")) == "SPARSE"
        if self.is_sparse:
            require_positive(self, "max_map")

    def reference(self, mapping: dict[int, Any]) -> Array:
        keys = sorted(mapping)
        values = np.array([[self._convert(mapping[key]) for key in keys]], self.dtype)
        if not self.is_sparse:
            return values
        if keys and not 0 <= keys[0] <= keys[-1] < self.max_map:
            raise RunError(f"keys must lie in [0, {self.max_map}), but run from {keys[0]} to {keys[-1]}")
        row = np.full((1, self.max_map), "0.f" if self.dtype == STRING else 0, self.dtype)
        row[:, keys] = values
        return row

    def _convert(self, value: Any) -> Any:
        if self.dtype == STRING:
            return value if isinstance(value, str) else f"{value:f}"
        return int(value) if self.dtype == INT64 else float(value)

    def infer(self, mapping: ValueType) -> TensorType:
        return TensorType(self.dtype, (1, self.max_map if self.is_sparse else self.unknown()))


@register
class ZipMap(MLOperator):
    @cached_property
    def keys(self) -> Array:
        return self.required_table("classlabels_strings", "classlabels_int64s")

    @cached_property
    def labels(self) -> list[Any]:
        return list(self.keys.tolist())

    def reference(self, x: Array) -> list[dict[Any, float]]:
        labels = self.labels
        if x.shape[1:] != (len(labels),):
            check_inputs(self, x)
            x = x[None]
        if len(x) < _MANY_ROWS:
            return [dict(zip(labels, row)) for row in x.tolist()]  # noqa: B905
        # A column at a time, with the loops in C: no dict grows, and no row becomes a list.
        maps: list[dict[Any, Any]] = [*map(dict.copy, repeat(dict.fromkeys(labels), len(x)))]
        for label, column in zip(labels, x.T, strict=True):
            deque(map(operator.setitem, maps, repeat(label), column.tolist()), maxlen=0)
        return maps

    def infer(self, x: TensorType) -> SequenceType:
        check_rows("the scores", x)
        if x.shape is not None:
            dims.agree(x.dims[-1], len(self.keys), "the numbers of columns and of labels")
        return SequenceType(MapType(self.keys.dtype, TensorType(FLOAT32, ())))
