"""Low-rank adaptation (Hu et al., 2021): a frozen layer W becomes W + (alpha / rank) * B @ A, and A and B are trained.

`layers` finds the layers that can be adapted, and `adapters` adds a branch beside each or merges it into the weight.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Integral, Real

from sardonyx.errors import InputError


@dataclass(frozen=True)
class LoRA:
    """Settings for `Trainer(lora=...)`, which then trains small adapters and leaves the model's weights frozen.

        sx.Trainer("model.onnx", lora=sx.LoRA(rank=8, alpha=16, targets=["*query*", "*value*"]))

    Args:
        rank: the inner size of each adapter.
        alpha: an adapter's result is multiplied by `alpha / rank`. By default, twice the rank.
        targets: glob patterns of modules. Each matches a whole name, or its end after a dot, as "q_proj" does. By
            default, the linear layers apart from a language model's output layer; if there are none, the convolutions.
    """

    rank: int = 8
    alpha: float | None = None
    targets: str | Iterable[str] | None = None

    def __post_init__(self) -> None:
        if isinstance(self.rank, bool) or not (isinstance(self.rank, int | Integral) and self.rank >= 1):
            raise InputError(f"LoRA's rank must be an integer of at least 1, not {self.rank!r}")
        alpha = 2 * self.rank if self.alpha is None else self.alpha
        if not (isinstance(alpha, Real) and 0 < alpha < math.inf):
            raise InputError(f"LoRA's alpha must be a positive number, not {alpha!r}")
        object.__setattr__(self, "alpha", alpha)
        if (given := self.targets) is not None:
            targets = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
            if not targets or not all(isinstance(each, str) for each in targets):
                raise InputError(f"LoRA's targets must be one or more names or glob patterns, not {given!r:.80}")
            object.__setattr__(self, "targets", targets)

    @property
    def scale(self) -> float:
        """`alpha / rank`."""
        return float(self.alpha or 0) / int(self.rank)
