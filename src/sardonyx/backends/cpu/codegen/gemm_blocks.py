"""Multiplying a block of rows with a block of panels, one line of tiles after another."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from sardonyx.backends.cpu.codegen.arguments import WORD
from sardonyx.backends.cpu.codegen.builder import CACHE_LINE, VOID, IRValue, Module
from sardonyx.backends.cpu.codegen.gemm_tiles import UNROLL, Line, Tiles, parameter_types, tile_height

_JUST_AHEAD = 8 * CACHE_LINE


class Block(NamedTuple):
    """The parameters of `MultiplyKernel`. Strides are in bytes."""

    left: IRValue
    row_offsets: IRValue
    rows: IRValue
    run_offsets: IRValue
    runs: IRValue
    length: IRValue
    step: IRValue
    right: IRValue
    panels: IRValue
    panel_stride: IRValue
    result: IRValue
    result_stride: IRValue
    accumulate: IRValue
    #: Pairs of an address and a row stride: what the epilogue will touch for this block.
    streams: IRValue
    stream_count: IRValue
    #: 0 if each panel is to meet all rows in turn. Otherwise each row of tiles meets all panels, and meanwhile they
    #: fetch the next one: each panel starts so many bytes further than the one before, and moves at this pace.
    fetch_stride: IRValue
    fetch_pace: IRValue
    #: The rows in the table, which may go on beyond the block.
    listed_rows: IRValue
    #: The panel that comes after the last.
    next_right: IRValue
    #: A recurrence's turn, or -1. Every other turn takes the panels backwards, to begin with those still cached.
    turn: IRValue


@dataclass(frozen=True)
class MultiplyKernel:
    tiles: Tiles

    def write(self, module: Module, name: str) -> None:
        height = tile_height(module.target, self.tiles.vectors, self.tiles.weight_format)
        c_row_bytes = self.tiles.vectors * module.target.vector_bytes
        row_bytes = self.tiles.vectors * module.target.lanes * self.tiles.weight_format.b_bytes
        most = 1 if self.tiles.short_runs else -(-UNROLL * row_bytes // CACHE_LINE)
        full = {
            fetches: self.tiles.write_line(module, f"{name}.full.{fetches}", height, fetches, is_full=True)
            for fetches in sorted({1, min(4, most), most})
        }
        short = {rows: self.tiles.write_line(module, f"{name}.{rows}", rows, most) for rows in range(1, height)}
        code, parameters = module.function(name, parameter_types(Block._fields))
        block = Block(*parameters)
        tiles = block.rows // height
        full_rows, zero = tiles * height, code.constant(0)
        shared = {field: getattr(block, field) for field in Line._fields if field in Block._fields}
        line = Line(**dict.fromkeys(Line._fields, zero) | shared)

        def finish(last: Line) -> None:
            for rows, function in short.items():
                with code.when((block.rows - full_rows).equals(rows)):
                    code.call(function, VOID, *last._replace(row=full_rows))

        with code.when(block.fetch_stride.differs(0)):
            across = line._replace(
                tiles=block.panels,
                column_advance=code.constant(c_row_bytes),
                right_advance=block.panel_stride,
                upcoming_advance=block.fetch_stride,
                upcoming_pace=block.fetch_pace,
            )
            # Of a convolution's runs, the last is the one that is new to the cache.
            last_run = block.left + code.load(block.run_offsets + (block.runs - 1) * WORD)
            for row in code.loop(0, full_rows, height):
                next_row = code.load(block.row_offsets + code.minimum(row + height, block.listed_rows - 1) * WORD)
                code.call(full[1], VOID, *across._replace(row=row, upcoming=last_run + next_row))
            finish(across._replace(upcoming=last_run, upcoming_advance=zero, upcoming_pace=zero))
            code.leave()

        # The tiles share the work of fetching the next panel.
        all_tiles = (block.rows + height - 1) // height
        pace = (all_tiles + (UNROLL * row_bytes - 1)) // all_tiles
        # A lone tile is done with a panel too soon for that. It looks just ahead if the panels are likely to be in some
        # cache, and otherwise leaves it to the processor.
        is_lone = all_tiles.equals(1)
        pace = code.select(is_lone & (block.turn < 0), 0, pace)
        full_line, advance = full[most], block.runs * block.length // UNROLL * pace
        for fetches, function in reversed(full.items()):
            full_line = code.select(pace <= fetches * CACHE_LINE, function, full_line)
        backwards = (block.turn > 0) & (block.turn & 1).differs(0)
        onwards = code.select(backwards, -block.panel_stride, block.panel_stride)
        for done in code.loop(0, block.panels):
            panel = code.select(backwards, block.panels - 1 - done, done)
            right = block.right + panel * block.panel_stride
            next_panel = code.select(done + 1 < block.panels, right + onwards, block.next_right)
            down = line._replace(
                tiles=tiles,
                right=right,
                column=panel * c_row_bytes,
                row_advance=code.constant(height),
                upcoming=code.select(is_lone, right + _JUST_AHEAD, next_panel),
                upcoming_advance=advance,
                upcoming_pace=pace,
            )
            with code.when(tiles > 0):
                code.call(full_line, VOID, *down)
            finish(down._replace(tiles=code.constant(1), upcoming=down.upcoming + tiles * advance))
