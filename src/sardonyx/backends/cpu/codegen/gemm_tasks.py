"""The task of a matrix product: a block of rows times a block of columns, with its epilogue.

    for each block of the depth:
        pack that block of the right side, unless it is packed already
        for each strip of rows:
            multiply into a tile in the thread's scratch memory
            after the last block, hand the tile to the epilogue while it is in cache

With few rows, one strip holds them all, and the panels pass by it. With many, strips are a few rows high and pass
by the panels, which then stay in the second-level cache.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from sardonyx.backends.cpu.codegen.arguments import C_BYTES, TASK, WORD, ArgumentBuffer
from sardonyx.backends.cpu.codegen.builder import I64, POINTER, VOID, IRValue, Module
from sardonyx.backends.cpu.codegen.gemm_blocks import Block
from sardonyx.backends.cpu.codegen.tasks import split_block

#: Bounds on a block, and so on the tables at the start of a thread's scratch memory.
MOST_ROWS = MOST_RUNS = 512
MOST_STREAMS = 8
TABLE_BYTES = (MOST_ROWS + MOST_RUNS + 2 * MOST_STREAMS) * WORD


class Stream(NamedTuple):
    """An operand of the epilogue that lies in memory as the tile does: with its columns side by side."""

    start: Any
    rows: Any
    row_stride: Any


class Factors(NamedTuple):
    """One product. Strides are in bytes, and every element is four bytes wide."""

    multiply: Any
    left: Any
    left_batches: Any
    left_rows: Any
    left_runs: Any
    runs: Any
    run_length: Any
    step: Any
    columns: Any
    panel_width: Any
    #: The bytes of a panel for one step along K.
    panel_row_bytes: Any
    #: The depth is taken in blocks: either several whole runs, or a piece of one.
    runs_per_block: Any
    piece_length: Any
    #: The packed right side, unless there is a kernel to `pack` it with.
    right: Any
    right_batches: Any
    pack: Any
    pack_arguments: Any
    #: Where in its scratch memory a task packs, and for how much depth there is room: all, or a block.
    room: Any
    room_depth: Any
    #: 0 if there is nothing to do but store: the sums then go straight to the one stream.
    epilogue: Any
    epilogue_arguments: Any
    streams: Any
    stream_count: Any


class GemmTaskArguments(NamedTuple):
    first: Any
    #: 0, or a product whose left side is what the first one's epilogue makes of whole rows: attention.
    second: Any
    rows: Any
    row_block: Any
    column_block: Any
    strip_rows: Any
    #: See `Block`.
    fetch_stride: Any
    fetch_pace: Any
    #: Whether neighbouring tasks, which one thread takes in turn, share their columns and not their rows.
    rows_first: Any
    #: How many batches take turns at each block.
    interleaved: Any
    #: Whether the result is too large to be in cache when the epilogue comes to it.
    fetches_streams: Any
    scratch: Any
    scratch_bytes: Any
    tile_stride: Any
    #: 0, or a recurrence's counter.
    turn: Any


@dataclass(frozen=True)
class GemmTask:
    def write(self, module: Module, name: str) -> None:
        _Writer(module, name).write()


class _Depth(NamedTuple):
    """A block of the depth: where it starts and ends, and its part of each of its runs."""

    first: IRValue
    end: IRValue
    runs: IRValue
    start: IRValue
    length: IRValue
    is_last: IRValue


class _Writer:
    def __init__(self, module: Module, name: str) -> None:
        self.code, (record, self.frame, self.task, thread, self.previous) = module.function(name, TASK)
        self.arguments = arguments = ArgumentBuffer(record, self.frame, GemmTaskArguments._fields)
        self.scratch = self.row_offsets = arguments.address("scratch") + thread * arguments["scratch_bytes"]
        self.run_offsets = self.row_offsets + MOST_ROWS * WORD
        self.streams = self.run_offsets + MOST_RUNS * WORD
        self.tile, self.stride = self.scratch + TABLE_BYTES, arguments["tile_stride"]
        self.next_left = self.tile + arguments["row_block"] * self.stride
        self.first = arguments.nested("first", Factors._fields)
        self.batch, self.first_row, end_row, self.first_column, self.end_column = self.block_of(self.task)
        self.rows = end_row - self.first_row
        self.turn = self.code.variable(-1)
        with self.code.when(arguments["turn"].differs(0)):
            self.turn.value = self.code.load(arguments.address("turn"))

    def write(self) -> None:
        code, first = self.code, self.first
        has_packed = code.variable(self.previous >= 0)
        with code.when(has_packed.value):
            batch, _, _, first_column, _ = self.block_of(self.previous)
            has_packed.value = batch.equals(self.batch) & first_column.equals(self.first_column)

        first.list_offsets("left_rows", self.first_row, self.rows, self.row_offsets)
        left = first.address("left") + first.offset("left_batches", self.batch)
        for stage in code.loop(0, 1 + self.arguments["second"].differs(0).convert("zext", I64)):
            is_first = stage.equals(0)
            with code.when(~is_first):
                for row in code.loop(0, self.rows):
                    code.store(self.row_offsets + row * WORD, row * self.stride)
            factors = self.arguments.nested(stage, Factors._fields)
            columns = (
                code.select(is_first, self.first_column, 0),
                code.select(is_first, self.end_column, factors["columns"]),
            )
            self.multiply(factors, code.select(is_first, left, self.next_left), *columns, has_packed.value)

    def block_of(self, task: IRValue) -> tuple[IRValue, IRValue, IRValue, IRValue, IRValue]:
        """A task's batch, and the ranges of its rows and columns."""
        code, arguments, columns = self.code, self.arguments, self.first["columns"]
        rows, row_block, column_block = arguments["rows"], arguments["row_block"], arguments["column_block"]
        row_blocks, column_blocks = (rows - 1) // row_block + 1, (columns - 1) // column_block + 1
        together, blocks = arguments["interleaved"], row_blocks * column_blocks
        batch, within = task // together // blocks * together + task % together, task // together % blocks
        rows_first = arguments["rows_first"].differs(0)
        _, first_row, end_row = split_block(code.select(rows_first, within, within // column_blocks), rows, row_block)
        _, first, end = split_block(code.select(rows_first, within // row_blocks, within), columns, column_block)
        return batch, first_row, end_row, first, end

    def multiply(
        self, factors: ArgumentBuffer, left: IRValue, first_column: IRValue, end_column: IRValue, has_packed: IRValue
    ) -> None:
        code, arguments, has_epilogue = self.code, self.arguments, factors["epilogue"].differs(0)
        width, row_bytes, strip_rows = factors["panel_width"], factors["panel_row_bytes"], arguments["strip_rows"]
        first_panel, panels = first_column // width, (end_column - first_column - 1) // width + 1
        for depth in self.depth_blocks(factors):
            right, panel_stride = self.right_side(factors, first_panel, panels, depth, has_packed)
            after_panels = panels * panel_stride - depth.first * row_bytes
            next_right = right + code.select(depth.is_last, after_panels, (depth.end - depth.first) * row_bytes)
            fetches = (depth.is_last | ~has_epilogue) & arguments["fetches_streams"].differs(0)
            stream_count = code.select(fetches, factors["stream_count"], 0)
            for row in code.loop(0, self.rows, strip_rows):
                rows = code.minimum(self.rows - row, strip_rows)
                # Sums that are complete after one block need not wait, so all strips use the same few lines.
                tile = self.tile + code.select(depth.is_last & depth.first.equals(0), 0, row * self.stride)
                number = self.batch * arguments["rows"] + self.first_row + row
                self.locate_streams(factors, code.select(has_epilogue, stream_count, 1), number, first_column)
                block = Block(
                    left=left + depth.start * factors["step"],
                    row_offsets=self.row_offsets + row * WORD,
                    rows=rows,
                    run_offsets=self.run_offsets,
                    runs=depth.runs,
                    length=depth.length,
                    step=factors["step"],
                    right=right,
                    panels=panels,
                    panel_stride=panel_stride,
                    result=code.select(has_epilogue, tile, code.load(self.streams, POINTER)),
                    result_stride=code.select(has_epilogue, self.stride, code.load(self.streams + WORD)),
                    accumulate=depth.first,
                    streams=self.streams,
                    stream_count=stream_count,
                    fetch_stride=arguments["fetch_stride"],
                    fetch_pace=arguments["fetch_pace"],
                    listed_rows=self.rows - row,
                    next_right=next_right,
                    turn=self.turn.value,
                )
                code.call(factors.function("multiply"), VOID, *block)
                with code.when(depth.is_last & has_epilogue):
                    own, tiles = factors.nested("epilogue_arguments").start, (tile, self.next_left, self.stride)
                    ranges = number, number + rows, first_column, end_column
                    code.call(factors.function("epilogue"), VOID, own, self.frame, *ranges, *tiles)

    def depth_blocks(self, factors: ArgumentBuffer) -> Iterator[_Depth]:
        """Each block, with the offsets of its runs in their table."""
        code, runs, length = self.code, factors["runs"], factors["run_length"]
        for first_run in code.loop(0, runs, factors["runs_per_block"]):
            count = code.minimum(runs - first_run, factors["runs_per_block"])
            factors.list_offsets("left_runs", first_run, count, self.run_offsets)
            for start in code.loop(0, length, factors["piece_length"]):
                piece, first = code.minimum(length - start, factors["piece_length"]), first_run * length + start
                end = first + count * piece
                yield _Depth(first, end, count, start, piece, end.equals(runs * length))

    def right_side(
        self, factors: ArgumentBuffer, first_panel: IRValue, panels: IRValue, depth: _Depth, has_packed: IRValue
    ) -> tuple[IRValue, IRValue]:
        """A block of the packed right side, and the bytes from each of its panels to the next."""
        code, row_bytes = self.code, factors["panel_row_bytes"]
        total, packs = factors["runs"] * factors["run_length"], factors["pack"].differs(0)
        keeps_all = factors["room_depth"].equals(total)
        panel_stride = factors["room_depth"] * row_bytes
        right = code.variable(self.scratch + (factors["room"] + code.select(keeps_all, depth.first * row_bytes, 0)))
        with code.when(~packs):
            within = first_panel * panel_stride + depth.first * row_bytes
            right.value = factors.address("right") + (factors.offset("right_batches", self.batch) + within)
        with code.when(packs & ~(has_packed & keeps_all)):
            own, ranges = factors.nested("pack_arguments").start, (first_panel, first_panel + panels, *depth[:2])
            code.call(factors.function("pack"), VOID, own, self.frame, self.batch, *ranges, right.value, panel_stride)
        return right.value, panel_stride

    def locate_streams(self, factors: ArgumentBuffer, count: IRValue, row: IRValue, column: IRValue) -> None:
        code, streams = self.code, factors.nested("streams")
        for index in code.loop(0, count):
            stream, entry = streams.nested(index, Stream._fields), self.streams + index * (2 * WORD)
            code.store(entry, stream.address("start") + (stream.offset("rows", row) + column * C_BYTES))
            code.store(entry + WORD, stream["row_stride"])
