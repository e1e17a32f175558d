"""A table with a column of targets, and with text or numbers for the model."""

from __future__ import annotations

import os
import re
from array import array
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from sardonyx.errors import InputError
from sardonyx.formats.tables.files import TableOptions, open_table
from sardonyx.formats.tables.rows import Header, Rows
from sardonyx.ir.dtypes import FLOAT32, Array
from sardonyx.training.data.classes import Classes, classes_in
from sardonyx.training.data.columns import column_reader
from sardonyx.training.data.examples import Examples, Spool
from sardonyx.training.data.model import ModelPlace, outline_of

_USUAL_TARGETS = ("label", "labels", "target", "class")
_BATCH_ROWS = 256
#: Beyond so many classes, a column in which most values are unique is not taken for labels.
_FEW_CLASSES = 20


def read_table(
    path: str | os.PathLike[str],
    model: ModelPlace,
    target: str | None = None,
    *,
    columns: Sequence[str] = (),
    drop: Sequence[str] = (),
    is_regression: bool = False,
    max_length: int | None = None,
    options: TableOptions | None = None,
) -> Examples:
    """The rows of a CSV, Parquet, xlsx or JSON Lines file. All are checked before this returns.

    Args:
        model: the file or the folder of the model that they are for. If it takes tokens, the rows hold text.
        target: the column to predict; by default, the one named label, target or class.
        columns: the columns that the model reads, in order; by default, the text or all the others.
        drop: columns that the model does not read.
        is_regression: whether the targets are numbers to predict, and not the names of classes.
        max_length: the tokens that a text is cut to; by default, what the model takes, up to 512.
    """
    reader = column_reader(outline_of(model), columns, max_length)
    spool, targets = Spool(), _Numbers() if is_regression else _Labels()
    with open_table(Path(path), [*([target] if target else _USUAL_TARGETS), *reader.expected], options) as table:
        column = table.header.index(target) if target else _usual_target(table.header)
        for rows in table.batches(_BATCH_ROWS):
            if not spool:
                reader.choose(rows, {column, *map(table.header.index, drop)})
            for example in reader.examples(rows):
                spool.append(example)
            targets.extend(rows, column)
        values, classes = targets.finish(f"column {table.header.names[column]!r} of {table.header.table}")
        notes = [*table.notes(), *reader.notes, *classes.notes]
    return Examples(
        lambda numbers, _: (reader.batch([spool[number] for number in numbers]), None),
        np.arange(len(spool)),
        values,
        classes.names,
        reader.preprocessing,
        notes,
    )


def _usual_target(header: Header) -> int:
    found = [index for index in map(header.find, _USUAL_TARGETS) if index is not None]
    if len(found) != 1:
        raise InputError(f"say with --target which column of {header.table} to predict; it has {header}")
    return found[0]


class _Labels:
    def __init__(self) -> None:
        #: Each name's number, in the order of their first rows.
        self._codes: dict[str, int] = {}
        self._rows = array("q")

    def extend(self, rows: Rows, column: int) -> None:
        for row, text in enumerate(rows.texts(column, from_numbers=True)):
            if not text or text in ("nan", "NaN", "NULL", "#N/A"):
                raise rows.error(row, column, "has no label")
            name = re.sub(r"^(-?\d+)[.,]0$", r"\1", text)  # A missing value elsewhere makes pandas write 1 as 1.0.
            self._rows.append(self._codes.setdefault(name, len(self._codes)))

    def finish(self, where: str) -> tuple[Array, Classes]:
        if len(self._codes) > max(_FEW_CLASSES, len(self._rows) / 2):
            raise InputError(
                f"{where} has {len(self._codes)} different values in {len(self._rows)} rows, so they are hardly "
                "classes: choose another --target, or predict numbers with --loss mse"
            )
        classes = classes_in(dict(zip(self._codes, np.bincount(self._rows).tolist(), strict=True)))
        return np.array([classes.labels[name] for name in self._codes], np.int64)[self._rows], classes


class _Numbers:
    def __init__(self) -> None:
        self._batches: list[Array] = []

    def extend(self, rows: Rows, column: int) -> None:
        rows.look_ahead([column])
        self._batches.append(values := rows.numbers(column, FLOAT32))
        for row, *_ in np.argwhere(~np.isfinite(values))[:1]:
            raise rows.error(row, column, "has no finite number to predict")

    def finish(self, where: str) -> tuple[Array, Classes]:
        if len({batch.shape[1:] for batch in self._batches}) > 1:
            raise InputError(f"the lists in {where} differ in length")
        return np.concatenate(self._batches), classes_in({})
