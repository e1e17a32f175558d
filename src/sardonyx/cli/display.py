"""Printing. Names come from strangers' models, so everything is shown as plain text."""

from __future__ import annotations

import sys
from collections.abc import Collection, Iterable, Sequence

from rich.cells import cell_len
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

#: Fitting a table to the terminal takes about a millisecond a row. A file or a pipe gets whole lines in any case.
_MOST_WRAPPED_ROWS = 2000


def plain(text: object) -> str:
    """`text` on one line, with an escape for each character that a terminal would obey or cannot show."""
    printable = "".join(each if each.isprintable() else ascii(each)[1:-1] for each in str(text))
    encoding = sys.stdout.encoding or "utf-8"
    return printable.encode(encoding, "backslashreplace").decode(encoding)


def show(text: str = "") -> None:
    """Print text that has line breaks of its own."""
    print("\n".join(map(plain, text.split("\n"))))


def note(*lines: str) -> None:
    """Say what was assumed or left out, apart from the results."""
    for line in lines:
        print(plain(line), file=sys.stderr)


def show_table(headings: Sequence[str], rows: Iterable[Sequence[object]], numeric: Collection[str] = ()) -> None:
    """The columns named in `numeric` are aligned to the right."""
    cells = [[plain(cell) for cell in row] for row in (headings, *rows)]
    is_numeric = [heading in numeric for heading in headings]
    if sys.stdout.isatty() and len(cells) <= _MOST_WRAPPED_ROWS:
        _show_wrapped(cells, is_numeric)
        return
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = []
        for cell, width, is_right in zip(row, widths, is_numeric, strict=True):
            gap = " " * (width - cell_len(cell))
            padded.append(gap + cell if is_right else cell + gap)
        print("  ".join(padded).rstrip())


def _show_wrapped(cells: Sequence[Sequence[str]], is_numeric: Sequence[bool]) -> None:
    headings, *rows = cells
    columns = [
        Column(heading, justify="right" if is_right else "left", overflow="fold")
        for heading, is_right in zip(headings, is_numeric, strict=True)
    ]
    table = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*map(Text, row))
    Console().print(table)
