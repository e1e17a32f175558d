"""The reductions of the loop kernel: their running totals, and the results that follow from those."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

import numpy as np

from sardonyx.backends.cpu.codegen import elements
from sardonyx.backends.cpu.codegen.builder import VOID, IRValue, Type
from sardonyx.backends.cpu.codegen.loop_body import LoopBody
from sardonyx.backends.cpu.codegen.loop_memory import Point
from sardonyx.compiler.loop_ir.steps import MEAN, ROOT_MEAN_SQUARE, identity

#: Writes the loops of a pass that starts at a point, and yields the points in their bodies. In a reduction across
#: lanes, each of those is at most one native vector wide.
Pass: TypeAlias = Callable[[Point], Iterable[Point]]

#: Emits no instruction, but marks its block as cold: LLVM moves it out of line, and keeps its spills out of hot loops.
_COLD = 'call void asm sideeffect "", ""() cold'


def accumulator_for(body: LoopBody, index: int, lanes: int, *, across_lanes: bool) -> Accumulator:
    """The accumulator for the "reduce" instruction at `index`.

    With `across_lanes`, the lanes hold partial results that are combined at the end. Otherwise each has its own result.
    """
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
        """Accumulates the terms at one point of the pass."""
        term = self._body.instructions[self._instruction.inputs[0]]
        if self.combine == "add" and term.detail == "unrounded" and self._dtype.kind == "f" and not self._across_lanes:
            factors = self._body.evaluate(term.inputs, point)
            self._totals.value = self._code.intrinsic("fmuladd", *factors, self._totals.value)
        else:
            self._add(self._term(point), point)

    def result(self, point: Point, repeat: Pass) -> IRValue:
        """The result, once the pass that started at `point` has ended. `repeat` writes that pass again, if needed."""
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
        self._totals.value = self._updated(self._totals.value, value)

    def _updated(self, totals: IRValue, terms: IRValue) -> IRValue:
        return elements.apply(self.combine, self._dtype, totals, terms)

    def _total(self) -> IRValue:
        return self._folded(self._totals.value, 1) if self._across_lanes else self._totals.value

    def _folded(self, value: IRValue, lanes: int) -> IRValue:
        """A horizontal reduction: combines the halves of `value` until it has at most `lanes` lanes."""
        while value.type.lanes > lanes:
            half = value.type.lanes // 2
            halves = value.shuffle(range(half)), value.shuffle(range(half, 2 * half))
            value = elements.apply(self.combine, self._dtype, *halves)
        return value

    def _identity(self, lanes: int) -> IRValue:
        return self._code.constant(
            identity(self.combine, self._dtype), elements.register_type(self._dtype).times(lanes)
        )


class _RescaledSum(Accumulator, ABC):
    """A statistic whose sum may overflow or underflow, although the statistic itself is in range.

    The terms are first summed as they are, so ordinary data costs one check for each result. If that check fails, the
    pass is repeated with the terms scaled by a power of two, which is exact, and the result is scaled back.
    """

    combine = "add"

    @property
    def _limit(self) -> float:
        """The scale factor: 2^96 for float32. Any finite tensor that is divided by it has a finite sum of squares.

        In a sum above 1 / limit, any squares that underflowed are negligible. For a smaller sum, the terms are
        multiplied by the limit, and then none of their squares underflows.
        """
        return math.ldexp(1, np.finfo(self._dtype).maxexp * 3 // 4)

    @abstractmethod
    def _may_be_out_of_range(self, total: IRValue, operands: Sequence[IRValue], point: Point) -> IRValue:
        """A scalar condition that covers all lanes. `operands` are those of the "reduce" after the first."""

    @abstractmethod
    def _scale(self, total: IRValue, operands: Sequence[IRValue]) -> IRValue:
        """Each lane's scale. It is 1 where the sum was in range, so that no result depends on other lanes."""

    @abstractmethod
    def _statistic(self, total: IRValue, operands: Sequence[IRValue], scale: IRValue) -> IRValue:
        """The statistic of the scaled terms, from their `total`."""

    def add(self, point: Point) -> None:
        self._add(self._term(point), point)

    def result(self, point: Point, repeat: Pass) -> IRValue:
        code, total = self._code, self._total()
        operands = self._body.evaluate(self._instruction.inputs[1:], point)
        result = code.variable(self._statistic(total, operands, self._constant(1)))
        with code.when(self._may_be_out_of_range(total, operands, point)):
            code.emit(VOID, _COLD)
            scale = self._scale(total, operands)
            lanes = min(self._lanes, code.target.lanes) if self._across_lanes else self._lanes
            again = type(self)(self._body, self.index, lanes, self._across_lanes)
            for inner in repeat(point.copy()):
                again._add(self._term(inner) * scale, inner)
            result.value = self._statistic(again._total(), operands, scale) / scale
        return result.value

    def _constant(self, number: float) -> IRValue:
        return elements.constant(self._code, number, self._dtype)


class _Mean(_RescaledSum):
    def _may_be_out_of_range(self, total: IRValue, operands: Sequence[IRValue], point: Point) -> IRValue:
        # The sum of several vectors is not finite if one of them is not, and is cheaper to test.
        return self._code.any(elements.is_not_finite(self._folded(total, self._code.target.lanes)))

    def _scale(self, total: IRValue, operands: Sequence[IRValue]) -> IRValue:
        return self._code.select(elements.is_not_finite(total), 1 / self._limit, self._constant(1))

    def _statistic(self, total: IRValue, operands: Sequence[IRValue], scale: IRValue) -> IRValue:
        (count,) = operands
        return total / count


class _RootMeanSquare(_RescaledSum):
    def __init__(self, body: LoopBody, index: int, lanes: int, across_lanes: bool) -> None:
        super().__init__(body, index, lanes, across_lanes)
        # Without an epsilon, a sum of zeros looks like one that underflowed. With a result in each lane, sparse data
        # would nearly always repeat the pass. So OR the terms' bits together, which tells the two cases apart.
        epsilon = body.instructions[self._instruction.inputs[2]]
        self._integers = Type(f"i{8 * self._dtype.itemsize}", lanes)
        is_needed = not across_lanes and (epsilon.operation, epsilon.detail) == ("constant", 0)
        self._bits = self._code.variable(self._code.constant(0, self._integers)) if is_needed else None

    def add(self, point: Point) -> None:
        super().add(point)
        if self._bits:
            self._bits.value |= self._term(point).convert("bitcast", self._integers)

    def _updated(self, totals: IRValue, terms: IRValue) -> IRValue:
        # A fused multiply-add has a longer latency than an addition, and it takes four vectors to hide that.
        if self._lanes >= 4 * self._code.target.lanes:
            return self._code.intrinsic("fmuladd", terms, terms, totals)
        return totals + terms * terms

    def _may_be_out_of_range(self, total: IRValue, operands: Sequence[IRValue], point: Point) -> IRValue:
        is_tiny, is_huge = self._extremes(total, operands)
        if self._bits:
            is_tiny &= self._bits.value.convert("bitcast", total.type).differs(0)
        return self._code.any(point.unless_masked(is_tiny | is_huge))

    def _scale(self, total: IRValue, operands: Sequence[IRValue]) -> IRValue:
        is_tiny, is_huge = self._extremes(total, operands)
        return self._code.select(is_tiny, self._limit, self._code.select(is_huge, 1 / self._limit, self._constant(1)))

    def _statistic(self, total: IRValue, operands: Sequence[IRValue], scale: IRValue) -> IRValue:
        count, epsilon = operands
        return self._code.intrinsic("sqrt", total / count + epsilon * scale * scale)

    def _extremes(self, total: IRValue, operands: Sequence[IRValue]) -> tuple[IRValue, IRValue]:
        _, epsilon = operands
        bound = total + epsilon
        return bound < 1 / self._limit, bound.equals(math.inf)
