"""Schedules a top-k: each task takes some rows, and each thread has a heap."""

from __future__ import annotations

from sardonyx.backends.cpu.codegen.arguments import axes_buffer
from sardonyx.backends.cpu.codegen.builder import CACHE_LINE
from sardonyx.backends.cpu.codegen.top_k import ENTRY_BYTES, TopKArguments, TopKTask
from sardonyx.backends.cpu.schedule.blocking import loop_blocks
from sardonyx.backends.cpu.schedule.calls import KernelCall, address, in_bytes, scratch_memory
from sardonyx.backends.cpu.schedule.context import Context
from sardonyx.compiler.loop_ir.steps import TopKStep
from sardonyx.ir import dims

#: Costs in vector operations: of scanning one vector of a row, and of the heap's work for each of the k results.
_SCAN_COST, _HEAP_COST = 8, 400


def top_k_call(step: TopKStep, context: Context) -> KernelCall:
    machine = context.machine
    source, count = step.source, step.indices.shape[-1]
    rows, length = dims.product(source.shape[:-1]), source.shape[-1]
    cost = dims.ceil_divide(length, machine.lanes) * _SCAN_COST + count * _HEAP_COST
    blocks = context.blocks(loop_blocks, rows, 1, cost, 0, 0)
    scratch, heap_bytes = scratch_memory(), (count + 1) * ENTRY_BYTES + 2 * CACHE_LINE
    arguments = TopKArguments(
        source=address(source),
        row_axes=axes_buffer(in_bytes(source, source.axes[:-1])),
        length=length,
        indices=address(step.indices),
        count=count,
        rows=rows,
        row_block=blocks.rows,
        scratch=address(scratch),
        scratch_bytes=heap_bytes,
    )
    return KernelCall(
        TopKTask(source.dtype, step.largest),
        blocks.tasks,
        arguments,
        step.reads(),
        step.writes(),
        kind="top-k",
        sizes=(rows, length, count),
        nodes=step.nodes,
        operations=rows * (length + count * _HEAP_COST),
        scratch={scratch.buffer: heap_bytes * machine.threads},
    )
