"""The routine for running totals."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from sardonyx.ir.primitives import Routine


@dataclass(frozen=True)
class RunningTotal(Routine):
    """The first input, accumulated along `axis` one element after another. An exclusive total omits its own element.

    As a step it has one input and one output, both dense, whose axes are: those before `axis`, it, and those after.
    """

    name = "running total"

    combine: Literal["add", "multiply", "log add exp"]
    axis: int
    exclusive: bool = False
    reverse: bool = False
