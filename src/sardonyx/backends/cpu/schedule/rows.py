"""Schedules a routine whose work is a number of independent rows. Its kernel is written with a `RowTask`."""

from __future__ import annotations

from typing import Any

from sardonyx.backends.cpu.codegen.builder import CACHE_LINE, Kernel
from sardonyx.backends.cpu.codegen.rows import RowTaskArguments
from sardonyx.backends.cpu.schedule.blocking import loop_blocks
from sardonyx.backends.cpu.schedule.calls import KernelCall, address, scratch_memory
from sardonyx.backends.cpu.schedule.context import Context
from sardonyx.compiler.loop_ir.steps import RoutineStep
from sardonyx.ir import dims
from sardonyx.ir.dims import Dim, Shape


def call_by_rows(
    kernel: Kernel,
    arguments: tuple[Any, ...],
    step: RoutineStep,
    context: Context,
    *,
    rows: Dim,
    cost: Dim,
    sizes: Shape,
    operations: Dim,
    scratch_bytes: Dim = 0,
) -> KernelCall:
    """`cost` is that of one row, in vector operations, and `scratch_bytes` is what each thread needs."""
    blocks = context.blocks(loop_blocks, rows, 1, cost, 0, 0)
    # The extra lines keep a thread's prefetcher out of the next thread's memory.
    scratch, share = scratch_memory(), (dims.ceil_divide(scratch_bytes, CACHE_LINE) + 2) * CACHE_LINE
    return KernelCall(
        kernel,
        blocks.tasks,
        RowTaskArguments(arguments, rows, blocks.rows, address(scratch), share),
        step.reads(),
        step.writes(),
        kind=step.routine.name,
        sizes=sizes,
        nodes=step.nodes,
        operations=operations,
        scratch={scratch.buffer: share * context.machine.threads},
    )
