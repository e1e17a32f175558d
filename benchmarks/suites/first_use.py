"""What happens only once, and so is measured in fresh processes: a new shape, and a model's first result."""

import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks import models
from benchmarks.engines import ENGINES, JUDGE, OURS
from benchmarks.measuring import check, in_child
from benchmarks.results import Row
from benchmarks.workloads import TOLERANCE, tokens

#: Forty lengths from 7 to 124 in a scattered order, in batches of 1 to 4.
SHAPES = [(1 + index % 4, 7 + 3 * (index * 17 % 40)) for index in range(40)]


def new_shapes(name, settings):
    """The total for all shapes, after a run on one other shape."""
    return [_race_children(name, settings, time_new_shapes, warm=False)]


def start_up(state, name, settings):
    return [_race_children(name, settings, time_first_result, warm=state == "warm")]


def time_new_shapes(engine, threads, path, saved):
    run, inputs = ENGINES[engine](threads)(path), [tokens(*shape) for shape in SHAPES]
    run(tokens(2, 128))
    start = time.perf_counter()
    results = [run(feeds)[0] for feeds in inputs]
    elapsed = time.perf_counter() - start
    np.savez(saved, *results)
    return elapsed


def time_first_result(engine, threads, path, saved):
    load, feeds = ENGINES[engine](threads), tokens(1, 128)
    start = time.perf_counter()
    run = load(path)
    results = run(feeds)
    elapsed = time.perf_counter() - start
    np.savez(saved, *results)
    return elapsed


def _race_children(name, settings, timed, warm):
    path, samples = models.path_of("minilm"), {OURS: [], JUDGE: []}
    with tempfile.TemporaryDirectory() as folder:

        def turn(engine, cache):
            saved, cache = str(Path(folder, f"{engine}.npz")), str(Path(folder, cache))
            return in_child(timed, engine, settings.threads, path, saved, SARDONYX_CACHE_DIR=cache)

        if warm:
            turn(OURS, "warm")
        for index in range(1 if settings.quick else 3):
            for engine, times in samples.items():
                times.append(turn(engine, "warm" if warm else f"empty-{index}"))
            with np.load(Path(folder, f"{OURS}.npz")) as ours, np.load(Path(folder, f"{JUDGE}.npz")) as theirs:
                check(ours.values(), theirs.values(), TOLERANCE)
    return Row(name, {engine: statistics.median(times) for engine, times in samples.items()})
