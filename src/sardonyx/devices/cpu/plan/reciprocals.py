"""Division by a constant as a multiplication, where the last bit cannot matter."""

from __future__ import annotations

from sardonyx.devices.cpu.plan.steps import Loop
from sardonyx.graph.dtypes import FLOAT32
from sardonyx.scalar.expression import Scalar, apply, ordered

#: These are approximations themselves, so nothing exact can depend on their operand.
_INEXACT = frozenset(("exp", "erf", "tanh"))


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
