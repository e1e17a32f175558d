"""Cutting work into tasks that fit the caches and keep every thread busy. No machine code depends on these choices.

The functions here and in `gemm_blocking` have no branches on sizes, so that they can become part of a size program.
"""

from __future__ import annotations

from typing import NamedTuple

from sardonyx.backends.cpu.options import ScheduleTuning
from sardonyx.runtime.sizes import Integer, ceil, maximum, minimum, round_up, select

_OPERATIONS_PER_CYCLE = 2
#: Elements that one task packs.
_PACK_BLOCK = 16384


class Machine(NamedTuple):
    threads: int
    lanes: int
    cache_bytes: int
    tuning: ScheduleTuning


class LoopBlocks(NamedTuple):
    tasks: Integer
    rows: Integer
    columns: Integer


class PackBlocks(NamedTuple):
    tasks: Integer
    panels: Integer
    depth: Integer


def loop_blocks(
    machine: Machine, rows: Integer, columns: Integer, cost: Integer, granule: int, widest: int, together: int = 1
) -> LoopBlocks:
    """`cost` is in operations for each element.

    Columns are cut at multiples of `granule`, or not at all if that is 0; rows at multiples of `together`.
    """
    has_work = minimum(rows, columns) > 0
    rows, columns = maximum(rows, 1), maximum(columns, 1)
    cycles = rows * ceil(columns, machine.lanes) * cost // _OPERATIONS_PER_CYCLE
    tasks = maximum(task_count(machine, cycles), cycles // machine.tuning.max_task_cycles)
    column_block = columns
    if granule:
        column_block = round_up(ceil(columns, ceil(tasks, ceil(rows, together))), granule)
        column_block = minimum(column_block, widest) if widest else column_block
    row_block = round_up(ceil(rows, ceil(tasks, ceil(columns, column_block))), together)
    return LoopBlocks(has_work * ceil(rows, row_block) * ceil(columns, column_block), row_block, column_block)


def pack_blocks(
    machine: Machine, batches: Integer, panels: Integer, depth: Integer, width: int, along_rows: bool
) -> PackBlocks:
    """Blocks are long in the direction in which the source is contiguous."""
    is_shared = maximum(task_count(machine, batches * panels * depth * width // machine.lanes * 4), batches) > 1
    depth_block = minimum(depth, 32 if along_rows else 2048)
    panel_block = minimum(panels, maximum(_PACK_BLOCK // (depth_block * width), 1))
    depth_block = minimum(depth, maximum(round_up(_PACK_BLOCK // (panel_block * width), 32), depth_block))
    panel_block, depth_block = select(is_shared, panel_block, panels), select(is_shared, depth_block, depth)
    return PackBlocks(batches * ceil(panels, panel_block) * ceil(depth, depth_block), panel_block, depth_block)


def task_count(machine: Machine, cycles: Integer) -> Integer:
    """A multiple of the threads, unless the work is too little for all of them."""
    threads, tuning = machine.threads, machine.tuning
    if threads == 1:
        return 1
    tasks = minimum(cycles // tuning.min_task_cycles, threads * tuning.tasks_per_thread)
    return select(tasks < threads, maximum(tasks, 1), tasks // threads * threads)
