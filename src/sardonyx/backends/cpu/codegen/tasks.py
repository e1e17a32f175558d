"""The functions that threads call for loops and for packing: each turns a task's number into a block."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from sardonyx.backends.cpu.codegen.arguments import TASK, ArgumentBuffer
from sardonyx.backends.cpu.codegen.builder import POINTER, VOID, IRValue, Module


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
        code, (record, frame, task, *_) = module.function(name, TASK)
        arguments = ArgumentBuffer(record, frame, LoopTaskArguments._fields)
        rest, *columns = split_block(task, arguments["columns"], arguments["column_block"])
        _, *rows = split_block(rest, arguments["rows"], arguments["row_block"])
        no_tile = IRValue(code, POINTER, "null")
        own = arguments.nested("arguments").start
        code.call(arguments.function("kernel"), VOID, own, frame, *rows, *columns, no_tile, no_tile, 0)


class PackTaskArguments(NamedTuple):
    kernel: Any
    arguments: Any
    packed: Any
    panels: Any
    depth: Any
    row_bytes: Any
    panel_block: Any
    depth_block: Any


@dataclass(frozen=True)
class PackTask:
    """Packs a share of a whole side, ahead of the product."""

    def write(self, module: Module, name: str) -> None:
        code, (record, frame, task, *_) = module.function(name, TASK)
        arguments = ArgumentBuffer(record, frame, PackTaskArguments._fields)
        panels, depth, row_bytes = arguments["panels"], arguments["depth"], arguments["row_bytes"]
        rest, first_panel, end_panel = split_block(task, panels, arguments["panel_block"])
        batch, first, end = split_block(rest, depth, arguments["depth_block"])
        packed = arguments.address("packed") + ((batch * panels + first_panel) * depth + first) * row_bytes
        own, block = arguments.nested("arguments").start, (batch, first_panel, end_panel, first, end)
        code.call(arguments.function("kernel"), VOID, own, frame, *block, packed, depth * row_bytes)


def split_block(number: IRValue, size: IRValue, block: IRValue) -> tuple[IRValue, IRValue, IRValue]:
    """Splits off the lowest digit of `number`, in the base of the block count: the rest, and that block's range."""
    blocks = (size - 1) // block + 1
    start = number % blocks * block
    return number // blocks, start, number.code.minimum(start + block, size)
