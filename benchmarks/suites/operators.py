"""Single operators against ONNX Runtime. Every case is printed, and a family's row sums its cases up."""

import statistics
import time
from functools import partial

import numpy as np

from benchmarks.engines import ENGINES, JUDGE, OURS
from benchmarks.measuring import WrongResult, seconds
from benchmarks.operator_cases import FAMILIES
from benchmarks.results import Row

#: The length of one engine's turn, and of the pause in which Sardonyx's threads stop spinning.
TURN, PAUSE = 0.025, 0.01
#: For the relative L2 error. ONNX Runtime's own DFT of a prime length is off by 1e-4.
TOLERANCE = 3e-4
#: A case below this ratio is named. Above it, most cases just copy memory, and differ by noise.
LOSS = 0.8


def measure(family, name, settings):
    rows = [_race(case, settings) for case in FAMILIES[family]]
    for row in rows:
        print("  " + "  ".join(row.cells().values()), flush=True)
    return [summary(name, rows)]


def summary(name, rows):
    if failed := [row.workload for row in rows if row.failed]:
        return Row(name, {OURS: f"wrong: {', '.join(failed)}"})
    figures = {engine: statistics.geometric_mean(row.figures[engine] for row in rows) for engine in (OURS, JUDGE)}
    ranked = [f"{row.workload} {row.ratio:.2f}x" for row in sorted(rows, key=lambda row: row.ratio)]
    losses = sum(row.ratio < LOSS for row in rows)
    return Row(name, figures, notes={"cases": str(len(rows)), "lowest": ", ".join(ranked[: max(losses, 1)])})


def check(results, expected):
    """Unlike a model's, an operator's output may be integers, which must be equal, or all zeros."""
    for result, truth in zip(results, expected, strict=True):
        if (result.dtype, result.shape) != (truth.dtype, truth.shape):
            raise WrongResult(f"{result.dtype}{result.shape}, not {truth.dtype}{truth.shape}")
        if truth.dtype.kind != "f" and truth.dtype.itemsize > 1:
            is_right = np.array_equal(result, truth)
        else:  # A quantized byte may be rounded the other way.
            error, size = (np.sum(np.square(each, dtype="d")) for each in (result - truth.astype("d"), truth))
            is_right = error <= TOLERANCE**2 * size
        if not is_right:
            raise WrongResult("its values differ")


def _race(case, settings):
    """Each turn of ONNX Runtime has a session of its own, whose spinning threads end with it."""
    model, feeds = case.build()
    ours, load_theirs = ENGINES[OURS](settings.threads)(model), ENGINES[JUDGE](settings.threads)
    try:
        check(ours(feeds), load_theirs(model)(feeds))
    except WrongResult as failure:
        return Row(case.name, {OURS: str(failure)})
    samples = {OURS: [], JUDGE: []}
    for _ in range(settings.rounds):
        samples[OURS] += _turn(partial(ours, feeds))
        time.sleep(PAUSE)
        samples[JUDGE] += _turn(partial(load_theirs(model), feeds))
    return Row(case.name, {engine: statistics.median(times) for engine, times in samples.items()})


def _turn(run):
    """The first call wakes the threads and fills the caches, and does not count."""
    run()
    deadline, times = time.perf_counter() + TURN, []
    while not times or time.perf_counter() < deadline:
        times.append(seconds(run))
    return times


SUITES = {
    "operators": (
        f"Single operators: geometric means by family, with the lowest case and any others under {LOSS}x",
        {f"{family}-operators": partial(measure, family) for family in FAMILIES},
    )
}
