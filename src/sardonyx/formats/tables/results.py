"""A model's results as the columns of a table, and files that are written a batch at a time."""

from __future__ import annotations

import csv
import json
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from sardonyx.errors import InputError
from sardonyx.formats.atomic import replacing
from sardonyx.formats.tables.extras import tables_extra
from sardonyx.formats.tables.numbers import readings
from sardonyx.ir import dtypes
from sardonyx.ir.dtypes import STRING, Array
from sardonyx.ir.types import type_of

#: Vectors of equal length, by name.
Columns: TypeAlias = Mapping[str, Array]
_Append: TypeAlias = Callable[[Columns], None]

#: A spreadsheet that opens a CSV file takes text that begins with one of these for a formula.
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_SHEET_ROWS, _SHEET_COLUMNS, _CELL_CHARACTERS, _EXACT_DIGITS = 1_048_576, 16_384, 32_767, 15


def check_rows(values: Mapping[str, Any], count: int | None = None) -> None:
    """Refuse a value without a row or a map for each of `count` examples. By default, the first value counts them."""
    for name, value in values.items():
        is_maps = isinstance(value, list) and bool(value) and isinstance(value[0], dict)
        has_rows = is_maps or (isinstance(value, np.ndarray) and value.ndim > 0)
        count = len(value) if count is None and has_rows else count
        if not has_rows or len(value) != count:
            raise InputError(
                f"{name!r} is {type_of(value)}, which is not one result for each of {count or 'the'} rows: "
                "choose others with --output, or run one batch (--batch-size) and --save it as .npz or .json"
            )


def columns_of(values: Mapping[str, Any], count: int | None = None) -> dict[str, Array]:
    """A column for each element of a row, or for each key of a row's map, as ZipMap makes of float32 scores."""
    values = dict(part for name, value in values.items() for part in _by_row(name, value, count))
    check_rows(values, count)
    columns: dict[str, Array] = {}
    for name, value in values.items():
        if isinstance(value, list):
            own = {f"{name}_{key}": np.array([row[key] for row in value], np.float32) for key in value[0]}
        else:
            matrix = value.reshape(len(value), math.prod(value.shape[1:]))
            is_alone = matrix.shape[1] == 1
            own = {name if is_alone else f"{name}_{index}": column for index, column in enumerate(matrix.T)}
        columns = joined(columns, own)
    return columns


def _by_row(name: str, value: Any, count: int | None) -> list[tuple[str, Any]]:
    """skl2onnx gives a sequence with a matrix for each of several targets, and some estimators' labels as one row."""
    if isinstance(value, list) and value and isinstance(value[0], np.ndarray):
        return [(f"{name}_{index}", each) for index, each in enumerate(value)]
    is_row_of_labels = isinstance(value, np.ndarray) and value.shape == (1, count) and value.dtype.kind in "iO"
    return [(name, value[0] if is_row_of_labels else value)]


def joined(left: Columns, right: Columns) -> dict[str, Array]:
    for name in left.keys() & right.keys():
        raise InputError(f"the results would have two columns named {name!r}")
    return {**left, **right}


def is_result_file(path: Path) -> bool:
    return path.suffix.lower() in _WRITERS and not path.is_dir()


@contextmanager
def writing_table(path: Path) -> Iterator[_Append]:
    """A function that appends rows. The file takes the place of an earlier one only if the block succeeds."""
    names: list[str] = []
    with replacing(path) as temporary, _WRITERS[path.suffix.lower()](temporary) as append:

        def checked(columns: Columns) -> None:
            names[:] = names or columns
            if names != list(columns):
                raise InputError(f"cannot write {str(path)!r}: later rows have other results than the first")
            append({name: _in_a_common_type(column) for name, column in columns.items()})

        yield checked


def _in_a_common_type(column: Array) -> Array:
    if column.dtype.kind == "c":
        return column.astype(str).astype(STRING)
    is_unusual = column.dtype.isbuiltin == 2 or column.dtype == np.float16
    return column.astype(np.float32 if dtypes.is_float(column.dtype) else np.int64) if is_unusual else column


def _shortest(column: Array) -> list[Any]:
    """Python values, in which the float32 nearest to 0.1 is 0.1. NaN becomes None."""
    if column.dtype.kind != "f":
        return list(column.tolist())
    return [None if text == "nan" else float(text) for text in column.astype(str).tolist()]


@contextmanager
def _csv(path: Path, separator: str = ",") -> Iterator[_Append]:
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, delimiter=separator)

        def append(columns: Columns) -> None:
            if not file.tell():
                writer.writerow(map(_as_csv_text, columns))
            cells = (
                map(_as_csv_text, each) if each.dtype == STRING else each.astype(str).tolist()
                for each in columns.values()
            )
            writer.writerows(zip(*cells, strict=True))

        yield append


def _as_csv_text(text: str | None) -> str | None:
    """Spreadsheets take a leading apostrophe to mean that text follows."""
    is_formula = text and len(text) > 1 and text.lstrip(" ").startswith(_FORMULA_STARTS) and not readings(text)
    return f"'{text}" if is_formula else text


@contextmanager
def _json_lines(path: Path) -> Iterator[_Append]:
    with path.open("w", encoding="utf-8") as file:

        def append(columns: Columns) -> None:
            for row in zip(*map(_shortest, columns.values()), strict=True):
                cells = (str(cell) if cell in (math.inf, -math.inf) else cell for cell in row)
                print(json.dumps(dict(zip(columns, cells, strict=True)), ensure_ascii=False), file=file)

        yield append


@contextmanager
def _parquet(path: Path) -> Iterator[_Append]:
    with tables_extra("a Parquet file"):
        import pyarrow.parquet
    writer = None
    waiting: list[Any] = []

    def flush() -> None:
        nonlocal writer
        if waiting:
            writer = writer or pyarrow.parquet.ParquetWriter(file, waiting[0].schema)
            writer.write_table(pyarrow.concat_tables(waiting))
            waiting.clear()

    def append(columns: Columns) -> None:
        types = {name: pyarrow.string() for name, column in columns.items() if column.dtype == STRING}
        waiting.append(pyarrow.table({name: pyarrow.array(each, types.get(name)) for name, each in columns.items()}))
        if len(waiting) * waiting[-1].nbytes > 8 << 20:  # A row group for each batch would be slow to read.
            flush()

    with path.open("wb") as file:
        try:
            yield append
            flush()
        finally:
            if writer:
                writer.close()


@contextmanager
def _workbook(path: Path) -> Iterator[_Append]:
    with tables_extra("a workbook"):
        import openpyxl
        from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE, WriteOnlyCell
    book = openpyxl.Workbook(write_only=True)
    sheet, count = book.create_sheet("results"), 0

    def cell_of(value: Any) -> Any:
        is_inexact = value in (math.inf, -math.inf) or (type(value) is int and abs(value) >= 10**_EXACT_DIGITS)
        if not (isinstance(value, str) or is_inexact):
            return value
        if len(text := str(value)) > _CELL_CHARACTERS or ILLEGAL_CHARACTERS_RE.search(text):
            raise InputError(f"a workbook's cell cannot hold {text!r:.60}: use .csv or .parquet")
        cell = WriteOnlyCell(sheet, text)
        cell.data_type = "s"  # Or text that begins with = would be a formula.
        return cell

    def append(columns: Columns) -> None:
        nonlocal count
        rows = [*([] if count else [tuple(columns)]), *zip(*map(_shortest, columns.values()), strict=True)]
        if (count := count + len(rows)) > _SHEET_ROWS or len(columns) > _SHEET_COLUMNS:
            raise InputError(f"a sheet ends at {_SHEET_ROWS:,} rows and {_SHEET_COLUMNS:,} columns: use .parquet")
        for row in rows:
            sheet.append(list(map(cell_of, row)))

    try:
        yield append
    except BaseException:
        sheet.close()
        raise
    book.save(path)


_WRITERS: dict[str, Callable[[Path], Any]] = {
    ".csv": _csv,
    ".tsv": lambda path: _csv(path, "\t"),
    ".jsonl": _json_lines,
    ".parquet": _parquet,
    ".xlsx": _workbook,
}
