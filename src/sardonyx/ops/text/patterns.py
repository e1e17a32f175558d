"""Operators that take regular expressions. These are RE2's, which match in linear time."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

import numpy as np

from sardonyx.errors import ModelError, ShapeError, UnsupportedError
from sardonyx.ir import dims
from sardonyx.ir.dtypes import BOOL, STRING, Array
from sardonyx.ir.types import TensorType
from sardonyx.ops.checks import check_inputs
from sardonyx.ops.operator import Operator
from sardonyx.ops.registry import register
from sardonyx.ops.schemaless import Schemaless
from sardonyx.ops.text.strings import padded

#: Patterns for a run of characters of one class, such as scikit-learn's tokens. For these, Python's `re` finds the same
#: matches as RE2, also in linear time, and is many times faster than RE2 called once for each token.
_RUN_OF_ONE_CLASS = re.compile(
    r"""
    (?P<class> \\[wd] | \[ \^? (?: \w-\w | \\[wd] | [^-\\\[\]^&~|] )+ \] ) (?P=class)? (?: \+ | \{[1-9],\} )
    | \\b \\w (?: \\w )? \+ \\b
    """,
    re.VERBOSE | re.ASCII,
)
_PLAIN_TEXT = re.compile(r"[^\\.^$*+?()\[\]{}|]+")


def _compile(pattern: str, *, longest: bool = False) -> Any:
    """A pattern for UTF-8 bytes: on `str`, every search would encode the whole text again."""
    try:
        import re2
    except ImportError as error:
        raise UnsupportedError("regular expressions need the extra: pip install 'sardonyx[regex]'") from error
    options = re2.Options()
    options.longest_match, options.log_errors = longest, False
    try:
        return re2.compile(pattern.encode(), options)
    except re2.error as error:
        raise ModelError(f"{pattern!r} is not a valid RE2 pattern: {error}") from error


@register
class RegexFullMatch(Operator):
    pattern: str | None

    @cached_property
    def compiled(self) -> Any:
        return _compile(self.pattern or "")

    def reference(self, x: Array) -> Array:
        match = self.compiled.fullmatch
        return np.array([match(text.encode()) is not None for text in x.flat], BOOL).reshape(x.shape)

    def infer(self, x: TensorType) -> TensorType:
        return x.with_dtype(BOOL)


@register
class Tokenizer(Schemaless):
    """Tokens are what matches `tokenexp`, or what lies between `separators`."""

    domain = "com.microsoft"
    input_names = ("X",)
    output_names = ("Y",)
    mark: int = 0
    mincharnum: int = 1
    pad_value: str = ""
    separators: tuple[str, ...] = ()
    tokenexp: str = ""

    def validate(self) -> None:
        super().validate()
        if bool(self.separators) == bool(self.tokenexp):
            raise ModelError("it needs exactly one of 'separators' and 'tokenexp'")
        if self.mincharnum < 1:
            raise ModelError(f"mincharnum must be positive, but is {self.mincharnum}")

    @cached_property
    def tokens(self) -> Callable[[str], list[str]]:
        """The function from a text to its tokens."""
        if self.separators == ("",) or self.tokenexp == ".":
            return list
        if self.separators:
            return partial(self._separated, [*map(_splitter, self.separators)])
        if self.mincharnum == 1 and _RUN_OF_ONE_CLASS.fullmatch(self.tokenexp):
            with suppress(re.error):  # RE2 says what is wrong.
                return re.compile(self.tokenexp, re.ASCII).findall
        pattern = _compile(self.tokenexp, longest=True)
        return lambda text: [*self._matches(pattern, text.encode())]

    def reference(self, x: Array) -> Array:
        if x.ndim not in (1, 2):
            check_inputs(self, x)
        if not x.size:
            return x
        rows = [*map(self.tokens, x.flat)]
        if self.mark and any(rows):
            rows = [["\x02", *row, "\x03"] for row in rows]
        return padded(rows, x.shape, self.pad_value)

    def infer(self, x: TensorType) -> TensorType:
        if x.shape is None:
            return TensorType(STRING)
        if x.rank not in (1, 2):
            raise ShapeError(f"the input must have shape [C] or [N, C], but has rank {x.rank}")
        is_empty = dims.equal(x.size, 0)  # An empty input gets no axis for its tokens.
        return TensorType(STRING, None if is_empty is None else x.dims if is_empty else (*x.dims, self.unknown()))

    def _separated(self, splitters: list[Callable[[str], Iterable[str]]], text: str) -> list[str]:
        """The pieces between separators. Each separator splits the pieces that the one before has left."""
        pieces = [text]
        for split in splitters:
            pieces = [part for piece in pieces for part in split(piece) if len(part) >= self.mincharnum]
        return pieces

    def _matches(self, pattern: Any, text: bytes) -> Iterator[str]:
        start = 0
        while start < len(text) and (match := pattern.search(text, start)):
            if len(token := match.group().decode()) >= self.mincharnum:
                yield token
                start = match.end()
            else:
                start = _next_character(text, match.start())


def _splitter(separator: str) -> Callable[[str], Iterable[str]]:
    if _PLAIN_TEXT.fullmatch(separator):
        return partial(str.split, sep=separator)
    return partial(_between, _compile(separator, longest=True))


def _between(separator: Any, string: str) -> Iterator[str]:
    text, start = string.encode(), 0
    while start < len(text) and (match := separator.search(text, start)):
        yield text[start : match.start()].decode()
        start = match.end() if match.group() else _next_character(text, match.start())
    yield text[start:].decode()


def _next_character(text: bytes, position: int) -> int:
    position += 1
    while position < len(text) and text[position] & 0xC0 == 0x80:  # A continuation byte of UTF-8.
        position += 1
    return position
