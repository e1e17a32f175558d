"""The kernels for running totals.

Each total takes its terms strictly in order, so that it rounds as the reference does, and a sum of terms that are not
negative never falls. The lanes of a vector therefore hold different totals: adjacent columns, or else several rows.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from sardonyx.backends.cpu.codegen import elements
from sardonyx.backends.cpu.codegen.arguments import ArgumentBuffer
from sardonyx.backends.cpu.codegen.builder import (
    Code,
    IRValue,
    Module,
)
from sardonyx.backends.cpu.codegen.rows import RowTask
from sardonyx.backends.cpu.routines import schedule_routine
from sardonyx.backends.cpu.schedule.calls import KernelCall, address
from sardonyx.backends.cpu.schedule.context import Context
from sardonyx.backends.cpu.schedule.rows import call_by_rows
from sardonyx.compiler.loop_ir.steps import RoutineStep
from sardonyx.ir import dims
from sardonyx.ir.dtypes import FLOAT64, DType
from sardonyx.ir.routines.cumulative import RunningTotal

#: Rows whose totals advance together, which hides the latency of an addition.
_ROWS_AT_ONCE = 4
#: The most columns whose totals are kept at once. They stay in the L1 cache.
_COLUMN_BLOCK = 1024
#: Costs in vector operations, of one step of a vector of totals.
_COSTS = {"add": 6, "multiply": 6, "log add exp": 200}


@schedule_routine.register
def _schedule(routine: RunningTotal, step: RoutineStep, context: Context) -> list[KernelCall]:
    source, result = filter(None, (*step.inputs, *step.outputs))
    outer, length, columns = source.shape
    totals = _Totals(source.dtype, replace(routine, axis=1))
    if columns == 1:
        kernel: RowTotalsTask | ColumnTotalsTask = RowTotalsTask(totals)
        rows, vectors = dims.ceil_divide(outer, _ROWS_AT_ONCE), length * 2
    else:
        kernel, rows = ColumnTotalsTask(totals), outer * dims.ceil_divide(columns, _COLUMN_BLOCK)
        vectors = length * dims.ceil_divide(dims.minimum(columns, _COLUMN_BLOCK), context.machine.lanes)
    call = call_by_rows(
        kernel,
        TotalsArguments(address(source), address(result), outer, length, columns),
        step,
        context,
        rows=rows,
        cost=vectors * _COSTS[routine.combine],
        sizes=source.shape,
        operations=source.size,
        scratch_bytes=_COLUMN_BLOCK * totals.working.itemsize,
    )
    return [call]


class TotalsArguments(NamedTuple):
    """The addresses of the input and the output, and their shape."""

    source: Any
    result: Any
    outer: Any
    length: Any
    columns: Any


@dataclass(frozen=True)
class _Totals:
    """The arithmetic that both kernels share."""

    dtype: DType
    routine: RunningTotal

    @property
    def working(self) -> DType:
        """In float32, a long run of small terms would each be rounded away from a sum of exponentials."""
        return FLOAT64 if self.routine.combine == "log add exp" else self.dtype

    def start(self, code: Code, lanes: int) -> IRValue:
        """Only a negative zero changes no float that it is added to."""
        first = {"add": -0.0, "multiply": 1, "log add exp": -math.inf}[self.routine.combine]
        return elements.constant(code, first, self.working).splat(lanes)

    def position(self, done: IRValue, length: IRValue) -> IRValue:
        return length - 1 - done if self.routine.reverse else done

    def advance(self, total: IRValue, term: IRValue, done: IRValue) -> tuple[IRValue, IRValue]:
        """The next total, and the output element, after `done` earlier terms."""
        combine, term = self.routine.combine, elements.cast(term, self.dtype, self.working)
        new = (
            _log_add_exp(total, term) if combine == "log add exp" else elements.apply(combine, self.dtype, total, term)
        )
        output = new
        if self.routine.exclusive:
            output = total.code.select(done.equals(0), 0, total) if combine == "add" else total
        return new, elements.cast(output, self.working, self.dtype)


def _log_add_exp(left: IRValue, right: IRValue) -> IRValue:
    code = left.code
    distance = code.select(left.equals(right), 0, code.intrinsic("fabs", left - right))  # Also for equal infinities.
    share = elements.apply("log1p", FLOAT64, elements.apply("exp", FLOAT64, -distance))
    return code.maximum(left, right) + share


@dataclass(frozen=True)
class RowTotalsTask:
    """Totals along contiguous rows. A row of the task is a group of those."""

    totals: _Totals

    def write(self, module: Module, name: str) -> None:
        task = RowTask(module, name, TotalsArguments._fields)
        code = task.code
        first, end = task.first_row * _ROWS_AT_ONCE, code.minimum(task.end_row * _ROWS_AT_ONCE, task.arguments["outer"])
        grouped = end - end % _ROWS_AT_ONCE
        for row in code.loop(first, grouped, _ROWS_AT_ONCE):
            self._accumulate(task.arguments, row, _ROWS_AT_ONCE)
        for row in code.loop(grouped, end):
            self._accumulate(task.arguments, row, 1)

    def _accumulate(self, arguments: ArgumentBuffer, first_row: IRValue, rows: int) -> None:
        code, dtype, length = first_row.code, self.totals.dtype, arguments["length"]
        offsets = [(first_row + row) * length * dtype.itemsize for row in range(rows)]
        sources, results = ([arguments.address(each) + offset for offset in offsets] for each in ("source", "result"))
        total = code.variable(self.totals.start(code, rows))
        for done in code.loop(0, length):
            offset = self.totals.position(done, length) * dtype.itemsize
            terms = code.vector([code.load(source + offset, elements.STORED[dtype]) for source in sources])
            total.value, output = self.totals.advance(total.value, terms, done)
            for row, result in enumerate(results):
                code.store(result + offset, output.lane(row))


@dataclass(frozen=True)
class ColumnTotalsTask:
    """Totals down the columns of matrices. A row of the task is a block of columns of one matrix."""

    totals: _Totals

    def write(self, module: Module, name: str) -> None:
        task = RowTask(module, name, TotalsArguments._fields)
        code, arguments, dtype, working = task.code, task.arguments, self.totals.dtype, self.totals.working
        length, columns, lanes = arguments["length"], arguments["columns"], code.target.vector_bytes // working.itemsize
        source, result, blocks = (
            arguments.address("source"),
            arguments.address("result"),
            (columns - 1) // _COLUMN_BLOCK + 1,
        )

        def advance(done: IRValue, start: IRValue, column: IRValue, mask: IRValue | None) -> None:
            offset, kept = (start + column) * dtype.itemsize, task.scratch + column * working.itemsize
            terms = code.load(source + offset, elements.STORED[dtype].times(lanes), mask)
            total, output = self.totals.advance(code.load(kept, elements.STORED[working].times(lanes)), terms, done)
            code.store(kept, total)
            code.store(result + offset, output, mask)

        for row in task.rows():
            first = row % blocks * _COLUMN_BLOCK
            width = code.minimum(columns - first, _COLUMN_BLOCK)
            whole, corner = width - width % lanes, row // blocks * length * columns + first
            for column in code.loop(0, width, lanes):
                code.store(task.scratch + column * working.itemsize, self.totals.start(code, lanes))
            for done in code.loop(0, length):
                start = corner + self.totals.position(done, length) * columns
                for column in code.loop(0, whole, lanes):
                    advance(done, start, column, None)
                with code.when(whole < width):
                    advance(done, start, whole, code.first_lanes(width - whole, lanes))
