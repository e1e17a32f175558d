"""Cache blocking for a GEMM, and its split into tasks; `codegen.gemm_tasks` has the loops that use the results.

Sizes may be symbolic, so conditions are integers that are 1 or 0, and multiplying two of them means "and".
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from sardonyx.backends.cpu.codegen.arguments import C_BYTES
from sardonyx.backends.cpu.codegen.builder import CACHE_LINE
from sardonyx.backends.cpu.codegen.gemm_tasks import MAX_ROWS, MAX_SEGMENTS, TABLE_BYTES
from sardonyx.backends.cpu.codegen.gemm_tiles import UNROLL
from sardonyx.backends.cpu.schedule.blocking import Machine, task_count, thread_share
from sardonyx.runtime.sizes import Integer, ceil, maximum, minimum, round_up, select

#: With fewer rows a GEMM is bound by loading B, so its cost is estimated as if it had this many.
_MIN_COSTED_ROWS = 3
#: Block-quantized weights come from memory, not from a cache. With few rows, this many bytes of them are worth a
#: thread, and this many a further task. Long tasks make long streams.
_THREAD_BYTES, _TASK_BYTES = 32 << 10, 512 << 10


class Tiling(NamedTuple):
    #: The rows (MR) and columns (NR) of a tile.
    height: int
    width: int
    #: The bytes of A for each row, and of B for each column, in one step along K.
    a_bytes: int
    b_bytes: int
    #: Whether each task packs its own block of B.
    packs_b: bool
    #: Whether the batches are interleaved within each row of A, as the groups of a convolution are.
    has_groups: bool
    #: The time that one step takes for a vector of C, in multiply-adds.
    step_cost: int = 1


class GemmBlocks(NamedTuple):
    """Fields without a comment are described in `GemmTaskArguments`."""

    #: The number of tasks.
    tasks: Integer
    task_rows: Integer
    task_columns: Integer
    m_block: Integer
    a_prefetch_per_panel: Integer
    a_prefetch_per_iteration: Integer
    m_innermost: Integer
    interleaved_batches: Integer
    prefetches_operands: Integer
    c_stride: Integer
    #: As in `GemmArguments`: two for the first GEMM, and one for the second of a back-to-back pair.
    packed_b_offset: Integer
    packed_b_k: Integer
    second_packed_b_offset: Integer
    #: Bytes of scratch memory for one thread, and for all.
    scratch_per_thread: Integer
    scratch: Integer


class KBlock(NamedTuple):
    """The most segments in a K block, and the most steps of each."""

    segments: Integer
    length: Integer


def k_block(machine: Machine, segments: Integer, length: Integer) -> KBlock:
    """Splits a K of `segments * length` into even blocks: each a part of one long segment, or several whole ones."""
    limit = machine.tuning.max_k_block
    is_long = length > limit
    max_segments = maximum(minimum(limit // length, MAX_SEGMENTS), 1)
    piece = round_up(ceil(length, ceil(length, limit)), 16)
    return KBlock(select(is_long, 1, ceil(segments, ceil(segments, max_segments))), select(is_long, piece, length))


def block_gemm(
    machine: Machine,
    tiling: Tiling,
    batches: Integer,
    rows: Integer,
    columns: Integer,
    segments: Integer,
    length: Integer,
    row_stride: Integer,
    k_stride: Integer,
) -> GemmBlocks:
    """Chooses blocks so that a block of one operand stays in the L2 cache, while the other operand streams through.

    Each row of A has `segments` of `length` steps, `k_stride` bytes apart. Rows are `row_stride` bytes apart.
    """
    has_work = minimum(batches, rows, columns) > 0
    batches, rows, columns = (maximum(each, 1) for each in (batches, rows, columns))
    tuning, cache = machine.tuning, machine.cache_bytes
    height, width, a_bytes, b_bytes, packs_b, has_groups, step_cost = tiling
    tiles, panels, k = ceil(rows, height), ceil(columns, width), segments * length
    block = k_block(machine, segments, length)
    block_k, wanted = block.segments * block.length, _wanted_tasks(machine, tiling, batches, rows, panels, k)
    b_stays = rows >= (tuning.many_rows // 2 if packs_b else tuning.many_rows)

    # How many ways to split M and N into tasks, if B is the operand that stays in cache.
    m_for_b = ceil(tiles, MAX_ROWS // height)
    n_for_b = ceil(panels, maximum(cache * 3 // 8 // (maximum(block_k, ceil(64, step_cost)) * width * b_bytes), 1))
    if packs_b:  # With several K blocks, every task packs its B anew. Prefer splitting N, which repeats no packing.
        split = minimum(ceil(wanted, m_for_b), panels // tuning.min_prefetch_panels)
        n_for_b = maximum(n_for_b, split * (block_k < k))
    # The same, if A stays in cache.
    m_for_a = ceil(tiles, maximum(minimum(cache // 2 // (block_k * a_bytes), MAX_ROWS) // height, 1))
    max_panels = cache // 8 // (ceil(tiles, m_for_a) * height * width * C_BYTES)
    if packs_b:
        max_panels = minimum(max_panels, cache // 4 // (block_k * width * b_bytes))
    n_for_a = minimum(maximum(ceil(panels, maximum(max_panels, 1)), ceil(wanted, m_for_a)), panels)

    n_splits = select(b_stays, n_for_b, n_for_a)
    m_splits = maximum(select(b_stays, m_for_b, m_for_a), ceil(wanted, n_splits))
    # Narrow groups share cache lines of A. Run all groups on a few rows, while those are in cache, before moving on.
    interleaves = batches * k * columns * b_bytes <= cache // 2 if has_groups and not packs_b else 0
    m_splits = maximum(m_splits, interleaves * ceil(rows * row_stride, cache // 4))
    # Unless B is far larger than A and C, threads take equal parts of M, as they do in the loops before and after. The
    # rows then stay in one core's caches.
    by_rows = (wanted > 1) * (batches < 2) * (1 - packs_b) * (rows >= tuning.min_rows_per_thread * machine.threads)
    by_rows *= k * columns <= tuning.max_shared_b * rows * (k + columns)
    own_m = round_up(m_splits, machine.threads)
    own_n = minimum(maximum(ceil(n_splits * m_splits, own_m), 1), panels)
    m_splits, n_splits = select(by_rows, own_m, m_splits), select(by_rows * (1 - b_stays), own_n, n_splits)
    # A few more splits may balance the threads better.
    if machine.threads > 1:
        more_m = select(wanted > 1, select(maximum(n_splits > 2, by_rows) * (1 - b_stays), 0, 2), 0)
        more_n = select((wanted > 1) * (1 - b_stays), 3, 0)
        options = [(m_splits + minimum(m, more_m), n_splits + minimum(n, more_n)) for m in range(3) for n in range(4)]
        m_splits, n_splits = _best_balanced(machine, batches, tiles, panels, options)

    task_rows, task_columns = ceil(tiles, m_splits) * height, ceil(panels, n_splits) * width
    stride = _c_stride(task_columns)
    m_block_tiles = minimum(ceil(tuning.m_block_work, block_k * step_cost), tuning.m_block_bytes // (height * stride))
    m_block = select(b_stays, minimum(maximum(m_block_tiles, 1) * height, task_rows), task_rows)
    per_panel, per_iteration = _a_prefetch(tiling, task_columns // width, block, row_stride, k_stride)
    prefetches = b_stays * (task_columns // width >= tuning.min_prefetch_panels)
    packed_b_offset = TABLE_BYTES + select(block_k < k, task_rows, m_block) * stride
    packed_b_k = block_k if packs_b else k
    scratch = thread_share(packed_b_offset + task_columns * packed_b_k * (packs_b * b_bytes))
    tasks = has_work * batches * ceil(rows, task_rows) * ceil(columns, task_columns)
    return GemmBlocks(
        tasks=tasks,
        task_rows=task_rows,
        task_columns=task_columns,
        m_block=m_block,
        a_prefetch_per_panel=prefetches * per_panel,
        a_prefetch_per_iteration=prefetches * per_iteration,
        m_innermost=maximum(columns > rows, b_stays) * (1 - by_rows),
        interleaved_batches=select(interleaves, batches, 1),
        prefetches_operands=_may_miss(machine, tasks, batches * rows * columns),
        c_stride=stride,
        packed_b_offset=packed_b_offset,
        packed_b_k=packed_b_k,
        second_packed_b_offset=0,
        scratch_per_thread=scratch,
        scratch=scratch * minimum(machine.threads, tasks),
    )


def block_whole_rows(
    machine: Machine,
    tiling: Tiling,
    batches: Integer,
    rows: Integer,
    columns: Integer,
    k: Integer,
    row_length: Integer,
    second_b_bytes: Integer,
) -> GemmBlocks:
    """Blocks for an epilogue that needs whole rows, as a reduction or a second GEMM does. N is not split.

    `row_length` is the columns of the C buffer, and `second_b_bytes` the scratch memory in which a second GEMM packs B.
    """
    has_work = minimum(batches, rows, columns) > 0
    batches, rows, columns, row_length = (maximum(each, 1) for each in (batches, rows, columns, row_length))
    height, width, a_bytes, b_bytes, packs_b, *_ = tiling
    tiles, panels = ceil(rows, height), ceil(columns, width)
    wanted = _wanted_tasks(machine, tiling, batches, rows, panels, k)
    max_rows = minimum(
        machine.cache_bytes // 2 // (minimum(k, machine.tuning.max_k_block) * a_bytes),
        maximum(machine.cache_bytes // 32 // row_length, 4 * height),
        MAX_ROWS // 2,
    )
    m_splits = maximum(ceil(tiles, maximum(max_rows // height, 1)), wanted)
    m_splits, _ = _best_balanced(machine, batches, tiles, panels, [(m_splits + (wanted > 1) * m, 1) for m in range(3)])
    task_rows, stride = ceil(tiles, m_splits) * height, _c_stride(row_length)
    packed_b_offset = TABLE_BYTES + 2 * task_rows * stride
    after_first = packed_b_offset + panels * k * (packs_b * width * b_bytes)
    scratch = thread_share(after_first + second_b_bytes)
    tasks = has_work * batches * ceil(rows, task_rows)
    return GemmBlocks(
        tasks=tasks,
        task_rows=task_rows,
        task_columns=panels * width,
        m_block=task_rows,
        a_prefetch_per_panel=0,
        a_prefetch_per_iteration=0,
        m_innermost=False,
        interleaved_batches=1,
        prefetches_operands=_may_miss(machine, tasks, batches * rows * columns),
        c_stride=stride,
        packed_b_offset=packed_b_offset,
        packed_b_k=k,
        second_packed_b_offset=after_first,
        scratch_per_thread=scratch,
        scratch=scratch * minimum(machine.threads, tasks),
    )


def _wanted_tasks(
    machine: Machine, tiling: Tiling, batches: Integer, rows: Integer, panels: Integer, k: Integer
) -> Integer:
    """How many tasks to aim for in each batch."""
    vectors = maximum(rows, _MIN_COSTED_ROWS) * panels * k * (tiling.step_cost * tiling.width // machine.lanes)
    tasks = ceil(task_count(machine, batches * vectors // 2), batches)
    if tiling.step_cost == 1 or machine.threads == 1:
        return tasks
    size = panels * k * (tiling.width * tiling.b_bytes)
    rounds = minimum(ceil(size, machine.threads * _TASK_BYTES), machine.tuning.tasks_per_thread)
    return select(rows <= _MIN_COSTED_ROWS, minimum(ceil(size, _THREAD_BYTES), rounds * machine.threads), tasks)


def _a_prefetch(
    tiling: Tiling, panels: Integer, block: KBlock, row_stride: Integer, k_stride: Integer
) -> tuple[Integer, Integer]:
    """`a_prefetch_per_panel` and `a_prefetch_per_iteration`, which spread the prefetching of A over the panels.

    If A's rows have gaps between them, each panel prefetches one row. Otherwise each takes an equal share of the bytes.
    """
    has_gaps = row_stride > block.length * k_stride
    share = ceil(maximum(tiling.height * row_stride, block.length * k_stride), panels)
    per_iteration = minimum(ceil(share * UNROLL, block.segments * block.length), CACHE_LINE)
    return select(has_gaps, row_stride, share), select(has_gaps, UNROLL * tiling.a_bytes, per_iteration)


def _best_balanced(
    machine: Machine, batches: Integer, tiles: Integer, panels: Integer, options: Sequence[tuple[Integer, Integer]]
) -> tuple[Integer, Integer]:
    """Of several pairs of M splits and N splits, the first with which the threads finish soonest."""

    def finish_time(m_splits: Integer, n_splits: Integer) -> Integer:
        height, width = ceil(tiles, m_splits), ceil(panels, n_splits)
        return ceil(batches * ceil(tiles, height) * ceil(panels, width), machine.threads) * height * width

    (best_m, best_n), *others = dict.fromkeys(options)
    best_time = finish_time(best_m, best_n)
    for m, n in others:
        is_sooner = (time := finish_time(m, n)) < best_time
        best_m, best_n, best_time = select(is_sooner, m, best_m), select(is_sooner, n, best_n), minimum(time, best_time)
    return best_m, best_n


def _c_stride(columns: Integer) -> Integer:
    """The C buffer's row stride: an odd number of cache lines, so that its rows map to different cache sets."""
    return (ceil(columns * C_BYTES, CACHE_LINE) // 2 * 2 + 1) * CACHE_LINE


def _may_miss(machine: Machine, tasks: Integer, elements: Integer) -> Integer:
    """Whether the epilogue's operands may be in another core's cache, or too large for this one's."""
    return maximum(minimum(tasks, machine.threads) > 1, elements * C_BYTES > machine.cache_bytes // 4)
