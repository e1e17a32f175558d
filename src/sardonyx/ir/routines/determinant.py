"""The routine for determinants."""

from __future__ import annotations

from dataclasses import dataclass

from sardonyx.ir.primitives import Routine


@dataclass(frozen=True)
class Determinant(Routine):
    """The determinant of each square matrix in the last two axes of the input. Only the result may overflow."""

    name = "determinant"
