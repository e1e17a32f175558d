"""The kernel for determinants: Gaussian elimination with partial pivoting, on a copy of each matrix in float64.

Columns are eliminated a *panel* at a time, so that the rest of the matrix is read and written once for several pivots.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from sardonyx.backends.cpu.codegen import elements
from sardonyx.backends.cpu.codegen.arguments import WORD
from sardonyx.backends.cpu.codegen.builder import (
    DOUBLE,
    I32,
    I64,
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
from sardonyx.ir.dtypes import FLOAT64, DType
from sardonyx.ir.routines.determinant import Determinant

_PANEL = 4
#: Spare columns after each row, which hold the widest vector, so that no update needs a mask.
_MARGIN = 8
#: From this order on, a task polls for a time limit or Ctrl-C after each panel.
_LARGE_ORDER = 128


@schedule_routine.register
def _schedule(routine: Determinant, step: RoutineStep, context: Context) -> list[KernelCall]:
    source, result = filter(None, (*step.inputs, *step.outputs))
    order = source.shape[-1]
    call = call_by_rows(
        DeterminantTask(source.dtype),
        DeterminantArguments(address(source), address(result), order),
        step,
        context,
        rows=result.size,
        cost=order * order * (order + 64) // 6,
        sizes=(result.size, order),
        operations=result.size * order * order * order * 2 // 3,
        scratch_bytes=order * (order + _MARGIN) * WORD,
    )
    return [call]


class DeterminantArguments(NamedTuple):
    source: Any
    result: Any
    order: Any


@dataclass(frozen=True)
class DeterminantTask:
    dtype: DType

    def write(self, module: Module, name: str) -> None:
        task = RowTask(module, name, DeterminantArguments._fields)
        code, arguments, itemsize = task.code, task.arguments, self.dtype.itemsize
        matrix = _Matrix(task.scratch, order := arguments["order"])
        for number in task.rows():
            matrix.load(arguments.address("source") + number * order * order * itemsize, self.dtype)
            product = _Product(code)
            for first in code.loop(0, order, _PANEL):
                matrix.eliminate_panel(first, product)
                with code.when(order >= _LARGE_ORDER):
                    task.poll()
            result = elements.cast(product.value(), FLOAT64, self.dtype)
            code.store(arguments.address("result") + number * itemsize, result)


class _Product:
    """A product of floats with an exponent of its own, so that it neither overflows nor underflows on the way."""

    #: The product of two numbers within this factor of 1 is a normal number.
    _LIMIT = 2.0**500

    def __init__(self, code: Code) -> None:
        self.code, self._fraction, self._exponent = code, code.variable(code.constant(1, DOUBLE)), code.variable(0)

    def multiply(self, factor: IRValue) -> None:
        self._fraction.value = self._moderated(self._fraction.value * self._moderated(factor))

    def value(self) -> IRValue:
        result = self.code.variable(self._fraction.value + 0.0)  # A singular matrix gives a positive zero.
        with self.code.when(self._exponent.value.differs(0)):
            result.value = self.code.call("ldexp", DOUBLE, result.value, self._exponent.value.convert("trunc", I32))
        return result.value

    def _moderated(self, number: IRValue) -> IRValue:
        code, size = self.code, self.code.intrinsic("fabs", number)
        result = code.variable(number)
        with code.when(((size > self._LIMIT) & (size < math.inf)) | (size < 1 / self._LIMIT)):
            result.value = code.call("frexp", DOUBLE, number, exponent := code.allocate(I32))
            self._exponent.value += code.load(exponent, I32).convert("sext", I64)
        return result.value


class _Matrix:
    def __init__(self, start: IRValue, order: IRValue) -> None:
        self.code, self.start, self.order = start.code, start, order
        self.vector = DOUBLE.times(self.code.target.vector_bytes // WORD)

    def address(self, row: IRValue, column: IRValue) -> IRValue:
        return self.start + (row * (self.order + _MARGIN) + column) * WORD

    def __getitem__(self, place: tuple[IRValue, IRValue]) -> IRValue:
        return self.code.load(self.address(*place), DOUBLE)

    def __setitem__(self, place: tuple[IRValue, IRValue], value: IRValue) -> None:
        self.code.store(self.address(*place), value)

    def load(self, source: IRValue, dtype: DType) -> None:
        code = self.code
        for row in code.loop(0, self.order):
            for column in code.loop(0, self.order):
                element = code.load(source + (row * self.order + column) * dtype.itemsize, elements.STORED[dtype])
                self[row, column] = elements.cast(element, dtype, FLOAT64)
            self[row, self.order] = code.constant(0, self.vector)

    def eliminate_panel(self, first: IRValue, product: _Product) -> None:
        """Multiplies `product` by the panel's pivots. Below them, it leaves the multiples of their rows to subtract."""
        code, end = self.code, self.code.minimum(first + _PANEL, self.order)
        for diagonal in code.loop(first, end):
            best = self._pivot_row(diagonal)
            self._swap(diagonal, best, first)
            pivot = self[diagonal, diagonal]
            product.multiply(code.select(best.equals(diagonal), pivot, -pivot))
            divisor = code.select(pivot.equals(0), 1, pivot)
            for row in code.loop(diagonal + 1, self.order):
                self[row, diagonal] = multiple = self[row, diagonal] / divisor
                for column in code.loop(diagonal + 1, end):
                    self[row, column] -= multiple * self[diagonal, column]
        with code.when(end < self.order):
            for count in range(1, _PANEL):
                self._subtract_rows(first + count, first, count)
            for row in code.loop(end, self.order):
                self._subtract_rows(row, first, _PANEL)

    def _pivot_row(self, column: IRValue) -> IRValue:
        """The row, from the diagonal down, with the largest element of a column. NaN counts as the largest."""
        code = self.code
        best, largest = code.variable(column), code.variable(0)
        for row in code.loop(column, self.order):
            size = code.intrinsic("fabs", self[row, column]).convert("bitcast", I64)
            best.value = code.select(size > largest.value, row, best.value)
            largest.value = code.maximum(largest.value, size)
        return best.value

    def _swap(self, upper: IRValue, lower: IRValue, first_column: IRValue) -> None:
        for column in self.code.loop(first_column, self.order):
            self[upper, column], self[lower, column] = self[lower, column], self[upper, column]

    def _subtract_rows(self, row: IRValue, first: IRValue, count: int) -> None:
        """To the right of the panel at `first`, subtracts from `row` its multiples of the first `count` pivot rows."""
        code, lanes = self.code, self.vector.lanes
        pivots = [first + each for each in range(count)]
        multiples = [(-self[row, pivot]).splat(lanes) for pivot in pivots]
        for column in code.loop(first + _PANEL, self.order, lanes):
            total = code.load(self.address(row, column), self.vector)
            for pivot, multiple in zip(pivots, multiples, strict=True):
                total = code.intrinsic("fmuladd", multiple, code.load(self.address(pivot, column), self.vector), total)
            self[row, column] = total
