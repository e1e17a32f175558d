"""The loop kernel: element-wise math and reductions over strided operands, fused.

Its space has *outer* axes, numbered together as rows; *middle* axes, which are reduced; and one vectorised
*inner* axis of columns, which may be reduced too. A *sweep* runs over all that is reduced. A reduction that
needs another's result, as softmax's sum needs the maximum, takes a later sweep, while the row is still in cache.

The kernel computes a block of rows and columns, so it serves alone and as the epilogue of a matrix product.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

from sardonyx.backends.cpu.codegen import elements, transcendental
from sardonyx.backends.cpu.codegen.arguments import WORD, ArgumentBuffer, Status, end_run, should_stop
from sardonyx.backends.cpu.codegen.builder import BIT, CACHE_LINE, I64, POINTER, IRValue, Module, Type, Variable
from sardonyx.backends.cpu.codegen.transposing import SIDE, load_rows, store_rows
from sardonyx.compiler.loop_ir.steps import identity
from sardonyx.ir.dtypes import DType

#: Record, frame, first row, row after the last, the same for columns, tile read, tile written, tiles' row stride.
BLOCK = (POINTER, POINTER, I64, I64, I64, I64, POINTER, POINTER, I64)

_TURNS_AHEAD = 16
_VECTORS_PER_POLL = 4096
_TRAPS = {
    "index": Status.INDEX_OUT_OF_RANGE,
    "divide": Status.DIVISION_BY_ZERO,
    "remainder": Status.DIVISION_BY_ZERO,
    "finite": Status.WEIGHT_NOT_FINITE,
}
_COSTLY = frozenset(("exp", "expm1", "log", "log1p", "erf", "tanh", "sin", "cos", "power"))


class LoopArguments(NamedTuple):
    #: Of the outer axes, then the middle ones.
    sizes: Sequence[Any]
    #: For each operand in memory: its address, then its strides in bytes, the inner one last.
    operands: Sequence[Any]
    #: The bits of each parameter.
    parameters: Sequence[int]


class Operand(NamedTuple):
    """Something whose place is linear in the loop's indices. For a "count", the place itself is the value."""

    kind: Literal["memory", "count", "tile read", "tile written"]
    #: Bytes from one column to the next, or None if only the run can tell.
    step: int | None
    moves_in_middle: bool = False
    #: False only in a kernel that takes several rows at once, which then load it once between them.
    moves_by_row: bool = True
    #: True only in such a kernel, if the elements of those rows lie side by side and have four bytes.
    is_transposed: bool = False


class Instruction(NamedTuple):
    """An operation of the scalar language, or one of these:

    - "load" from the operand and at the displacement in `detail`, plus an offset in bytes if it has an input;
    - "count", the value of such an operand;
    - "parameter", a number that is no NaN, from the argument at the position in `detail`;
    - "index", which checks its first input against the length in its second, and wraps a negative one;
    - "finite", which passes its input on, and faults unless it is finite;
    - "reduce", with the combining operation in `detail`.

    A "multiply" whose `detail` is "unrounded" may be fused with the sum over it. No other is. An "exp" of
    float32 may have one of `transcendental.EXPONENTIALS` as its `detail`.
    """

    operation: str
    dtype: DType
    inputs: tuple[int, ...]
    detail: Hashable


class Write(NamedTuple):
    operand: int
    displacement: int
    value: int
    #: The instruction that gives an offset in bytes, for a scatter.
    offset: int | None = None
    #: As in `Store`.
    combine: str | None = None
    if_changed: bool = False


@dataclass(frozen=True)
class LoopKernel:
    operands: tuple[Operand, ...]
    instructions: tuple[Instruction, ...]
    writes: tuple[Write, ...]
    outer_rank: int
    #: The size of each middle axis that is unrolled, or None.
    middle: tuple[int | None, ...]
    reduces_columns: bool
    #: Columns in each turn of the main loop, and of the loop for what that leaves; 0 if there is no such loop.
    main_lanes: int
    tail_lanes: int
    masks_tail: bool
    #: Whether a sweep goes so far down its columns that it should ask for rows ahead. No processor sees those coming.
    looks_ahead: bool = False
    #: If above 1, so many neighbouring rows go together: to share one sweep, as in a depthwise convolution, or to
    #: transpose operands in registers.
    rows_at_once: int = 1
    #: Whether a task may be so long that it must look by itself if the run should stop.
    polls: bool = False

    def write(self, module: Module, name: str) -> None:
        _Writer(self, module, name).write()


class _Facts(NamedTuple):
    varies_by_column: bool
    varies_in_sweep: bool
    #: How many sweeps must have ended before the value is known.
    phase: int


@dataclass(frozen=True)
class _Point:
    """A place in the loop nest: where the operands are, and what has been computed on the way in."""

    places: Sequence[IRValue]
    values: dict[int, IRValue] = field(default_factory=dict)
    lanes: int = 1
    mask: IRValue | None = None

    def moved(self, strides: Sequence[IRValue | int], count: IRValue | int, **changes: Any) -> _Point:
        places = [place + stride * count for place, stride in zip(self.places, strides, strict=True)]
        return replace(self, places=places, values=dict(self.values), **changes)


class _Writer:
    def __init__(self, kernel: LoopKernel, module: Module, name: str) -> None:
        self.kernel, self.instructions = kernel, kernel.instructions
        self.code, parameters = module.function(name, BLOCK)
        record, self.frame, self.first_row, self.end_row, self.first_column, self.end_column = parameters[:6]
        traps = {_TRAPS[each.operation] for each in self.instructions if each.operation in _TRAPS}
        self.trapped = {status: self.code.variable(self.code.constant(0, BIT)) for status in sorted(traps)}
        self.countdown = self.code.variable(_VECTORS_PER_POLL)
        arguments = ArgumentBuffer(record, self.frame, LoopArguments._fields)
        rank = kernel.outer_rank + len(kernel.middle)
        sizes, operands = arguments.nested("sizes"), arguments.nested("operands")
        self.sizes = [sizes[axis] for axis in range(rank)]

        self.parameters = {
            index: self.code.load(arguments.nested("parameters").start + index * WORD, elements.held(dtype))
            for operation, dtype, _, index in self.instructions
            if operation == "parameter" and isinstance(index, int)
        }
        self.origins: list[IRValue] = []
        #: For each operand: its stride by row number (for tiles), along each axis, and by column.
        strides: list[list[IRValue | int]] = []
        for index, operand in enumerate(kernel.operands):
            if operand.kind.startswith("tile"):
                tile, row_stride = parameters[6 if operand.kind == "tile read" else 7], parameters[8]
                self.origins.append(tile + -(self.first_row * row_stride + self.first_column * 4))
                strides.append([row_stride, *[0] * rank, 4])
            else:
                own = operands.nested(index)
                self.origins.append(own[0] if operand.kind == "count" else own.address(0))
                step = own[rank + 1] if operand.step is None else operand.step
                along: list[IRValue | int] = [own[axis + 1] for axis in range(rank)]
                if not operand.moves_by_row:
                    along[kernel.outer_rank - 1] = 0
                strides.append([0, *along, step])
        self.row_strides, *self.axis_strides, self.steps = zip(*strides, strict=True)
        self.to_next_row = [each[0] + each[kernel.outer_rank] for each in strides]

    def write(self) -> None:
        for point, rows in self.rows():
            if rows > 1:
                for columns in self.columns(point):
                    (self.finish_together if self.kernel.middle else self.finish_transposing)(columns, rows)
            elif self.kernel.reduces_columns:
                self.finish(point)
            else:
                uniform = (index for index, facts in enumerate(self.facts) if facts == (False, False, 0))
                self.evaluate(uniform, point)
                for columns in self.columns(point):
                    self.poll()
                    self.finish(columns)
        for status, has_happened in self.trapped.items():
            with self.code.when(has_happened.value):
                end_run(self.frame, status)

    def poll(self) -> None:
        if self.kernel.polls:
            self.countdown.value -= 1
            with self.code.when(self.countdown.value.equals(0)):
                self.countdown.value = self.code.constant(_VECTORS_PER_POLL)
                with self.code.when(should_stop(self.frame)):
                    self.code.leave()

    # The loop nest

    def rows(self) -> Iterator[tuple[_Point, int]]:
        """Each row that starts a group, and the group's size.

        Divisions find the start of each run along the last outer axis, and additions do the rest.
        """
        code, last = self.code, self.kernel.outer_rank - 1
        row = code.variable(self.first_row)
        with code.repeat_while(lambda: row.value < self.end_row):
            start, rest = _Point(self.origins).moved(self.row_strides, row.value), row.value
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

    def columns(self, point: _Point) -> Iterator[_Point]:
        code, kernel, start = self.code, self.kernel, self.first_column
        if lanes := kernel.main_lanes:
            start = self.end_column - (self.end_column - start) % lanes
            for column in code.loop(self.first_column, start, lanes):
                yield point.moved(self.steps, column, lanes=lanes)
        if lanes := kernel.tail_lanes:
            for column in code.loop(start, self.end_column, lanes):
                mask = code.first_lanes(self.end_column - column, lanes) if kernel.masks_tail else None
                yield point.moved(self.steps, column, lanes=lanes, mask=mask)

    def sweep(self, point: _Point, depth: int = 0) -> Iterator[_Point]:
        if depth == len(self.kernel.middle):
            for inner in self.columns(point) if self.kernel.reduces_columns else [point]:
                self.poll()
                yield inner
            return
        axis, unrolled = self.kernel.outer_rank + depth, self.kernel.middle[depth]
        indices: Iterable[IRValue | int] = range(unrolled) if unrolled else self.code.loop(0, self.sizes[axis])
        for index in indices:
            yield from self.sweep(point.moved(self.axis_strides[axis], index), depth + 1)

    def finish(self, point: _Point) -> None:
        """All sweeps for one point of the space that is not reduced, and then its own writes."""
        swept = [write for write in self.kernel.writes if self.sweeps(self.kernel.operands[write.operand])]
        reductions = [index for index, each in enumerate(self.instructions) if each.operation == "reduce"]
        for phase in range(max(facts.phase for facts in self.facts) + 1):
            due = [index for index in reductions if self.facts[index].phase == phase + 1]
            writes = [write for write in swept if self.facts[write.value].phase == phase]
            if due or writes:
                self.run_sweep(point, phase, due, writes)
        self.store([write for write in self.kernel.writes if write not in swept], point)

    def finish_together(self, point: _Point, rows: int) -> None:
        """As `finish`. The rows' sums do not wait for each other, and they share what they all load."""
        (index,) = (index for index, each in enumerate(self.instructions) if each.operation == "reduce")
        totals = [self.code.variable(self.start_of(index, point.lanes)) for _ in range(rows)]
        for inner in self.sweep(point):
            for row, total in enumerate(totals):
                self.accumulate(index, total, inner.moved(self.to_next_row, row))
        for row, total in enumerate(totals):
            own = point.moved(self.to_next_row, row)
            own.values[index] = total.value
            self.store(self.kernel.writes, own)

    def finish_transposing(self, point: _Point, rows: int) -> None:
        """As `finish`, without sweeps."""
        if point.mask or point.lanes < SIDE or point.lanes.bit_count() > 1:
            for row in self.code.loop(0, rows):
                self.finish(point.moved(self.to_next_row, row))
            return
        operands, writes = self.kernel.operands, self.kernel.writes
        for first in range(0, rows, SIDE):
            points = [point.moved(self.to_next_row, first + row) for row in range(SIDE)]
            for index, (operation, dtype, _, where) in enumerate(self.instructions):
                if operation == "load" and isinstance(where, tuple) and operands[where[0]].is_transposed:
                    loaded = load_rows(self.strided_places(where, points[0], None), elements.STORED[dtype])
                    for own, value in zip(points, loaded, strict=True):
                        own.values[index] = value
            for own in points:
                self.evaluate((write.value for write in writes), own)
                self.store([write for write in writes if not operands[write.operand].is_transposed], own)
            for write in writes:
                if operands[write.operand].is_transposed:
                    values = [own.values[write.value].splat(point.lanes) for own in points]
                    store_rows(self.strided_places(write[:2], points[0], None), values)

    def run_sweep(self, point: _Point, phase: int, reductions: Sequence[int], writes: list[Write]) -> None:
        roots = [*(self.instructions[index].inputs[0] for index in reductions), *(write.value for write in writes)]
        self.evaluate((index for index in self.needs(roots, point) if not self.facts[index].varies_in_sweep), point)
        lanes = max(self.kernel.main_lanes, self.kernel.tail_lanes) if self.kernel.reduces_columns else point.lanes
        totals = {index: self.code.variable(self.start_of(index, lanes)) for index in reductions}
        kept = self.kept_between_sweeps
        for inner in self.sweep(point):
            if kept and phase > self.facts[kept.value].phase:
                inner.values[kept.value] = self.load(kept[:2], self.instructions[kept.value].dtype, inner)
            for index, total in totals.items():
                self.accumulate(index, total, inner)
            self.store([*writes, kept] if kept and phase == self.facts[kept.value].phase else writes, inner)
        for index, total in totals.items():
            value, instruction = total.value, self.instructions[index]
            while self.kernel.reduces_columns and (half := value.type.lanes // 2):
                halves = value.shuffle(range(half)), value.shuffle(range(half, 2 * half))
                value = elements.apply(str(instruction.detail), instruction.dtype, *halves)
            point.values[index] = value

    def accumulate(self, index: int, total: Variable, point: _Point) -> None:
        _, dtype, (source,), combine = self.instructions[index]
        lanes, term = total.value.type.lanes, self.instructions[source]
        if combine == "add" and term.detail == "unrounded" and dtype.kind == "f" and not self.kernel.reduces_columns:
            total.value = self.code.intrinsic("fmuladd", *self.evaluate(term.inputs, point), total.value)
            return
        value, start = self.evaluate([source], point)[0].splat(point.lanes), self.start_of(index, point.lanes)
        if point.mask:
            value = self.code.select(point.mask, value, start)
        if point.lanes < lanes:
            width = max(point.lanes, 2)  # A single lane is no vector, and cannot be shuffled.
            kept = [lane if lane < point.lanes else width for lane in range(lanes)]
            value = value.splat(width).shuffle(kept, self.start_of(index, width))
        total.value = elements.apply(str(combine), dtype, total.value, value)

    def start_of(self, reduction: int, lanes: int) -> IRValue:
        _, dtype, _, combine = self.instructions[reduction]
        return self.code.constant(identity(str(combine), dtype), elements.held(dtype).times(lanes))

    # Values

    def evaluate(self, roots: Iterable[int], point: _Point) -> list[IRValue]:
        roots = list(roots)
        for index in self.needs(roots, point):
            point.values[index] = self.compute(self.instructions[index], point)
        return [point.values[root] for root in roots]

    def needs(self, roots: Iterable[int], point: _Point) -> list[int]:
        """The instructions that `roots` depend on and `point` has not computed, in order."""
        found, stack = set(), list(roots)
        while stack:
            if (index := stack.pop()) not in found and index not in point.values:
                found.add(index)
                stack += self.instructions[index].inputs
        return sorted(found)

    def compute(self, instruction: Instruction, point: _Point) -> IRValue:
        code, dtype = self.code, instruction.dtype
        detail: Any = instruction.detail
        inputs = [point.values[index] for index in instruction.inputs]
        match instruction.operation:
            case "constant":
                return elements.constant(code, detail, dtype)
            case "parameter":
                return self.parameters[detail]
            case "maximum" | "minimum" if (
                dtype.kind == "f" and self.instructions[instruction.inputs[1]].operation == "parameter"
            ):
                return (code.maximum if instruction.operation == "maximum" else code.minimum)(*inputs)
            case "count":
                return self.place(detail, point, contiguous=0)
            case "load":
                return self.load(detail, dtype, point, *inputs)
            case "cast":
                return elements.cast(inputs[0], self.instructions[instruction.inputs[0]].dtype, dtype)
            case "index":
                index, length = inputs
                index = code.select(index < 0, index + length, index)
                return code.select(self.trap_if(instruction, code.binary("icmp uge", index, length), point), 0, index)
            case "finite":
                self.trap_if(instruction, (inputs[0] - inputs[0]).differs(0), point)
                return inputs[0]
            case "exp" if detail:
                return transcendental.EXPONENTIALS[detail](inputs[0])
            case "divide" | "remainder" if dtype.kind != "f":
                inputs[1] = code.select(self.trap_if(instruction, inputs[1].equals(0), point), 1, inputs[1])
        return elements.apply(instruction.operation, self.instructions[instruction.inputs[-1]].dtype, *inputs)

    def trap_if(self, instruction: Instruction, condition: IRValue, point: _Point) -> IRValue:
        masked = condition & point.mask if point.mask and condition.type.lanes > 1 else condition
        self.trapped[_TRAPS[instruction.operation]].value |= self.code.any(masked)
        return condition

    def place(
        self, where: tuple[int, int], point: _Point, offset: IRValue | None = None, *, contiguous: int
    ) -> IRValue:
        """One place if the lanes lie `contiguous` bytes apart or coincide; otherwise a place for each lane."""
        operand, displacement = where
        place, step = point.places[operand] + displacement, self.steps[operand]
        scattered = offset is not None and offset.type.lanes > 1
        if point.lanes > 1 and step != 0 and (scattered or step != contiguous):
            apart = self.code.lane_numbers(point.lanes) * step
            offset = apart if offset is None else apart + offset
        return place if offset is None else place + offset

    def strided_places(self, where: tuple[int, int], point: _Point, offset: IRValue | None) -> list[IRValue]:
        """Each lane's place, if they lie evenly apart. Taken one by one, those are faster than a gather."""
        operand, displacement = where
        if self.kernel.operands[operand].step is not None or point.mask or (offset and offset.type.lanes > 1):
            return []
        first = point.places[operand] + displacement + (offset or 0)
        return [first + self.steps[operand] * lane for lane in range(point.lanes)]

    def load(self, where: tuple[int, int], dtype: DType, point: _Point, offset: IRValue | None = None) -> IRValue:
        stored = elements.STORED[dtype]
        if places := self.strided_places(where, point, offset):
            return elements.from_memory(self.code.vector([self.code.load(each, stored) for each in places]), dtype)
        place = self.place(where, point, offset, contiguous=dtype.itemsize)
        if place.type.lanes == 1 and self.steps[where[0]] == 0:
            return elements.from_memory(self.code.load(place, stored), dtype)
        self.look_ahead(where[0], place, point.lanes * dtype.itemsize)
        return elements.from_memory(self.code.load(place, stored.times(point.lanes), point.mask), dtype)

    def store(self, writes: Sequence[Write], point: _Point) -> None:
        # Every load comes before any store, because an update writes the memory that it reads.
        values = self.evaluate((write.value for write in writes), point)
        for write, value in zip(writes, values, strict=True):
            dtype = self.instructions[write.value].dtype
            offset = None if write.offset is None else self.evaluate([write.offset], point)[0]
            if write.if_changed:
                with self.code.when(self.changes(write, value, point)):
                    self.put(write, value, offset, point)
                continue
            if write.combine:
                value = elements.apply(write.combine, dtype, self.load(write[:2], dtype, point, offset), value)
            self.put(write, value, offset, point)

    def changes(self, write: Write, value: IRValue, point: _Point) -> IRValue:
        """Whether any bit would. A cache line that is only read need not be written back to memory."""
        old = self.load(write[:2], self.instructions[write.value].dtype, point)
        bits = Type(f"i{old.type.bits}")
        return self.code.any(old.convert("bitcast", bits).differs(value.convert("bitcast", bits)))

    def put(self, write: Write, value: IRValue, offset: IRValue | None, point: _Point) -> None:
        value, size = elements.to_memory(value).splat(point.lanes), self.instructions[write.value].dtype.itemsize
        if places := self.strided_places(write[:2], point, offset):
            for lane, place in enumerate(places):
                self.code.store(place, value.lane(lane))
            return
        place = self.place(write[:2], point, offset, contiguous=size)
        self.look_ahead(write.operand, place, point.lanes * size)
        self.code.store(place, value, point.mask)

    def look_ahead(self, operand: int, place: IRValue, size: int) -> None:
        if self.kernel.looks_ahead and place.type.lanes == 1 and self.kernel.operands[operand].moves_in_middle:
            for line in range(0, size, CACHE_LINE):
                self.code.prefetch(place + (self.axis_strides[-1][operand] * _TURNS_AHEAD + line), level=2)

    # What varies where

    def sweeps(self, operand: Operand) -> bool:
        return operand.moves_in_middle or (self.kernel.reduces_columns and operand.step != 0)

    @cached_property
    def facts(self) -> list[_Facts]:
        found: list[_Facts] = []
        for instruction in self.instructions:
            sources = [_Facts(False, False, 0), *(found[index] for index in instruction.inputs)]
            if instruction.operation in ("load", "count"):
                operand = self.kernel.operands[instruction.detail[0]]  # type: ignore[index]
                sources.append(_Facts(operand.step != 0, self.sweeps(operand), 0))
            facts = _Facts(*map(max, zip(*sources, strict=True)))
            if instruction.operation == "reduce":
                facts = _Facts(not self.kernel.reduces_columns, False, facts.phase + 1)
            found.append(facts)
        return found

    @cached_property
    def kept_between_sweeps(self) -> Write | None:
        """A costly value that the last sweep would compute again can wait in that sweep's output."""
        summed = {each.inputs[0] for each in self.instructions if each.operation == "reduce"}
        for write, index in itertools.product(self.kernel.writes, sorted(summed, reverse=True)):
            instruction, facts = self.instructions[index], self.facts[index]
            if (
                instruction.operation in _COSTLY
                and facts.varies_in_sweep
                and facts.phase < self.facts[write.value].phase == max(each.phase for each in self.facts)
                and instruction.dtype == self.instructions[write.value].dtype
                and self.sweeps(self.kernel.operands[write.operand])
                and index in self.needs([write.value], _Point(()))
            ):
                return write._replace(value=index)
        return None
