"""The micro-kernels of a GEMM with block-quantized weights, which are decoded in registers. One row makes a GEMV."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from sardonyx.backends.cpu.block_formats import Panels, dot_product
from sardonyx.backends.cpu.codegen.arguments import WORD
from sardonyx.backends.cpu.codegen.block_decoding import dequantized
from sardonyx.backends.cpu.codegen.builder import CACHE_LINE, FLOAT, I32, IRValue, Module, Variable
from sardonyx.backends.cpu.codegen.gemm_tiles import TileLoopArguments, parameter_types
from sardonyx.backends.cpu.target import Target

#: How far ahead the weights are prefetched, in bytes. Panels are consecutive, so this runs on into the next.
_PREFETCH_DISTANCE = 1024
#: How many panels a GEMV reads side by side.
STREAMS = 2
#: The vector registers that decoding needs, besides the decoded weights.
_TEMPORARIES = 4


class _InMemory(Variable):
    """A sum that is kept in C, because the sums within a block need the registers."""

    def __init__(self, address: IRValue) -> None:
        self._code, self._type, self._slot = address.code, FLOAT.times(address.code.target.lanes), address


@dataclass(frozen=True)
class BlockTileConfig:
    """As `TileConfig`. K is one segment."""

    panels: Panels
    #: Whether A is int8, as `QuantizeActivations` writes it, and not float32.
    is_quantized: bool

    @property
    def a_bytes(self) -> int:
        blocks = self.panels.format
        return (
            blocks.size // blocks.activations.size * blocks.activations.bytes if self.is_quantized else blocks.size * 4
        )

    @property
    def b_bytes(self) -> int:
        return self.panels.format.bytes

    @property
    def step_cost(self) -> int:
        return self.panels.format.size // (3 if self.is_quantized else 1)

    def width(self, target: Target) -> int:
        return self.panels.width

    def height(self, target: Target) -> int:
        return min((target.vector_registers - _TEMPORARIES) // (self.panels.width // target.lanes) - 1, 8)

    def prefetches(self, target: Target) -> int:
        return 0

    def write_tile_loop(
        self, module: Module, name: str, rows: int, prefetches: int, *, is_full: bool = False, streams: int = 1
    ) -> IRValue:
        """With several `streams`, that many series of tiles follow each other, and are computed side by side."""
        code, parameters = module.function(name, parameter_types(TileLoopArguments._fields), internal=True)
        arguments, target = TileLoopArguments(*parameters), module.target
        vectors, zeros = self.panels.width // target.lanes, code.constant(0, FLOAT.times(target.lanes))
        in_memory = ((1 + streams) * rows + 1) * vectors + _TEMPORARIES > target.vector_registers
        multiply = self._multiply_integers if self.is_quantized else self._multiply_floats
        for first in code.loop(0, arguments.tiles):
            top, tiles = (
                arguments.row + first * arguments.row_advance,
                [first + arguments.tiles * at for at in range(streams)],
            )
            corner = arguments.c + (top * arguments.c_stride + arguments.column)
            c = [
                _InMemory(
                    corner + (tile * arguments.column_advance + row * arguments.c_stride + part * target.vector_bytes)
                )
                for tile in tiles
                for row in range(rows)
                for part in range(vectors)
            ]
            with code.when(arguments.accumulate.equals(0)):
                for each in c:
                    each.value = zeros
            sums: Sequence[Variable] = c if in_memory else [code.variable(zeros) for _ in c]
            start = arguments.a + code.load(arguments.segment_offsets)
            a_rows = [start + code.load(arguments.row_offsets + (top + row) * WORD) for row in range(rows)]
            for block in code.loop(0, arguments.segment_length):
                for at, tile in enumerate(tiles):
                    step = arguments.b + (tile * arguments.b_advance + block * self.panels.step_bytes)
                    multiply(sums[at * rows * vectors :][: rows * vectors], a_rows, block * self.a_bytes, step)
            for each, total in () if in_memory else zip(c, sums, strict=True):
                each.value += total.value
        return code.address

    def _multiply_floats(self, sums: Sequence[Variable], a_rows: Sequence[IRValue], k: IRValue, step: IRValue) -> None:
        """One block. It is summed by itself first, which keeps the rounding error of a long K small."""
        code, panels, blocks, lanes = step.code, self.panels, self.panels.format, step.code.target.lanes
        columns, per_word = range(0, panels.width, lanes), 32 // blocks.bits
        scales = [panels.load_scales(step, column, lanes) for column in columns]
        zeros = [panels.load_zero_points(step, column, lanes) for column in columns]
        terms = [code.variable(code.constant(0, FLOAT.times(lanes))) for _ in sums]
        for word in code.loop(0, blocks.code_bytes // 4):
            self._prefetch(step, word, blocks.code_bytes // 4)
            words = [panels.load_word(step, word, column, lanes) for column in columns]
            for place in range(per_word):
                codes = [each >> place * blocks.bits for each in words]
                weights = [dequantized(panels, *each) for each in zip(codes, zeros, scales, strict=True)]
                totals = iter(terms)
                for a in a_rows:
                    element = code.load(a + (k + (word * per_word + place) * 4), FLOAT)
                    for each in weights:
                        total = next(totals)
                        total.value = code.intrinsic("fmuladd", each, element, total.value)
        for total, term in zip(sums, terms, strict=True):
            total.value += term.value

    def _multiply_integers(
        self, sums: Sequence[Variable], a_rows: Sequence[IRValue], k: IRValue, step: IRValue
    ) -> None:
        """One block: for each chunk of A, an exact dot product of codes, which is then scaled."""
        code, panels, blocks, lanes = step.code, self.panels, self.panels.format, step.code.target.lanes
        chunk, columns, dot = blocks.activations, range(0, panels.width, lanes), dot_product(code.target)
        assert dot, "lowering quantized activations that the target's capabilities exclude"
        count = blocks.size // chunk.size
        for index in code.loop(0, count) if count > 1 else [code.constant(0)]:
            self._prefetch(step, index, count)
            chunks = [a + (k + index * chunk.bytes) for a in a_rows]
            for low_bit in range(0, blocks.bits, dot.bits):
                products = iter(self._dot_products(chunks, step, index, low_bit))
                scales = [panels.load_scales(step, column, lanes) for column in columns]
                zeros = [panels.load_zero_points(step, each, lanes) * 2.0 ** (1 - blocks.bits) for each in columns]
                totals = iter(sums)
                for a in chunks:
                    a_scale, offset = (code.load(a + (chunk.size + at), FLOAT) for at in (0, 4))
                    for scale, zero in zip(scales, zeros, strict=True):
                        term, total = dot.widen(next(products)).convert("sitofp", FLOAT), next(totals)
                        if low_bit:
                            term *= a_scale * 2**low_bit
                        else:
                            term = code.intrinsic("fmuladd", term, a_scale, zero * offset)
                        total.value = code.intrinsic("fmuladd", term, scale, total.value)

    def _dot_products(self, chunks: Sequence[IRValue], step: IRValue, index: IRValue, low_bit: int) -> list[IRValue]:
        """For each row and vector, the sums of a chunk times the weights' bits from `low_bit` on."""
        code, panels, blocks, lanes = step.code, self.panels, self.panels.format, step.code.target.lanes
        columns, dot = range(0, panels.width, lanes), dot_product(code.target)
        assert dot
        words, per_byte = blocks.activations.size * blocks.bits // 32, 8 // blocks.bits
        mask = (2 ** min(blocks.bits, dot.bits) - 1) * 0x01010101
        zeros = code.constant(0, dot.sum_type.times(lanes * 32 // dot.sum_type.bits))
        sums = [code.variable(zeros) for _ in chunks for _ in columns]
        # If several rows were unrolled, LLVM would decode all words first, and spill them.
        for word in range(words) if len(chunks) == 1 else code.loop(0, words):
            stored = [panels.load_word(step, index * words + word, column, lanes) for column in columns]
            for place in range(per_byte):
                weights, totals = [each >> (place * blocks.bits + low_bit) & mask for each in stored], iter(sums)
                for a in chunks:
                    group = code.load(a + (word * per_byte + place) * 4, I32).splat(lanes)
                    for each in weights:
                        total = next(totals)
                        total.value = dot.multiply_add(total.value, each, group)
        return [each.value for each in sums]

    def _prefetch(self, step: IRValue, part: IRValue, parts: int) -> None:
        """Prefetches as many bytes as one of a block's `parts` takes."""
        size = -(-self.panels.step_bytes // parts)
        for offset in range(0, size, CACHE_LINE):
            step.code.prefetch(step + (part * size + (_PREFETCH_DISTANCE + offset)), level=1)
