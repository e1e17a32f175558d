"""The heart of matrix products and convolutions: a tile of the result, held in registers.

The right side is packed into panels, each a few vectors wide and stored row after row. The left side is read
where it lies, one broadcast element at a time: a table gives each row's offset, and the depth is a series of
evenly strided *runs* whose offsets another table gives. A convolution is such a product, with a row for each
pixel and a run for each row of the window.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from sardonyx.devices.cpu.codegen.ir import (
    CACHE_LINE,
    FLOAT,
    I8,
    I16,
    I32,
    I64,
    POINTER,
    VOID,
    Code,
    Module,
    Type,
    Value,
    Variable,
)
from sardonyx.devices.cpu.codegen.records import WORD
from sardonyx.devices.cpu.target import Target

_UNROLL = 4
_ROWS_AHEAD = 8
_MULTIPLY_ADD = {
    32: ("llvm.x86.avx2.pmadd.ub.sw", "llvm.x86.avx2.pmadd.wd"),
    64: ("llvm.x86.avx512.pmaddubs.w.512", "llvm.x86.avx512.pmaddw.d.512"),
}
#: Independent sums that keep two multiply-add units with a latency of four cycles busy.
_SUMS_IN_FLIGHT = 8


class Block(NamedTuple):
    """The parameters of `MultiplyKernel`. Strides are in bytes, and every element is four bytes wide."""

    left: Value
    row_offsets: Value
    rows: Value
    run_offsets: Value
    runs: Value
    length: Value
    step: Value
    right: Value
    panels: Value
    panel_stride: Value
    result: Value
    result_stride: Value
    accumulate: Value
    #: How many rows will meet the same panels next. Their offsets follow in the table.
    next_rows: Value
    #: The panel that comes after the last, if no rows do.
    next_right: Value
    #: Pairs of an address and a row stride: what the epilogue will touch for this block.
    streams: Value
    stream_count: Value


class _Column(NamedTuple):
    """The parameters of the function that multiplies tiles of one height with one panel."""

    left: Value
    row_offsets: Value
    tiles: Value
    run_offsets: Value
    runs: Value
    length: Value
    step: Value
    right: Value
    result: Value
    result_stride: Value
    accumulate: Value
    upcoming: Value
    upcoming_step: Value
    streams: Value
    stream_count: Value
    stream_offset: Value


_POINTERS = {"left", "row_offsets", "run_offsets", "right", "result", "next_right", "upcoming", "streams"}


def _types(fields: Sequence[str]) -> list[Type]:
    return [POINTER if name in _POINTERS else I64 for name in fields]


def widest_panel(target: Target) -> int:
    """In vectors. Six rows of them, the panel's row and a broadcast fill the registers."""
    return target.vector_registers // 8


def tile_height(target: Target, vectors: int, group: int) -> int:
    """Each row needs a general register for its address, and x86 can spare eight."""
    spare = 3 if group == 4 and not target.has_vnni else 2
    return min((target.vector_registers - spare) // vectors - 1, 8)


@dataclass(frozen=True)
class MultiplyKernel:
    """Multiplies a block of rows with a block of panels."""

    vectors: int
    contiguous: bool
    #: Numbers in each element: one float32, two int16, or four bytes, unsigned on the left and signed on the right.
    group: int = 1

    def write(self, module: Module, name: str) -> None:
        height = tile_height(module.target, self.vectors, self.group)
        row_bytes = self.vectors * module.target.vector_bytes
        most = -(-_UNROLL * row_bytes // CACHE_LINE)
        full = {
            fetches: self._write_column(module, f"{name}.full.{fetches}", height, fetches, is_full=True)
            for fetches in sorted({1, min(4, most), most})
        }
        short = {rows: self._write_column(module, f"{name}.{rows}", rows, most) for rows in range(1, height)}
        code, parameters = module.function(name, _types(Block._fields))
        block = Block(*parameters)
        tiles, leftover = block.rows // height, block.rows % height

        # While they multiply, the tiles fetch what is needed next, since it may come from far away: either the
        # next rows, of which each panel takes a share, or the next panel.
        fetches_left = block.next_rows > 0
        all_tiles = (block.rows + height - 1) // height
        upcoming_step = code.select(
            fetches_left,
            self._left_bytes_per_turn(block, height),
            (all_tiles + (_UNROLL * row_bytes - 1)) // all_tiles,
        )
        full_column = full[most]
        for fetches, function in reversed(full.items()):
            full_column = code.select(upcoming_step <= fetches * CACHE_LINE, function, full_column)
        tile_bytes = block.runs * block.length // _UNROLL * upcoming_step

        for panel in code.loop(0, block.panels):
            right = block.right + panel * block.panel_stride
            upcoming = code.variable(
                code.select(panel + 1 < block.panels, right + block.panel_stride, block.next_right)
            )
            with code.when(fetches_left):
                upcoming.value = self._share_of_next_rows(block, panel, tiles * tile_bytes)
            column = _Column(
                left=block.left,
                row_offsets=block.row_offsets,
                tiles=tiles,
                run_offsets=block.run_offsets,
                runs=block.runs,
                length=block.length,
                step=block.step,
                right=right,
                result=block.result + panel * row_bytes,
                result_stride=block.result_stride,
                accumulate=block.accumulate,
                upcoming=upcoming.value,
                upcoming_step=upcoming_step,
                streams=block.streams,
                stream_count=block.stream_count,
                stream_offset=panel * row_bytes,
            )
            with code.when(tiles > 0):
                code.call(full_column, VOID, *column)
            column = column._replace(
                row_offsets=block.row_offsets + tiles * (height * WORD),
                tiles=code.constant(1),
                result=column.result + tiles * height * block.result_stride,
                upcoming=column.upcoming + tiles * tile_bytes,
            )
            for rows, function in short.items():
                with code.when(leftover.equals(rows)):
                    code.call(function, VOID, *column)

    def _left_bytes_per_turn(self, block: Block, height: int) -> Value:
        """The pace at which the panels between them fetch as much of the left side as they multiply."""
        code = block.left.code
        per_turn = (block.step * (_UNROLL * height if self.contiguous else _UNROLL) + block.panels - 1) // block.panels
        return code.minimum(code.maximum(per_turn, _UNROLL * 4) if self.contiguous else per_turn, CACHE_LINE)

    def _share_of_next_rows(self, block: Block, panel: Value, share_bytes: Value) -> Value:
        """Where a panel's share starts. Of a convolution's runs, the last is the one that is new to the cache."""
        code = block.left.code
        row = panel * block.next_rows // block.panels if self.contiguous else block.next_rows - 1
        start = block.left + code.load(block.row_offsets + (block.rows + row) * WORD)
        start += code.load(block.run_offsets + (block.runs - 1) * WORD)
        return start if self.contiguous else start + panel * share_bytes

    def _write_column(self, module: Module, name: str, rows: int, fetches: int, *, is_full: bool = False) -> Value:
        """`fetches` is how many upcoming lines each turn of the unrolled loop asks for."""
        code, parameters = module.function(name, _types(_Column._fields), internal=True)
        column, target = _Column(*parameters), module.target
        vector = (I32 if self.group > 1 else FLOAT).times(target.lanes)
        step = 4 if self.contiguous else column.step
        # A short tile has too few sums to hide their latency, so it keeps several sets and adds them at the end.
        ways = next(ways for ways in (1, 2, 4) if ways == 4 or ways * rows * self.vectors >= _SUMS_IN_FLIGHT)
        if ways * rows * self.vectors + self.vectors + 2 > target.vector_registers:
            ways = max(ways // 2, 1)
        upcoming = code.variable(column.upcoming)

        for tile in code.loop(0, column.tiles):
            if is_full:
                self._fetch_streams(column, tile * rows, rows)
            sums = [[code.variable(code.constant(0, vector)) for _ in range(rows * self.vectors)] for _ in range(ways)]
            right = code.variable(column.right)
            offsets = [code.load(column.row_offsets + (tile * rows + row) * WORD) for row in range(rows)]
            for run in code.loop(0, column.runs):
                start = column.left + code.load(column.run_offsets + run * WORD)
                lefts = [start + offset for offset in offsets]
                unrolled = column.length & -_UNROLL
                for first, stop, count in ((0, unrolled, _UNROLL), (unrolled, column.length, 1)):
                    for depth in code.loop(first, stop, count):
                        for turn in range(count):
                            places = [left + (depth + turn) * step for left in lefts]
                            self._add_products(code, vector, sums[turn % ways], places, right)
                        if count == _UNROLL:
                            for line in range(fetches):
                                code.prefetch(upcoming.value + line * CACHE_LINE, level=2)
                            upcoming.value += column.upcoming_step

            first_row = column.result + tile * rows * column.result_stride
            places = [
                first_row + (row * column.result_stride + part * target.vector_bytes)
                for row in range(rows)
                for part in range(self.vectors)
            ]
            for other in sums[1:]:
                for total, part in zip(sums[0], other, strict=True):
                    total.value += part.value
            with code.when(column.accumulate.differs(0)):
                for total, place in zip(sums[0], places, strict=True):
                    total.value += code.load(place, vector)
            for total, place in zip(sums[0], places, strict=True):
                code.store(place, total.value)
        return code.address

    def _fetch_streams(self, column: _Column, first_row: Value, rows: int) -> None:
        """Asked for a tile at a time, these lines arrive during the arithmetic, and the epilogue does not wait."""
        code = first_row.code
        for stream in code.loop(0, column.stream_count * (2 * WORD), 2 * WORD):
            stride = code.load(column.streams + (stream + WORD))
            start = code.load(column.streams + stream, POINTER) + (column.stream_offset + first_row * stride)
            for row in range(rows):
                for line in range(0, self.vectors * code.target.vector_bytes, CACHE_LINE):
                    code.prefetch(start + (stride * row + line), level=2)

    def _add_products(
        self, code: Code, vector: Type, sums: Sequence[Variable], lefts: Sequence[Value], right: Variable
    ) -> None:
        """One step of depth: the outer product of a column of the left side and a row of the panel."""
        size = code.target.vector_bytes
        panel_row = [code.load(right.value + column * size, vector) for column in range(self.vectors)]
        if self.vectors * size > CACHE_LINE:  # The processor's own prefetcher does not keep up with wider rows.
            for line in range(0, self.vectors * size, CACHE_LINE):
                code.prefetch(right.value + (_ROWS_AHEAD * self.vectors * size + line), level=1)
        right.value += self.vectors * size
        totals = iter(sums)
        for left in lefts:
            element = code.load(left, vector.times(1)).splat(vector.lanes)
            for column in panel_row:
                total = next(totals)
                if self.group > 1:
                    total.value = _add_integer_products(code, self.group, total.value, element, column)
                else:
                    total.value = code.intrinsic("fmuladd", element, column, total.value)


def _add_integer_products(code: Code, group: int, total: Value, left: Value, right: Value) -> Value:
    """Adds to each lane the dot product of its `group` small integers."""
    target, lanes = code.target, total.type.lanes
    small = (I16 if group == 2 else I8).times(lanes * group)
    sides = [code.emit(small, f"bitcast {side} to {small}") for side in (left, right)]
    if not target.has_integer_products:
        products = sides[0].convert("sext", I32) * sides[1].convert("sext", I32)
        return total + products.shuffle(range(0, small.lanes, 2)) + products.shuffle(range(1, small.lanes, 2))
    if group == 4 and target.has_vnni:
        return code.call(f"llvm.x86.avx512.vpdpbusd.{lanes * 32}", total.type, total, *sides)
    of_bytes, of_words = _MULTIPLY_ADD[target.vector_bytes]
    if group == 4:
        pairs = code.call(of_bytes, I16.times(lanes * 2), *sides)
        sides = [pairs, code.constant(1, pairs.type)]
    total += code.call(of_words, total.type, *sides)
    # The empty assembly stops LLVM from regrouping the additions into trees, which spill registers.
    return code.emit(total.type, f'call {total.type} asm "", "=v,0"({total})')
