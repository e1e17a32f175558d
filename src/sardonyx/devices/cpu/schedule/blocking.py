"""Cutting work into tasks that fit the caches and keep every thread busy. No code depends on these choices."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

from sardonyx.devices.cpu.codegen.tasks import MOST_ROWS, MOST_RUNS, TABLE_BYTES

#: Cycles of work that are worth handing to another thread, which must first fetch the data from this one's cache.
_LEAST_TASK = 20_000
_OPERATIONS_PER_CYCLE = 2
#: More tasks than threads even out what a slow or late thread would cost.
_TASKS_PER_THREAD = 8
#: The depth of a block. Shallower ones load and store the result more often; deeper ones gain nothing.
_DEEPEST = 512
#: A product with fewer rows takes no less time, since it waits for the right side.
_FEWEST_ROWS = 3


class Machine(NamedTuple):
    threads: int
    lanes: int
    cache_bytes: int


class LoopBlocks(NamedTuple):
    tasks: int
    rows: int
    columns: int


class ProductBlocks(NamedTuple):
    tasks: int
    rows: int
    columns: int
    rows_first: int
    tile_stride: int
    scratch_per_thread: int
    scratch: int


class DepthBlocks(NamedTuple):
    runs: int
    length: int


class PackBlocks(NamedTuple):
    tasks: int
    panels: int
    depth: int


@lru_cache(maxsize=1024)
def loop_blocks(machine: Machine, rows: int, columns: int, cost: int, granule: int, widest: int) -> LoopBlocks:
    """`cost` is in operations for each element. Columns are cut at multiples of `granule`, or not at all if 0."""
    if rows <= 0 or columns <= 0:
        return LoopBlocks(0, 1, 1)
    tasks = _task_count(machine, rows * _ceil(columns, machine.lanes) * cost // _OPERATIONS_PER_CYCLE)
    column_block = columns
    if granule:
        column_block = _round_up(_ceil(columns, _ceil(tasks, rows)), granule)
        column_block = min(column_block, widest or column_block)
    row_block = _ceil(rows, _ceil(tasks, _ceil(columns, column_block)))
    return LoopBlocks(_ceil(rows, row_block) * _ceil(columns, column_block), row_block, column_block)


@lru_cache(maxsize=1024)
def product_blocks(
    machine: Machine, batches: int, rows: int, columns: int, depth: int, height: int, width: int, row_length: int
) -> ProductBlocks:
    """`height` and `width` are a tile's. A `row_length` says that a task needs whole rows, and room for so many."""
    if min(batches, rows, columns) <= 0:
        return ProductBlocks(0, 1, 1, 0, 0, 0, 0)
    tiles, panels = _ceil(rows, height), _ceil(columns, width)
    wanted = _ceil(
        _task_count(machine, batches * max(rows, _FEWEST_ROWS) * panels * depth * width // machine.lanes // 2), batches
    )
    # A block of the left side stays in the second-level cache while panels pass by; so does the result.
    left_rows = machine.cache_bytes // 2 // (min(depth, _DEEPEST) * 4)
    if row_length:
        left_rows = min(left_rows, max(machine.cache_bytes // 32 // row_length, 4 * height))
    row_blocks = _ceil(tiles, max(min(left_rows, MOST_ROWS // 2) // height, 1))
    if row_length:
        row_blocks, column_blocks = max(row_blocks, wanted), 1
    else:
        most_panels = max(machine.cache_bytes // 8 // (_ceil(tiles, row_blocks) * height * width * 4), 1)
        column_blocks = min(max(_ceil(panels, most_panels), _ceil(wanted, row_blocks)), panels)
        row_blocks = max(row_blocks, _ceil(wanted, column_blocks))

    def finish_time(counts: tuple[int, int]) -> int:
        block = _ceil(tiles, counts[0]), _ceil(panels, counts[1])
        tasks = batches * _ceil(tiles, block[0]) * _ceil(panels, block[1])
        return _ceil(tasks, machine.threads) * block[0] * block[1]

    if wanted > 1:  # A few more blocks may share out more evenly.
        more_columns = range(1 if row_length else 4)
        options = [
            (row_blocks + a, column_blocks + b) for a in range(1 if column_blocks > 2 else 3) for b in more_columns
        ]
        row_blocks, column_blocks = min(options, key=finish_time)
    row_block, column_block = _ceil(tiles, row_blocks) * height, _ceil(panels, column_blocks) * width
    # An odd number of cache lines, so that the rows of a tile do not compete for the same sets.
    tile_stride = (_ceil(max(column_block, row_length), 16) | 1) * 64
    scratch = _round_up(TABLE_BYTES + row_block * tile_stride * (2 if row_length else 1), 128)
    tasks = batches * _ceil(rows, row_block) * _ceil(columns, column_block)
    return ProductBlocks(
        tasks, row_block, column_block, columns > rows, tile_stride, scratch, scratch * machine.threads
    )


@lru_cache(maxsize=1024)
def depth_blocks(runs: int, length: int) -> DepthBlocks:
    if length > _DEEPEST:
        return DepthBlocks(1, _round_up(_ceil(length, _ceil(length, _DEEPEST)), 16))
    most_runs = min(_DEEPEST // length, MOST_RUNS)
    return DepthBlocks(_ceil(runs, _ceil(runs, most_runs)), length)


@lru_cache(maxsize=1024)
def pack_blocks(machine: Machine, batches: int, panels: int, depth: int, width: int, along_rows: bool) -> PackBlocks:
    """Blocks are long in the direction in which the source is contiguous."""
    if _task_count(machine, batches * panels * depth * width // machine.lanes * 4) == 1 and batches == 1:
        return PackBlocks(1, panels, depth)
    depth_block = min(depth, 32 if along_rows else 2048)
    panel_block = min(panels, max(16384 // (depth_block * width), 1))
    depth_block = min(depth, max(_round_up(16384 // (panel_block * width), 32), depth_block))
    return PackBlocks(batches * _ceil(panels, panel_block) * _ceil(depth, depth_block), panel_block, depth_block)


def _task_count(machine: Machine, cycles: int) -> int:
    tasks = min(cycles // _LEAST_TASK, machine.threads * _TASKS_PER_THREAD)
    if machine.threads == 1 or tasks < 2:
        return 1
    return tasks if tasks < machine.threads else tasks - tasks % machine.threads


def _ceil(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def _round_up(number: int, multiple: int) -> int:
    return _ceil(number, multiple) * multiple
