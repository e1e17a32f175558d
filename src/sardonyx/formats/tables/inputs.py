"""Which columns of a table feed which inputs of a model."""

from __future__ import annotations

import math
import unicodedata
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from sardonyx.bounded import BoundedDict
from sardonyx.errors import InputError
from sardonyx.formats.tables.frames import matrix_of, refuse_categoricals, rows_of
from sardonyx.formats.tables.numbers import MISSING
from sardonyx.formats.tables.rows import Header, Rows
from sardonyx.ir import dtypes
from sardonyx.ir.dtypes import FLOAT64, STRING, Array
from sardonyx.ir.graph import Graph, Node
from sardonyx.ir.lists import numbered
from sardonyx.ir.types import UNKNOWN, TensorType, ValueType, static

#: Operators that pass strings on unchanged.
_MOVING = {"ArrayFeatureExtractor", "Cast", "Concat", "Gather", "Identity", "Slice", "Split", "Where"}
_MOVING |= {"Flatten", "Reshape", "Squeeze", "Transpose", "Unsqueeze"}
#: How exporters spell the category of missing values.
_MISSING_CATEGORIES = ("", "nan", "None", "<NA>")
_MOST_HEADERS = 16


class TableInputs:
    """Makes the feeds of one model from rows."""

    def __init__(self, graph: Graph, names: Collection[str] | None = None) -> None:
        """`names` are the inputs to feed; by default, all that have no initializer."""
        names = [name for name in graph.inputs if name not in graph.initializers] if names is None else names
        self._types = {name: _tensor_type(name, graph.types.get(name, UNKNOWN)) for name in names}
        self._categories = {name: _Categories(graph, name) for name in names if self._types[name].dtype == STRING}
        self._takes_codes = any("BRANCH_EQ" in _modes_of(node) for node in graph.nodes)
        self._matches: BoundedDict[Header, dict[str, list[int]]] = BoundedDict(_MOST_HEADERS)

    @property
    def names(self) -> list[str]:
        return list(self._types)

    def match(self, header: Header, columns: Sequence[int] | None = None) -> dict[str, list[int]]:
        """The columns of each input: the one of its name, or for a lone input all of them, in order.

        `columns` are those that a lone input may take, if not all.
        """
        chosen = list(range(len(header.names)) if columns is None else columns)
        if len(self._types) == 1:
            ((name, declared),) = self._types.items()
            width, own = _width(declared), header.find(name)
            # A matrix X is not the column x, but a column of exactly its name may hold a list in each cell.
            if own in chosen and (width == 1 or (header.names[own] == name and width != len(chosen))):
                return {name: [own]}
            if width not in (None, len(chosen)) and len(chosen) != 1:
                listed = Header(header.table, tuple(header.names[index] for index in chosen))
                raise InputError(
                    f"input {name!r} is {declared}, so it takes {width} columns in order, but {header.table} gives "
                    f"{len(chosen)}: {listed}. Select those that the model was made with (--column, --drop)"
                )
            return {name: chosen}
        return {name: [header.index(name)] for name in self._types}

    def of_rows(self, rows: Rows, columns: Mapping[str, Sequence[int]]) -> dict[str, Array]:
        """`columns` is what `match` gave for the header of `rows`."""
        rows.look_ahead([column for name, own in columns.items() if name not in self._categories for column in own])
        return {name: self._feed(name, rows, own) for name, own in columns.items()}

    def of_frame(self, frame: Any) -> dict[str, Array]:
        rows = rows_of(frame)
        if (columns := self._matches.get(rows.header)) is None:
            columns = self._matches[rows.header] = self.match(rows.header)
        if self._takes_codes:
            refuse_categoricals(
                frame, [column for name, own in columns.items() if name not in self._categories for column in own]
            )
        for name, own in columns.items():
            declared = self._types[name]
            if len(own) > 1 and dtypes.is_float(declared.dtype) and len(declared.shape or ()) == 2:
                return {name: matrix_of(frame, declared.element)}
        return self.of_rows(rows, columns)

    def _feed(self, name: str, rows: Rows, columns: Sequence[int]) -> Array:
        declared = self._types[name]
        if name in self._categories:
            parts = [self._categories[name].spell(rows.texts(column), rows.is_typed) for column in columns]
        else:
            parts = [rows.numbers(column, declared.dtype or FLOAT64) for column in columns]
        parts = [part[:, None] if part.ndim == 1 else part for part in parts]
        if len(parts) > 1:
            parts = [np.hstack([part.reshape(len(rows), math.prod(part.shape[1:])) for part in parts])]
        (values,) = parts
        if declared.shape is None or (width := _width(declared)) is None:
            return values
        if rows and values[0].size != width:
            raise InputError(f"{rows.where(0)} gives {values[0].size} values, but input {name!r} is {declared}")
        return values.reshape(len(rows), *map(static, declared.shape[1:]))


class _Categories:
    """The strings that the encoders of an input know. They decide how a missing or an untidy string is spelled."""

    def __init__(self, graph: Graph, name: str) -> None:
        reached, self._known = {name}, set[str]()
        for node in graph.nodes:
            if not reached.isdisjoint(node.inputs):
                for attribute in ("cats_strings", "keys_strings"):
                    self._known.update(node.attributes.get(attribute) or ())
                if node.op_type in _MOVING:
                    reached.update(node.outputs)
        self._missing = next((each for each in _MISSING_CATEGORIES if each in self._known), "")
        counts = Counter(map(_tidy, self._known))
        self._by_tidy_text = {_tidy(each): each for each in self._known if counts[_tidy(each)] == 1}

    def spell(self, texts: Sequence[str | None], is_exact: bool) -> Array:
        if not is_exact and self._known:
            texts = [text if not text or text in self._known else self._nearest(text) for text in texts]
        return np.array([self._missing if text is None else text for text in texts], STRING)

    def _nearest(self, text: str) -> str:
        """NA is a missing value only to a model that does not know it as a category."""
        return self._by_tidy_text.get(_tidy(text), self._missing if text.lower() in MISSING else text)


def _tidy(text: str) -> str:
    """Without what a spreadsheet changes or a reader overlooks: spacing, composed accents, and leading zeros."""
    text = " ".join(unicodedata.normalize("NFC", text).split())
    return text.lstrip("0") if text.isdigit() else text


def _modes_of(node: Node) -> Sequence[str]:
    """The tests that a tree ensemble makes. Converters spell a split on categories as a chain of equalities."""
    is_trees = node.op_type in ("TreeEnsembleClassifier", "TreeEnsembleRegressor")
    return numbered(node.attributes.get("nodes_modes") or ())[0] if is_trees else ()


def _tensor_type(name: str, declared: ValueType) -> TensorType:
    if not isinstance(declared, TensorType) or declared.shape == ():
        raise InputError(f"input {name!r} is {declared}, which has no rows for a table to fill")
    return declared


def _width(declared: TensorType) -> int | None:
    """How many elements the input takes from each row."""
    if declared.shape is None or not all(isinstance(size, int) for size in declared.shape[1:]):
        return None
    return math.prod(map(static, declared.shape[1:]))
