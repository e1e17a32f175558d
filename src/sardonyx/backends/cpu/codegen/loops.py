"""The loop kernel: element-wise math and reductions over strided operands, fused.

Its iteration space has *outer* axes, numbered together as rows; *middle* axes, which are reduced; and one vectorised
*inner* axis of columns, which may be reduced too. A *pass* runs over all the reduced axes. A reduction that needs
another's result, as softmax's sum needs the maximum, takes a later pass, while the row is still in cache.

The kernel computes a block of rows and columns, so it serves alone and as the epilogue of a GEMM. This file writes its
loops. What runs inside them is in `loop_body`, `loop_memory` and `accumulators`.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from sardonyx.backends.cpu.codegen.accumulators import Accumulator, accumulator_for
from sardonyx.backends.cpu.codegen.arguments import ArgumentBuffer, should_stop
from sardonyx.backends.cpu.codegen.builder import BIT, I64, POINTER, IRValue, Module
from sardonyx.backends.cpu.codegen.loop_body import Instruction, LoopBody, Write
from sardonyx.backends.cpu.codegen.loop_memory import LoopMemory, Operand, Point, Strides
from sardonyx.backends.cpu.codegen.transposing import SIDE

#: The kernel's parameters: argument buffer, frame, first row, end row, first column, end column; and for an epilogue
#: the GEMM's C buffer, the next A of a back-to-back GEMM, and the row stride of both.
_SIGNATURE = (POINTER, POINTER, I64, I64, I64, I64, POINTER, POINTER, I64)

_VECTORS_PER_POLL = 4096
#: How far ahead a prefetch reaches, in the steps of a pass and in rows.
_PREFETCHED_STEPS, _PREFETCHED_ROWS = 16, 2
_COSTLY = frozenset(("exp", "expm1", "log", "log1p", "erf", "tanh", "sin", "cos", "power"))


class LoopArguments(NamedTuple):
    #: The sizes of the outer axes, and then of the middle axes.
    sizes: Sequence[Any]
    #: For each operand in memory: its address, then its strides in bytes, the inner one last.
    operands: Sequence[Any]
    #: The bits of each parameter.
    parameters: Sequence[int]


@dataclass(frozen=True)
class LoopKernel:
    operands: tuple[Operand, ...]
    instructions: tuple[Instruction, ...]
    writes: tuple[Write, ...]
    outer_rank: int
    #: The size of each middle axis that is unrolled, or None.
    middle: tuple[int | None, ...]
    reduces_columns: bool
    #: Columns in each iteration of the main loop, and of the loop for the remainder; 0 if there is no such loop.
    main_lanes: int
    tail_lanes: int
    masks_tail: bool
    #: If above 1, this many adjacent rows are computed together (unroll and jam): to share one pass, as in a depthwise
    #: convolution, or to transpose operands in registers.
    rows_at_once: int = 1
    #: Whether a task may run so long that it must poll for a time limit or Ctrl-C by itself.
    polls: bool = False
    #: If not 0, the size of the one middle axis, which is not reduced. The transposed operands are *interleaved*: they
    #: are contiguous along that axis, and have no gap from one column to the next.
    interleaved: int = 0

    def write(self, module: Module, name: str) -> None:
        _NestWriter(self, module, name).write()


class _Dependence(NamedTuple):
    """What the value of an instruction depends on."""

    varies_by_column: bool
    varies_in_pass: bool
    #: How many passes must have ended before the value is known.
    passes: int


class _NestWriter:
    def __init__(self, kernel: LoopKernel, module: Module, name: str) -> None:
        self.kernel, self.instructions = kernel, kernel.instructions
        self.code, parameters = module.function(name, _SIGNATURE)
        buffer, self.frame, self.first_row, self.end_row, self.first_column, self.end_column = parameters[:6]
        if kernel.reduces_columns:  # Then a block has whole rows.
            self.first_column = self.code.constant(0)
        self.tail_column = self.end_column
        if kernel.main_lanes and kernel.tail_lanes:
            self.tail_column -= (self.end_column - self.first_column) % kernel.main_lanes
        self.countdown = self.code.variable(_VECTORS_PER_POLL)
        arguments = ArgumentBuffer(buffer, self.frame, LoopArguments._fields)
        rank = kernel.outer_rank + len(kernel.middle)
        sizes, operands = arguments.nested("sizes"), arguments.nested("operands")
        self.sizes = [sizes[axis] for axis in range(rank)]

        self.origins: list[IRValue] = []
        #: For each operand: its stride by flat row number (only in a GEMM's scratch memory), along each axis, and by
        #: column.
        strides: list[list[IRValue | int]] = []
        for index, operand in enumerate(kernel.operands):
            if operand.kind in ("gemm result", "next a"):
                scratch, row_stride = parameters[6 if operand.kind == "gemm result" else 7], parameters[8]
                self.origins.append(scratch + -(self.first_row * row_stride + self.first_column * 4))
                strides.append([row_stride, *[0] * rank, 4])
            else:
                fields = operands.nested(index)
                self.origins.append(fields[0] if operand.kind == "count" else fields.address(0))
                column_stride = fields[rank + 1] if operand.column_stride is None else operand.column_stride
                along: list[IRValue | int] = [fields[axis + 1] for axis in range(rank)]
                if not operand.moves_by_row:
                    along[kernel.outer_rank - 1] = 0
                strides.append([0, *along, column_stride])
        self.row_strides, *self.axis_strides, self.column_strides = zip(*strides, strict=True)
        self.to_next_row = [each[0] + each[kernel.outer_rank] for each in strides]

        prefetch_offsets = [*map(self.prefetch_offset, range(len(kernel.operands)))]
        self.memory = LoopMemory(self.code, kernel.operands, self.column_strides, prefetch_offsets)
        widths = filter(None, (kernel.main_lanes, kernel.tail_lanes))
        self.body = LoopBody(kernel.instructions, self.memory, arguments.nested("parameters").start, widths)
        self.reductions = [index for index, each in enumerate(self.instructions) if each.operation == "reduce"]

    def write(self) -> None:
        for point, rows in self.rows():
            if rows > 1:
                for columns in self.columns(point):
                    (self.compute_rows_together if self.kernel.middle else self.compute_transposing)(columns, rows)
            elif self.kernel.reduces_columns:
                self.compute(point)
            elif self.kernel.interleaved:
                for columns in self.columns(point):
                    self.compute_interleaving(columns)
            else:
                uniform = (index for index, each in enumerate(self.dependences) if each == (False, False, 0))
                self.body.evaluate(uniform, point)
                for columns in self.columns(point):
                    self.poll()
                    self.compute(columns)
        self.body.raise_traps(self.frame)

    def prefetch_offset(self, operand: int) -> IRValue | int:
        prefetch = self.kernel.operands[operand].prefetch
        strides: Strides = self.axis_strides[-1] if prefetch == "steps" else self.to_next_row
        ahead = _PREFETCHED_STEPS if prefetch == "steps" else max(self.kernel.rows_at_once, _PREFETCHED_ROWS)
        return strides[operand] * ahead if prefetch else 0

    def poll(self) -> None:
        if self.kernel.polls:
            self.countdown.value -= 1
            with self.code.when(self.countdown.value.equals(0)):
                self.countdown.value = self.code.constant(_VECTORS_PER_POLL)
                with self.code.when(should_stop(self.frame)):
                    self.code.ret()

    # The loops

    def rows(self) -> Iterator[tuple[Point, int]]:
        """Writes the loop over rows. Yields the first row of each group that is computed together, and their number.

        The flat row number is split into indices by division only when the last outer axis starts over.
        """
        code, last = self.code, self.kernel.outer_rank - 1
        row = code.variable(self.first_row)
        with code.repeat_while(lambda: row.value < self.end_row):
            start, rest = Point(self.origins).moved(self.row_strides, row.value), row.value
            count = self.end_row - row.value
            for axis in range(last, -1, -1):
                index, rest = (rest % self.sizes[axis], rest // self.sizes[axis]) if axis else (rest, rest)
                start = start.moved(self.axis_strides[axis], index)
                if axis == last:
                    count = code.minimum(count, self.sizes[axis] - index)
            grouped: IRValue | int = 0
            if (together := self.kernel.rows_at_once) > 1:
                grouped = count - count % together
                for index in code.loop(0, grouped, together):
                    yield start.moved(self.to_next_row, index), together
            for index in code.loop(grouped, count):
                yield start.moved(self.to_next_row, index), 1
            row.value += count

    def columns(self, point: Point, *, is_cold: bool = False) -> Iterator[Point]:
        """Writes the loops over columns.

        Cold code is kept short, so that it compiles quickly: one vector at a time, and in one loop if possible.
        """
        code, kernel, start = self.code, self.kernel, self.first_column
        if (lanes := kernel.main_lanes) and not (is_cold and kernel.masks_tail):
            lanes = min(lanes, code.target.lanes) if is_cold else lanes
            for column in self.main_loop(lanes):
                yield point.moved(self.column_strides, column, lanes=lanes)
            start = self.tail_column
        if lanes := kernel.tail_lanes:
            for column in code.loop(start, self.end_column, lanes):
                mask = code.first_lanes(self.end_column - column, lanes) if kernel.masks_tail else None
                yield point.moved(self.column_strides, column, lanes=lanes, mask=mask)

    def main_loop(self, lanes: int) -> Iterator[IRValue]:
        code = self.code
        if self.kernel.tail_lanes or not self.kernel.reduces_columns:
            yield from code.loop(self.first_column, self.tail_column, lanes)
            return
        # A row is a whole number of vectors, and not empty. A do-while loop saves short rows a test before each pass.
        column, continues = code.variable(self.first_column), code.variable(code.constant(1, BIT))
        with code.repeat_while(lambda: continues.value):
            yield column.value
            column.value += lanes
            continues.value = column.value < self.end_column

    def reduced_axes(
        self, point: Point, depth: int = 0, *, until: int | None = None, is_cold: bool = False
    ) -> Iterator[Point]:
        """Writes the loops of one pass, or those before the middle axis `until`. Cold ones are not unrolled."""
        if depth == until:
            yield point
            return
        if depth == len(self.kernel.middle):
            for inner in self.columns(point, is_cold=is_cold) if self.kernel.reduces_columns else [point]:
                self.poll()
                yield inner
            return
        axis, unrolled = self.kernel.outer_rank + depth, None if is_cold else self.kernel.middle[depth]
        indices: Iterable[IRValue | int] = range(unrolled) if unrolled else self.code.loop(0, self.sizes[axis])
        for index in indices:
            yield from self.reduced_axes(
                point.moved(self.axis_strides[axis], index), depth + 1, until=until, is_cold=is_cold
            )

    # What runs at one point of the axes that are not reduced

    def compute(self, point: Point) -> None:
        """Emits all passes, and then the stores that are outside any pass."""
        in_passes = [write for write in self.kernel.writes if self.moves_in_pass(self.kernel.operands[write.operand])]
        for number in range(self.last_pass + 1):
            reductions = [index for index in self.reductions if self.dependences[index].passes == number + 1]
            writes = [write for write in in_passes if self.dependences[write.value].passes == number]
            if reductions or writes:
                self.run_pass(point, number, reductions, writes)
        self.body.store([write for write in self.kernel.writes if write not in in_passes], point)

    def compute_rows_together(self, point: Point, rows: int) -> None:
        """As `compute`, for one reduction on several rows. Their sums are independent, and they share common loads."""
        (index,) = self.reductions
        accumulators = [accumulator_for(self.body, index, point.lanes, across_lanes=False) for _ in range(rows)]
        if any(operand.slide for operand in self.kernel.operands):
            for line in self.reduced_axes(point, until=len(self.kernel.middle) - 1):
                self.slide_windows(line, accumulators)
        else:
            for inner in self.reduced_axes(point):
                for row, accumulator in enumerate(accumulators):
                    accumulator.add(inner.moved(self.to_next_row, row))
        for row, accumulator in enumerate(accumulators):
            self.finish(accumulator, row_point := point.moved(self.to_next_row, row))
            self.body.store(self.kernel.writes, row_point)

    def slide_windows(self, line: Point, accumulators: Sequence[Accumulator]) -> None:
        """Adds one line of each row's window. The windows overlap, and each element is loaded once for all of them."""
        operands, taps = self.kernel.operands, self.kernel.middle[-1]
        by_row, by_tap = next(operand.slide for operand in operands if operand.slide)
        assert taps is not None
        loads = {
            index: operands[each.detail[0]]  # type: ignore[index]
            for index, each in enumerate(self.instructions)
            if each.operation == "load" and not each.inputs
        }
        loaded: dict[tuple[int, int], IRValue] = {}
        terms = itertools.product(range(len(accumulators)), range(taps))
        for position, row, tap in sorted((row * by_row + tap * by_tap, row, tap) for row, tap in terms):
            keys = [(index, position) for index, operand in loads.items() if operand.slide]
            keys += [(index, tap) for index, operand in loads.items() if not operand.moves_by_row]
            point = line.moved(self.axis_strides[-1], tap).moved(self.to_next_row, row)
            point.values.update((key[0], loaded[key]) for key in keys if key in loaded)
            accumulators[row].add(point)
            loaded.update((key, point.values[key[0]]) for key in keys if key[0] in point.values)

    def compute_transposing(self, point: Point, rows: int) -> None:
        """As `compute`, without reductions. Transposed operands go through registers in square blocks."""
        if point.mask or point.lanes < SIDE or point.lanes.bit_count() > 1:
            for row in self.code.loop(0, rows):
                self.compute(point.moved(self.to_next_row, row))
            return
        for first in range(0, rows, SIDE):
            self.compute_block([point.moved(self.to_next_row, first + row) for row in range(SIDE)])

    def compute_interleaving(self, point: Point) -> None:
        if point.mask or point.lanes == 1:
            self.compute(point)
        else:
            self.compute_block([point.moved(self.axis_strides[-1], row) for row in range(self.kernel.interleaved)])

    def compute_block(self, points: Sequence[Point]) -> None:
        """Computes the points across which the transposed operands are contiguous."""
        operands, writes, interleaved = self.kernel.operands, self.kernel.writes, self.kernel.interleaved
        for index, (operation, dtype, _, location) in enumerate(self.instructions):
            if operation == "load" and isinstance(location, tuple) and operands[location[0]].is_transposed:
                loaded = self.memory.load_transposed(location, dtype, points[0], interleaved)
                for point, value in zip(points, loaded, strict=True):
                    point.values[index] = value
        for point in points:
            self.body.evaluate((write.value for write in writes), point)
            self.body.store([write for write in writes if not operands[write.operand].is_transposed], point)
        for write in writes:
            if operands[write.operand].is_transposed:
                values = [point.values[write.value] for point in points]
                self.memory.store_transposed(write.location, values, points[0], interleaved)

    def run_pass(self, point: Point, number: int, reductions: Sequence[int], writes: list[Write]) -> None:
        kernel, body = self.kernel, self.body
        roots = [*(self.instructions[index].inputs[0] for index in reductions), *(write.value for write in writes)]
        needed = body.dependencies(roots, point.values)
        body.evaluate((index for index in needed if not self.dependences[index].varies_in_pass), point)
        lanes = max(kernel.main_lanes, kernel.tail_lanes) if kernel.reduces_columns else point.lanes
        accumulators = [
            accumulator_for(body, index, lanes, across_lanes=kernel.reduces_columns) for index in reductions
        ]
        spill = self.spill
        if spill and number == self.dependences[spill.value].passes:
            writes = [*writes, spill]
        for inner in self.reduced_axes(point):
            if spill and number > self.dependences[spill.value].passes:
                inner.values[spill.value] = self.memory.load(
                    spill.location, self.instructions[spill.value].dtype, inner
                )
            for accumulator in accumulators:
                accumulator.add(inner)
            body.store(writes, inner)
        for accumulator in accumulators:
            self.finish(accumulator, point)

    def finish(self, accumulator: Accumulator, point: Point) -> None:
        point.values[accumulator.index] = accumulator.result(point, lambda at: self.reduced_axes(at, is_cold=True))

    # What varies where

    def moves_in_pass(self, operand: Operand) -> bool:
        return operand.moves_in_middle or (self.kernel.reduces_columns and operand.column_stride != 0)

    @cached_property
    def dependences(self) -> list[_Dependence]:
        found: list[_Dependence] = []
        for instruction in self.instructions:
            sources = [_Dependence(False, False, 0), *(found[index] for index in instruction.inputs)]
            if instruction.operation in ("load", "count"):
                operand = self.kernel.operands[instruction.detail[0]]  # type: ignore[index]
                sources.append(_Dependence(operand.column_stride != 0, self.moves_in_pass(operand), 0))
            dependence = _Dependence(*map(max, zip(*sources, strict=True)))
            if instruction.operation == "reduce":
                dependence = _Dependence(not self.kernel.reduces_columns, False, dependence.passes + 1)
            found.append(dependence)
        return found

    @cached_property
    def last_pass(self) -> int:
        return max(each.passes for each in self.dependences)

    @cached_property
    def spill(self) -> Write | None:
        """A store of a costly value into the last pass's output, which that pass reloads instead of recomputing it."""
        terms = {self.instructions[index].inputs[0] for index in self.reductions}
        for write, index in itertools.product(self.kernel.writes, sorted(terms, reverse=True)):
            instruction, dependence = self.instructions[index], self.dependences[index]
            if (
                instruction.operation in _COSTLY
                and dependence.varies_in_pass
                and dependence.passes < self.dependences[write.value].passes == self.last_pass
                and instruction.dtype == self.instructions[write.value].dtype
                and self.moves_in_pass(self.kernel.operands[write.operand])
                and index in self.body.dependencies([write.value])
            ):
                return write._replace(value=index)
        return None
