"""Packing the right side of a product into panels. Columns past the last are zero."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

from sardonyx.backends.cpu.codegen.arguments import ArgumentBuffer
from sardonyx.backends.cpu.codegen.builder import CACHE_LINE, I64, POINTER, Code, IRValue, Module, Type
from sardonyx.backends.cpu.codegen.transposing import transposed

#: Record, frame, batch, first panel, panel after the last, the same for depth, destination, its bytes per panel.
PACK = (POINTER, POINTER, I64, I64, I64, I64, I64, POINTER, I64)

_ROWS_AHEAD = 8
Contiguous: TypeAlias = Literal["columns", "depth"] | None


class PackArguments(NamedTuple):
    """The depth is a series of runs, as on the left side."""

    source: Any
    batches: Any
    run_offsets: Any
    run_length: Any
    step: Any
    columns: Any
    column_step: Any


@dataclass(frozen=True)
class PackKernel:
    """Packs a block of panels for a piece of the depth."""

    #: What is copied as one: a group of B's elements.
    element: Type
    #: The elements in a row of a panel, and in each of the vectors that it is copied in.
    width: int
    lanes: int
    #: The axis along which the source is contiguous, if any.
    contiguous: Contiguous

    @property
    def size(self) -> int:
        return self.element.bits // 8

    def write(self, module: Module, name: str) -> None:
        code, (record, frame, batch, first_panel, end_panel, first, end, packed, panel_bytes) = module.function(
            name, PACK
        )
        arguments = ArgumentBuffer(record, frame, PackArguments._fields)
        length, step, columns = arguments["run_length"], arguments["step"], arguments["columns"]
        source = arguments.address("source") + arguments.offset("batches", batch)
        width = self.width
        # Rows that are shorter than a cache line would leave one half written in every panel.
        by_rows = self.contiguous == "columns" and width * self.size % CACHE_LINE == 0
        whole = code.minimum(end_panel, columns // width) if by_rows else first_panel

        done = code.variable(first)
        with code.repeat_while(lambda: done.value < end):
            within = done.value % length
            count = code.minimum(end - done.value, length - within)
            run = source + arguments.offset("run_offsets", done.value // length) + within * step
            into = packed + (done.value - first) * (width * self.size)
            if by_rows:
                self._copy_rows(
                    run + first_panel * (width * self.size), step, into, panel_bytes, count, whole - first_panel
                )
            for panel in code.loop(whole, end_panel):
                for column in code.loop(0, width, self.lanes):
                    first_column = panel * width + column
                    start = run + first_column * arguments["column_step"]
                    place = into + ((panel - first_panel) * panel_bytes + column * self.size)
                    self._copy(code, arguments, start, place, count, columns - first_column)
            done.value += count

    def _copy_rows(
        self, source: IRValue, step: IRValue, packed: IRValue, panel_bytes: IRValue, rows: IRValue, panels: IRValue
    ) -> None:
        """Whole panels, in the order in which the source lies."""
        code = source.code
        vector, size = self.element.times(self.lanes), self.lanes * self.size
        row_bytes = self.width * self.size
        for row in code.loop(0, rows):
            for panel in code.loop(0, panels):
                start, into = (
                    source + (row * step + panel * row_bytes),
                    packed + (panel * panel_bytes + row * row_bytes),
                )
                for offset in range(0, row_bytes, size):
                    if offset % CACHE_LINE == 0:
                        code.prefetch(start + (step * _ROWS_AHEAD + offset), level=2)
                    code.store(into + offset, code.load(start + offset, vector))

    def _copy(
        self, code: Code, arguments: ArgumentBuffer, source: IRValue, packed: IRValue, rows: IRValue, columns: IRValue
    ) -> None:
        """One vector's worth of columns, of which `columns` exist."""
        lanes, step, column_step = self.lanes, arguments["step"], arguments["column_step"]
        vector, row_bytes = self.element.times(lanes), self.width * self.size
        done = code.variable(0)
        if self.contiguous:
            with code.when(columns >= lanes):
                done.value = self._copy_whole_vectors(source, step, column_step, packed, rows)
        mask = code.first_lanes(columns, lanes)
        for row in code.loop(done.value, rows):
            place = source + row * step
            if self.contiguous != "columns":
                place += code.lane_numbers(lanes) * column_step
            code.store(packed + row * row_bytes, code.load(place, vector, mask))

    def _copy_whole_vectors(
        self, source: IRValue, step: IRValue, column_step: IRValue, packed: IRValue, rows: IRValue
    ) -> IRValue:
        """As many rows as go without masks and gathers, and their number."""
        code = source.code
        lanes = self.lanes
        vector, row_bytes = self.element.times(lanes), self.width * self.size
        if self.contiguous == "columns":
            for row in code.loop(0, rows):
                code.prefetch(source + (row * step + 2 * CACHE_LINE), level=2)
                code.store(packed + row * row_bytes, code.load(source + row * step, vector))
            return rows
        for row in code.loop(0, rows & -lanes, lanes):
            places = [source + (lane * column_step + row * self.size) for lane in range(lanes)]
            for place in places:
                code.prefetch(place + lanes * column_step, level=2)
            for lane, line in enumerate(transposed([code.load(place, vector) for place in places])):
                code.store(packed + (row + lane) * row_bytes, line)
        return rows & -lanes
