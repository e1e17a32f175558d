"""Cutting a GEMM into blocks for the caches and tasks for the threads. Conditions are integers that are 1 or 0."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from sardonyx.backends.cpu.codegen.arguments import C_BYTES
from sardonyx.backends.cpu.codegen.builder import CACHE_LINE
from sardonyx.backends.cpu.codegen.gemm_tasks import MOST_ROWS, MOST_RUNS, TABLE_BYTES
from sardonyx.backends.cpu.codegen.gemm_tiles import UNROLL
from sardonyx.backends.cpu.schedule.blocking import Machine, task_count
from sardonyx.runtime.sizes import Integer, ceil, maximum, minimum, round_up, select

#: A GEMM with fewer rows takes no less time, since it waits for B.
_FEWEST_ROWS = 3


class Tiling(NamedTuple):
    #: The rows and columns of a tile.
    height: int
    width: int
    #: The bytes of A for each row, and of B for each column, in one step along K.
    a_bytes: int
    b_bytes: int
    #: Whether each task packs its own block of B.
    packs: bool
    #: Whether the batches lie side by side within each row of A, as a convolution's groups do.
    has_groups: bool


class GemmBlocks(NamedTuple):
    """All but `tasks` and the scratch sizes are described in `GemmTaskArguments`."""

    tasks: Integer
    rows: Integer
    columns: Integer
    strip_rows: Integer
    fetch_stride: Integer
    fetch_pace: Integer
    rows_first: Integer
    interleaved: Integer
    fetches_streams: Integer
    tile_stride: Integer
    #: Where in a thread's scratch memory each packed B lies, and how much of K the first holds.
    room: Integer
    room_depth: Integer
    second_room: Integer
    scratch_per_thread: Integer
    scratch: Integer


class KBlock(NamedTuple):
    runs: Integer
    length: Integer


def k_block(machine: Machine, runs: Integer, length: Integer) -> KBlock:
    """K is a number of evenly strided runs. A block is a piece of one long run, or several whole ones."""
    most = machine.tuning.max_k_block
    is_long = length > most
    most_runs = maximum(minimum(most // length, MOST_RUNS), 1)
    piece = round_up(ceil(length, ceil(length, most)), 16)
    return KBlock(select(is_long, 1, ceil(runs, ceil(runs, most_runs))), select(is_long, piece, length))


def block_gemm(
    machine: Machine,
    tiling: Tiling,
    batches: Integer,
    rows: Integer,
    columns: Integer,
    runs: Integer,
    length: Integer,
    row_stride: Integer,
    step: Integer,
) -> GemmBlocks:
    """A block of one matrix stays in the second-level cache, while the other streams by.

    Each row of A has `runs` of `length`, with `step` bytes between their elements and `row_stride` between rows.
    """
    has_work = minimum(batches, rows, columns) > 0
    batches, rows, columns = (maximum(each, 1) for each in (batches, rows, columns))
    tuning, cache, (height, width, a_bytes, b_bytes, packs, has_groups) = machine.tuning, machine.cache_bytes, tiling
    tiles, panels, depth = ceil(rows, height), ceil(columns, width), runs * length
    block = k_block(machine, runs, length)
    block_depth, wanted = block.runs * block.length, _wanted_tasks(machine, tiling, batches, rows, panels, depth)
    b_stays = rows >= (tuning.many_rows // 2 if packs else tuning.many_rows)

    # The numbers of blocks of M and of N if B stays,
    m_for_b = ceil(tiles, MOST_ROWS // height)
    n_for_b = ceil(panels, maximum(cache * 3 // 8 // (maximum(block_depth, 64) * width * b_bytes), 1))
    if packs:  # With several K blocks, each block of M would pack all over again.
        split = minimum(ceil(wanted, m_for_b), panels // tuning.min_prefetch_panels)
        n_for_b = maximum(n_for_b, split * (block_depth < depth))
    # and if A stays.
    m_for_a = ceil(tiles, maximum(cache // 2 // (block_depth * a_bytes) // height, 1))
    most_panels = cache // 8 // (ceil(tiles, m_for_a) * height * width * C_BYTES)
    if packs:
        most_panels = minimum(most_panels, cache // 4 // (block_depth * width * b_bytes))
    n_for_a = minimum(maximum(ceil(panels, maximum(most_panels, 1)), ceil(wanted, m_for_a)), panels)

    n_blocks = select(b_stays, n_for_b, n_for_a)
    m_blocks = maximum(select(b_stays, m_for_b, m_for_a), ceil(wanted, n_blocks))
    # Narrow groups share their cache lines. So all take a few rows, while those are in cache, before any goes on.
    interleaves = batches * depth * columns * b_bytes <= cache // 2 if has_groups and not packs else 0
    m_blocks = maximum(m_blocks, interleaves * ceil(rows * row_stride, cache // 4))
    if machine.threads > 1:
        more_m = select(wanted > 1, select((n_blocks > 2) * (1 - b_stays), 0, 2), 0)
        more_n = select((wanted > 1) * (1 - b_stays), 3, 0)
        options = [(m_blocks + minimum(m, more_m), n_blocks + minimum(n, more_n)) for m in range(3) for n in range(4)]
        m_blocks, n_blocks = _most_even(machine, batches, tiles, panels, options)

    row_block, column_block = ceil(tiles, m_blocks) * height, ceil(panels, n_blocks) * width
    stride = _tile_stride(column_block)
    strip_tiles = minimum(ceil(tuning.m_block_work, block_depth), tuning.m_block_bytes // (height * stride))
    strip_rows = select(b_stays, minimum(maximum(strip_tiles, 1) * height, row_block), row_block)
    fetch_stride, fetch_pace = _a_prefetch(tiling, column_block // width, block, row_stride, step)
    prefetches = b_stays * (column_block // width >= tuning.min_prefetch_panels)
    room = TABLE_BYTES + select(block_depth < depth, row_block, strip_rows) * stride
    room_depth = block_depth if packs else depth
    scratch = round_up(room + column_block * room_depth * (packs * b_bytes), 128)
    tasks = has_work * batches * ceil(rows, row_block) * ceil(columns, column_block)
    return GemmBlocks(
        tasks=tasks,
        rows=row_block,
        columns=column_block,
        strip_rows=strip_rows,
        fetch_stride=prefetches * fetch_stride,
        fetch_pace=prefetches * fetch_pace,
        rows_first=maximum(columns > rows, b_stays),
        interleaved=select(interleaves, batches, 1),
        fetches_streams=_outgrows_cache(machine, batches * rows * columns),
        tile_stride=stride,
        room=room,
        room_depth=room_depth,
        second_room=0,
        scratch_per_thread=scratch,
        scratch=scratch * minimum(machine.threads, tasks),
    )


def block_whole_rows(
    machine: Machine,
    tiling: Tiling,
    batches: Integer,
    rows: Integer,
    columns: Integer,
    depth: Integer,
    row_length: Integer,
    second_room: Integer,
) -> GemmBlocks:
    """For an epilogue that needs whole rows, in tiles of `row_length`. A second GEMM needs so much room to pack."""
    has_work = minimum(batches, rows, columns) > 0
    batches, rows, columns, row_length = (maximum(each, 1) for each in (batches, rows, columns, row_length))
    height, width, a_bytes, b_bytes, packs, _ = tiling
    tiles, panels = ceil(rows, height), ceil(columns, width)
    wanted = _wanted_tasks(machine, tiling, batches, rows, panels, depth)
    most_rows = minimum(
        machine.cache_bytes // 2 // (minimum(depth, machine.tuning.max_k_block) * a_bytes),
        maximum(machine.cache_bytes // 32 // row_length, 4 * height),
        MOST_ROWS // 2,
    )
    m_blocks = maximum(ceil(tiles, maximum(most_rows // height, 1)), wanted)
    m_blocks, _ = _most_even(machine, batches, tiles, panels, [(m_blocks + (wanted > 1) * m, 1) for m in range(3)])
    row_block, stride = ceil(tiles, m_blocks) * height, _tile_stride(row_length)
    room = TABLE_BYTES + 2 * row_block * stride
    after_first = room + panels * depth * (packs * width * b_bytes)
    scratch = round_up(after_first + second_room, 128)
    tasks = has_work * batches * ceil(rows, row_block)
    return GemmBlocks(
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
        scratch=scratch * minimum(machine.threads, tasks),
    )


def _wanted_tasks(
    machine: Machine, tiling: Tiling, batches: Integer, rows: Integer, panels: Integer, depth: Integer
) -> Integer:
    """For each batch."""
    vectors = maximum(rows, _FEWEST_ROWS) * panels * depth * (tiling.width // machine.lanes)
    return ceil(task_count(machine, batches * vectors // 2), batches)


def _a_prefetch(
    tiling: Tiling, panels: Integer, block: KBlock, row_stride: Integer, step: Integer
) -> tuple[Integer, Integer]:
    """How the panels share the prefetching of A's next rows: the bytes between their shares, and in each iteration."""
    rows_lie_apart = row_stride > block.length * step
    share = ceil(maximum(tiling.height * row_stride, block.length * step), panels)
    pace = minimum(ceil(share * UNROLL, block.runs * block.length), CACHE_LINE)
    return select(rows_lie_apart, row_stride, share), select(rows_lie_apart, UNROLL * tiling.a_bytes, pace)


def _most_even(
    machine: Machine, batches: Integer, tiles: Integer, panels: Integer, options: Sequence[tuple[Integer, Integer]]
) -> tuple[Integer, Integer]:
    """Of several numbers of blocks of M and of N, the first with which the threads finish soonest."""

    def finish_time(m_blocks: Integer, n_blocks: Integer) -> Integer:
        height, width = ceil(tiles, m_blocks), ceil(panels, n_blocks)
        return ceil(batches * ceil(tiles, height) * ceil(panels, width), machine.threads) * height * width

    (best_m, best_n), *others = dict.fromkeys(options)
    best_time = finish_time(best_m, best_n)
    for m, n in others:
        is_sooner = (time := finish_time(m, n)) < best_time
        best_m, best_n, best_time = select(is_sooner, m, best_m), select(is_sooner, n, best_n), minimum(time, best_time)
    return best_m, best_n


def _tile_stride(columns: Integer) -> Integer:
    """An odd number of cache lines, so that the rows of a tile do not compete for the same sets."""
    return (ceil(columns * C_BYTES, CACHE_LINE) // 2 * 2 + 1) * CACHE_LINE


def _outgrows_cache(machine: Machine, elements: Integer) -> Integer:
    return elements * C_BYTES > machine.cache_bytes // 4
