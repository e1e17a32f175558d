"""The weight formats: how B of a GEMM is stored, and what multiplies it. Each is one row of `FORMATS`.

A packed B is a series of *panels*. A panel is a few vectors wide, and has one row for each *step* along K. In a row,
each column has one *group* of elements that are adjacent along K: one float, or two or four narrow numbers. The tile
loops, the packing kernel, the cache blocking and the weight store take all that depends on the format from here.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from sardonyx.backends.cpu.codegen.builder import FLOAT, I8, I16, I32, IRValue, Type
from sardonyx.backends.cpu.codegen.elements import from_bfloat16, from_float16
from sardonyx.backends.cpu.codegen.integers import arm_dot, pmaddubsw, pmaddwd, reinterpreted, vpdpbusd
from sardonyx.backends.cpu.codegen.packing import Contiguous, PackKernel
from sardonyx.backends.cpu.target import Target
from sardonyx.compiler.loop_ir.steps import (
    BFLOAT16_GEMM,
    BFLOAT16_WEIGHT_GEMM,
    BYTE_GEMM,
    FLOAT16_WEIGHT_GEMM,
    FLOAT32_GEMM,
    INT16_BYTE_GEMM,
    INT16_GEMM,
    SIGNED_BYTE_GEMM,
    GemmTypes,
)


class MicroKernel(NamedTuple):
    """A tile's multiply-add on one instruction set. A GEMV is a tile of one row, with several sets of accumulators."""

    name: str
    runs_on: Callable[[Target], bool]
    #: `multiply_add(sums, a, b)`, where `a` is one group of A in every lane, and `b` a vector of a panel's row.
    multiply_add: Callable[[IRValue, IRValue, IRValue], IRValue]
    #: The vector registers that it needs besides the accumulators and the panel's row.
    temporaries: int


@dataclass(frozen=True)
class WeightFormat:
    name: str
    types: GemmTypes = field(repr=False)
    #: The LLVM types as which a group of A, a group of B and an element of C are loaded.
    a_group: Type = field(repr=False)
    b_group: Type = field(repr=False)
    accumulator: Type = field(repr=False)
    #: In order of preference: the first that runs on the target is used.
    microkernels: tuple[MicroKernel, ...] = field(repr=False)
    #: If B is narrower in memory than the micro-kernel takes it: widens a vector of a panel's row, once for all rows.
    widen: Callable[[IRValue], IRValue] | None = field(default=None, repr=False)

    def microkernel(self, target: Target) -> MicroKernel | None:
        return next((each for each in self.microkernels if each.runs_on(target)), None)

    @property
    def a_bytes(self) -> int:
        return self.a_group.bits // 8

    @property
    def b_bytes(self) -> int:
        return self.b_group.bits // 8

    def pack(self, width: int, lanes: int, contiguous: Contiguous) -> PackKernel:
        """The kernel that copies B into panels of `width` columns."""
        return PackKernel(self.b_group, width, lanes if width % lanes == 0 else width, contiguous)

    def __hash__(self) -> int:
        return hash(self.name)


def _fused_multiply_add(sums: IRValue, a: IRValue, b: IRValue) -> IRValue:
    return sums.code.intrinsic("fmuladd", a, b, sums)


def _widening(sums: IRValue, a: IRValue, b: IRValue) -> IRValue:
    products = reinterpreted(a, I16).convert("sext", I32) * reinterpreted(b, I16).convert("sext", I32)
    lanes = products.type.lanes
    return sums + products.shuffle(range(0, lanes, 2)) + products.shuffle(range(1, lanes, 2))


def _pmaddwd(sums: IRValue, a: IRValue, b: IRValue) -> IRValue:
    return sums.code.opaque(sums + pmaddwd(a, b))  # LLVM would reassociate the sums into trees, which spill registers.


def add_in_int16(sums: IRValue, a: IRValue, b: IRValue, *next_step: IRValue) -> IRValue:
    """Adds products of bytes in int16, also those of `next_step`'s a and b. `saturating_tiles` keeps that exact."""
    pairs = pmaddubsw(a, b) + pmaddubsw(*next_step) if next_step else pmaddubsw(a, b)
    return _pmaddwd(sums, pairs, sums.code.constant(1, pairs.type))


def _vdpbf16ps(sums: IRValue, a: IRValue, b: IRValue) -> IRValue:
    pairs = (reinterpreted(each, Type("bfloat")) for each in (a, b))
    return sums.code.call("llvm.x86.avx512bf16.dpbf16ps.512", sums.type, sums, *pairs)


def _widen_int8(pairs: IRValue) -> IRValue:
    return reinterpreted(reinterpreted(pairs, I8).convert("sext", I16), I32)


def _anywhere(target: Target) -> bool:
    return True


_has_dot_products, _has_vnni, _has_sdot, _has_usdot = map(
    operator.attrgetter, ("has_integer_dot_products", "has_vnni", "has_sdot", "has_usdot")
)
_FLOAT32 = (MicroKernel("fma", _anywhere, _fused_multiply_add, 1),)
_FLOAT32_WITH_F16C = (MicroKernel("fma", operator.attrgetter("converts_float16"), _fused_multiply_add, 1),)
_BFLOAT16 = (MicroKernel("vdpbf16ps", operator.attrgetter("has_bfloat16_dot_products"), _vdpbf16ps, 1),)
_INT16 = MicroKernel("pmaddwd", _has_dot_products, _pmaddwd, 2), MicroKernel("widening", _anywhere, _widening, 2)
_MIXED_BYTES = (
    MicroKernel("vpdpbusd", _has_vnni, vpdpbusd, 2),
    MicroKernel("pmaddubsw", _has_dot_products, add_in_int16, 5),
    MicroKernel("usdot", _has_usdot, partial(arm_dot, "usdot"), 2),
)
_SIGNED_BYTES = (MicroKernel("sdot", _has_sdot, partial(arm_dot, "sdot"), 2),)

FORMATS = {
    each.types: each
    for each in (
        WeightFormat("float32", FLOAT32_GEMM, FLOAT, FLOAT, FLOAT, _FLOAT32),
        WeightFormat("float16 by float32", FLOAT16_WEIGHT_GEMM, FLOAT, I16, FLOAT, _FLOAT32_WITH_F16C, from_float16),
        WeightFormat("bfloat16 by float32", BFLOAT16_WEIGHT_GEMM, FLOAT, I16, FLOAT, _FLOAT32, from_bfloat16),
        WeightFormat("bfloat16", BFLOAT16_GEMM, I32, I32, FLOAT, _BFLOAT16),
        WeightFormat("int16", INT16_GEMM, I32, I32, I32, _INT16),
        WeightFormat("int8 by int16", INT16_BYTE_GEMM, I32, I16, I32, _INT16, _widen_int8),
        WeightFormat("int8 by uint8", BYTE_GEMM, I32, I32, I32, _MIXED_BYTES),
        WeightFormat("int8 by int8", SIGNED_BYTE_GEMM, I32, I32, I32, _SIGNED_BYTES),
    )
}
