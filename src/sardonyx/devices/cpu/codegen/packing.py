"""Packing the right side of a product into panels. Columns past the last are zero."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from sardonyx.devices.cpu.codegen.ir import FLOAT, Code, Module, Value
from sardonyx.devices.cpu.codegen.records import TASK, Record


class PackArguments(NamedTuple):
    """The depth is a series of runs, as on the left side. A task packs a block of panels for a piece of it."""

    source: Any
    packed: Any
    batches: Any
    run_offsets: Any
    runs: Any
    run_length: Any
    step: Any
    columns: Any
    column_step: Any
    panels: Any
    panels_per_task: Any
    depth_per_task: Any


@dataclass(frozen=True)
class PackKernel:
    vectors: int
    #: The axis along which the source is contiguous, if any.
    contiguous: Literal["columns", "depth"] | None

    def write(self, module: Module, name: str) -> None:
        code, (record, frame, task, _) = module.function(name, TASK)
        arguments = Record(record, frame, PackArguments._fields)
        length, panels = arguments["run_length"], arguments["panels"]
        depth = arguments["runs"] * length
        blocks = (panels - 1) // arguments["panels_per_task"] + 1
        pieces = (depth - 1) // arguments["depth_per_task"] + 1
        first_panel = task % blocks * arguments["panels_per_task"]
        first = task // blocks % pieces * arguments["depth_per_task"]
        end = code.minimum(first + arguments["depth_per_task"], depth)
        batch = task // blocks // pieces
        source = arguments.address("source") + arguments.offset("batches", batch)
        width = self.vectors * module.target.lanes

        done = code.variable(first)
        with code.repeat_while(lambda: done.value < end):
            within = done.value % length
            count = code.minimum(end - done.value, length - within)
            run = source + arguments.offset("run_offsets", done.value // length) + within * arguments["step"]
            for panel in code.loop(first_panel, code.minimum(first_panel + arguments["panels_per_task"], panels)):
                packed = arguments.address("packed") + ((batch * panels + panel) * depth + done.value) * (width * 4)
                for column in code.loop(0, width, module.target.lanes):
                    first_column = panel * width + column
                    start = run + first_column * arguments["column_step"]
                    self._copy(code, arguments, start, packed + column * 4, count, arguments["columns"] - first_column)
            done.value += count

    def _copy(self, code: Code, arguments: Record, source: Value, packed: Value, rows: Value, columns: Value) -> None:
        """One vector's worth of columns, of which `columns` exist."""
        lanes, step, column_step = code.target.lanes, arguments["step"], arguments["column_step"]
        vector, row_bytes = FLOAT.times(lanes), self.vectors * lanes * 4
        done = code.variable(0)
        with code.when(columns >= lanes):
            if self.contiguous == "columns":
                for row in code.loop(0, rows):
                    code.store(packed + row * row_bytes, code.load(source + row * step, vector))
                done.value = rows
            elif self.contiguous == "depth":
                done.value = rows & -lanes
                for row in code.loop(0, done.value, lanes):
                    square = [code.load(source + (lane * column_step + row * 4), vector) for lane in range(lanes)]
                    for lane, line in enumerate(_transposed(square)):
                        code.store(packed + (row + lane) * row_bytes, line)
        mask = code.first_lanes(columns, lanes)
        for row in code.loop(done.value, rows):
            place = source + row * step
            if self.contiguous != "columns":
                place += code.lane_numbers(lanes) * column_step
            code.store(packed + row * row_bytes, code.load(place, vector, mask))


def _transposed(rows: Sequence[Value]) -> Sequence[Value]:
    """Swaps the off-diagonal blocks of a square, at every block size in turn."""
    size, result = len(rows), list(rows)
    for block in (1 << power for power in range(size.bit_length() - 1)):
        for top in (row for row in range(size) if not row & block):
            upper, lower = result[top], result[top + block]
            result[top] = upper.shuffle([lane + size - block if lane & block else lane for lane in range(size)], lower)
            result[top + block] = upper.shuffle(
                [lane + (size if lane & block else block) for lane in range(size)], lower
            )
    return result
