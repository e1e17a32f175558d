"""The cells of a workbook's sheet, as a spreadsheet shows them."""

from __future__ import annotations

import itertools
import re
import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from sardonyx.errors import InputError
from sardonyx.formats.tables.extras import tables_extra
from sardonyx.formats.tables.layout import SAMPLE_ROWS, Record, is_empty, names_in
from sardonyx.formats.tables.rows import Unreadable


class Sheet:
    def __init__(self, path: Path, title: str | None, expected: Collection[str], stack: ExitStack) -> None:
        """Without a `title`, it is the sheet that has the `expected` columns. `stack` closes the file."""
        self._path, self._stack = path, stack
        sheets = self._load(data_only=False).worksheets
        lengths = {sheet.title: sheet.max_row or 0 for sheet in sheets}
        if title is None:
            fitting = _best_sheets(sheets, expected)
        else:
            fitting = [sheet for sheet in sheets if sheet.title.casefold() == title.casefold()]
        if len(fitting) != 1:
            raise InputError(f"{str(path)!r} has the sheets {', '.join(map(repr, lengths))}: choose one with --sheet")
        (self._sheet,) = fitting
        self._done, self._length = 0, lengths[self._sheet.title]

    def records(self) -> Iterator[Record]:
        computed = self._computed_rows()
        for number, row in enumerate(_cells_in(self._sheet), 1):
            has_formula = any(cell.data_type == "f" for cell in row)
            results = next(cells for at, cells in computed if at == number) if has_formula else row
            self._done = number
            yield number, list(map(_value_of, row, results))

    def progress(self) -> float:
        return self._done / max(self._length, self._done)

    def _computed_rows(self) -> Iterator[tuple[int, Sequence[Any]]]:
        """A second pass, for the stored results of formulas. It only starts at the first one."""
        yield from enumerate(_cells_in(self._load(data_only=True)[self._sheet.title]), 1)

    def _load(self, *, data_only: bool) -> Any:
        with tables_extra("a workbook"):
            import openpyxl
        file = self._stack.enter_context(self._path.open("rb"))
        with warnings.catch_warnings(action="ignore"):  # About styles and extensions, which hold no values.
            return self._stack.enter_context(closing(openpyxl.load_workbook(file, read_only=True, data_only=data_only)))


def _best_sheets(sheets: Sequence[Any], expected: Collection[str]) -> Sequence[Any]:
    scores = {}
    for sheet in (each for each in sheets if each.sheet_state == "visible"):
        rows = [[cell.value for cell in row] for row in itertools.islice(_cells_in(sheet), SAMPLE_ROWS)]
        if not all(map(is_empty, rows)):
            has_columns = any(len(cells) - cells.count(None) > 1 for cells in rows)  # Unlike a page of notes.
            scores[sheet] = max(names_in(cells, expected) for cells in rows), has_columns
    return [sheet for sheet, score in scores.items() if score == max(scores.values())] or sheets[:1]


def _cells_in(sheet: Any) -> Iterator[Sequence[Any]]:
    sheet.reset_dimensions()  # Some programs record a wrong size, beyond which no cell would be read.
    yield from sheet.iter_rows()


def _value_of(cell: Any, result: Any) -> Any:
    """`result` is the cell with the stored value of its formula, if it has one."""
    if cell.data_type == "f" and result.value is None and result.data_type == "n":
        return Unreadable("a formula that no spreadsheet has computed and saved")
    if result.data_type == "e":
        return None if result.value == "#N/A" else Unreadable(f"the error {result.value}")
    if type(result.value) is int and re.fullmatch("00+", cell.number_format):  # A postal code, say.
        return str(result.value).zfill(len(cell.number_format))
    return result.value
