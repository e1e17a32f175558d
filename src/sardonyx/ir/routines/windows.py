"""The routines for sliding windows. An image has the axes batch and channel, and then any number of spatial ones."""

from __future__ import annotations

from dataclasses import dataclass

from sardonyx.ir.dims import Shape
from sardonyx.ir.primitives import Routine, Window


@dataclass(frozen=True)
class MaxPoolingWithIndices(Routine):
    """The maximum of each window of an image, and the flat index of its first occurrence. NaN is the largest value.

    A window of padding alone gives the lowest value and -1. With `column_major`, the first spatial axis counts fastest.
    """

    name = "pooling with indices"

    window: Window
    column_major: bool


@dataclass(frozen=True)
class Fold(Routine):
    """The image in which each pixel is the sum of its appearances in windows, of which each axis has `counts`.

    The first input has, in this order and in any shape, the axes batch, channel, the taps, and the windows.
    """

    name = "fold"

    window: Window
    counts: Shape
