"""Where a fused loop may round more loosely than it was asked to, and where it must round more finely."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

from sardonyx.backends.cpu.plan.steps import Loop, reduce
from sardonyx.backends.cpu.plan.tensors import nominal
from sardonyx.ir.dtypes import FLOAT32, FLOAT64
from sardonyx.ir.scalar import Scalar, apply, ordered, substitute

#: These are approximations themselves, so nothing exact can depend on their operand.
_INEXACT = frozenset(("exp", "erf", "tanh"))
_SHORT_SUM = 32


def widen_means(loop: Loop) -> None:
    """A sum that may be a mean goes in float64: once that is subtracted, normalization magnifies its error.

    Sums of products and of exponentials stay as they are, unless a second sum in the loop depends on them.
    """
    sums = [each for each in loop.expressions() if each.operation == "reduce" and each.detail == "add"]
    centring = set(ordered(each.operands[0] for each in sums))
    is_long = math.prod(nominal(loop.space[axis]) for axis in loop.reduced) > _SHORT_SUM
    means = {
        term
        for each in sums
        if (term := each.operands[0]).dtype == FLOAT32
        and (each in centring or (is_long and term.operation not in ("multiply", "exp")))
        and not _has_reduction(term)
    }

    def widened(each: Scalar) -> Scalar:
        is_mean = each.operation == "reduce" and each.detail == "add" and each.operands[0] in means
        return reduce("add", each.operands[0].astype(FLOAT64)).astype(FLOAT32) if is_mean else each

    if means:
        _substitute_in(loop, widened)


def _substitute_in(loop: Loop, replacement: Callable[[Scalar], Scalar]) -> None:
    values = substitute((store.value for store in loop.stores), replacement)
    loop.stores = [store._replace(value=value) for store, value in zip(loop.stores, values, strict=True)]


def _has_reduction(value: Scalar) -> bool:
    return any(each.operation == "reduce" for each in ordered([value]))


def shorten_exponentials(loop: Loop) -> None:
    """Marks those that need less care: exp(x - max(x)) cannot overflow, and 1 / (1 + exp(x)) absorbs an underflow."""

    def marked(each: Scalar) -> Scalar:
        match each:
            case Scalar("exp", _, (Scalar("subtract", _, (x, Scalar("reduce", _, (term,), "maximum"))),)) if _same(
                x, term
            ):
                return replace(each, detail="not positive")
            case Scalar("divide", _, (Scalar("constant", detail=1), Scalar("add", _, (one, Scalar("exp") as power)))):
                if (one.operation, one.detail) == ("constant", 1):
                    return one / (one + replace(power, detail="in a sigmoid"))
        return each

    if any(each.operation == "exp" for each in loop.expressions()):
        _substitute_in(loop, lambda each: marked(each) if each.dtype == FLOAT32 else each)


def _same(first: Scalar, second: Scalar) -> bool:
    are_loads = first.operation == second.operation == "load" and not (first.operands or second.operands)
    return first is second or (are_loads and first.detail == second.detail)


def multiply_by_reciprocals(loop: Loop) -> None:
    """Attention's scale and GELU's square root of 2 qualify; a quotient that is stored or rounded does not."""
    expressions = ordered(store.value for store in loop.stores)
    if not any(each.operation in _INEXACT for each in expressions):
        return
    exact = {store.value for store in loop.stores}
    for each in reversed(expressions):
        decides = each.dtype != FLOAT32 or each.operation in ("floor", "ceil", "round_even", "remainder")
        if decides or (each in exact and each.operation not in _INEXACT):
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
