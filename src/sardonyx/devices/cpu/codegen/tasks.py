"""The functions that threads call: each turns a task's number into a block of rows and columns."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from sardonyx.devices.cpu.codegen.ir import POINTER, VOID, Module, Value
from sardonyx.devices.cpu.codegen.products import Factors
from sardonyx.devices.cpu.codegen.records import TASK, WORD, Record

#: Bounds on a block, and so on the tables of offsets at the start of a thread's scratch memory.
MOST_ROWS = MOST_RUNS = 512
TABLE_BYTES = (MOST_ROWS + MOST_RUNS) * WORD


class LoopTaskArguments(NamedTuple):
    kernel: Any
    arguments: Any
    rows: Any
    columns: Any
    row_block: Any
    column_block: Any


@dataclass(frozen=True)
class LoopTask:
    def write(self, module: Module, name: str) -> None:
        code, (record, frame, task, _) = module.function(name, TASK)
        arguments = Record(record, frame, LoopTaskArguments._fields)
        rest, *columns = _block(task, arguments["columns"], arguments["column_block"])
        _, *rows = _block(rest, arguments["rows"], arguments["row_block"])
        no_tile = Value(code, POINTER, "null")
        own = arguments.nested("arguments").start
        code.call(arguments.function("kernel"), VOID, own, frame, *rows, *columns, no_tile, no_tile, 0)


class ProductTaskArguments(NamedTuple):
    first: Any
    #: 0, or a product whose left side is what the first one's epilogue makes of whole rows: attention.
    second: Any
    rows: Any
    row_block: Any
    column_block: Any
    #: Whether neighbouring tasks, which one thread takes in turn, share their columns and not their rows.
    rows_first: Any
    scratch: Any
    scratch_bytes: Any
    tile_stride: Any


@dataclass(frozen=True)
class ProductTask:
    """Multiplies into a tile in the thread's scratch memory, and hands it to the epilogue while it is in cache."""

    def write(self, module: Module, name: str) -> None:
        code, (record, frame, task, thread) = module.function(name, TASK)
        arguments = Record(record, frame, ProductTaskArguments._fields)
        first = arguments.nested("first", Factors._fields)
        rows, row_block, column_block = arguments["rows"], arguments["row_block"], arguments["column_block"]
        row_blocks, column_blocks = (rows - 1) // row_block + 1, (first["columns"] - 1) // column_block + 1
        batch, within = task // (row_blocks * column_blocks), task % (row_blocks * column_blocks)
        rows_first = arguments["rows_first"].differs(0)
        _, first_row, end_row = _block(code.select(rows_first, within, within // column_blocks), rows, row_block)
        _, *columns = _block(code.select(rows_first, within // row_blocks, within), first["columns"], column_block)

        stride, count = arguments["tile_stride"], end_row - first_row
        row_offsets = arguments.address("scratch") + thread * arguments["scratch_bytes"]
        run_offsets, tile = row_offsets + MOST_ROWS * WORD, row_offsets + TABLE_BYTES
        next_left = tile + row_block * stride

        def multiply(factors: Record, left: Value, first_column: Value | int, end_column: Value) -> None:
            width = factors["panel_width"]
            right = factors.address("right") + factors.offset("right_batches", batch)
            right += factors["runs"] * factors["run_length"] * first_column * 4
            panels = (end_column - first_column - 1) // width + 1
            operands = left, row_offsets, count, right, panels
            code.call(factors.function("multiply"), VOID, factors.start, *operands, tile, stride, run_offsets)
            block = batch * rows + first_row, batch * rows + end_row, first_column, end_column
            own = factors.nested("epilogue_arguments").start
            code.call(factors.function("epilogue"), VOID, own, frame, *block, tile, next_left, stride)

        for row in code.loop(0, count):
            code.store(row_offsets + row * WORD, first.offset("left_rows", first_row + row))
        multiply(first, first.address("left") + first.offset("left_batches", batch), *columns)
        with code.when(arguments["second"].differs(0)):
            for row in code.loop(0, count):
                code.store(row_offsets + row * WORD, row * stride)
            second = arguments.nested("second", Factors._fields)
            multiply(second, next_left, 0, second["columns"])


def _block(number: Value, size: Value, block: Value) -> tuple[Value, Value, Value]:
    """Splits off the lowest digit of `number`, in the base of the block count: the rest, and that block's range."""
    blocks = (size - 1) // block + 1
    start = number % blocks * block
    return number // blocks, start, number.code.minimum(start + block, size)
