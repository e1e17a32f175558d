"""The heart of matrix products and convolutions: a tile of the result, held in registers.

The right side is packed into panels, each a few vectors wide and stored row after row. The left side is read
where it lies, one broadcast element at a time: a table gives each row's offset, and the depth is a series of
evenly strided *runs* whose offsets another table gives. A convolution is such a product, with a row for each
pixel and a run for each row of the window.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from sardonyx.backends.cpu.codegen.arguments import WORD
from sardonyx.backends.cpu.codegen.builder import (
    CACHE_LINE,
    I64,
    POINTER,
    Code,
    IRValue,
    Module,
    Type,
    Variable,
)
from sardonyx.backends.cpu.target import Target
from sardonyx.backends.cpu.weight_formats import MicroKernel, WeightFormat

#: Steps of depth in each turn of the innermost loop.
UNROLL = 4
_ROWS_AHEAD = 8
#: Independent sums that keep two multiply-add units with a latency of four cycles busy.
_SUMS_IN_FLIGHT = 8


class Line(NamedTuple):
    """The parameters of the function that multiplies a line of tiles: down one panel, or across all."""

    tiles: IRValue
    left: IRValue
    row_offsets: IRValue
    run_offsets: IRValue
    runs: IRValue
    length: IRValue
    step: IRValue
    right: IRValue
    result: IRValue
    result_stride: IRValue
    accumulate: IRValue
    streams: IRValue
    stream_count: IRValue
    #: Where the first tile lies in the block, in rows and in bytes, and how far each next one does.
    row: IRValue
    column: IRValue
    row_advance: IRValue
    column_advance: IRValue
    right_advance: IRValue
    #: What to fetch meanwhile, since it is needed next and may come from far away; its bytes by tile and by turn.
    upcoming: IRValue
    upcoming_advance: IRValue
    upcoming_pace: IRValue


_POINTERS = {"left", "row_offsets", "run_offsets", "right", "result", "next_right", "upcoming", "streams"}


def parameter_types(fields: Sequence[str]) -> list[Type]:
    return [POINTER if name in _POINTERS else I64 for name in fields]


def widest_panel(target: Target) -> int:
    """In vectors. Six rows of them, the panel's row and a broadcast fill the registers."""
    return target.vector_registers // 8


def tile_height(target: Target, vectors: int, weight_format: WeightFormat) -> int:
    """Each row needs a general register for its address, and x86 can spare eight."""
    return min((target.vector_registers - _microkernel(weight_format, target).temporaries) // vectors - 1, 8)


def _microkernel(weight_format: WeightFormat, target: Target) -> MicroKernel:
    microkernel = weight_format.microkernel(target)
    assert microkernel, "lowering chose a format that the target's capabilities exclude"
    return microkernel


@dataclass(frozen=True)
class Tiles:
    """What the code for a product's tiles depends on."""

    vectors: int
    #: The bytes between two steps of depth on the left side, or None if only the run can tell.
    step: int | None
    weight_format: WeightFormat
    #: The length of every run, if they are so short that a loop over one would mostly be getting started.
    short_runs: int = 0

    def write_line(self, module: Module, name: str, rows: int, fetches: int, *, is_full: bool = False) -> IRValue:
        """`fetches` is how many upcoming cache lines each turn of the unrolled loop asks for."""
        code, parameters = module.function(name, parameter_types(Line._fields), internal=True)
        line, target = Line(*parameters), module.target
        vector = self.weight_format.accumulator.times(target.lanes)
        # A short tile has too few sums to hide their latency, so it keeps several sets and adds them at the end.
        ways = next(ways for ways in (1, 2, 4) if ways == 4 or ways * rows * self.vectors >= _SUMS_IN_FLIGHT)
        if ways * rows * self.vectors + self.vectors + 2 > target.vector_registers:
            ways = max(ways // 2, 1)

        for tile in code.loop(0, line.tiles):
            top, column = line.row + tile * line.row_advance, line.column + tile * line.column_advance
            if is_full:
                self._fetch_streams(line, top, column, rows)
            sums = [[code.variable(code.constant(0, vector)) for _ in range(rows * self.vectors)] for _ in range(ways)]
            right = code.variable(line.right + tile * line.right_advance)
            upcoming = code.variable(line.upcoming + tile * line.upcoming_advance)
            for turn, places in self._steps_of_depth(line, top, rows, upcoming, fetches):
                self._add_products(code, sums[turn % ways], places, right)

            first_row = line.result + (top * line.result_stride + column)
            places = [
                first_row + (row * line.result_stride + part * target.vector_bytes)
                for row in range(rows)
                for part in range(self.vectors)
            ]
            for other in sums[1:]:
                for total, part in zip(sums[0], other, strict=True):
                    total.value += part.value
            with code.when(line.accumulate.differs(0)):
                for total, place in zip(sums[0], places, strict=True):
                    total.value += code.load(place, vector)
            for total, place in zip(sums[0], places, strict=True):
                code.store(place, total.value)
        return code.address

    def _steps_of_depth(
        self, line: Line, top: IRValue, rows: int, upcoming: Variable, fetches: int
    ) -> Iterator[tuple[int, list[IRValue]]]:
        """The loops over the depth. For each step in their bodies: its number there, and each row's element."""
        code = top.code
        offsets = [code.load(line.row_offsets + (top + row) * WORD) for row in range(rows)]
        if self.short_runs:
            lefts = [line.left + offset for offset in offsets]
            for run in code.loop(0, line.runs):
                start = code.load(line.run_offsets + run * WORD)
                for turn in range(self.short_runs):
                    yield turn, [left + start + turn * self.weight_format.a_bytes for left in lefts]
            return
        for run in code.loop(0, line.runs):
            start = line.left + code.load(line.run_offsets + run * WORD)
            lefts = [start + offset for offset in offsets]
            unrolled, walked = line.length & -UNROLL, code.variable(0)
            for first, stop, count in ((0, unrolled, UNROLL), (unrolled, line.length, 1)):
                for depth in code.loop(first, stop, count):
                    for turn in range(count):
                        offset = (depth + turn) * self.step if self.step else walked.value
                        yield turn, [left + offset for left in lefts]
                        if not self.step:  # LLVM would work out every place ahead, and spill them all.
                            walked.value = code.opaque(offset + line.step)
                    if count == UNROLL:
                        for fetch in range(fetches):
                            code.prefetch(upcoming.value + fetch * CACHE_LINE, level=2)
                        upcoming.value += line.upcoming_pace

    def _fetch_streams(self, line: Line, top: IRValue, column: IRValue, rows: int) -> None:
        """Asked for a tile at a time, these lines arrive during the arithmetic, and the epilogue does not wait."""
        code = top.code
        for stream in code.loop(0, line.stream_count * (2 * WORD), 2 * WORD):
            stride = code.load(line.streams + (stream + WORD))
            start = code.load(line.streams + stream, POINTER) + (top * stride + column)
            for row in range(rows):
                for offset in range(0, self.vectors * code.target.vector_bytes, CACHE_LINE):
                    code.prefetch(start + (stride * row + offset), level=2)

    def _add_products(self, code: Code, sums: Sequence[Variable], lefts: Sequence[IRValue], right: Variable) -> None:
        """One step of depth: the outer product of a column of the left side and a row of the panel."""
        form, lanes = self.weight_format, code.target.lanes
        size, multiply_add = lanes * form.b_bytes, _microkernel(form, code.target).multiply_add
        panel_row = [
            code.load(right.value + column * size, form.b_group.times(lanes)) for column in range(self.vectors)
        ]
        if self.vectors * size >= 2 * CACHE_LINE:  # The processor's own prefetcher does not keep up with wider rows.
            for line in range(0, self.vectors * size, CACHE_LINE):
                code.prefetch(right.value + (_ROWS_AHEAD * self.vectors * size + line), level=1)
        right.value += self.vectors * size
        totals = iter(sums)
        for left in lefts:
            element = code.load(left, form.a_group).splat(lanes)
            for column in panel_row:
                total = next(totals)
                total.value = multiply_add(total.value, element, column)
