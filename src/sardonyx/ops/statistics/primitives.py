"""The primitive that means and Euclidean norms lower to."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from sardonyx.ir.primitives import Combine, Reduction


@dataclass(frozen=True)
class Statistic(Reduction):
    """A sum of floats with its arithmetic before and after, which overflows or underflows only if its result does.

    mean               sum(x) / count
    norm               sqrt(sum(x * x))
    root mean square   sqrt(sum(x * x) / count + epsilon), for an epsilon that is not negative
    """

    combine: Combine = field(default="add", init=False)
    kind: Literal["mean", "norm", "root mean square"]
    epsilon: float = 0
