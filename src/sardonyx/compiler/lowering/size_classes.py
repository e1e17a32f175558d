"""Choosing an algorithm by a size that only the run can tell.

Symbolic sizes fall into classes, each four times as wide as the one before. The choice is made for a typical size of
the class, and guarded over all neighbouring classes for which it comes out the same. So it never depends on which input
came first, and a choice that is the same for all sizes costs no guard.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from sardonyx.ir import dims
from sardonyx.ir.dims import Dim, Shape
from sardonyx.ir.types import static

Choice = TypeVar("Choice")

#: The first size of each class, and a typical one. In the first class that is 1, which is the commonest batch.
_CLASSES = ((1, 1), *((4**power, 2 * 4**power) for power in range(1, 14)))


def choose_by_size(size: Dim, choose: Callable[[int], Choice]) -> Choice:
    if isinstance(size, int):
        return choose(size)
    choice = choose(_CLASSES[0][1])
    for start, typical in _CLASSES[1:]:
        if (larger := choose(typical)) != choice:
            if not dims.at_most(start, size):
                break
            choice = larger
    return choice


def typical_pixels(pixels: Shape, open_size: int) -> list[float]:
    """A batch and an image's sides, whose symbolic members multiply to `open_size`. Square images are assumed."""
    batch, *sides = pixels
    if open_sides := sum(not isinstance(side, int) for side in sides):
        side_length = open_size ** (1 / open_sides)
        return [
            batch if isinstance(batch, int) else 1,
            *(each if isinstance(each, int) else side_length for each in sides),
        ]
    return [batch if isinstance(batch, int) else open_size, *map(static, sides)]
