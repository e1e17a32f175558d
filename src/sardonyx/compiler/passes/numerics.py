"""Passes that change how a fused loop rounds: more precisely where that matters, and more cheaply where it does not."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

from sardonyx.compiler.loop_ir.plan import Plan
from sardonyx.compiler.loop_ir.steps import MEAN, ROOT_MEAN_SQUARE, LoopNest, reduce
from sardonyx.compiler.loop_ir.tensors import nominal
from sardonyx.compiler.options import Tuning
from sardonyx.ir.dtypes import FLOAT32, FLOAT64
from sardonyx.ir.scalar import Scalar, apply, ordered

#: These functions are approximations, so an extra rounding error in their operand does no harm.
_INEXACT = frozenset(("exp", "erf", "tanh"))
_SUMS = ("add", MEAN, ROOT_MEAN_SQUARE)
#: A sum of at most this many terms is accurate enough in float32, unless another sum depends on it.
_SHORT_SUM = 32


def _for_each_loop(rewrite: Callable[[LoopNest], None]) -> Callable[[Plan, Tuning], None]:
    """Turns a rewrite of one loop nest into a pass over a plan, with the same name and docstring."""

    def on_plan(plan: Plan, tuning: Tuning) -> None:
        for loop in plan.loop_nests():
            rewrite(loop)

    on_plan.__name__, on_plan.__doc__ = rewrite.__name__, rewrite.__doc__
    return on_plan


@_for_each_loop
def widen_means(loop: LoopNest) -> None:
    """Accumulates in float64 any sum that may be a mean, because a normalization that subtracts it magnifies its error.

    Short sums, and sums of products or of exponentials, stay in float32 unless another sum in the loop depends on them,
    as a variance does on a mean.
    """
    sums = [each for each in loop.expressions() if each.operation == "reduce" and each.detail in _SUMS]
    if not sums:
        return
    feeds_a_sum = set(ordered(each.operands[0] for each in sums))
    is_long = math.prod(nominal(loop.space[axis]) for axis in loop.reduced) > _SHORT_SUM
    terms = {
        term
        for each in sums
        if (term := each.operands[0]).dtype == FLOAT32
        and each.detail != ROOT_MEAN_SQUARE
        and (each in feeds_a_sum or (is_long and term.operation not in ("multiply", "exp")))
        and not _has_reduction(term)
    }

    def widened(each: Scalar) -> Scalar:
        if each.operation != "reduce" or each.detail not in ("add", MEAN) or each.operands[0] not in terms:
            return each
        total = reduce("add", each.operands[0].astype(FLOAT64))
        if each.detail == MEAN:  # A float64 sum cannot overflow, and rounding to float32 hides the reciprocal's error.
            total *= 1 / each.operands[1].astype(FLOAT64)
        return total.astype(FLOAT32)

    if terms:
        loop.substitute(widened)


def _has_reduction(value: Scalar) -> bool:
    return any(each.operation == "reduce" for each in ordered([value]))


@_for_each_loop
def shorten_exponentials(loop: LoopNest) -> None:
    """Finds each exp that may use cheaper code: exp(x - max(x)) cannot overflow, and 1 / (1 + exp(x)) is a sigmoid."""

    def marked(each: Scalar) -> Scalar:
        match each:
            case Scalar("exp", _, (Scalar("subtract", _, (x, Scalar("reduce", _, (term,), "maximum"))),)):
                if _same(x, term):
                    return replace(each, detail="not positive")
            case Scalar("divide", _, (Scalar("constant", detail=1), Scalar("add", _, (one, Scalar("exp") as power)))):
                if (one.operation, one.detail) == ("constant", 1):
                    return Scalar("sigmoid", FLOAT32, (-power.operands[0],))
        return each

    if any(each.operation == "exp" for each in loop.expressions()):
        loop.substitute(lambda each: marked(each) if each.dtype == FLOAT32 else each)


def _same(first: Scalar, second: Scalar) -> bool:
    are_loads = first.operation == second.operation == "load" and not (first.operands or second.operands)
    return first is second or (are_loads and first.detail == second.detail)


@_for_each_loop
def multiply_by_reciprocals(loop: LoopNest) -> None:
    """Turns x / c into x * (1 / c) where the quotient only feeds an approximation, as in attention and GELU."""
    if not any(each.operation in _INEXACT for each in loop.expressions()):
        return
    expressions = ordered(store.value for store in loop.stores)
    # Find the values that must stay exact: those that are stored, or that feed a discontinuous operation or another
    # type, without an approximation in between.
    exact = {store.value for store in loop.stores}
    for each in reversed(expressions):
        is_sensitive = each.dtype != FLOAT32 or each.operation in ("floor", "ceil", "round_even", "remainder")
        if is_sensitive or (each in exact and each.operation not in _INEXACT):
            exact.update(each.operands)
    new: dict[Scalar, Scalar] = {}
    for each in expressions:
        operands = tuple(new[operand] for operand in each.operands)
        divisor = operands[1].detail if each.operation == "divide" and each not in exact else None
        if isinstance(divisor, float) and 1e-30 < abs(divisor) < 1e30:
            new[each] = apply("multiply", operands[0], 1 / divisor)
        else:
            new[each] = each if operands == each.operands else Scalar(each.operation, each.dtype, operands, each.detail)
    loop.stores = [store._replace(value=new[store.value]) for store in loop.stores]
