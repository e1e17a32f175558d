"""The optimizers. They have `torch.optim`'s argument names and defaults, and follow its trajectories.

An optimizer is only settings: its state lives in the trainer, and its arithmetic in `ops/optimizers/steps.py`.
In the equations, w is a weight, g its gradient plus `weight_decay * w`, and t counts updates from 1.
"""

# ruff: noqa: RUF009 (a DefaultRate is a float, and so immutable)

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, fields
from numbers import Real
from typing import Any, ClassVar, TypeAlias

from sardonyx.errors import InputError

#: A number, or a function of how many updates have been made.
LearningRate: TypeAlias = float | Callable[[int], float]


class DefaultRate(float):
    """The `lr` of an optimizer that was given none. In its place, a trainer chooses a rate for each kind of weight."""


@dataclass
class ParameterGroup:
    """Weights with a rate or a decay of their own. `lr` may be set again at any time.

        sx.optim.AdamW(lr=1e-4, groups=[ParameterGroup("head*", lr=1e-3), ParameterGroup("*bias", weight_decay=0)])

    `params` are names or glob patterns, as for `Trainer(trainable=...)`. Each setting of a weight is that of the
    first group that matches it and gives that setting, or else the optimizer's.
    """

    params: str | Sequence[str]
    _: KW_ONLY
    lr: LearningRate | None = None
    weight_decay: float | None = None

    def __post_init__(self) -> None:
        if self.lr is not None:
            rate_at(self.lr, 0)
        if self.weight_decay is not None:
            rate_at(self.weight_decay, 0, "weight_decay")

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in self.__dataclass_fields__ or (name in vars(self) and (name != "lr" or self.lr is None)):
            raise InputError("only the lr of a parameter group can be changed, and only if the group was given one")
        super().__setattr__(name, value)


def rate_at(lr: LearningRate | None, step: int, name: str = "lr") -> float:
    """The value of a number or a schedule for the update that follows `step` others."""
    rate = lr(step) if callable(lr) else lr
    if not ((type(rate) is float or isinstance(rate, Real)) and 0 <= rate < math.inf):
        raise InputError(f"{name} must be a finite number that is not negative, but is {rate!r} at step {step}")
    return float(rate)


@dataclass
class Optimizer:
    """The base of the optimizers. `lr` and `schedule` may be set again at any time, and compile nothing."""

    lr: LearningRate
    _: KW_ONLY
    maximize: bool = False
    groups: Sequence[ParameterGroup] = ()
    #: A factor on every weight's rate, such as `CosineDecay(1, steps)`.
    schedule: LearningRate | None = None

    #: The operator that updates one weight.
    op_type: ClassVar[str]
    #: The rate of a new head if `lr` is not given. Those of adapters and of a pretrained body are fractions of it.
    head_rate: ClassVar[float] = 1e-3

    def __post_init__(self) -> None:
        self.learning_rate(0)
        if self.schedule is not None:
            rate_at(self.schedule, 0, "schedule")
        if not (isinstance(self.groups, Sequence) and all(isinstance(each, ParameterGroup) for each in self.groups)):
            raise InputError(f"groups must be a list of sardonyx.optim.ParameterGroup, not {self.groups!r:.80}")
        for name, value in self.attributes().items():
            number = float(value) if isinstance(value, Real) else math.nan
            if name in ("beta1", "beta2"):
                is_valid, allowed = 0 <= number < 1, "at least 0 and below 1"
            elif name in ("rho", "alpha"):
                is_valid, allowed = 0 <= number <= 1, "between 0 and 1"
            else:
                is_valid, allowed = 0 <= number < math.inf, "a finite number that is not negative"
            if not is_valid:
                raise InputError(f"{type(self).__name__}'s {name} must be {allowed}, not {value!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        # A subclass may keep what it likes, but a misspelt setting of ours would silently do nothing.
        if type(self).__module__ == __name__ and name not in self.__dataclass_fields__:
            raise InputError(f"{type(self).__name__} has no setting {name!r}; the learning rate is lr")
        if name not in ("lr", "schedule") and name in vars(self):
            raise InputError(f"{name} is compiled into the training step, so only lr and schedule can be changed")
        super().__setattr__(name, value)

    def learning_rate(self, step: int) -> float:
        """The value of `lr` for the update that follows `step` others."""
        return rate_at(self.lr, step)

    def rates(self, step: int, rate: float) -> tuple[float, ...]:
        """The scalars of the update that follows `step` others, for weights with this learning rate."""
        return (rate,)

    def attributes(self) -> dict[str, Any]:
        """The attributes of the operator."""
        names = (field.name for field in fields(self) if field.name not in ("lr", "groups", "schedule"))
        return {name: getattr(self, name) for name in names}

    def slots(self) -> dict[str, float]:
        """The arrays of state that each weight has, by PyTorch's names, with their first values."""
        raise NotImplementedError


@dataclass
class SGD(Optimizer):
    """Gradient descent, optionally with momentum.

    v = momentum * v + (1 - dampening) * g, or g at first
    w -= lr * (g + momentum * v if nesterov else v)
    """

    lr: LearningRate = DefaultRate(1e-3)
    momentum: float = 0
    dampening: float = 0
    weight_decay: float = 0
    nesterov: bool = False

    op_type = "SgdStep"
    head_rate = 1e-2

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.nesterov and (not self.momentum or self.dampening):
            raise InputError("nesterov needs a momentum, and no dampening")

    def rates(self, step: int, rate: float) -> tuple[float, ...]:
        return rate, 1 - self.dampening if step else 1

    def slots(self) -> dict[str, float]:
        return {"momentum_buffer": 0} if self.momentum else {}


@dataclass
class Adam(Optimizer):
    """Adam. With `amsgrad`, the last line takes the largest v so far.

    m = beta1 * m + (1 - beta1) * g
    v = beta2 * v + (1 - beta2) * g^2
    w -= lr * m / (1 - beta1^t) / (sqrt(v / (1 - beta2^t)) + eps)
    """

    lr: LearningRate = DefaultRate(1e-3)
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0
    amsgrad: bool = False

    op_type = "AdamStep"

    def rates(self, step: int, rate: float) -> tuple[float, ...]:
        beta1, beta2 = self.betas
        return rate, rate / (1 - beta1 ** (step + 1)), 1 / math.sqrt(1 - beta2 ** (step + 1))

    def attributes(self) -> dict[str, Any]:
        if not isinstance(self.betas, tuple | list) or len(self.betas) != 2:
            raise InputError(f"betas must be two numbers, not {self.betas!r}")
        attributes = super().attributes()
        attributes["beta1"], attributes["beta2"] = attributes.pop("betas")
        return attributes

    def slots(self) -> dict[str, float]:
        return {"exp_avg": 0, "exp_avg_sq": 0, **({"max_exp_avg_sq": 0} if self.amsgrad else {})}


@dataclass
class AdamW(Adam):
    """Adam, with decay kept out of the gradient: each update begins with `w *= 1 - lr * weight_decay`."""

    weight_decay: float = 1e-2

    def attributes(self) -> dict[str, Any]:
        return {**super().attributes(), "decoupled": True}


@dataclass
class Adagrad(Optimizer):
    """Adagrad.

    s += g^2
    w -= lr / (1 + (t - 1) * lr_decay) * g / (sqrt(s) + eps)
    """

    lr: LearningRate = DefaultRate(1e-2)
    lr_decay: float = 0
    weight_decay: float = 0
    initial_accumulator_value: float = 0
    eps: float = 1e-10

    op_type = "AdagradStep"
    head_rate = 1e-2

    def rates(self, step: int, rate: float) -> tuple[float, ...]:
        return (rate / (1 + step * self.lr_decay),)

    def slots(self) -> dict[str, float]:
        return {"sum": self.initial_accumulator_value}


@dataclass
class Adadelta(Optimizer):
    """Adadelta.

    v = rho * v + (1 - rho) * g^2
    d = g * sqrt((u + eps) / (v + eps))
    u = rho * u + (1 - rho) * d^2
    w -= lr * d
    """

    lr: LearningRate = DefaultRate(1.0)
    rho: float = 0.9
    eps: float = 1e-6
    weight_decay: float = 0

    op_type = "AdadeltaStep"
    head_rate = 1.0

    def slots(self) -> dict[str, float]:
        return {"square_avg": 0, "acc_delta": 0}


@dataclass
class RMSprop(Optimizer):
    """RMSprop. With `centered`, the square of the gradient's running mean is taken from v under the root.

    v = alpha * v + (1 - alpha) * g^2
    b = momentum * b + g / (sqrt(v) + eps)
    w -= lr * b
    """

    lr: LearningRate = DefaultRate(1e-2)
    alpha: float = 0.99
    eps: float = 1e-8
    weight_decay: float = 0
    momentum: float = 0
    centered: bool = False

    op_type = "RmsPropStep"

    def slots(self) -> dict[str, float]:
        used = {"square_avg": True, "grad_avg": self.centered, "momentum_buffer": self.momentum}
        return {name: 0 for name, is_used in used.items() if is_used}
