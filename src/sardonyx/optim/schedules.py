"""Schedules: functions from the number of updates made so far to a learning rate.

Each begins with `warmup` updates whose rates rise evenly, from `lr / warmup` to `lr`.
"""

from __future__ import annotations

import math
from dataclasses import KW_ONLY, dataclass, fields
from numbers import Real

from sardonyx.errors import InputError


@dataclass(frozen=True)
class Warmup:
    """A constant rate, after the warm-up."""

    lr: float
    _: KW_ONLY
    warmup: int = 0

    def __post_init__(self) -> None:
        for field in fields(self):
            least = 1 if field.name in ("steps", "every") else 0
            value = getattr(self, field.name)
            if not (isinstance(value, Real) and least <= float(value) < math.inf):
                raise InputError(f"{type(self).__name__}'s {field.name} must be at least {least}, not {value!r}")

    def __call__(self, step: int) -> float:
        return self.lr * (step + 1) / self.warmup if step < self.warmup else self._after_warmup(step - self.warmup)

    def _after_warmup(self, step: int) -> float:
        return self.lr


@dataclass(frozen=True)
class LinearDecay(Warmup):
    """A straight line from `lr` to `final`, reached after `steps` updates in all."""

    steps: int
    final: float = 0.0

    def _after_warmup(self, step: int) -> float:
        progress = min(step / max(self.steps - self.warmup, 1), 1)
        return self.final + (self.lr - self.final) * self._remainder(progress)

    def _remainder(self, progress: float) -> float:
        return 1 - progress


class CosineDecay(LinearDecay):
    """Half a cosine from `lr` to `final`, reached after `steps` updates in all."""

    def _remainder(self, progress: float) -> float:
        return (1 + math.cos(math.pi * progress)) / 2


@dataclass(frozen=True)
class StepDecay(Warmup):
    """`lr`, multiplied by `gamma` after each `every` updates that follow the warm-up."""

    every: int
    gamma: float = 0.1

    def _after_warmup(self, step: int) -> float:
        return self.lr * self.gamma ** (step // self.every)
