"""Tables in files, read in batches. No type is guessed: a cell stays as it is stored until its use is known."""

from __future__ import annotations

import csv
import itertools
import json
import os
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TextIO

from sardonyx.errors import Error, InputError
from sardonyx.formats.tables.extras import tables_extra
from sardonyx.formats.tables.frames import data_columns, rows_of
from sardonyx.formats.tables.layout import SAMPLE_ROWS, Layout, Record, names_in
from sardonyx.formats.tables.numbers import NumberReader
from sardonyx.formats.tables.rows import Header, Rows, column_key
from sardonyx.formats.tables.workbooks import Sheet

TABLE_FORMATS = ".csv, .tsv, .parquet, .xlsx or .jsonl"
#: Of two separators that fit a file equally well, the earlier wins: the later is more common inside a cell.
_SEPARATORS = "\t;,|"
#: In characters. The csv module's own limit is less than a long document has.
_LONGEST_CELL = 1 << 26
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
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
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
    return Table(layout.header, _batches_of(layout, layout.header, "line", numbers), _progress_in(file), layout.notes)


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

    def objects() -> Iterator[tuple[int, dict[str, Any]]]:
        file.seek(0)
        return ((number, _parse_object(line, path, number)) for number, line in enumerate(file, 1) if line.strip())

    # Any line may bring a new key, so a first pass finds the columns. Other spellings of a key join its first column.
    names: list[str] = []
    seen: set[str] = set()
    for _, fields in objects():
        if not seen.issuperset(fields):
            earlier = set(map(column_key, seen))
            names += [name for name in fields if column_key(name) not in earlier]
            seen.update(fields)
    if not names:
        raise InputError(f"{str(path)!r} is empty")

    def cells_of(fields: dict[str, Any]) -> list[Any]:
        if list(fields) == names:
            return list(fields.values())
        by_key = {column_key(name): value for name, value in fields.items() if name not in names}
        return [fields[name] if name in fields else by_key.get(column_key(name)) for name in names]

    header = Header(repr(str(path)), tuple(names))
    records = ((number, cells_of(fields)) for number, fields in objects())
    return Table(header, _batches_of(records, header, "line", NumberReader(options.decimal)), _progress_in(file))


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
    sheet = Sheet(path, options.sheet, expected, stack)
    layout = Layout(sheet.records(), repr(str(path)), "row", expected, options.header)
    batches = _batches_of(layout, layout.header, "row", NumberReader(options.decimal, prefers_point=False))
    return Table(layout.header, batches, sheet.progress, layout.notes)


def _batches_of(
    records: Iterable[Record], header: Header, unit: str, numbers: NumberReader
) -> Callable[[int], Iterator[Rows]]:
    def batches(size: int) -> Iterator[Rows]:
        remaining = iter(records)
        while batch := list(itertools.islice(remaining, size)):
            places, rows = zip(*batch, strict=True)
            columns = list(zip(*rows, strict=True))
            yield Rows(header, columns.__getitem__, places, unit, is_typed=False, number_reader=numbers)

    return batches


def _progress_in(file: TextIO) -> Callable[[], float]:
    size = os.fstat(file.fileno()).st_size  # A pipe has none.
    return lambda: file.buffer.tell() / size if size else 0.0


_OPENERS = {
    **dict.fromkeys((".csv", ".tsv", ".txt"), _open_csv),
    **dict.fromkeys((".jsonl", ".ndjson"), _open_json_lines),
    **dict.fromkeys((".parquet", ".pq"), _open_parquet),
    **dict.fromkeys((".xlsx", ".xlsm"), _open_workbook),
}
