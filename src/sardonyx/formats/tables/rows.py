"""A batch of a table's rows, whose columns are read as numbers or as text only when their use is known."""

from __future__ import annotations

import datetime
import difflib
import math
import re
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, TypeAlias

import numpy as np

from sardonyx.errors import InputError
from sardonyx.formats.tables.numbers import NumberReader
from sardonyx.ir import dtypes
from sardonyx.ir.dtypes import Array, DType

#: An array of numbers, or Python values with None for a missing one.
Cells: TypeAlias = Array | Sequence[Any]

_EXACT_IN_A_FLOAT = np.float64(2**53)
_SURROGATE = re.compile(r"[\ud800-\udfff]")


@dataclass(frozen=True)
class Unreadable:
    """A cell that is an error only if its column is used."""

    description: str


def column_key(name: str) -> str:
    """What two spellings of a column's name share. Exporters write `sepal_width__cm_` for `Sepal width (cm)`."""
    return "_".join(re.findall(r"[^\W_]+", unicodedata.normalize("NFC", name).casefold())) or name


@dataclass(frozen=True)
class Header:
    #: The table, as a message names it.
    table: str
    names: tuple[str, ...]

    def find(self, name: str) -> int | None:
        """The column of this name, or else the one whose name differs only in letter case and punctuation."""
        key = column_key(name)
        found = [index for index, each in enumerate(self.names) if each == name]
        found = found or [index for index, each in enumerate(self.names) if column_key(each) == key]
        if len(found) > 1:
            raise InputError(f"{self.table} has {len(found)} columns named {name!r}: rename all but one")
        return found[0] if found else None

    def index(self, name: str) -> int:
        if (found := self.find(name)) is None:
            nearest = difflib.get_close_matches(name, self.names, 1)
            hint = f"did you mean {nearest[0]!r}?" if nearest else f"it has {self}"
            raise InputError(f"{self.table} has no column {name!r}; {hint}")
        return found

    def __str__(self) -> str:
        shown = [f"{name!r:.40}" for name in self.names]
        return ", ".join(shown if len(shown) <= 12 else [*shown[:8], "...", *shown[-3:]])


@dataclass
class Rows:
    header: Header
    cells: Callable[[int], Cells]
    #: The number of each row in its table, and the word for what is counted.
    places: Sequence[int]
    unit: str = "row"
    #: Whether the columns have types, as in Parquet. Otherwise people may have typed them, and text is tidied.
    is_typed: bool = True
    number_reader: NumberReader = field(default_factory=NumberReader)

    def __len__(self) -> int:
        return len(self.places)

    def where(self, row: int) -> str:
        return f"{self.header.table}, {self.unit} {self.places[row]}"

    def error(self, row: int, column: int, problem: str) -> InputError:
        return InputError(f"{self.where(row)}: column {self.header.names[column]!r} {problem}")

    def look_ahead(self, columns: Sequence[int]) -> None:
        """Let all the columns of numbers show the decimal mark, before any of them is read."""
        if not self.is_typed:
            self.number_reader.observe(map(self.cells, columns))

    def numbers(self, column: int, dtype: DType) -> Array:
        """Missing numbers are NaN. Floats may be rounded; integers must keep their values. A cell may be a list."""
        cells, is_float = self.cells(column), dtypes.is_float(dtype)
        values = cells if isinstance(cells, np.ndarray) else None
        if values is None:
            values = self.number_reader.read_plain(cells, float if is_float else int)  # type: ignore[arg-type]
        if values is not None:
            if values.dtype == dtype:
                return values
            with np.errstate(all="ignore"):
                converted = values.astype(dtype)
            if is_float:
                is_kept = np.isinf(converted) == np.isinf(values)
            else:
                is_kept = (converted == values) & (values.dtype.kind != "f" or abs(values) <= _EXACT_IN_A_FLOAT)
            if np.all(is_kept):
                return converted
            cells = cells.tolist() if isinstance(cells, np.ndarray) else cells
        items = self._convert(column, cells, lambda cell: self._number(cell, dtype))
        for row, item in enumerate(items):
            if item.shape != items[0].shape:
                raise self.error(row, column, f"has {item.size} numbers, but earlier rows have {items[0].size}")
        return np.array(items, dtype)

    def texts(self, column: int, *, from_numbers: bool = False) -> list[str | None]:
        """A typed column of numbers is refused unless `from_numbers`: the 1234 in it may once have been 01234."""
        cells = self.cells(column)
        allows_numbers = from_numbers or not self.is_typed
        return self._convert(column, cells, lambda cell: self._text(cell, allows_numbers))

    def _convert(self, column: int, cells: Cells, convert: Callable[[Any], Any]) -> list[Any]:
        items: list[Any] = []
        try:
            for cell in cells:
                items.append(convert(cell))
        except ValueError as error:
            cell = cell.item() if isinstance(cell, np.generic) else cell
            shown = cell.description if isinstance(cell, Unreadable) else f"{cell!r:.60}"
            problem = "has no value" if cell is None or cell == "" else f"holds {shown}"
            raise self.error(len(items), column, f"{problem}, {error}") from None
        return items

    def _number(self, cell: Any, dtype: DType) -> Array:
        if isinstance(cell, list | tuple | np.ndarray):
            if (array := np.asarray(cell)).dtype.kind == "f" and array.dtype == dtype:
                return array
            return np.array([self._number(each, dtype) for each in cell], dtype)
        if isinstance(cell, str) and (cell := self.number_reader.read(cell)) is not None:
            cell = Decimal(cell)
        cell = math.nan if cell is None else cell.item() if isinstance(cell, np.generic) else cell
        if not isinstance(cell, int | float | Decimal):
            raise ValueError("which is no number")
        exact = Decimal(cell)
        if dtypes.is_float(dtype):
            with np.errstate(all="ignore"):
                number = np.array(float(exact)).astype(dtype)
            fits = np.isfinite(number) or not exact.is_finite()
        elif exact.is_nan():
            raise ValueError(f"but {dtype} cannot express a missing number: fill it in")
        elif _is_rounded(cell):
            raise ValueError("which has lost its last digits: write large integers in full, and as text in a workbook")
        elif fits := -(2**63) <= exact < 2**64:
            number = np.array(int(exact)).astype(dtype)
            fits = int(number) == exact
        if not fits:
            raise ValueError(f"which does not fit {dtype}")
        return number

    def _text(self, cell: Any, allows_numbers: bool) -> str | None:
        if isinstance(cell, str):
            if not cell.isascii() and _SURROGATE.search(cell):
                raise ValueError("which has half of a Unicode character")
            return cell if self.is_typed else unicodedata.normalize("NFC", cell.replace("\xa0", " ").strip()) or None
        if cell is None or (isinstance(cell, float | np.floating) and math.isnan(cell)):
            return None
        if isinstance(cell, bytes):
            return cell.decode()
        if not isinstance(cell, int | float | Decimal | np.number | np.bool_ | datetime.date | datetime.time):
            raise ValueError("which is no text")
        if not allows_numbers:
            raise ValueError("but the model takes text: read the column as text, so that it keeps its spelling")
        return str(cell).removesuffix(".0").removesuffix(" 00:00:00")


def _is_rounded(number: int | float | Decimal) -> bool:
    """Whether a float is too large to hold each integer, or a text is a spreadsheet's 1.23457E+11."""
    if isinstance(number, Decimal):
        return number.is_finite() and abs(number) >= 10**11 and int(number.as_tuple().exponent) > 0
    return isinstance(number, float) and bool(_EXACT_IN_A_FLOAT < abs(number) < 2**64)
