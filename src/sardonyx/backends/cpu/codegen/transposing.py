"""Transposes in registers, so that an operand which is contiguous across rows is still accessed in vectors."""

from __future__ import annotations

from collections.abc import Sequence

from sardonyx.backends.cpu.codegen.builder import IRValue, Type

#: The side of a square that is transposed. Every processor shuffles quickly within each group of four lanes.
SIDE = 4


def transposed(rows: Sequence[IRValue]) -> Sequence[IRValue]:
    """Transposes each of the squares that lie side by side in `rows`, by swapping off-diagonal blocks of each size."""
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
    """Loads `SIDE` rows from the addresses of contiguous columns. The number of columns is a power of two."""
    pieces = [address.code.load(address, element.times(SIDE)) for address in columns]
    return transposed([joined(pieces[first::SIDE]) for first in range(SIDE)])


def store_rows(columns: Sequence[IRValue], rows: Sequence[IRValue]) -> None:
    """The inverse of `load_rows`."""
    vectors = transposed(rows)
    for column, address in enumerate(columns):
        start = column - column % SIDE
        address.code.store(address, vectors[column % SIDE].shuffle(range(start, start + SIDE)))


def load_interleaved(address: IRValue, row: Type, count: int) -> Sequence[IRValue]:
    """Loads `count` rows whose elements alternate in memory, as the colours of pixels do."""
    whole = address.code.load(address, row.times(row.lanes * count))
    return [whole.shuffle(range(first, whole.type.lanes, count)) for first in range(count)]


def store_interleaved(address: IRValue, rows: Sequence[IRValue]) -> None:
    """The inverse of `load_interleaved`, for at most four rows."""
    lanes, padded = rows[0].type.lanes, rows if len(rows) != 3 else [*rows, rows[-1]]
    order = [row * lanes + lane for lane in range(lanes) for row in range(len(rows))]
    address.code.store(address, joined(padded).shuffle(order))


def joined(pieces: Sequence[IRValue]) -> IRValue:
    if len(pieces) == 1:
        return pieces[0]
    first, second = joined(pieces[: len(pieces) // 2]), joined(pieces[len(pieces) // 2 :])
    return first.shuffle(range(2 * first.type.lanes), second)
