"""Packs B, or a transposed A, into panels. The last panel is padded with zeros."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

from sardonyx.backends.cpu.codegen.arguments import ArgumentBuffer
from sardonyx.backends.cpu.codegen.builder import CACHE_LINE, I64, POINTER, Code, IRValue, Module, Type
from sardonyx.backends.cpu.codegen.transposing import transposed

#: The kernel's parameters: argument buffer, frame, batch, first panel, end panel, first k, end k, destination, and the
#: stride between the destination's panels.
PACK_SIGNATURE = (POINTER, POINTER, I64, I64, I64, I64, I64, POINTER, I64)

_ROWS_AHEAD = 8
Contiguous: TypeAlias = Literal["columns", "k"] | None


class PackArguments(NamedTuple):
    """The matrix to pack. Strides are in bytes, and K is split into segments as it is for A; see `gemm_tiles`."""

    source: Any
    #: Each is an `axes_buffer`. They give the offset of a batch, and of a segment.
    batch_axes: Any
    segment_axes: Any
    segment_length: Any
    k_stride: Any
    columns: Any
    column_stride: Any


@dataclass(frozen=True)
class PackKernel:
    """Packs a range of panels, for a range of K."""

    #: The unit that is copied: one group of B's elements.
    element: Type
    #: The elements in a row of a panel, and in each vector that copies a part of that row.
    width: int
    lanes: int
    #: The axis along which the source is contiguous, if any.
    contiguous: Contiguous

    @property
    def size(self) -> int:
        return self.element.bits // 8

    def write(self, module: Module, name: str) -> None:
        code, (buffer, frame, batch, first_panel, end_panel, first, end, packed, panel_bytes) = module.function(
            name, PACK_SIGNATURE
        )
        arguments = ArgumentBuffer(buffer, frame, PackArguments._fields)
        length, k_stride, columns = arguments["segment_length"], arguments["k_stride"], arguments["columns"]
        source = arguments.address("source") + arguments.offset("batch_axes", batch)
        width = self.width
        # Copy row by row only if a panel's rows are whole cache lines, or every panel would keep a half-written line.
        by_rows = self.contiguous == "columns" and width * self.size % CACHE_LINE == 0
        whole = code.minimum(end_panel, columns // width) if by_rows else first_panel

        done = code.variable(first)
        with code.repeat_while(lambda: done.value < end):
            within = done.value % length
            count = code.minimum(end - done.value, length - within)
            segment = source + arguments.offset("segment_axes", done.value // length) + within * k_stride
            into = packed + (done.value - first) * (width * self.size)
            if by_rows:
                self._copy_rows(
                    segment + first_panel * (width * self.size), k_stride, into, panel_bytes, count, whole - first_panel
                )
            for panel in code.loop(whole, end_panel):
                for column in code.loop(0, width, self.lanes):
                    first_column = panel * width + column
                    start = segment + first_column * arguments["column_stride"]
                    address = into + ((panel - first_panel) * panel_bytes + column * self.size)
                    self._copy(code, arguments, start, address, count, columns - first_column)
            done.value += count

    def _copy_rows(
        self, source: IRValue, k_stride: IRValue, packed: IRValue, panel_bytes: IRValue, rows: IRValue, panels: IRValue
    ) -> None:
        """Copies full panels one source row at a time, so that the source is read sequentially."""
        code = source.code
        vector, size = self.element.times(self.lanes), self.lanes * self.size
        row_bytes = self.width * self.size
        for row in code.loop(0, rows):
            for panel in code.loop(0, panels):
                start, into = (
                    source + (row * k_stride + panel * row_bytes),
                    packed + (panel * panel_bytes + row * row_bytes),
                )
                for offset in range(0, row_bytes, size):
                    if offset % CACHE_LINE == 0:
                        code.prefetch(start + (k_stride * _ROWS_AHEAD + offset), level=2)
                    code.store(into + offset, code.load(start + offset, vector))

    def _copy(
        self, code: Code, arguments: ArgumentBuffer, source: IRValue, packed: IRValue, rows: IRValue, columns: IRValue
    ) -> None:
        """Copies `rows` rows of one vector's width. Only the first `columns` lanes exist in the source."""
        lanes, k_stride, column_stride = self.lanes, arguments["k_stride"], arguments["column_stride"]
        vector, row_bytes = self.element.times(lanes), self.width * self.size
        done = code.variable(0)
        if self.contiguous:
            with code.when(columns >= lanes):
                done.value = self._copy_whole_vectors(source, k_stride, column_stride, packed, rows)
        mask = code.first_lanes(columns, lanes)
        for row in code.loop(done.value, rows):
            address = source + row * k_stride
            if self.contiguous != "columns":
                address += code.lane_numbers(lanes) * column_stride
            code.store(packed + row * row_bytes, code.load(address, vector, mask))

    def _copy_whole_vectors(
        self, source: IRValue, k_stride: IRValue, column_stride: IRValue, packed: IRValue, rows: IRValue
    ) -> IRValue:
        """Copies as many rows as need no mask and no gather, and returns their number."""
        code = source.code
        lanes = self.lanes
        vector, row_bytes = self.element.times(lanes), self.width * self.size
        if self.contiguous == "columns":
            for row in code.loop(0, rows):
                code.prefetch(source + (row * k_stride + 2 * CACHE_LINE), level=2)
                code.store(packed + row * row_bytes, code.load(source + row * k_stride, vector))
            return rows
        for row in code.loop(0, rows & -lanes, lanes):
            addresses = [source + (lane * column_stride + row * self.size) for lane in range(lanes)]
            for address in addresses:
                code.prefetch(address + lanes * column_stride, level=2)
            for lane, transposed_row in enumerate(transposed([code.load(address, vector) for address in addresses])):
                code.store(packed + (row + lane) * row_bytes, transposed_row)
        return rows & -lanes
