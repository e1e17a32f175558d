"""The call for a selection: each task takes some rows, and each thread has a heap."""

from __future__ import annotations

from sardonyx.backends.cpu.codegen.ir import CACHE_LINE
from sardonyx.backends.cpu.codegen.records import axes_record
from sardonyx.backends.cpu.codegen.selection import ENTRY_BYTES, SelectionArguments, SelectionTask
from sardonyx.backends.cpu.plan.steps import Selection
from sardonyx.backends.cpu.schedule.blocking import Machine, loop_blocks
from sardonyx.backends.cpu.schedule.calls import Call, address, choose, in_bytes, scratch_memory
from sardonyx.ir import dims

#: In vector operations: what each vector of a row costs, and what the heap does for each element that is kept.
_PASSING, _KEEPING = 8, 400


def selection_call(step: Selection, machine: Machine) -> Call:
    source, count = step.source, step.places.shape[-1]
    rows, length = dims.product(source.shape[:-1]), source.shape[-1]
    cost = dims.ceil_divide(length, machine.lanes) * _PASSING + count * _KEEPING
    blocks = choose(loop_blocks, machine, rows, 1, cost, 0, 0)
    scratch, heap_bytes = scratch_memory(), (count + 1) * ENTRY_BYTES + 2 * CACHE_LINE
    arguments = SelectionArguments(
        source=address(source),
        source_rows=axes_record(in_bytes(source, source.axes[:-1])),
        length=length,
        places=address(step.places),
        count=count,
        rows=rows,
        row_block=blocks.rows,
        scratch=address(scratch),
        scratch_bytes=heap_bytes,
    )
    return Call(
        SelectionTask(source.dtype, step.largest),
        blocks.tasks,
        arguments,
        step.reads(),
        step.writes(),
        title="selection",
        sizes=(rows, length, count),
        nodes=step.nodes,
        operations=rows * (length + count * _KEEPING),
        scratch={scratch.buffer: heap_bytes * machine.threads},
    )
