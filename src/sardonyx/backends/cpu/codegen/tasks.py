"""The task functions of loops and of packing. Each turns a task's number into a block, and calls a kernel on it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from sardonyx.backends.cpu.codegen.arguments import TASK, ArgumentBuffer
from sardonyx.backends.cpu.codegen.builder import POINTER, VOID, IRValue, Module


class LoopTaskArguments(NamedTuple):
    """A `LoopKernel`'s address and `LoopArguments`, the size of the whole loop, and the size of one task's block."""

    kernel: Any
    arguments: Any
    rows: Any
    columns: Any
    row_block: Any
    column_block: Any


@dataclass(frozen=True)
class LoopTask:
    def write(self, module: Module, name: str) -> None:
        code, (buffer, frame, task, *_) = module.function(name, TASK)
        arguments = ArgumentBuffer(buffer, frame, LoopTaskArguments._fields)
        rest, *columns = split_block(task, arguments["columns"], arguments["column_block"])
        _, *rows = split_block(rest, arguments["rows"], arguments["row_block"])
        null = IRValue(code, POINTER, "null")
        kernel_arguments = arguments.nested("arguments").start
        code.call(arguments.pointer("kernel"), VOID, kernel_arguments, frame, *rows, *columns, null, null, 0)


class PackTaskArguments(NamedTuple):
    """A `PackKernel`'s address and `PackArguments`, the destination and its shape, and the size of one task's block."""

    kernel: Any
    arguments: Any
    packed: Any
    panels: Any
    k: Any
    row_bytes: Any
    panel_block: Any
    k_block: Any


@dataclass(frozen=True)
class PackTask:
    """Packs one block of an operand, in a command of its own that runs before the GEMM."""

    def write(self, module: Module, name: str) -> None:
        code, (buffer, frame, task, *_) = module.function(name, TASK)
        arguments = ArgumentBuffer(buffer, frame, PackTaskArguments._fields)
        panels, k, row_bytes = arguments["panels"], arguments["k"], arguments["row_bytes"]
        rest, first_panel, end_panel = split_block(task, panels, arguments["panel_block"])
        batch, first, end = split_block(rest, k, arguments["k_block"])
        packed = arguments.address("packed") + ((batch * panels + first_panel) * k + first) * row_bytes
        kernel_arguments, block = arguments.nested("arguments").start, (batch, first_panel, end_panel, first, end)
        code.call(arguments.pointer("kernel"), VOID, kernel_arguments, frame, *block, packed, k * row_bytes)


def split_block(number: IRValue, size: IRValue, block: IRValue) -> tuple[IRValue, IRValue, IRValue]:
    """Decodes one axis of a task's number, where an axis of `size` is cut into blocks of `block`.

    Returns the number that is left for the outer axes, and the start and end of the task's block on this axis.
    """
    blocks = (size - 1) // block + 1
    start = number % blocks * block
    return number // blocks, start, number.code.minimum(start + block, size)
