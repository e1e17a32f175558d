"""The routines for Fourier transforms. A last axis holds real parts and, if it has two entries, imaginary parts."""

from __future__ import annotations

from dataclasses import dataclass

from sardonyx.ir.dims import Dim
from sardonyx.ir.primitives import Routine


@dataclass(frozen=True)
class FourierTransform(Routine):
    """The discrete Fourier transform of the first input, which is cut or padded with zeros to `length` along `axis`.

    A one-sided spectrum has only the bins up to `length // 2`. It is the output, or if `inverse` the input.

    As a step it has the signals and an optional window as its inputs, and `length` as its size. In the signals and
    in the output, the last two axes are the samples and their parts, and are contiguous.
    """

    name = "fft"

    axis: int
    length: Dim
    inverse: bool
    onesided: bool


@dataclass(frozen=True)
class ShortTimeFourierTransform(Routine):
    """The transforms of frames that start `step` apart along the second axis, each times the third input, if given.

    It becomes a step of `FourierTransform`.
    """

    name = "stft"

    length: Dim
    step: Dim
    onesided: bool
