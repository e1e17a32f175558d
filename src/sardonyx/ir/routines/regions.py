"""The routines that pool over regions of interest. As steps, their images and outputs are dense and channels-last."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from sardonyx.ir.primitives import Routine


@dataclass(frozen=True)
class RegionMaxPooling(Routine):
    """The maximum of each bin of each region of an image, as MaxRoiPool defines them. An empty bin gives zero.

    The second input has a row for each region: its image's index, and its corners, which are multiplied by `scale`.
    """

    name = "region pooling"

    scale: float


@dataclass(frozen=True)
class RegionSampling(Routine):
    """The mean of bilinear samples in each bin of each region, or their largest term, as RoiAlign defines them.

    The inputs are an image, the corners of the regions, which are multiplied by `scale`, and their images' indices.
    """

    name = "region sampling"

    scale: float
    statistic: Literal["mean", "maximum"]
    #: Along each axis of a bin, or 0 for about one in each pixel.
    samples: int
    #: Whether a pixel's centre lies at one half, and a region may be smaller than a pixel.
    is_aligned: bool
