"""A GEMM's macro-kernel: the loops over tiles that multiply an M block of A by panels of B, for one K block."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from sardonyx.backends.cpu.codegen.arguments import C_BYTES, WORD
from sardonyx.backends.cpu.codegen.block_tiles import STREAMS, BlockTileConfig
from sardonyx.backends.cpu.codegen.builder import CACHE_LINE, VOID, IRValue, Module
from sardonyx.backends.cpu.codegen.gemm_tiles import UNROLL, TileConfig, TileLoopArguments, parameter_types

#: The prefetch distance within a panel, for a block that is only one tile high.
_SHORT_PREFETCH_DISTANCE = 8 * CACHE_LINE


class MacroKernelArguments(NamedTuple):
    """The parameters of `MacroKernel`. Offsets and strides are in bytes; `gemm_tiles` explains how A is addressed."""

    #: A: its base address, a table with the offset of each row, and the number of rows.
    a: IRValue
    row_offsets: IRValue
    rows: IRValue
    #: The K block: a table with the offset of each segment, their number and length, and A's stride within one.
    segment_offsets: IRValue
    segments: IRValue
    segment_length: IRValue
    k_stride: IRValue
    #: Packed B: the first panel, the number of panels, and the stride between them.
    b: IRValue
    panels: IRValue
    panel_stride: IRValue
    #: For `saturating_tiles`: added to a row's address over its size, this gives the address of its `Hazard`.
    hazards: IRValue
    #: C and its row stride. If `accumulate` is not 0, the product is added to C, and otherwise overwrites it.
    c: IRValue
    c_stride: IRValue
    accumulate: IRValue
    #: The epilogue's operands to prefetch: a table with an address and a row stride for each, and their number.
    operands: IRValue
    operand_count: IRValue
    #: If the first is 0, the outer loop is over panels. Otherwise it is over rows of tiles, and each of those
    #: prefetches the next rows of A, from an address that advances by these amounts for each panel, and for each
    #: iteration of the unrolled loop over K.
    a_prefetch_per_panel: IRValue
    a_prefetch_per_iteration: IRValue
    #: The length of `row_offsets`. It may exceed `rows`, so that the next M block can be prefetched.
    rows_in_table: IRValue
    #: The panel that is needed after this call, for prefetching.
    next_b: IRValue
    #: The iteration of the enclosing for loop, or -1. Odd iterations visit the panels in reverse, and so begin with
    #: those that are still in cache.
    iteration: IRValue


@dataclass(frozen=True)
class MacroKernel:
    config: TileConfig | BlockTileConfig

    def write(self, module: Module, name: str) -> None:
        height, width = self.config.height(module.target), self.config.width(module.target)
        c_row_bytes, b_row_bytes = width * C_BYTES, width * self.config.b_bytes
        max_prefetches = self.config.prefetches(module.target)
        full = {
            prefetches: self.config.write_tile_loop(
                module, f"{name}.full.{prefetches}", height, prefetches, is_full=True
            )
            for prefetches in sorted({min(1, max_prefetches), min(4, max_prefetches), max_prefetches})
        }
        edge = {
            rows: self.config.write_tile_loop(module, f"{name}.{rows}", rows, max_prefetches)
            for rows in range(1, height)
        }
        code, parameters = module.function(name, parameter_types(MacroKernelArguments._fields))
        block = MacroKernelArguments(*parameters)
        tiles = block.rows // height
        full_rows, zero = tiles * height, code.constant(0)
        shared = {
            field: getattr(block, field) for field in TileLoopArguments._fields if field in MacroKernelArguments._fields
        }
        common = TileLoopArguments(**dict.fromkeys(TileLoopArguments._fields, zero) | shared)

        def edge_tiles(last: TileLoopArguments) -> None:
            """Computes the rows that are left over after the full tiles."""
            for rows, function in edge.items():
                with code.when((block.rows - full_rows).equals(rows)):
                    code.call(function, VOID, *last._replace(row=full_rows))

        # One row is bound by memory, which delivers more to several streams than to one.
        first_panel = zero
        if isinstance(self.config, BlockTileConfig):
            gemv = self.config.write_tile_loop(module, f"{name}.gemv", 1, 0, streams=STREAMS)
            length = code.select(
                block.rows.equals(1) & block.a_prefetch_per_panel.equals(0), block.panels // STREAMS, 0
            )
            advances = {"column_advance": code.constant(c_row_bytes), "b_advance": block.panel_stride}
            code.call(gemv, VOID, *common._replace(tiles=length, **advances))
            first_panel = length * STREAMS

        # Rows outermost: the panels stay in cache, and the next rows of A are prefetched.
        with code.when(block.a_prefetch_per_panel.differs(0)):
            across = common._replace(
                tiles=block.panels,
                column_advance=code.constant(c_row_bytes),
                b_advance=block.panel_stride,
                prefetch_per_tile=block.a_prefetch_per_panel,
                prefetch_per_iteration=block.a_prefetch_per_iteration,
            )
            # In a convolution only the last segment, the window's bottom row, is not yet in cache.
            last_segment = block.a + code.load(block.segment_offsets + (block.segments - 1) * WORD)
            for row in code.loop(0, full_rows, height):
                next_row = code.load(block.row_offsets + code.minimum(row + height, block.rows_in_table - 1) * WORD)
                code.call(full[min(full)], VOID, *across._replace(row=row, prefetch_start=last_segment + next_row))
            edge_tiles(
                across._replace(prefetch_start=last_segment, prefetch_per_tile=zero, prefetch_per_iteration=zero)
            )
            code.ret()

        # Panels outermost: A stays in cache, and each tile prefetches a share of the next panel.
        all_tiles = (block.rows + height - 1) // height
        per_iteration = (all_tiles + (UNROLL * b_row_bytes - 1)) // all_tiles
        # A single tile finishes a panel too quickly for that. In a for loop, where the panels are probably in some
        # cache, it prefetches a short way ahead. Otherwise it leaves that to the hardware prefetcher.
        is_one_tile = all_tiles.equals(1)
        per_iteration = code.select(is_one_tile & (block.iteration < 0), 0, per_iteration)
        full_loop, per_tile = full[max_prefetches], block.segments * block.segment_length // UNROLL * per_iteration
        for prefetches, function in reversed(full.items()):
            full_loop = code.select(per_iteration <= prefetches * CACHE_LINE, function, full_loop)
        backwards = (block.iteration > 0) & (block.iteration & 1).differs(0) & first_panel.equals(0)
        to_next_panel = code.select(backwards, -block.panel_stride, block.panel_stride)
        for done in code.loop(first_panel, block.panels):
            panel = code.select(backwards, block.panels - 1 - done, done)
            b = block.b + panel * block.panel_stride
            next_panel = code.select(done + 1 < block.panels, b + to_next_panel, block.next_b)
            down = common._replace(
                tiles=tiles,
                b=b,
                column=panel * c_row_bytes,
                row_advance=code.constant(height),
                prefetch_start=code.select(is_one_tile, b + _SHORT_PREFETCH_DISTANCE, next_panel),
                prefetch_per_tile=per_tile,
                prefetch_per_iteration=per_iteration,
            )
            with code.when(tiles > 0):
                code.call(full_loop, VOID, *down)
            edge_tiles(down._replace(tiles=code.constant(1), prefetch_start=down.prefetch_start + tiles * per_tile))
