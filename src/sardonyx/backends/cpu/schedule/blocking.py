"""Splits work into tasks that fit the caches and keep every thread busy. No machine code depends on these choices.

The functions here and in `gemm_blocking` never branch on a size, so that they can be traced into a size program.
"""

from __future__ import annotations

from typing import NamedTuple

from sardonyx.backends.cpu.codegen.builder import CACHE_LINE
from sardonyx.backends.cpu.options import ScheduleTuning
from sardonyx.runtime.sizes import Integer, ceil, maximum, minimum, round_up, select

_OPERATIONS_PER_CYCLE = 2
#: What a vector's way from another core's cache and back costs a loop, in operations. A copy does little else.
_MEMORY_COST = 28
#: Elements that one task packs.
_PACK_BLOCK = 16384
#: Hardware prefetchers stop at the end of a page.
_PAGE = 4096


class Machine(NamedTuple):
    threads: int
    lanes: int
    cache_bytes: int
    tuning: ScheduleTuning


class LoopBlocks(NamedTuple):
    """The number of tasks, and the rows and columns of each."""

    tasks: Integer
    rows: Integer
    columns: Integer


class PackBlocks(NamedTuple):
    """The number of tasks, and the panels and steps of K that each packs."""

    tasks: Integer
    panels: Integer
    k: Integer


def loop_blocks(
    machine: Machine,
    rows: Integer,
    columns: Integer,
    cost: Integer,
    granule: int,
    max_columns: int,
    rows_at_once: int = 1,
) -> LoopBlocks:
    """Splits a loop, whose `cost` is the vector operations for each vector of a row.

    A task's columns are a multiple of `granule`, and are not split if that is 0. They are at most `max_columns`, unless
    that is 0. Its rows are a multiple of `rows_at_once`.
    """
    has_work = minimum(rows, columns) > 0
    rows, columns = maximum(rows, 1), maximum(columns, 1)
    cycles = rows * ceil(columns, machine.lanes) * (cost + _MEMORY_COST) // _OPERATIONS_PER_CYCLE
    tasks = maximum(task_count(machine, cycles), cycles // machine.tuning.max_task_cycles)
    column_block = columns
    if granule:
        column_block = round_up(ceil(columns, ceil(tasks, ceil(rows, rows_at_once))), granule)
        column_block = minimum(column_block, max_columns) if max_columns else column_block
    row_block = round_up(ceil(rows, ceil(tasks, ceil(columns, column_block))), rows_at_once)
    return LoopBlocks(has_work * ceil(rows, row_block) * ceil(columns, column_block), row_block, column_block)


def pack_blocks(
    machine: Machine, batches: Integer, panels: Integer, k: Integer, width: int, along_rows: bool
) -> PackBlocks:
    """Blocks are long in the direction in which the source is contiguous."""
    is_split = maximum(task_count(machine, batches * panels * k * width // machine.lanes * 4), batches) > 1
    k_block = minimum(k, 32 if along_rows else 2048)
    panel_block = minimum(panels, maximum(_PACK_BLOCK // (k_block * width), 1))
    k_block = minimum(k, maximum(round_up(_PACK_BLOCK // (panel_block * width), 32), k_block))
    panel_block, k_block = select(is_split, panel_block, panels), select(is_split, k_block, k)
    return PackBlocks(batches * ceil(panels, panel_block) * ceil(k, k_block), panel_block, k_block)


def thread_share(size: Integer) -> Integer:
    """The scratch memory to give each thread that needs `size` bytes. No core may prefetch another's, which follows."""
    return round_up(size, 2 * CACHE_LINE) + _PAGE


def task_count(machine: Machine, cycles: Integer) -> Integer:
    """How many tasks to use: a multiple of the thread count, unless there is too little work for all threads."""
    threads, tuning = machine.threads, machine.tuning
    if threads == 1:
        return 1
    # Cycles are counted by vectors. One of 512 bits takes twice as long to move, and on some cores also to compute.
    tasks = minimum(cycles * max(machine.lanes // 8, 1) // tuning.min_task_cycles, threads * tuning.tasks_per_thread)
    return select(tasks < threads, maximum(tasks, 1), tasks // threads * threads)
