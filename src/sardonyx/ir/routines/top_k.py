"""The top-k routine."""

from __future__ import annotations

from dataclasses import dataclass

from sardonyx.ir.primitives import Routine


@dataclass(frozen=True)
class TopKSelect(Routine):
    """The top elements along `axis`, sorted, and their indices. NaN is largest, and ties keep their order.

    As a step it has one input, whose rows are contiguous, and one output: the indices for each row.
    """

    name = "top-k"

    axis: int
    largest: bool
