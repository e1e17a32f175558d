"""Cutting a matrix product into blocks for the caches and tasks for the threads."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

from sardonyx.backends.cpu.codegen.ir import CACHE_LINE
from sardonyx.backends.cpu.codegen.product_tasks import MOST_ROWS, MOST_RUNS, TABLE_BYTES
from sardonyx.backends.cpu.codegen.tiles import UNROLL
from sardonyx.backends.cpu.schedule.blocking import Machine, ceil, round_up, task_count

#: The depth of a block. Shallower ones load and store the result more often; deeper ones gain nothing.
DEEPEST = 512
#: A product with fewer rows takes no less time, since it waits for the right side.
_FEWEST_ROWS = 3
#: From this many rows, a block of the right side is used often enough to be the one that stays in cache. One that
#: a task has just packed is there already, so half as many do.
_MANY_ROWS = 400
#: With fewer panels, a strip of the left side cannot be fetched in the time that the one before it takes.
_FEWEST_PANELS = 3
#: A strip has this many tiles times depth, so that calls cost little, unless its result would outgrow these bytes.
_STRIP_DEPTH, _STRIP_BYTES = 1024, 16 << 10


class Tiling(NamedTuple):
    machine: Machine
    #: Of a tile.
    height: int
    width: int
    #: Whether each task packs its own block of the right side.
    packs: bool
    #: Whether the batches lie side by side within each row of the left side, as a convolution's groups do.
    has_groups: bool


class ProductBlocks(NamedTuple):
    tasks: int
    rows: int
    columns: int
    strip_rows: int
    fetch_stride: int
    fetch_pace: int
    rows_first: int
    interleaved: int
    fetches_streams: int
    tile_stride: int
    #: Where in a thread's scratch memory the packed right sides lie, and how deep the first is.
    room: int
    room_depth: int
    second_room: int
    scratch_per_thread: int
    scratch: int


class DepthBlocks(NamedTuple):
    runs: int
    length: int


_NOTHING = ProductBlocks(*[0] * len(ProductBlocks._fields))


@lru_cache(maxsize=1024)
def depth_blocks(runs: int, length: int) -> DepthBlocks:
    if length > DEEPEST:
        return DepthBlocks(1, round_up(ceil(length, ceil(length, DEEPEST)), 16))
    most_runs = min(DEEPEST // length, MOST_RUNS)
    return DepthBlocks(ceil(runs, ceil(runs, most_runs)), length)


@lru_cache(maxsize=1024)
def block_product(
    tiling: Tiling, batches: int, rows: int, columns: int, runs: int, length: int, row_stride: int, step: int
) -> ProductBlocks:
    """A block of one side stays in the second-level cache, while the other side passes by.

    The left side has `runs` of `length`, with `step` bytes between their elements and `row_stride` between rows.
    """
    if min(batches, rows, columns) <= 0:
        return _NOTHING
    machine, height, width, packs, has_groups = tiling
    tiles, panels, depth = ceil(rows, height), ceil(columns, width), runs * length
    block_runs, block_length = depth_blocks(runs, length)
    block_depth, wanted = block_runs * block_length, _wanted_tasks(tiling, batches, rows, panels, depth)
    right_stays = rows >= (_MANY_ROWS // 2 if packs else _MANY_ROWS)
    if right_stays:
        row_blocks = ceil(tiles, MOST_ROWS // height)
        most_panels = max(machine.cache_bytes * 3 // 8 // (max(block_depth, 64) * width * 4), 1)
        column_blocks = ceil(panels, most_panels)
        if packs and block_depth < depth:  # Each block of rows would pack all over again.
            column_blocks = max(column_blocks, min(ceil(wanted, row_blocks), panels // _FEWEST_PANELS))
    else:
        row_blocks = ceil(tiles, max(machine.cache_bytes // 2 // (block_depth * 4) // height, 1))
        most_panels = max(machine.cache_bytes // 8 // (ceil(tiles, row_blocks) * height * width * 4), 1)
        if packs:
            most_panels = max(min(most_panels, machine.cache_bytes // 4 // (block_depth * width * 4)), 1)
        column_blocks = min(max(ceil(panels, most_panels), ceil(wanted, row_blocks)), panels)
    row_blocks = max(row_blocks, ceil(wanted, column_blocks))
    # Narrow groups share their cache lines. So all take a few rows, while those are in cache, before any goes on.
    interleaves = has_groups and not packs and batches * depth * columns * 4 <= machine.cache_bytes // 2
    if interleaves:
        row_blocks = max(row_blocks, ceil(rows * row_stride, machine.cache_bytes // 4))
    if wanted > 1:
        more_rows = range(1 if column_blocks > 2 and not right_stays else 3)
        options = [(row_blocks + a, column_blocks + b) for a in more_rows for b in range(1 if right_stays else 4)]
        row_blocks, column_blocks = _most_even(machine, batches, tiles, panels, options)

    row_block, column_block = ceil(tiles, row_blocks) * height, ceil(panels, column_blocks) * width
    stride, strip_rows = _tile_stride(column_block), row_block
    fetch_stride = fetch_pace = 0
    if right_stays:
        fetch_stride, fetch_pace = _left_fetch(
            height, column_block // width, block_runs, block_length, row_stride, step
        )
        strip_tiles = min(ceil(_STRIP_DEPTH, block_depth), _STRIP_BYTES // (height * stride))
        strip_rows = min(max(strip_tiles, 1) * height, row_block)
    room = TABLE_BYTES + (row_block if block_depth < depth else strip_rows) * stride
    room_depth = block_depth if packs else depth
    scratch = round_up(room + packs * column_block * room_depth * 4, 128)
    tasks = batches * ceil(rows, row_block) * ceil(columns, column_block)
    return ProductBlocks(
        tasks=tasks,
        rows=row_block,
        columns=column_block,
        strip_rows=strip_rows,
        fetch_stride=fetch_stride,
        fetch_pace=fetch_pace,
        rows_first=columns > rows or right_stays,
        interleaved=batches if interleaves else 1,
        fetches_streams=_outgrows_cache(machine, batches * rows * columns),
        tile_stride=stride,
        room=room,
        room_depth=room_depth,
        second_room=0,
        scratch_per_thread=scratch,
        scratch=scratch * min(machine.threads, tasks),
    )


@lru_cache(maxsize=1024)
def block_whole_rows(
    tiling: Tiling, batches: int, rows: int, columns: int, depth: int, row_length: int, second_room: int
) -> ProductBlocks:
    """For an epilogue that needs whole rows, in tiles of `row_length`. A second product needs so much room to pack."""
    if min(batches, rows, columns) <= 0:
        return _NOTHING
    machine, height, width, packs, _ = tiling
    tiles, panels = ceil(rows, height), ceil(columns, width)
    wanted = _wanted_tasks(tiling, batches, rows, panels, depth)
    most_rows = min(
        machine.cache_bytes // 2 // (min(depth, DEEPEST) * 4),
        max(machine.cache_bytes // 32 // row_length, 4 * height),
        MOST_ROWS // 2,
    )
    row_blocks = max(ceil(tiles, max(most_rows // height, 1)), wanted)
    if wanted > 1:
        row_blocks, _ = _most_even(machine, batches, tiles, panels, [(row_blocks + more, 1) for more in range(3)])

    row_block, stride = ceil(tiles, row_blocks) * height, _tile_stride(row_length)
    room = TABLE_BYTES + 2 * row_block * stride
    after_first = room + packs * panels * width * depth * 4
    scratch = round_up(after_first + second_room, 128)
    tasks = batches * ceil(rows, row_block)
    return ProductBlocks(
        tasks=tasks,
        rows=row_block,
        columns=panels * width,
        strip_rows=row_block,
        fetch_stride=0,
        fetch_pace=0,
        rows_first=False,
        interleaved=1,
        fetches_streams=_outgrows_cache(machine, batches * rows * columns),
        tile_stride=stride,
        room=room,
        room_depth=depth,
        second_room=after_first,
        scratch_per_thread=scratch,
        scratch=scratch * min(machine.threads, tasks),
    )


def _wanted_tasks(tiling: Tiling, batches: int, rows: int, panels: int, depth: int) -> int:
    """For each batch."""
    vectors = max(rows, _FEWEST_ROWS) * panels * depth * tiling.width // tiling.machine.lanes
    return ceil(task_count(tiling.machine, batches * vectors // 2), batches)


def _left_fetch(height: int, panels: int, runs: int, length: int, row_stride: int, step: int) -> tuple[int, int]:
    """How the panels share the fetching of the next rows: the bytes between their shares, and in each turn."""
    if panels < _FEWEST_PANELS:
        return 0, 0
    if row_stride > length * step:
        return row_stride, UNROLL * 4
    share = ceil(max(height * row_stride, length * step), panels)
    return share, min(ceil(share * UNROLL, runs * length), CACHE_LINE)


def _most_even(
    machine: Machine, batches: int, tiles: int, panels: int, options: list[tuple[int, int]]
) -> tuple[int, int]:
    """Of several counts of row and column blocks, that with which the threads finish soonest."""

    def finish_time(counts: tuple[int, int]) -> int:
        block = ceil(tiles, counts[0]), ceil(panels, counts[1])
        tasks = batches * ceil(tiles, block[0]) * ceil(panels, block[1])
        return ceil(tasks, machine.threads) * block[0] * block[1]

    return min(options, key=finish_time)


def _tile_stride(columns: int) -> int:
    """An odd number of cache lines, so that the rows of a tile do not compete for the same sets."""
    return (ceil(columns, 16) | 1) * 64


def _outgrows_cache(machine: Machine, elements: int) -> bool:
    return elements * 4 > machine.cache_bytes // 4
