"""The heart of matrix products and convolutions: a tile of the result, held in registers.

The right side is packed into panels, each a few vectors wide and stored row after row. The left side is read
where it lies, one broadcast element at a time: a table gives each row's offset, and the depth is a series of
evenly strided *runs* whose offsets another table gives. A convolution is such a product, with a row for each
pixel and a run for each row of the window.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from sardonyx.devices.cpu.codegen.ir import FLOAT, I8, I16, I32, I64, POINTER, VOID, Code, Module, Type, Value, Variable
from sardonyx.devices.cpu.codegen.records import WORD, Record
from sardonyx.devices.cpu.target import Target

#: Record, left side, row offsets, rows, first panel, panels, result, its row stride, room for run offsets.
MULTIPLY = (POINTER, POINTER, POINTER, I64, POINTER, I64, POINTER, I64, POINTER)

CACHE_LINE = 64
_UNROLL = 4
_ROWS_AHEAD = 8
_MULTIPLY_ADD = {
    32: ("llvm.x86.avx2.pmadd.ub.sw", "llvm.x86.avx2.pmadd.wd"),
    64: ("llvm.x86.avx512.pmaddubs.w.512", "llvm.x86.avx512.pmaddw.d.512"),
}
#: Independent sums that keep two multiply-add units with a latency of four cycles busy.
_SUMS_IN_FLIGHT = 8


class Factors(NamedTuple):
    """One product. Strides are in bytes, and every element is four bytes wide."""

    multiply: Any
    left: Any
    left_batches: Any
    left_rows: Any
    left_runs: Any
    runs: Any
    run_length: Any
    step: Any
    right: Any
    right_batches: Any
    columns: Any
    panel_width: Any
    #: The depth is taken in blocks: either several whole runs, or a piece of one.
    runs_per_block: Any
    piece_length: Any
    epilogue: Any
    epilogue_arguments: Any


class _Strip(NamedTuple):
    """The parameters of the function that multiplies tiles of one height with one block of one panel."""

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


_STRIP = (POINTER, POINTER, I64, POINTER, I64, I64, I64, POINTER, POINTER, I64, I64, POINTER, I64)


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
            fetches: self._write_strip(module, f"{name}.full.{fetches}", height, fetches)
            for fetches in sorted({1, min(4, most), most})
        }
        short = {rows: self._write_strip(module, f"{name}.{rows}", rows, most) for rows in range(1, height)}
        code, (record, left, row_offsets, rows, right, panels, result, stride, run_offsets) = module.function(
            name, MULTIPLY
        )
        factors = Record(record, record, Factors._fields)
        runs, length, step = factors["runs"], factors["run_length"], factors["step"]
        panel_bytes = runs * length * row_bytes
        tiles, leftover = rows // height, rows % height
        # The tiles share the work of fetching the next block of the right side, which may come from far away.
        all_tiles = (rows + height - 1) // height
        upcoming_step = (all_tiles + (_UNROLL * row_bytes - 1)) // all_tiles
        full_strip = full[most]
        for fetches, function in reversed(full.items()):
            full_strip = code.select(upcoming_step <= fetches * CACHE_LINE, function, full_strip)

        for first_run in code.loop(0, runs, factors["runs_per_block"]):
            run_count = code.minimum(runs - first_run, factors["runs_per_block"])
            for run in code.loop(0, run_count):
                code.store(run_offsets + run * WORD, factors.offset("left_runs", first_run + run))
            for start in code.loop(0, length, factors["piece_length"]):
                piece = code.minimum(length - start, factors["piece_length"])
                done, depth = first_run * length + start, run_count * piece
                after_last = code.select(done + depth < runs * length, (done + depth) * row_bytes, panels * panel_bytes)
                for panel in code.loop(0, panels):
                    block = panel * panel_bytes + done * row_bytes
                    upcoming = right + code.select(panel + 1 < panels, block + panel_bytes, after_last)
                    strip = _Strip(
                        left=left + start * step,
                        row_offsets=row_offsets,
                        tiles=tiles,
                        run_offsets=run_offsets,
                        runs=run_count,
                        length=piece,
                        step=step,
                        right=right + block,
                        result=result + panel * row_bytes,
                        result_stride=stride,
                        accumulate=done,
                        upcoming=upcoming,
                        upcoming_step=upcoming_step,
                    )
                    code.call(full_strip, VOID, *strip)
                    strip = strip._replace(
                        row_offsets=row_offsets + tiles * (height * WORD),
                        tiles=code.constant(1),
                        result=strip.result + tiles * height * stride,
                        upcoming=upcoming + tiles * (depth // _UNROLL) * upcoming_step,
                    )
                    for short_rows, short_strip in short.items():
                        with code.when(leftover.equals(short_rows)):
                            code.call(short_strip, VOID, *strip)

    def _write_strip(self, module: Module, name: str, rows: int, fetches: int) -> Value:
        """`fetches` is how many lines of the upcoming block each turn of the unrolled loop asks for."""
        code, parameters = module.function(name, _STRIP, internal=True)
        strip, target = _Strip(*parameters), module.target
        vector = (I32 if self.group > 1 else FLOAT).times(target.lanes)
        step = 4 if self.contiguous else strip.step
        # A short tile has too few sums to hide their latency, so it keeps several sets and adds them at the end.
        ways = next(ways for ways in (1, 2, 4) if ways == 4 or ways * rows * self.vectors >= _SUMS_IN_FLIGHT)
        if ways * rows * self.vectors + self.vectors + 2 > target.vector_registers:
            ways = max(ways // 2, 1)
        upcoming = code.variable(strip.upcoming)

        for tile in code.loop(0, strip.tiles):
            sums = [[code.variable(code.constant(0, vector)) for _ in range(rows * self.vectors)] for _ in range(ways)]
            right = code.variable(strip.right)
            offsets = [code.load(strip.row_offsets + (tile * rows + row) * WORD) for row in range(rows)]
            for run in code.loop(0, strip.runs):
                start = strip.left + code.load(strip.run_offsets + run * WORD)
                lefts = [start + offset for offset in offsets]
                unrolled = strip.length & -_UNROLL
                for first, stop, count in ((0, unrolled, _UNROLL), (unrolled, strip.length, 1)):
                    for depth in code.loop(first, stop, count):
                        for turn in range(count):
                            places = [left + (depth + turn) * step for left in lefts]
                            self._add_products(code, vector, sums[turn % ways], places, right)
                        if count == _UNROLL:
                            for line in range(fetches):
                                code.prefetch(upcoming.value + line * CACHE_LINE, level=2)
                            upcoming.value += strip.upcoming_step

            first_row = strip.result + tile * rows * strip.result_stride
            places = [
                first_row + (row * strip.result_stride + column * target.vector_bytes)
                for row in range(rows)
                for column in range(self.vectors)
            ]
            for other in sums[1:]:
                for total, part in zip(sums[0], other, strict=True):
                    total.value += part.value
            with code.when(strip.accumulate.differs(0)):
                for total, place in zip(sums[0], places, strict=True):
                    total.value += code.load(place, vector)
            for total, place in zip(sums[0], places, strict=True):
                code.store(place, total.value)
        return code.address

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
