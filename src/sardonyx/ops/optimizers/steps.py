"""The trainer's update of one weight, as one element-wise node. The equations are PyTorch's.

The inputs are (gate, factor, weight, gradient, *state, *rates), and the outputs are (weight, *state): new if
`gate` is true, and otherwise as they were. `factor` scales the gradient, as clipping does. The rates are the
learning rate and whatever other scalars change from step to step; being inputs, they compile nothing.
"""

from __future__ import annotations

from collections.abc import Sequence
from types import ModuleType
from typing import Any

import numpy as np

from sardonyx import scalar
from sardonyx.graph.dtypes import Array
from sardonyx.graph.types import TensorType
from sardonyx.ops.kinds import Map
from sardonyx.ops.operator import Operator
from sardonyx.ops.registry import register

DOMAIN = "sardonyx.trainer"


class Step(Operator):
    domain = DOMAIN
    weight_decay: float = 0
    #: Whether decay shrinks the weight directly, and stays out of the gradient.
    decoupled: int = 0
    maximize: int = 0
    eps: float

    def update(self, math: ModuleType, grad: Any, state: Sequence[Any], rates: Sequence[Any]) -> tuple[Any, ...]:
        """What to subtract from the weight, and the new state. `math` is `numpy` or `scalar`."""
        raise NotImplementedError

    def formula(self, math: ModuleType, *inputs: Any) -> tuple[Any, ...]:
        gate, factor, weight, grad, *rest = inputs
        count = len(self.node.outputs) - 1
        state, rates = rest[:count], rest[count:]
        grad = grad * (-factor if self.maximize else factor)
        start = weight
        if self.weight_decay and self.decoupled:
            start = weight * (1 - rates[0] * self.weight_decay)
        elif self.weight_decay:
            grad = grad + weight * self.weight_decay
        change, *new_state = self.update(math, grad, state, rates)
        pairs = zip((start - change, *new_state), (weight, *state), strict=True)
        return tuple(math.where(gate, new, old) for new, old in pairs)

    def reference(self, *inputs: Array) -> tuple[Array, ...]:
        return self.formula(np, *inputs)

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        return (inputs[2].plain(),) * len(self.node.outputs)

    def lower(self, *inputs: TensorType) -> Map:
        return Map.of(lambda *elements: self.formula(scalar, *elements), *inputs)


def _average(old: Any, new: Any, memory: float) -> Any:
    return old * memory + new * (1 - memory)


@register
class SgdStep(Step):
    """The second rate is the share of the gradient that enters the velocity."""

    momentum: float
    nesterov: int

    def update(self, math: ModuleType, grad: Any, state: Sequence[Any], rates: Sequence[Any]) -> tuple[Any, ...]:
        if not state:
            return (rates[0] * grad,)
        velocity = state[0] * self.momentum + grad * rates[1]
        return rates[0] * (grad + velocity * self.momentum if self.nesterov else velocity), velocity


@register
class AdamStep(Step):
    """The rates are lr, lr / (1 - beta1^t) and 1 / sqrt(1 - beta2^t)."""

    beta1: float
    beta2: float

    def update(self, math: ModuleType, grad: Any, state: Sequence[Any], rates: Sequence[Any]) -> tuple[Any, ...]:
        first, second = _average(state[0], grad, self.beta1), _average(state[1], grad * grad, self.beta2)
        peak = [math.maximum(state[2], second)] if len(state) > 2 else []
        spread = math.sqrt(peak[0] if peak else second)
        return rates[1] * first / (spread * rates[2] + self.eps), first, second, *peak


@register
class AdagradStep(Step):
    def update(self, math: ModuleType, grad: Any, state: Sequence[Any], rates: Sequence[Any]) -> tuple[Any, ...]:
        total = state[0] + grad * grad
        return rates[0] * grad / (math.sqrt(total) + self.eps), total


@register
class AdadeltaStep(Step):
    rho: float

    def update(self, math: ModuleType, grad: Any, state: Sequence[Any], rates: Sequence[Any]) -> tuple[Any, ...]:
        squares = _average(state[0], grad * grad, self.rho)
        delta = grad * math.sqrt((state[1] + self.eps) / (squares + self.eps))
        return rates[0] * delta, squares, _average(state[1], delta * delta, self.rho)


@register
class RmsPropStep(Step):
    alpha: float
    momentum: float
    centered: int

    def update(self, math: ModuleType, grad: Any, state: Sequence[Any], rates: Sequence[Any]) -> tuple[Any, ...]:
        new = [_average(state[0], grad * grad, self.alpha)]
        variance = new[0]
        if self.centered:
            new.append(_average(state[1], grad, self.alpha))
            variance = variance - new[1] * new[1]
        direction = grad / (math.sqrt(variance) + self.eps)
        if self.momentum:
            direction = state[-1] * self.momentum + direction
            new.append(direction)
        return rates[0] * direction, *new
