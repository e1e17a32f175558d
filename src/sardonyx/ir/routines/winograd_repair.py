"""The routine that follows a Winograd convolution."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from sardonyx.ir.primitives import Routine


@dataclass(frozen=True)
class WinogradRepair(Routine):
    """Recomputes, by direct convolution, those tiles of a 3x3 convolution whose Winograd result cannot be trusted.

    The transforms mix all pixels of a tile. So the rounding error of one very large pixel, and any infinity or NaN,
    reaches outputs whose own window does not hold it. A tile is repaired if, for any of its outputs, the largest energy
    in the tile is not finite or exceeds `OUTLIER` times that of the output's window. An output whose window holds a NaN
    is NaN either way, and does not count. A pixel's *energy* is the sum of the squares of its channels, each times its
    scale if there are any.

    The inputs are the padded image, the optional scales, the weights, the optional bias, and the result, which is also
    the output. Image and result have the axes batch, channel, row and column, are channels-last in memory, and cover
    whole tiles. The step's sizes are the rows and columns of the result that are used.
    """

    name = "winograd repair"
    #: At this ratio the error is about 5e-5 of a typical output.
    OUTLIER: ClassVar[int] = 512

    tile: int
    dilations: tuple[int, ...]
