"""Tables in files, read in batches. No type is guessed: a cell stays as it is stored until its use is known."""

from __future__ import annotations

import csv
import itertools
import json
import os
import re
import warnings
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TextIO

from sardonyx.errors import Error, InputError
from sardonyx.formats.tables.extras import tables_extra
from sardonyx.formats.tables.frames import data_columns, rows_of
from sardonyx.formats.tables.layout import SAMPLE_ROWS, Layout, Record, is_empty, names_in
from sardonyx.formats.tables.numbers import NumberReader
from sardonyx.formats.tables.rows import Header, Rows, Unreadable, column_key

TABLE_FORMATS = ".csv, .tsv, .parquet, .xlsx or .jsonl"
#: Of two separators that fit a file equally well, the earlier wins: the later is more common inside a cell.
_SEPARATORS = "\t;,|"
#: What the libraries raise for a damaged file.
_MALFORMED = (ValueError, KeyError, EOFError, SyntaxError, RuntimeError, zipfile.BadZipFile, zlib.error)


@dataclass(frozen=True)
class TableOptions:
    """What a file may leave open."""

    #: The decimal mark, "." or ",".
    decimal: str | None = None
    #: Whether the first row is the header. By default, the header is looked for.
    header: bool | None = None
    sheet: str | None = None
    encoding: str = "utf-8-sig"


@dataclass
class Table:
    """An open file, which can be read once."""

    header: Header
    #: The rows, in batches of the given size.
    batches: Callable[[int], Iterator[Rows]]
    #: The share of the file that has been read.
    progress: Callable[[], float]
    #: What has been left out so far.
    notes: Callable[[], list[str]] = list


def is_table_file(path: Path) -> bool:
    return path.suffix.lower() in _OPENERS and not path.is_dir()


@contextmanager
def open_table(path: Path, expected: Collection[str] = (), options: TableOptions | None = None) -> Iterator[Table]:
    """`expected` are names that the header may hold, which help to find it."""
    if path.suffix.lower() not in _OPENERS:
        raise InputError(f"a table is a {TABLE_FORMATS} file, unlike {str(path)!r}")
    with ExitStack() as stack:
        with reading(path):
            table = _OPENERS[path.suffix.lower()](path, expected, options or TableOptions(), stack)

        def batches(size: int) -> Iterator[Rows]:
            with reading(path):
                yield from table.batches(size)

        yield replace(table, batches=batches)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns a library's failure into an error that names the file."""
    try:
        yield
    except Error:
        raise
    except UnicodeError as error:
        raise InputError(f"cannot read {str(path)!r}: save it as UTF-8, or give its --encoding ({error})") from error
    except (OSError, LookupError, *_MALFORMED) as error:
        raise InputError(f"cannot read {str(path)!r}: {getattr(error, 'strerror', None) or error}") from error


def _open_csv(path: Path, expected: Collection[str], options: TableOptions, stack: ExitStack) -> Table:
    file = stack.enter_context(path.open(encoding=options.encoding, newline=""))
    lines = list(itertools.islice(file, SAMPLE_ROWS))
    scores = {each: _fit_of_separator(lines, each, expected) for each in _SEPARATORS}
    usual = "\t" if path.suffix.lower() == ".tsv" else ","
    separator = max(scores, key=scores.__getitem__) if any(agreeing for _, agreeing in scores.values()) else usual

    def records() -> Iterator[Record]:
        reader = csv.reader(itertools.chain(lines, file), delimiter=separator, skipinitialspace=True, strict=True)
        number = 1
        try:
            for cells in reader:
                yield number, cells
                number = reader.line_num + 1
        except csv.Error as error:
            raise InputError(f"{str(path)!r}, line {number}: a quote is misplaced or not closed ({error})") from error

    layout = Layout(records(), repr(str(path)), "line", expected, options.header)
    # Files with other separators come from the countries that write 1.234 for a thousand and more.
    numbers = NumberReader(options.decimal, prefers_point=separator == ",")
    return _table_of(layout, layout.header, layout.positions, "line", numbers, _progress_in(file), lambda: layout.notes)


def _fit_of_separator(lines: Sequence[str], separator: str, expected: Collection[str]) -> tuple[int, int]:
    """How many expected names it reveals, and how many rows it cuts into the commonest number of cells."""
    try:
        rows = [cells for cells in csv.reader(lines, delimiter=separator, skipinitialspace=True) if cells]
    except csv.Error:
        return 0, 0
    later = Counter(map(len, rows[len(rows) // 2 :]))
    width = max(later, key=lambda each: (later[each], each), default=1)
    agreeing = sum(len(cells) == width for cells in rows) if width > 1 else 0
    return max((names_in(cells, expected) for cells in rows), default=0), agreeing


def _open_json_lines(path: Path, expected: Collection[str], options: TableOptions, stack: ExitStack) -> Table:
    file = stack.enter_context(path.open(encoding=options.encoding))
    objects = ((number, _parse_object(line, path, number)) for number, line in enumerate(file, 1) if line.strip())
    if not (sample := list(itertools.islice(objects, SAMPLE_ROWS))):
        raise InputError(f"{str(path)!r} is empty")
    names: list[str] = []
    for _, fields in sample:
        known = set(map(column_key, names)) if fields.keys() - names else None
        names += [name for name in fields if known is not None and column_key(name) not in known]

    def cells_of(fields: dict[str, Any]) -> list[Any]:
        if list(fields) == names:
            return list(fields.values())
        by_key = {column_key(name): value for name, value in fields.items() if name not in names}
        return [fields[name] if name in fields else by_key.get(column_key(name)) for name in names]

    records = ((number, cells_of(fields)) for number, fields in itertools.chain(sample, objects))
    header, numbers = Header(repr(str(path)), tuple(names)), NumberReader(options.decimal)
    return _table_of(records, header, range(len(names)), "line", numbers, _progress_in(file))


def _parse_object(line: str, path: Path, number: int) -> dict[str, Any]:
    try:
        fields = json.loads(line, object_pairs_hook=without_repeats)
    except ValueError as error:
        reason = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
        raise InputError(f"{str(path)!r}, line {number} is not one JSON object: {reason}") from error
    if not isinstance(fields, dict):
        raise InputError(f"{str(path)!r}, line {number} is not one JSON object, but {line.strip()!r:.60}")
    return fields


def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A JSON object. The parser itself would keep only the last value of a repeated key."""
    if len(fields := dict(pairs)) < len(pairs):
        ((key, count),) = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key!r} appears {count} times")
    return fields


def _open_parquet(path: Path, expected: Collection[str], options: TableOptions, stack: ExitStack) -> Table:
    with tables_extra("a Parquet file"):
        import pyarrow.parquet
    file = pyarrow.parquet.ParquetFile(stack.enter_context(path.open("rb")), buffer_size=1 << 16, pre_buffer=False)
    header, done = Header(repr(str(path)), tuple(data_columns(file.schema_arrow).values())), 0
    if not file.metadata.num_rows:
        raise InputError(f"{header.table} has a header, but no rows")

    def batches(size: int) -> Iterator[Rows]:
        nonlocal done
        for batch in file.iter_batches(size, use_threads=False):
            places = range(done + 1, (done := done + len(batch)) + 1)
            yield Rows(header, rows_of(batch).cells, places, number_reader=NumberReader(options.decimal))

    return Table(header, batches, lambda: done / file.metadata.num_rows)


def _open_workbook(path: Path, expected: Collection[str], options: TableOptions, stack: ExitStack) -> Table:
    with tables_extra("a workbook"):
        import openpyxl

    def load(*, data_only: bool) -> Any:
        with warnings.catch_warnings(action="ignore"):  # About styles and extensions, which hold no values.
            file = stack.enter_context(path.open("rb"))
            return stack.enter_context(closing(openpyxl.load_workbook(file, read_only=True, data_only=data_only)))

    book = load(data_only=False)
    lengths = {sheet.title: sheet.max_row or 0 for sheet in book.worksheets}
    title, done = _choose_sheet(path, book.worksheets, options.sheet, expected), 0

    def computed_rows() -> Iterator[tuple[int, Any]]:
        """A second pass over the sheet, which only starts at the first formula."""
        yield from enumerate(_cells_in(load(data_only=True)[title]), 1)

    def records() -> Iterator[Record]:
        nonlocal done
        computed = computed_rows()
        for done, row in enumerate(_cells_in(book[title]), 1):
            has_formula = any(cell.data_type == "f" for cell in row)
            results = next(cells for number, cells in computed if number == done) if has_formula else row
            yield done, list(map(_value_of, row, results))

    layout = Layout(records(), repr(str(path)), "row", expected, options.header)
    numbers = NumberReader(options.decimal, prefers_point=False)

    def progress() -> float:
        return done / max(lengths[title], done)

    return _table_of(layout, layout.header, layout.positions, "row", numbers, progress, lambda: layout.notes)


def _choose_sheet(path: Path, sheets: Sequence[Any], wanted: str | None, expected: Collection[str]) -> str:
    titles = [sheet.title for sheet in sheets]
    if wanted is not None:
        fitting = [title for title in titles if title.casefold() == wanted.casefold()]
    else:
        scores = {}
        for sheet in (each for each in sheets if each.sheet_state == "visible"):
            rows = [[cell.value for cell in row] for row in itertools.islice(_cells_in(sheet), SAMPLE_ROWS)]
            if not all(map(is_empty, rows)):
                has_columns = any(len(cells) - cells.count(None) > 1 for cells in rows)  # Unlike a page of notes.
                scores[sheet.title] = max(names_in(cells, expected) for cells in rows), has_columns
        fitting = [title for title, score in scores.items() if score == max(scores.values())] or titles[:1]
    if len(fitting) != 1:
        raise InputError(f"{str(path)!r} has the sheets {', '.join(map(repr, titles))}: choose one with --sheet")
    return str(fitting[0])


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


def _table_of(
    records: Iterable[Record],
    header: Header,
    positions: Sequence[int],
    unit: str,
    numbers: NumberReader,
    progress: Callable[[], float],
    notes: Callable[[], list[str]] = list,
) -> Table:
    def batches(size: int) -> Iterator[Rows]:
        remaining = iter(records)
        while batch := list(itertools.islice(remaining, size)):
            places, rows = zip(*batch, strict=True)
            columns = list(zip(*rows, strict=True))
            yield Rows(header, [columns[index] for index in positions].__getitem__, places, unit, False, numbers)

    return Table(header, batches, progress, notes)


def _progress_in(file: TextIO) -> Callable[[], float]:
    size = os.fstat(file.fileno()).st_size  # A pipe has none.
    return lambda: file.buffer.tell() / size if size else 0.0


_OPENERS = {
    **dict.fromkeys((".csv", ".tsv", ".txt"), _open_csv),
    **dict.fromkeys((".jsonl", ".ndjson"), _open_json_lines),
    **dict.fromkeys((".parquet", ".pq"), _open_parquet),
    **dict.fromkeys((".xlsx", ".xlsm"), _open_workbook),
}
