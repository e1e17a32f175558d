"""Finding the table in a sheet or a CSV file: under any title, between empty rows, and above any totals."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

from sardonyx.errors import InputError
from sardonyx.formats.tables.numbers import readings
from sardonyx.formats.tables.rows import Header, column_key

#: A row's number in its file, and its cells.
Record: TypeAlias = tuple[int, Sequence[Any]]

#: How many rows are read ahead to find the layout.
SAMPLE_ROWS = 100
_TOTALS = frozenset(("total", "totals", "grand_total", "sum", "summe", "gesamt", "totaal", "totale", "итого", "合计"))


def names_in(cells: Sequence[Any], expected: Collection[str]) -> int:
    """How many of the `expected` columns this row would name, if it were the header."""
    return len({*map(column_key, expected)} & {column_key(cell) for cell in cells if isinstance(cell, str)})


def is_empty(cells: Sequence[Any]) -> bool:
    return all(map(_is_blank, cells))


class Layout:
    """Reads up to the header when it is made, and then gives the rows below, with a cell for each named column."""

    def __init__(
        self, records: Iterator[Record], table: str, unit: str, expected: Collection[str], has_header: bool | None
    ) -> None:
        """`has_header` says whether the first row is the header. With None, the header is looked for."""
        self._unit, self._where = unit, f"{table}, {unit}"
        records = itertools.dropwhile(lambda record: is_empty(record[1]), records)
        sample = list(itertools.islice(records, SAMPLE_ROWS))
        if not sample:
            raise InputError(f"{table} is empty")
        start = 0 if has_header is not None else self._find_header(sample, expected)
        self._names = sample[start][1]
        self._titles, self._empty_rows = sum(not is_empty(cells) for _, cells in sample[:start]), 0
        if has_header is False:
            width = max(len(cells) - _trailing_blanks(cells) for _, cells in sample)
            self._names, start = [str(number) for number in range(1, width + 1)], -1
        self._width = len(self._names) - _trailing_blanks(self._names)
        # Columns without a name are margins, or the index that pandas writes.
        self._positions = [index for index, name in enumerate(self._names) if not _is_blank(name)]
        self.header = Header(table, tuple(str(self._names[index]).strip() for index in self._positions))
        self._records = itertools.chain(sample[start + 1 :], records)

    def __iter__(self) -> Iterator[Record]:
        width, latest, skipped = self._width, None, 0
        is_whole = len(self._positions) == width
        for number, cells in self._records:
            # A lone "" is how a CSV file with one column spells a missing value.
            if not cells or (_is_blank(cells[0]) and is_empty(cells) and not (width == 1 and cells == [""])):
                skipped += 1
                continue
            fitted = cells if len(cells) == width else self._fitted(number, cells)
            if cells == self._names and not any(map(_is_number, cells)):
                raise InputError(f"{self._where} {number} repeats the header: remove it")
            self._empty_rows, skipped, latest = self._empty_rows + skipped, 0, (number, fitted)
            yield number, fitted if is_whole else [fitted[index] for index in self._positions]
        if latest is None:
            raise InputError(f"{self.header.table} has a header, but no rows")
        self._refuse_totals(*latest)

    def notes(self) -> list[str]:
        """What has been left out so far."""
        counts = {f"{self._unit}s above the header": self._titles, f"empty {self._unit}s": self._empty_rows}
        return [f"{what} left out of {self.header.table}: {count}" for what, count in counts.items() if count]

    def _find_header(self, sample: Sequence[Record], expected: Collection[str]) -> int:
        """The row that names the most expected columns, or else the first that fills those which the last rows do."""
        scores = [names_in(cells, expected) for _, cells in sample]
        filled = [{index for index, cell in enumerate(cells) if not _is_blank(cell)} for _, cells in sample]
        later = [each for each in filled[len(filled) // 2 :] if each]
        used = {index for index, count in Counter(itertools.chain(*later)).items() if 2 * count > len(later)}
        start = next((at for at, each in enumerate(filled) if each and each >= used - {0}), 0)
        best = scores.index(max(scores))
        # Among the data, a single expected name is a value and no heading.
        is_among_data = best > start + 1 and filled[best - 1]
        if scores[best] > 1 or (scores[best] and not is_among_data):
            return best
        number, cells = sample[start]
        names = [str(cell).strip() for cell in cells if not _is_blank(cell)]
        is_counting = len(names) > 2 and names == [str(index) for index in range(len(names))]  # pandas' default.
        if not is_counting and (found := [cell for cell in cells if _is_number(cell)]):
            raise InputError(
                f"{self._where} {number} should be the header, but holds the number {found[0]!r}: add --no-header if "
                f"the table has no header, or --header if its first {self._unit} is one"
            )
        return start

    def _fitted(self, number: int, cells: Sequence[Any]) -> Sequence[Any]:
        """A sheet does not store the empty cells at the end of a row. In a text file, they are a sign of damage."""
        count = len(cells) if len(cells) < self._width else len(cells) - _trailing_blanks(cells)
        if count > self._width or (len(cells) < self._width and self._unit == "line"):
            hint = "; a value that holds the separator needs quotes" * (count > self._width and self._unit == "line")
            raise InputError(f"{self._where} {number} has {count} cells, but the header has {self._width}{hint}")
        return [*cells, *[None] * (self._width - len(cells))][: self._width]

    def _refuse_totals(self, number: int, cells: Sequence[Any]) -> None:
        first, *rest = [cell for cell in cells if not _is_blank(cell)] or [None]
        if isinstance(first, str) and column_key(first) in _TOTALS and rest and all(map(_is_number, rest)):
            raise InputError(f"{self._where} {number} begins with {first!r}, so it seems to hold totals: remove it")


def _is_blank(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip())


def _is_number(cell: Any) -> bool:
    return isinstance(cell, int | float) or (isinstance(cell, str) and bool(readings(cell)))


def _trailing_blanks(cells: Iterable[Any]) -> int:
    return sum(1 for _ in itertools.takewhile(_is_blank, reversed(list(cells))))
