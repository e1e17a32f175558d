"""Routines that select a number of items which depends on data.

As a step, each writes into buffers with a capacity, and gives the number of items as its last output, an int64 scalar.
If that exceeds the capacity, it traps.
"""

from __future__ import annotations

from dataclasses import dataclass

from sardonyx.ir.primitives import Routine


@dataclass(frozen=True)
class TruePositions(Routine):
    """The coordinates of the elements that are not zero, in C order.

    As a step it reads booleans in C order, and writes a matrix with a row for each axis. Its rows are padded with
    `SLACK` elements that it may overwrite.
    """

    name = "nonzero"
    SLACK = 64


@dataclass(frozen=True)
class DistinctItems(Routine):
    """The distinct slices along `axis`, or elements if that is None. All NaNs are equal and come last, and -0 equals 0.

    As a step it reads a matrix with an item in each row. Its outputs are those of Unique.
    """

    name = "unique"

    axis: int | None
    #: Whether they are in ascending order, and not in order of first occurrence.
    is_sorted: bool


@dataclass(frozen=True)
class BoxSuppression(Routine):
    """Greedy non-maximum suppression, with the inputs and the output of NonMaxSuppression."""

    name = "suppression"

    #: Whether a box is given by its centre and size, and not by two corners.
    is_centered: bool
