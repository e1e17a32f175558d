import itertools

import numpy as np
import pytest

from sardonyx.backends.cpu.runtime.arena import Lifetime, lay_out


@pytest.mark.parametrize("seed", range(20))
def test_buffers_that_live_at_once_do_not_overlap(seed):
    generator = np.random.default_rng(seed)
    lifetimes = [
        Lifetime(first, first + int(generator.integers(12))) for first in sorted(generator.integers(0, 30, 60))
    ]
    sizes = (2 ** generator.uniform(0, 27, 60)).astype(int).tolist()
    offsets, total = lay_out(lifetimes, sizes)
    assert all(offset % 64 == 0 and offset + size <= total for offset, size in zip(offsets, sizes, strict=True))
    for a, b in itertools.combinations(range(60), 2):
        if lifetimes[b].first <= lifetimes[a].last:
            assert offsets[a] + sizes[a] <= offsets[b] or offsets[b] + sizes[b] <= offsets[a]


def test_a_large_late_buffer_reuses_what_smaller_ones_leave():
    unit = 1 << 20
    lifetimes = [*(Lifetime(turn, 9 if turn % 2 else 7) for turn in range(8)), Lifetime(8, 9)]
    assert lay_out(lifetimes, [8 * unit] * 8 + [32 * unit])[1] <= 80 * unit
