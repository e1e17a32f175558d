"""The trainer's update of one weight, as one element-wise node. The equations are PyTorch's.

The inputs are (gate, factor, weight, gradient, *state, *rates), and the outputs are (weight, *state): new if
`gate` is true, and otherwise as they were. `factor` scales the gradient, as clipping does. The rates are the
learning rate and whatever other scalars change from step to step; as inputs, they cause no recompilation.
"""

from __future__ import annotations

from collections.abc import Sequence
from types import ModuleType
from typing import Any

import numpy as np

from sardonyx import scalar
from sardonyx.ir.dtypes import Array
from sardonyx.ir.primitives import Map
from sardonyx.ir.types import TensorType
from sardonyx.ops.operator import Operator
from sardonyx.ops.registry import register

DOMAIN = "sardonyx.trainer"


class UpdateStep(Operator):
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
class SgdStep(UpdateStep):
    """The second rate is the share of the gradient that enters the velocity."""

    momentum: float
    nesterov: int

    def update(self, math: ModuleType, grad: Any, state: Sequence[Any], rates: Sequence[Any]) -> tuple[Any, ...]:
        rate = rates[0]
        if not state:
            return (rate * grad,)
        velocity = state[0] * self.momentum + grad * rates[1]
        return rate * (grad + velocity * self.momentum if self.nesterov else velocity), velocity


@register
class AdamStep(UpdateStep):
    """The rates are lr, lr / (1 - beta1^t) and 1 / sqrt(1 - beta2^t). AMSGrad's peak is a third state."""

    beta1: float
    beta2: float

    def update(self, math: ModuleType, grad: Any, state: Sequence[Any], rates: Sequence[Any]) -> tuple[Any, ...]:
        mean, square, *peak = state
        _, corrected_rate, spread_correction = rates
        mean, square = _average(mean, grad, self.beta1), _average(square, grad * grad, self.beta2)
        peak = [math.maximum(each, square) for each in peak]
        spread = math.sqrt(peak[0] if peak else square)
        return corrected_rate * mean / (spread * spread_correction + self.eps), mean, square, *peak


@register
class AdagradStep(UpdateStep):
    def update(self, math: ModuleType, grad: Any, state: Sequence[Any], rates: Sequence[Any]) -> tuple[Any, ...]:
        total = state[0] + grad * grad
        return rates[0] * grad / (math.sqrt(total) + self.eps), total


@register
class AdadeltaStep(UpdateStep):
    rho: float

    def update(self, math: ModuleType, grad: Any, state: Sequence[Any], rates: Sequence[Any]) -> tuple[Any, ...]:
        grad_square, delta_square = state
        grad_square = _average(grad_square, grad * grad, self.rho)
        delta = grad * math.sqrt((delta_square + self.eps) / (grad_square + self.eps))
        return rates[0] * delta, grad_square, _average(delta_square, delta * delta, self.rho)


@register
class RmsPropStep(UpdateStep):
    """The state is the mean square, then the mean if `centered`, then the velocity if there is `momentum`."""

    alpha: float
    momentum: float
    centered: int

    def update(self, math: ModuleType, grad: Any, state: Sequence[Any], rates: Sequence[Any]) -> tuple[Any, ...]:
        variance = _average(state[0], grad * grad, self.alpha)
        new = [variance]
        if self.centered:
            mean = _average(state[1], grad, self.alpha)
            new.append(mean)
            variance = variance - mean * mean
        direction = grad / (math.sqrt(variance) + self.eps)
        if self.momentum:
            direction = state[-1] * self.momentum + direction
            new.append(direction)
        return rates[0] * direction, *new
