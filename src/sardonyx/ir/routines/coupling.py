"""The routine behind a support vector machine's class probabilities."""

from __future__ import annotations

from dataclasses import dataclass

from sardonyx.ir.primitives import Routine


@dataclass(frozen=True)
class Coupling(Routine):
    """Class probabilities from those of pairs of classes, as the operator `PairwiseCoupling` defines them."""

    name = "coupling"

    #: A row is done when no residual reaches `tolerance`, or after this many passes over the classes.
    tolerance: float
    max_passes: int
