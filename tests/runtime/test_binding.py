"""Native code binds a table to sizes: its arithmetic is Python's, and its arena is safe and small."""

import itertools
import operator
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from sardonyx.backends.cpu.loading import LoadedImage
from sardonyx.backends.cpu.options import ScheduleTuning
from sardonyx.backends.cpu.schedule.blocking import Machine, loop_blocks
from sardonyx.backends.cpu.schedule.gemm_blocking import Tiling, block_gemm, block_whole_rows
from sardonyx.backends.cpu.table import TableBuilder
from sardonyx.backends.cpu.target import host_target
from sardonyx.compiler.loop_ir.tensors import Tensor
from sardonyx.ir import dims
from sardonyx.runtime.arena import ArenaPool
from sardonyx.runtime.sizes import SizeBuilder, maximum, minimum, select


def natively(function, count):
    """`function` of `count` numbers, by way of a size program. None stands for overflow."""
    table, names = TableBuilder(sizes := SizeBuilder(), {}), [f"s{index}" for index in range(count)]
    results = sizes.call(function, *map(dims.symbol, names))
    table.add((0, *results))
    image = LoadedImage(table.finish(host_target(), 1, None, 0))

    def evaluate(*numbers):
        bound = image.bind(dict(zip(names, numbers, strict=True)))
        return bound and tuple(bound.words[1:].tolist())

    return evaluate


def test_each_operation():
    def operations(a, b):
        arithmetic = (each(a, b) for each in (operator.add, operator.sub, operator.mul, operator.floordiv))
        comparisons = (each(a, b) for each in (operator.lt, operator.le, operator.gt, operator.ge))
        return *arithmetic, *comparisons, minimum(a, b, 5), maximum(a, -3, b), select(a, b, 9), 7 - a, 100 // b

    evaluate = natively(operations, 2)
    for a, b in itertools.product((-7, -1, 0, 1, 6, 2**31), (-2, -1, 1, 3, 2**31)):
        assert evaluate(a, b) == operations(a, b)
    assert evaluate(5, 0)[3] == 0
    assert evaluate(2**32, 2**31) is evaluate(2**62, 2**62) is None


@pytest.mark.parametrize("threads", [1, 2, 7])
@pytest.mark.parametrize("packs_b", [False, True])
def test_blocks_are_those_that_python_chooses(threads, packs_b):
    machine, tiling = (
        Machine(threads, 8, 512 << 10, ScheduleTuning()),
        Tiling(6, 16, 4, 4, packs_b, has_groups=not packs_b),
    )

    def blocks(batches, m, n, segments, length):
        return (
            *block_gemm(machine, tiling, batches, m, n, segments, length, segments * length * 4, 4),
            *block_whole_rows(machine, tiling, batches, m, n, length, n, 0),
            *loop_blocks(machine, m, n, length, 32, 128, 4),
        )

    evaluate = natively(blocks, 5)
    for sizes in np.exp(np.random.default_rng(threads).uniform(0, [3, 9, 9, 3, 8], (300, 5))).astype(int).tolist():
        assert evaluate(*sizes) == blocks(*sizes)


def lay_out(lifetimes, sizes, threads=1):
    table = TableBuilder(SizeBuilder(), {})
    table.add((0,))
    tensors = [Tensor.fresh(np.dtype(np.uint8), (size,)) for size in sizes]
    for step in range(max(last for _, last in lifetimes) + 1):
        table.reserve(step, [each.buffer for each, steps in zip(tensors, lifetimes, strict=True) if step in steps], {})
    positions = [table.add_placement(tensor).position for tensor in tensors]
    bound = LoadedImage(table.finish(host_target(), threads, None, 0)).bind({})
    return bound.words[positions].tolist(), bound.arena_bytes


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("seed", range(20))
def test_buffers_that_live_at_once_do_not_overlap(seed, threads):
    generator = np.random.default_rng(seed)
    lifetimes = [(first, first + int(generator.integers(12))) for first in sorted(generator.integers(0, 30, 60))]
    sizes = (2 ** generator.uniform(0, 27, 60)).astype(int).tolist()
    offsets, total = lay_out(lifetimes, sizes, threads)
    assert all(offset % 64 == 0 and offset + size <= total for offset, size in zip(offsets, sizes, strict=True))
    for a, b in itertools.combinations(range(60), 2):
        if lifetimes[b][0] <= lifetimes[a][1]:
            assert offsets[a] + sizes[a] <= offsets[b] or offsets[b] + sizes[b] <= offsets[a]


def test_no_memory_passes_from_one_of_two_threads_to_the_other():
    sizes = (np.random.default_rng(0).integers(1, 30, 40) << 14).tolist()
    offsets, total = lay_out([(step, step + 1) for step in range(40)], sizes, threads=2)
    first, second = (
        {
            line
            for offset, size in zip(offsets, sizes, strict=True)
            for line in np.split(np.arange(offset, offset + size, 64), 2)[half]
        }
        for half in (0, 1)
    )
    assert first.isdisjoint(second) and total < 4 * max(sizes)


def test_a_large_late_buffer_reuses_what_smaller_ones_leave():
    unit = 1 << 20
    lifetimes = [*((step, 9 if step % 2 else 7) for step in range(8)), (8, 9)]
    assert lay_out(lifetimes, [8 * unit] * 8 + [32 * unit])[1] < 81 * unit


def test_concurrent_runs_leave_one_arena_behind():
    pool, barrier = ArenaPool(), threading.Barrier(8)

    def run(_):
        arena = pool.take(1000)
        barrier.wait()
        pool.give_back(arena)
        return weakref.ref(arena)

    with ThreadPoolExecutor(8) as threads:
        arenas = list(threads.map(run, range(8)))
    assert sum(arena() is not None for arena in arenas) == 1


def test_a_run_with_subgraphs_keeps_all_its_arenas():
    pool, seen = ArenaPool(), []
    for _ in range(2):
        seen += (outer := pool.take(1000), inner := pool.take(10))
        pool.give_back(inner)
        pool.give_back(outer)
    assert seen[0] is seen[2] and seen[1] is seen[3]
