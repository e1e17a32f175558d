"""The innermost loops of a GEMM, which accumulate a tile of C in registers: what BLIS calls the micro-kernel.

B is packed into panels, each a few vectors wide and stored row after row. A needs no packing: its elements are
broadcast one at a time from

    a + row_offsets[row] + segment_offsets[segment] + k * k_stride

A *segment* is a piece of K along which A has a constant stride, and a plain matrix has only one. The two offset tables
make a convolution an implicit GEMM, with a row for each output pixel and a segment for each row of the window.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from sardonyx.backends.cpu.codegen.arguments import WORD
from sardonyx.backends.cpu.codegen.builder import CACHE_LINE, I64, POINTER, Code, IRValue, Module, Type, Variable
from sardonyx.backends.cpu.target import Target
from sardonyx.backends.cpu.weight_formats import MicroKernel, WeightFormat

#: The unroll factor of the loop over K.
UNROLL = 4
#: The prefetch distance within a panel of B.
_ROWS_AHEAD = 8
#: It takes this many independent accumulators to keep two FMA units with a latency of four cycles busy.
_MIN_ACCUMULATORS = 8


class TileLoopArguments(NamedTuple):
    """The parameters of a function that computes a series of tiles: down one panel, or across all panels.

    Those from `a` to `operand_count` are as in `MacroKernelArguments`.
    """

    #: The number of tiles.
    tiles: IRValue
    a: IRValue
    row_offsets: IRValue
    segment_offsets: IRValue
    segments: IRValue
    segment_length: IRValue
    k_stride: IRValue
    b: IRValue
    hazards: IRValue
    c: IRValue
    c_stride: IRValue
    accumulate: IRValue
    operands: IRValue
    operand_count: IRValue
    #: The first tile's position in the block of C. The column is in bytes.
    row: IRValue
    column: IRValue
    #: What is added to `row`, `column` and `b` from one tile to the next.
    row_advance: IRValue
    column_advance: IRValue
    b_advance: IRValue
    #: Where to prefetch the data that is needed after this call, and the bytes by which that address advances for
    #: each tile, and for each iteration of the unrolled loop over K.
    prefetch_start: IRValue
    prefetch_per_tile: IRValue
    prefetch_per_iteration: IRValue

    def a_rows(self, offset: IRValue | int, top: IRValue, rows: int) -> list[IRValue]:
        """Each row's address in A, `offset` bytes along K. If LLVM saw through them, it would spill several forms."""
        code, start, table = top.code, self.a + offset, self.row_offsets + top * WORD
        return [code.opaque(start + code.load(table + row * WORD)) for row in range(rows)]


_POINTERS = {"a", "row_offsets", "segment_offsets", "b", "c", "next_b", "prefetch_start", "operands"}


def parameter_types(fields: Sequence[str]) -> list[Type]:
    return [POINTER if name in _POINTERS else I64 for name in fields]


def widest_panel(target: Target) -> int:
    """The widest panel in vectors: six rows of accumulators, a row of B and a broadcast of A still fit in registers."""
    return target.vector_registers // 8


def tile_height(target: Target, vectors: int, weight_format: WeightFormat) -> int:
    """MR, the rows of a tile. It is at most 8, since each row's address takes a general register, and x86 has few."""
    return min((target.vector_registers - _microkernel(weight_format, target).temporaries) // vectors - 1, 8)


def _microkernel(weight_format: WeightFormat, target: Target) -> MicroKernel:
    microkernel = weight_format.microkernel(target)
    assert microkernel, "lowering chose a format that the target's capabilities exclude"
    return microkernel


@dataclass(frozen=True)
class TileConfig:
    """The compile-time parameters of a GEMM's tiles."""

    #: The width of a tile, and of a panel, in vectors.
    vectors: int
    #: A's stride along K in bytes, or None if it is a run-time argument.
    k_stride: int | None
    weight_format: WeightFormat
    #: The length of a segment if it is short enough to be unrolled completely, which saves the loop's overhead; else 0.
    unrolled_length: int = 0

    #: The time that one step takes for a vector of C, in multiply-adds.
    step_cost: ClassVar[int] = 1

    @property
    def a_bytes(self) -> int:
        """The bytes of A for each row in one step along K; likewise of B for each column."""
        return self.weight_format.a_bytes

    @property
    def b_bytes(self) -> int:
        return self.weight_format.b_bytes

    def width(self, target: Target) -> int:
        return self.vectors * target.lanes

    def height(self, target: Target) -> int:
        return tile_height(target, self.vectors, self.weight_format)

    def prefetches(self, target: Target) -> int:
        """The most cache lines of the next panel that one iteration of the unrolled loop over K need prefetch."""
        return 1 if self.unrolled_length else -(-UNROLL * self.width(target) * self.b_bytes // CACHE_LINE)

    def write_tile_loop(
        self, module: Module, name: str, rows: int, prefetches: int, *, is_full: bool = False
    ) -> IRValue:
        """Writes a function that computes a series of tiles of `rows` rows each, and returns its address.

        Each iteration of the unrolled loop over K prefetches `prefetches` cache lines. Only tiles of the full height
        (`is_full`) also prefetch the epilogue's operands.
        """
        code, parameters = module.function(name, parameter_types(TileLoopArguments._fields), internal=True)
        arguments, target = TileLoopArguments(*parameters), module.target
        vector = self.weight_format.accumulator.times(target.lanes)
        sets = self.accumulator_sets(target, rows)

        for tile in code.loop(0, arguments.tiles):
            top = arguments.row + tile * arguments.row_advance
            column = arguments.column + tile * arguments.column_advance
            if is_full:
                self._prefetch_operands(arguments, top, column, rows)
            sums = [[code.variable(code.constant(0, vector)) for _ in range(rows * self.vectors)] for _ in range(sets)]
            b = code.variable(arguments.b + tile * arguments.b_advance)
            prefetch_at = code.variable(arguments.prefetch_start + tile * arguments.prefetch_per_tile)
            self.accumulate(arguments, top, sums, b, prefetch_at, prefetches)

            first_row = arguments.c + (top * arguments.c_stride + column)
            addresses = [
                first_row + (row * arguments.c_stride + part * target.vector_bytes)
                for row in range(rows)
                for part in range(self.vectors)
            ]
            for other in sums[1:]:
                for total, part in zip(sums[0], other, strict=True):
                    total.value += part.value
            with code.when(arguments.accumulate.differs(0)):
                for total, address in zip(sums[0], addresses, strict=True):
                    total.value += code.load(address, vector)
            for total, address in zip(sums[0], addresses, strict=True):
                code.store(address, total.value)
        return code.address

    def accumulator_sets(self, target: Target, rows: int) -> int:
        """A tile of few rows has too few accumulators to hide the FMA latency. It uses several sets of them, on
        alternate steps of K, and adds the sets at the end.
        """
        sets = next(sets for sets in (1, 2, 4) if sets == 4 or sets * rows * self.vectors >= _MIN_ACCUMULATORS)
        return max(sets // 2, 1) if sets * rows * self.vectors + self.vectors + 2 > target.vector_registers else sets

    def accumulate(
        self,
        arguments: TileLoopArguments,
        top: IRValue,
        sums: Sequence[Sequence[Variable]],
        b: Variable,
        prefetch_at: Variable,
        prefetches: int,
    ) -> None:
        """Adds the whole K block to the sets of `sums`, for the rows from `top` on and the panel at `b`."""
        for step, addresses in self._k_loop(arguments, top, len(sums[0]) // self.vectors, prefetch_at, prefetches):
            self._rank_one_update(top.code, sums[step % len(sums)], addresses, b)

    def _k_loop(
        self, arguments: TileLoopArguments, top: IRValue, rows: int, prefetch_at: Variable, prefetches: int
    ) -> Iterator[tuple[int, list[IRValue]]]:
        """Writes the loops over K. Yields each step's unroll index, and each row's address in A at that step."""
        code = top.code
        if self.unrolled_length:
            a_rows = arguments.a_rows(0, top, rows)
            for segment in code.loop(0, arguments.segments):
                start = code.load(arguments.segment_offsets + segment * WORD)
                for step in range(self.unrolled_length):
                    yield step, [a + start + step * self.weight_format.a_bytes for a in a_rows]
            return
        for segment in code.loop(0, arguments.segments):
            a_rows = arguments.a_rows(code.load(arguments.segment_offsets + segment * WORD), top, rows)
            unrolled, k_offset = arguments.segment_length & -UNROLL, code.variable(0)
            for first, stop, count in ((0, unrolled, UNROLL), (unrolled, arguments.segment_length, 1)):
                for k in code.loop(first, stop, count):
                    for step in range(count):
                        offset = (k + step) * self.k_stride if self.k_stride else k_offset.value
                        yield step, [a + offset for a in a_rows]
                        # Hide the offset from LLVM, which would precompute every address and spill them all.
                        if not self.k_stride:
                            k_offset.value = code.opaque(offset + arguments.k_stride)
                    if count == UNROLL:
                        for line in range(prefetches):
                            code.prefetch(prefetch_at.value + line * CACHE_LINE, level=2)
                        prefetch_at.value += arguments.prefetch_per_iteration

    def _prefetch_operands(self, arguments: TileLoopArguments, top: IRValue, column: IRValue, rows: int) -> None:
        """Prefetches this tile's part of each epilogue operand, so that it arrives while the tile is computed.

        The lines are asked for as if to write them. Otherwise a store would wait again, for other cores to drop theirs.
        """
        code = top.code
        for entry in code.loop(0, arguments.operand_count * (2 * WORD), 2 * WORD):
            stride = code.load(arguments.operands + (entry + WORD))
            start = code.load(arguments.operands + entry, POINTER) + (top * stride + column)
            for row in range(rows):
                for offset in range(0, self.vectors * code.target.vector_bytes, CACHE_LINE):
                    code.prefetch(start + (stride * row + offset), level=2, to_write=True)

    def _rank_one_update(self, code: Code, sums: Sequence[Variable], a_rows: Sequence[IRValue], b: Variable) -> None:
        """One step along K: adds the outer product of a column of A and a row of the panel, and advances `b`."""
        weight_format, lanes = self.weight_format, code.target.lanes
        size, multiply_add = lanes * weight_format.b_bytes, _microkernel(weight_format, code.target).multiply_add
        panel_row = [
            code.load(b.value + column * size, weight_format.b_group.times(lanes)) for column in range(self.vectors)
        ]
        if weight_format.widen:
            panel_row = [weight_format.widen(each) for each in panel_row]
        if self.vectors * size >= 2 * CACHE_LINE:  # The hardware prefetcher does not keep up with rows this wide.
            for offset in range(0, self.vectors * size, CACHE_LINE):
                code.prefetch(b.value + (_ROWS_AHEAD * self.vectors * size + offset), level=1)
        b.value += self.vectors * size
        totals = iter(sums)
        for a in a_rows:
            element = code.load(a, weight_format.a_group).splat(lanes)
            for column in panel_row:
                total = next(totals)
                total.value = multiply_add(total.value, element, column)
