"""From a table's rows to a model's feeds: through its tokenizer if it reads text, and otherwise column by column."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from sardonyx.errors import InputError
from sardonyx.formats.tables.inputs import TableInputs
from sardonyx.formats.tables.rows import Header, Rows
from sardonyx.ir.dtypes import Array
from sardonyx.training.data.metadata import Preprocessing, TablePreprocessing, stored_preprocessing
from sardonyx.training.data.model import ModelOutline
from sardonyx.training.data.tokens import TextEncoder, TextPreprocessing, Tokens, find_text_preprocessing, takes_tokens
from sardonyx.training.decoder import has_cache

#: Operators that show a model to expect missing numbers.
_HANDLING_NAN = ("Imputer", "IsNaN")


def column_reader(
    model: ModelOutline,
    columns: Sequence[str] = (),
    max_length: int | None = None,
    inputs: Collection[str] | None = None,
) -> TextColumns | PlainColumns:
    """`columns` are those that the model reads; by default, as it was trained. `inputs` are those to feed."""
    stored = stored_preprocessing(model)
    if has_cache(model.model.graph):
        raise InputError(
            "a language model with a cache of past tokens gives no result for each row of a table: "
            "train it on chats, without --new-head, and run it with `sardonyx generate`"
        )
    if isinstance(stored, TextPreprocessing) or takes_tokens(model):
        text = stored if isinstance(stored, TextPreprocessing) else find_text_preprocessing(model)
        length = min(max_length, model.folder.context_length or max_length) if max_length else text.max_length
        return TextColumns(model, replace(text, max_length=length), columns)
    return PlainColumns(model, columns or (stored.columns if isinstance(stored, TablePreprocessing) else ()), inputs)


class PlainColumns:
    """Numbers and strings that are the model's inputs as they are."""

    def __init__(self, model: ModelOutline, columns: Sequence[str], inputs: Collection[str] | None) -> None:
        self._inputs, self._wanted = TableInputs(model.model.graph, inputs), columns
        self._types = model.inputs
        self._accepts_nan = any(node.op_type in _HANDLING_NAN for node in model.model.graph.nodes)
        #: Names that the header may hold.
        self.expected = list(columns or self._inputs.names)
        self.preprocessing: Preprocessing | None = None
        self.notes: list[str] = []

    def choose(self, rows: Rows, left_out: Collection[int]) -> None:
        """Settle which columns are read, from the first rows."""
        chosen = [rows.header.index(name) for name in self._wanted] or range(len(rows.header.names))
        self._columns = self._inputs.match(rows.header, [index for index in chosen if index not in left_out])
        if len(self._columns) == 1:
            (own,) = self._columns.values()
            names = tuple(rows.header.names[index] for index in own)
            self.preprocessing = TablePreprocessing(names)
            if len(names) > 1 and not self._wanted:
                self.notes = [f"the model takes the columns in this order: {Header(rows.header.table, names)}"]

    def feeds(self, rows: Rows) -> dict[str, Array]:
        return self._inputs.of_rows(rows, self._columns)

    def examples(self, rows: Rows) -> list[Any]:
        """Each row as plain Python values. A number that would make the loss NaN is refused here, by its place."""
        feeds = self.feeds(rows)
        for name, values in feeds.items():
            if values.dtype.kind == "f":
                is_bad = (np.isinf(values) if self._accepts_nan else ~np.isfinite(values)).reshape(len(rows), -1)
                for row, place in np.argwhere(is_bad)[:1]:
                    column = self._columns[name][min(place, len(self._columns[name]) - 1)]
                    raise rows.error(row, column, "has no finite number, which training needs: fill it in")
        return list(zip(*(values.tolist() for values in feeds.values()), strict=True))

    def batch(self, examples: Sequence[Any]) -> dict[str, Array]:
        columns = zip(self._columns, zip(*examples, strict=True), strict=True)
        return {name: np.array(values, self._types[name].dtype) for name, values in columns}


class TextColumns:
    """A column of text, or two for a model that compares texts."""

    def __init__(self, model: ModelOutline, preprocessing: TextPreprocessing, columns: Sequence[str]) -> None:
        self.encoder = TextEncoder(preprocessing, model.inputs)
        self.preprocessing, self._wanted = preprocessing, columns
        self.expected = list(columns or preprocessing.columns or ["text"])
        self._choice: list[str] = []

    def choose(self, rows: Rows, left_out: Collection[int]) -> None:
        """Settle which columns are read, from the first rows."""
        header = rows.header
        candidates = [index for index in range(len(header.names)) if index not in left_out]
        if self._wanted or len(self.expected) > 1 or header.find(self.expected[0]) in candidates:
            self._columns = [header.index(name) for name in self.expected]
        else:
            self._columns = [_longest_text(rows, candidates)]
            self._choice = [f"the text is column {header.names[self._columns[0]]!r}; --column chooses another"]
        if len(self._columns) > 2:
            raise InputError(f"a text model reads one column or a pair, not {len(self._columns)}")
        self.preprocessing = replace(self.preprocessing, columns=[header.names[index] for index in self._columns])

    @property
    def notes(self) -> list[str]:
        return [*self._choice, *self.encoder.notes]

    def feeds(self, rows: Rows) -> dict[str, Array]:
        return self.batch(self.encoder.encode(*([text or "" for text in each] for each in self._texts(rows))))

    def examples(self, rows: Rows) -> list[Tokens]:
        columns = self._texts(rows)
        for column, texts in zip(self._columns, columns, strict=True):
            if None in texts:
                raise rows.error(texts.index(None), column, "has no text")
        return self.encoder.encode(*([text or "" for text in each] for each in columns))

    def batch(self, examples: Sequence[Tokens]) -> dict[str, Array]:
        return self.encoder.feeds(examples)

    def _texts(self, rows: Rows) -> list[list[str | None]]:
        return [rows.texts(column, from_numbers=True) for column in self._columns]


def _longest_text(rows: Rows, candidates: Sequence[int]) -> int:
    """The only column, or the one with far more words than any other."""
    words = {
        index: sum(len(cell.split()) for cell in rows.cells(index) if isinstance(cell, str)) for index in candidates
    }
    ranked = sorted(candidates, key=words.__getitem__, reverse=True)
    if len(ranked) == 1 or (ranked and words[ranked[0]] > 2 * words[ranked[1]]):
        return ranked[0]
    listed = Header(rows.header.table, tuple(rows.header.names[index] for index in candidates))
    raise InputError(f"say with --column which column of {rows.header.table} holds the text; it has {listed}")
