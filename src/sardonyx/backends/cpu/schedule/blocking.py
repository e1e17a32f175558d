"""Cutting work into tasks that fit the caches and keep every thread busy. No code depends on these choices."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

#: Cycles of work that are worth handing to another thread, which must first fetch the data from this one's cache.
_LEAST_TASK = 20_000
_OPERATIONS_PER_CYCLE = 2
#: More tasks than threads even out what a slow or late thread would cost.
_TASKS_PER_THREAD = 8


class Machine(NamedTuple):
    threads: int
    lanes: int
    cache_bytes: int


class LoopBlocks(NamedTuple):
    tasks: int
    rows: int
    columns: int


class PackBlocks(NamedTuple):
    tasks: int
    panels: int
    depth: int


@lru_cache(maxsize=1024)
def loop_blocks(
    machine: Machine, rows: int, columns: int, cost: int, granule: int, widest: int, together: int = 1
) -> LoopBlocks:
    """`cost` is in operations for each element.

    Columns are cut at multiples of `granule`, or not at all if that is 0; rows at multiples of `together`.
    """
    if rows <= 0 or columns <= 0:
        return LoopBlocks(0, 1, 1)
    tasks = task_count(machine, rows * ceil(columns, machine.lanes) * cost // _OPERATIONS_PER_CYCLE)
    column_block = columns
    if granule:
        column_block = round_up(ceil(columns, ceil(tasks, ceil(rows, together))), granule)
        column_block = min(column_block, widest or column_block)
    row_block = round_up(ceil(rows, ceil(tasks, ceil(columns, column_block))), together)
    return LoopBlocks(ceil(rows, row_block) * ceil(columns, column_block), row_block, column_block)


@lru_cache(maxsize=1024)
def pack_blocks(machine: Machine, batches: int, panels: int, depth: int, width: int, along_rows: bool) -> PackBlocks:
    """Blocks are long in the direction in which the source is contiguous."""
    if task_count(machine, batches * panels * depth * width // machine.lanes * 4) == 1 and batches == 1:
        return PackBlocks(1, panels, depth)
    depth_block = min(depth, 32 if along_rows else 2048)
    panel_block = min(panels, max(16384 // (depth_block * width), 1))
    depth_block = min(depth, max(round_up(16384 // (panel_block * width), 32), depth_block))
    return PackBlocks(batches * ceil(panels, panel_block) * ceil(depth, depth_block), panel_block, depth_block)


def task_count(machine: Machine, cycles: int) -> int:
    tasks = min(cycles // _LEAST_TASK, machine.threads * _TASKS_PER_THREAD)
    if machine.threads == 1 or tasks < 2:
        return 1
    return tasks if tasks < machine.threads else tasks - tasks % machine.threads


def ceil(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def round_up(number: int, multiple: int) -> int:
    return ceil(number, multiple) * multiple
