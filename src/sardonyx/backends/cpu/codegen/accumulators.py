"""The reductions of the loop kernel: their running totals, and the results that follow from those."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import TypeAlias

import numpy as np

from sardonyx.backends.cpu.codegen import elements
from sardonyx.backends.cpu.codegen.builder import IRValue
from sardonyx.backends.cpu.codegen.loop_body import LoopBody
from sardonyx.backends.cpu.codegen.loop_memory import Point
from sardonyx.compiler.loop_ir.steps import MEAN, ROOT_MEAN_SQUARE, identity

#: Writes the loops of a pass that starts at a point, and yields the points inside them.
Pass: TypeAlias = Callable[[Point], Iterable[Point]]


def accumulator_for(body: LoopBody, index: int, lanes: int, *, across_lanes: bool) -> Accumulator:
    """For the "reduce" at `index`. If `across_lanes`, the lanes hold parts of one result, and otherwise one each."""
    kind = {MEAN: _Mean, ROOT_MEAN_SQUARE: _RootMeanSquare}.get(str(body.instructions[index].detail), Accumulator)
    return kind(body, index, lanes, across_lanes)


class Accumulator:
    def __init__(self, body: LoopBody, index: int, lanes: int, across_lanes: bool) -> None:
        self.index, self._body, self._lanes, self._across_lanes = index, body, lanes, across_lanes
        self._code, self._instruction = body.code, body.instructions[index]
        self._dtype = self._instruction.dtype
        self._totals = self._code.variable(self._identity(lanes))

    @property
    def combine(self) -> str:
        return str(self._instruction.detail)

    def add(self, point: Point) -> None:
        """Takes in the terms at a point of the pass."""
        term = self._body.instructions[self._instruction.inputs[0]]
        if self.combine == "add" and term.detail == "unrounded" and self._dtype.kind == "f" and not self._across_lanes:
            factors = self._body.evaluate(term.inputs, point)
            self._totals.value = self._code.intrinsic("fmuladd", *factors, self._totals.value)
        else:
            self._add(self._term(point), point)

    def result(self, point: Point, repeat: Pass) -> IRValue:
        """After the pass, which started at `point`."""
        return self._total()

    def _term(self, point: Point) -> IRValue:
        return self._body.evaluate(self._instruction.inputs[:1], point)[0].splat(point.lanes)

    def _add(self, value: IRValue, point: Point) -> None:
        if point.mask:
            value = self._code.select(point.mask, value, self._identity(point.lanes))
        if point.lanes < self._lanes:
            width = max(point.lanes, 2)  # A single lane is no vector, and cannot be shuffled.
            padded = [lane if lane < point.lanes else width for lane in range(self._lanes)]
            value = value.splat(width).shuffle(padded, self._identity(width))
        self._totals.value = elements.apply(self.combine, self._dtype, self._totals.value, value)

    def _total(self) -> IRValue:
        total = self._totals.value
        while self._across_lanes and (half := total.type.lanes // 2):
            halves = total.shuffle(range(half)), total.shuffle(range(half, 2 * half))
            total = elements.apply(self.combine, self._dtype, *halves)
        return total

    def _identity(self, lanes: int) -> IRValue:
        return self._code.constant(identity(self.combine, self._dtype), elements.held(self._dtype).times(lanes))


class _RescaledSum(Accumulator, ABC):
    """A statistic that follows from a sum which may leave its type's range, although the statistic does not.

    The terms are first summed as they are, so ordinary data costs one check for each result. Where that fails, the
    pass is repeated on terms that are multiplied by a power of two, which is exact, and the result is divided by it.
    """

    combine = "add"

    @property
    def _limit(self) -> float:
        """2^96 for float32. Divided by it, any tensor has a finite sum of squares.

        Beside a sum above its reciprocal, the squares that underflowed are negligible. The terms of a smaller sum are
        multiplied by it, and then none of their squares underflows.
        """
        return math.ldexp(1, np.finfo(self._dtype).maxexp * 3 // 4)

    @abstractmethod
    def _summand(self, term: IRValue) -> IRValue: ...

    @abstractmethod
    def _check(self, total: IRValue, *operands: IRValue) -> tuple[IRValue, IRValue]:
        """Which lanes are out of range, and the scale that those need."""

    @abstractmethod
    def _statistic(self, total: IRValue, scale: IRValue, *operands: IRValue) -> IRValue:
        """That of the scaled terms. `operands` are those of the "reduce" after the first."""

    def add(self, point: Point) -> None:
        self._add(self._summand(self._term(point)), point)

    def result(self, point: Point, repeat: Pass) -> IRValue:
        code, total, one = self._code, self._total(), elements.constant(self._code, 1, self._dtype)
        operands = self._body.evaluate(self._instruction.inputs[1:], point)
        result = code.variable(self._statistic(total, one, *operands))
        is_out_of_range, needed_scale = self._check(total, *operands)
        with code.when(code.any(point.unless_masked(is_out_of_range))):
            scale = code.select(is_out_of_range, needed_scale, one)
            self._totals.value = self._identity(self._lanes)
            for inner in repeat(point.copy()):
                self._add(self._summand(self._term(inner) * scale), inner)
            result.value = self._statistic(self._total(), scale, *operands) / scale
        return result.value


class _Mean(_RescaledSum):
    def _summand(self, term: IRValue) -> IRValue:
        return term

    def _check(self, total: IRValue, *operands: IRValue) -> tuple[IRValue, IRValue]:
        return elements.is_not_finite(total), self._code.constant(1 / self._limit, total.type)

    def _statistic(self, total: IRValue, scale: IRValue, *operands: IRValue) -> IRValue:
        (count,) = operands
        return total / count


class _RootMeanSquare(_RescaledSum):
    def _summand(self, term: IRValue) -> IRValue:
        return term * term

    def _check(self, total: IRValue, *operands: IRValue) -> tuple[IRValue, IRValue]:
        _, epsilon = operands
        is_tiny = (bound := total + epsilon) < 1 / self._limit
        large = self._code.constant(self._limit, total.type)
        return is_tiny | bound.equals(math.inf), self._code.select(is_tiny, large, 1 / self._limit)

    def _statistic(self, total: IRValue, scale: IRValue, *operands: IRValue) -> IRValue:
        count, epsilon = operands
        return self._code.intrinsic("sqrt", total / count + epsilon * scale * scale)
