"""Printing. Names come from strangers' models, so everything is shown as plain text."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

#: Output that goes to a file or a pipe is never wrapped.
_UNLIMITED = 100_000


def plain(text: object) -> str:
    """`text` on one line, with an escape for each character that a terminal would obey or cannot show."""
    printable = "".join(each if each.isprintable() else ascii(each)[1:-1] for each in str(text))
    encoding = sys.stdout.encoding or "utf-8"
    return printable.encode(encoding, "backslashreplace").decode(encoding)


def show(text: str = "") -> None:
    """Print text that has line breaks of its own."""
    print("\n".join(map(plain, text.split("\n"))))


def show_table(headings: Sequence[str], rows: Iterable[Sequence[object]], numeric: Iterable[str] = ()) -> None:
    """The columns named in `numeric` are aligned to the right."""
    right = set(numeric)
    columns = [Column(each, justify="right" if each in right else "left", overflow="fold") for each in headings]
    table = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(plain(cell)) for cell in row))
    Console(width=None if sys.stdout.isatty() else _UNLIMITED).print(table)
