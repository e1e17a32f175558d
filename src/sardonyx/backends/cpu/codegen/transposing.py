"""Transposing in registers, so that memory which lies the other way round is still read and written in vectors."""

from __future__ import annotations

from collections.abc import Sequence

from sardonyx.backends.cpu.codegen.builder import IRValue, Type

#: Rows that are transposed together. Every processor shuffles four lanes quickly, and all such groups at once.
SIDE = 4


def transposed(rows: Sequence[IRValue]) -> Sequence[IRValue]:
    """Each of the squares that lie side by side in `rows`. Off-diagonal blocks are swapped, at every size in turn."""
    size, result = rows[0].type.lanes, list(rows)
    for block in (1 << power for power in range(len(rows).bit_length() - 1)):
        for top in (row for row in range(len(rows)) if not row & block):
            upper, lower = result[top], result[top + block]
            result[top] = upper.shuffle([lane + size - block if lane & block else lane for lane in range(size)], lower)
            result[top + block] = upper.shuffle(
                [lane + (size if lane & block else block) for lane in range(size)], lower
            )
    return result


def load_rows(columns: Sequence[IRValue], element: Type) -> Sequence[IRValue]:
    """`SIDE` rows, given where each column's elements lie side by side. The columns are a power of two."""
    pieces = [place.code.load(place, element.times(SIDE)) for place in columns]
    return transposed([_joined(pieces[first::SIDE]) for first in range(SIDE)])


def store_rows(columns: Sequence[IRValue], rows: Sequence[IRValue]) -> None:
    vectors = transposed(rows)
    for column, place in enumerate(columns):
        start = column - column % SIDE
        place.code.store(place, vectors[column % SIDE].shuffle(range(start, start + SIDE)))


def _joined(pieces: Sequence[IRValue]) -> IRValue:
    if len(pieces) == 1:
        return pieces[0]
    first, second = _joined(pieces[: len(pieces) // 2]), _joined(pieces[len(pieces) // 2 :])
    return first.shuffle(range(2 * first.type.lanes), second)
