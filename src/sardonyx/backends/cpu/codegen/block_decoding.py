"""Decoding block-quantized weights to float32: a row for a lookup, or panels for the float32 GEMM."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from sardonyx.backends.cpu.block_formats import Panels
from sardonyx.backends.cpu.codegen.arguments import ArgumentBuffer
from sardonyx.backends.cpu.codegen.builder import FLOAT, I32, IRValue, Module
from sardonyx.backends.cpu.codegen.packing import PACK_SIGNATURE


class DecodeArguments(NamedTuple):
    #: The packed matrix, and the blocks in each of its rows.
    source: Any
    blocks: Any


@dataclass(frozen=True)
class DecodeKernel:
    """As `PackKernel`, for a GEMM of so many rows that decoding each weight once beats doing so in every tile."""

    panels: Panels
    #: Whether the matrix's rows lie along the GEMM's K, as in a gradient, so that its blocks lie along N.
    transposed: bool

    @property
    def width(self) -> int:
        """The columns of the float32 panels. Transposed, they are whole words of one block."""
        return min(self.panels.width, self.panels.format.size) if self.transposed else self.panels.width

    def write(self, module: Module, name: str) -> None:
        code, (buffer, frame, _, first_panel, end_panel, first, end, into, stride) = module.function(
            name, PACK_SIGNATURE
        )
        arguments, blocks = ArgumentBuffer(buffer, frame, DecodeArguments._fields), self.panels.format
        source, count, per_word = arguments.address("source"), arguments["blocks"], 32 // blocks.bits
        for panel in code.loop(first_panel, end_panel):
            rows = into + ((panel - first_panel) * stride - first * (self.width * 4))
            if self.transposed:
                block, word = panel * self.width // blocks.size, panel * self.width % blocks.size // per_word
                for k in code.loop(first, end):
                    words = [word + each for each in range(self.width // per_word)]
                    decode_words(self.panels, source, count, k, block, words, rows + k * (self.width * 4))
                continue
            for k in code.loop(first, end, per_word):  # K is whole blocks, and a K block a multiple of 16.
                step = source + (panel * count + k // blocks.size) * self.panels.step_bytes
                for column in range(0, self.width, code.target.lanes):
                    word = self.panels.load_word(step, k % blocks.size // per_word, column, code.target.lanes)
                    scale = self.panels.load_scales(step, column, code.target.lanes)
                    zero = self.panels.load_zero_points(step, column, code.target.lanes)
                    for place in range(per_word):
                        weights = dequantized(self.panels, word >> place * blocks.bits, zero, scale)
                        code.store(rows + ((k + place) * self.width + column) * 4, weights)


def decode_words(
    panels: Panels, source: IRValue, count: IRValue, row: IRValue, block: IRValue, words: list[IRValue], into: IRValue
) -> None:
    """Stores the weights in some words of one block of one row, in a matrix with `count` blocks in each row."""
    code, per_word, column = source.code, 32 // panels.format.bits, row % panels.width
    step = source + (row // panels.width * count + block) * panels.step_bytes
    scale, zero = panels.load_scales(step, column, 1), panels.load_zero_points(step, column, 1)
    for index, word in enumerate(words):
        shifted = panels.load_word(step, word, column, 1) >> code.lane_numbers(per_word, I32) * panels.format.bits
        code.store(into + index * per_word * 4, dequantized(panels, shifted, zero, scale))


def dequantized(panels: Panels, codes: IRValue, zero: IRValue, scale: IRValue) -> IRValue:
    """The weights whose codes are the lowest bits of `codes`, exactly as the operator defines them."""
    codes &= 2**panels.format.bits - 1
    if panels.format.codebook:
        return _look_up(panels.format.codebook, codes) * scale
    levels: IRValue = codes.convert("sitofp", FLOAT)
    return (levels - zero) * scale


def _look_up(codebook: Sequence[float], codes: IRValue) -> IRValue:
    """The entries of a codebook of 16, by permuting registers where the processor can."""
    code, lanes = codes.code, codes.type.lanes
    table = code.vector([code.constant(each, FLOAT) for each in codebook])
    if lanes == 16 and code.target.has("avx512f"):
        return code.call("llvm.x86.avx512.permvar.sf.512", table.type, table, codes)
    if lanes == 8 and code.target.has("avx2"):
        low, high = (
            code.call("llvm.x86.avx2.permps", FLOAT.times(8), table.shuffle(range(at, at + 8)), codes) for at in (0, 8)
        )
        return code.select(codes > 7, high, low)
    return code.vector([code.emit(FLOAT, f"extractelement {table}, {codes.lane(lane)}") for lane in range(lanes)])
