"""Numbers that are written as text, with either decimal mark. What could be two different numbers is refused."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from sardonyx.ir.dtypes import Array

#: What programs write for a missing value, in lower case.
MISSING = frozenset(("", "?", "na", "n/a", "#n/a", "<na>", "nan", "none", "null"))
_WORDS = {"true": "1", "false": "0"} | {
    sign + word: f"{sign}inf" for sign in ("", "+", "-") for word in ("inf", "infinity")
}
_OTHER_MARK = {".": ",", ",": "."}
_MARK_NAMES = {".": "point", ",": "comma"}
#: A number with each decimal mark. The other mark, a space or an apostrophe may separate its thousands.
_SPELLINGS = {
    mark: re.compile(
        rf"([-+]?)(?=[{mark}]?\d)(\d*|[1-9]\d{{0,2}}(?:[{other}\s'\u2019]\d{{3}})+)(?:[{mark}](\d*))?([eE][-+]?\d{{1,4}})?"
    )
    for mark, other in _OTHER_MARK.items()
}


def readings(text: str) -> dict[str, str]:
    """For each decimal mark under which `text` is a number, that number as Python spells it."""
    text = text.strip().replace("\N{MINUS SIGN}", "-")
    found = {}
    for mark, spelling in _SPELLINGS.items():
        if match := spelling.fullmatch(text):
            sign, whole, fraction, exponent = match.groups("")
            found[mark] = f"{sign}{''.join(filter(str.isdigit, whole))}.{fraction}{exponent}"
    return found


class NumberReader:
    """Reads the numbers of one table, which must all have the same decimal mark."""

    def __init__(self, given: str | None = None, *, prefers_point: bool = True) -> None:
        """With `prefers_point`, 1.234 is a fraction unless other numbers show that the mark is a comma."""
        self._mark, self._is_given, self._prefers_point = given, given is not None, prefers_point
        self._evidence = "--decimal says"

    def observe(self, columns: Iterable[Iterable[Any]]) -> None:
        """Look ahead for a number that settles the mark, since one that depends on it may come first."""
        for cells in () if self._mark else columns:
            if (text := _joined(cells)) is not None and "." not in text and "," not in text:
                continue
            for cell in cells:
                if isinstance(cell, str) and len(found := readings(cell)) == 1:
                    self._settle(next(iter(found)), cell)
                    return

    def read_plain(self, cells: Sequence[Any], number: type[int | float]) -> Array | None:
        """The fast path, for a column of text that needs no decisions. None for any other."""
        text = _joined(cells)
        if text is None or any(each in text for each in ("_", ".", ",") if each != self._mark):
            return None
        if self._mark == ",":
            cells = [cell.replace(",", ".") for cell in cells]
        try:
            return np.fromiter(map(number, [cell or "nan" for cell in cells]), number, len(cells))
        except (ValueError, OverflowError):
            return None

    def read(self, text: str) -> str | None:
        """The number as Python spells it, or None if it is missing. A `ValueError` says what is wrong with it."""
        if (word := text.strip().lower()) in MISSING or word in _WORDS:
            return _WORDS.get(word)
        if not (found := readings(text)):
            raise ValueError("which is no number")
        if len(found) == 1:
            (mark,) = found
        elif found["."] == found[","]:
            return found["."]
        elif self._is_given:
            mark = str(self._mark)
        else:
            mark = "." if "." in text else ","
            if mark != (self._mark or ("." if self._prefers_point else None)):
                raise ValueError(
                    f"whose {_MARK_NAMES[mark]} may mark decimals or thousands: "
                    "name the decimal mark with --decimal . or --decimal ,"
                )
        self._settle(mark, text)
        if mark != self._mark:
            raise ValueError(f"but the decimal mark is a {_MARK_NAMES[_OTHER_MARK[mark]]}, as {self._evidence}")
        return found[mark]

    def _settle(self, mark: str, example: str) -> None:
        if self._mark is None:
            self._mark, self._evidence = mark, f"in {example.strip()!r}"


def _joined(cells: Iterable[Any]) -> str | None:
    try:
        return "".join(cells)
    except TypeError:
        return None
