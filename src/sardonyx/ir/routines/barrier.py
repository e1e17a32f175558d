"""The optimization barrier."""

from __future__ import annotations

from dataclasses import dataclass

from sardonyx.ir.primitives import Routine


@dataclass(frozen=True)
class Barrier(Routine):
    """Gives its input. Its step runs nothing, but counts as a write, so that no later reader moves up past it."""

    name = "barrier"
