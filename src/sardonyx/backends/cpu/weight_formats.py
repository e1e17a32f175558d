"""The weight formats: how B of a GEMM is stored, and what multiplies it. Each is one row of `FORMATS`.

A packed B is a series of *panels*. A panel is a few vectors wide, and has one row for each *step* along K. In a row,
each column has one *group* of elements that are adjacent along K: one float32, two int16 or four int8. The tile loops,
the packing kernel, the cache blocking and the weight store take all that depends on the format from here.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from sardonyx.backends.cpu.codegen.builder import FLOAT, I8, I16, I32, IRValue, Type
from sardonyx.backends.cpu.codegen.packing import Contiguous, PackKernel
from sardonyx.backends.cpu.target import Target
from sardonyx.compiler.loop_ir.steps import BYTE_GEMM, FLOAT32_GEMM, INT16_GEMM, GemmTypes
from sardonyx.ir.dtypes import Array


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

    def decode(self, panels: Array, columns: int) -> Array:
        """Undoes packing: from the axes (batch, panel, K, column, group) to (batch, K, column, group), unpadded."""
        batches, _, k, _, group = panels.shape
        return panels.swapaxes(1, 2).reshape(batches, k, -1, group)[:, :, :columns]

    def __hash__(self) -> int:
        return hash(self.name)


def _fused_multiply_add(sums: IRValue, a: IRValue, b: IRValue) -> IRValue:
    return sums.code.intrinsic("fmuladd", a, b, sums)


def _widening(sums: IRValue, a: IRValue, b: IRValue) -> IRValue:
    products = _split(a, I16).convert("sext", I32) * _split(b, I16).convert("sext", I32)
    lanes = products.type.lanes
    return sums + products.shuffle(range(0, lanes, 2)) + products.shuffle(range(1, lanes, 2))


def _pmaddwd(sums: IRValue, a: IRValue, b: IRValue) -> IRValue:
    name = "avx2.pmadd.wd" if sums.type.lanes == 8 else "avx512.pmaddw.d.512"
    total = sums + sums.code.call(f"llvm.x86.{name}", sums.type, _split(a, I16), _split(b, I16))
    return sums.code.opaque(total)  # LLVM would reassociate the additions into trees, which spill registers.


def _pmaddubsw(sums: IRValue, a: IRValue, b: IRValue) -> IRValue:
    """Adds adjacent products in int16, with saturation. Lowering uses it only for weights too small to saturate."""
    name = "avx2.pmadd.ub.sw" if sums.type.lanes == 8 else "avx512.pmaddubs.w.512"
    pairs = sums.code.call(f"llvm.x86.{name}", I16.times(2 * sums.type.lanes), _split(a, I8), _split(b, I8))
    return _pmaddwd(sums, pairs, sums.code.constant(1, pairs.type))


def _vpdpbusd(sums: IRValue, a: IRValue, b: IRValue) -> IRValue:
    name = f"llvm.x86.avx512.vpdpbusd.{sums.type.lanes * 32}"
    return sums.code.call(name, sums.type, sums, _split(a, I8), _split(b, I8))


def _split(vector: IRValue, element: Type) -> IRValue:
    """The same bits, as a vector of smaller elements."""
    smaller = element.times(vector.type.lanes * vector.type.bits // element.bits)
    return vector if smaller == vector.type else vector.code.emit(smaller, f"bitcast {vector} to {smaller}")


def _anywhere(target: Target) -> bool:
    return True


_has_dot_products, _has_vnni = operator.attrgetter("has_integer_dot_products"), operator.attrgetter("has_vnni")

FORMATS = {
    each.types: each
    for each in (
        WeightFormat(
            "float32", FLOAT32_GEMM, FLOAT, FLOAT, FLOAT, (MicroKernel("fma", _anywhere, _fused_multiply_add, 1),)
        ),
        WeightFormat(
            "int16",
            INT16_GEMM,
            I32,
            I32,
            I32,
            (MicroKernel("pmaddwd", _has_dot_products, _pmaddwd, 2), MicroKernel("widening", _anywhere, _widening, 2)),
        ),
        WeightFormat(
            "int8",
            BYTE_GEMM,
            I32,
            I32,
            I32,
            (MicroKernel("vnni", _has_vnni, _vpdpbusd, 2), MicroKernel("pmaddubsw", _has_dot_products, _pmaddubsw, 3)),
        ),
    )
}
