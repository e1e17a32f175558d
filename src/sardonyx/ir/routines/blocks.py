"""Matrices whose numbers have a few bits each, with a scale for each block of them: weight = (code - zero) * scale.

Such a matrix has N rows of K numbers, and its blocks lie along K. Codes are packed into bytes, lowest bits first, and
so are zero points, unless they are floats. Without zero points, zero is the middle code.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from sardonyx.ir.dtypes import DType
from sardonyx.ir.primitives import Routine


class BlockFormat(NamedTuple):
    bits: int
    size: int
    #: The types in which a block's scale and its zero point are kept.
    scale: DType
    zero_point: DType | None
    #: If it is given, weight = codebook[code] * scale.
    codebook: tuple[float, ...] = ()

    @property
    def code_bytes(self) -> int:
        return self.size * self.bits // 8

    @property
    def bytes(self) -> int:
        return self.code_bytes + self.scale.itemsize + (0 if self.zero_point is None else self.zero_point.itemsize)

    @property
    def activations(self) -> QuantizeActivations:
        """How activations are rounded to int8 for such a matrix."""
        return QuantizeActivations(self.bits, min(self.size, 32))


@dataclass(frozen=True)
class BlockContraction(Routine):
    """x @ W.T, or x @ W if `transposed`. Inputs are x, codes, scales, zero points, nothing, and a bias.

    It has no step of its own, but lowers to a GEMM.
    """

    name = "block contraction"

    bits: int
    block_size: int
    k: int
    n: int
    #: Whether x may be rounded to int8.
    may_quantize: bool = False
    transposed: bool = False
    #: As in `BlockFormat`. With one, the codes are packed highest bits first, as bitsandbytes does.
    codebook: tuple[float, ...] = ()


@dataclass(frozen=True)
class BlockLookup(Routine):
    """Some rows of a matrix, or zeros for an index out of range. Inputs are codes, indices, scales and zero points."""

    name = "block lookup"

    bits: int
    block_size: int


@dataclass(frozen=True)
class DequantizeRows(Routine):
    """The step of a `BlockLookup`. Inputs are the codes and a vector of int64 indices."""

    name = "dequantize"

    format: BlockFormat


@dataclass(frozen=True)
class QuantizeActivations(Routine):
    """Rounds each *chunk* of `size` floats to int8, with a scale that takes its largest magnitude to 127.

    A chunk becomes its codes, its scale, and an *offset*: what the middle code of the weights contributes to a dot
    product, negated. The codes are in the order in which masking takes the weights out of their 32-bit words.
    """

    name = "quantize"

    #: The bits of the weights.
    bits: int
    size: int

    @property
    def bytes(self) -> int:
        return self.size + 8
