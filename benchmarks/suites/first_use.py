"""What happens only once, and so is measured in fresh processes: a new shape, and a model's first result."""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks import models
from benchmarks.engines import ENGINES, JUDGE, OURS
from benchmarks.measuring import check, in_child
from benchmarks.results import Row
from benchmarks.workloads import CORE, DEEP_BERT, TOLERANCE, tokens

#: Forty lengths from 7 to 124 in a scattered order, in batches of 1 to 4.
SHAPES = [(1 + index % 4, 7 + 3 * (index * 17 % 40)) for index in range(40)]


#: The model and its first input.
START_UP = {"minilm": CORE["minilm-1x128"], "resnet50": CORE["resnet50"], "deep-bert": DEEP_BERT}
PACKAGES = {OURS: "sardonyx", JUDGE: "onnxruntime"}
SESSIONS = {OURS: "Evaluator", JUDGE: "InferenceSession"}


def new_shapes(name, settings):
    """The total for all shapes, after a run on one other shape."""
    return [_race_children(name, settings, time_new_shapes, "minilm", warm=False)]


def start_up(model, state, name, settings):
    return [_race_children(name, settings, time_first_result, model, warm=state == "warm")]


def imports(name, settings):
    """Sardonyx imports its parts on first use, so the second row is the one to compare."""
    run = f"({models.path_of('mlp')!r}).run(None, {{'x': numpy.ones((1, 64), 'float32')}})"
    programs = {
        name: {engine: f"import {package}" for engine, package in PACKAGES.items()},
        f"{name}, and one run of the MLP with cached code": {
            engine: f"import numpy, {package}; {package}.{SESSIONS[engine]}{run}"
            for engine, package in PACKAGES.items()
        },
    }
    rows = []
    for label, by_engine in programs.items():
        _, *samples = (
            {engine: _time(program) for engine, program in by_engine.items()} for _ in range(1 + settings.rounds)
        )
        rows.append(Row(label, {engine: statistics.median(each[engine] for each in samples) for engine in PACKAGES}))
    return rows


def _time(program):
    """In an interpreter that has imported nothing else, not even NumPy."""
    timed = f"import time; start = time.perf_counter(); {program}; print(time.perf_counter() - start)"
    return float(subprocess.check_output([sys.executable, "-c", timed]))


def time_new_shapes(engine, threads, model, saved):
    run, inputs = ENGINES[engine](threads)(models.path_of(model)), [tokens(*shape) for shape in SHAPES]
    run(tokens(2, 128))
    start = time.perf_counter()
    results = [run(feeds)[0] for feeds in inputs]
    elapsed = time.perf_counter() - start
    np.savez(saved, *results)
    return elapsed


def time_first_result(engine, threads, model, saved):
    load, path, feeds = ENGINES[engine](threads), models.path_of(model), START_UP[model].feeds()
    start = time.perf_counter()
    run = load(path)
    results = run(feeds)
    elapsed = time.perf_counter() - start
    np.savez(saved, *results)
    return elapsed


def _race_children(name, settings, timed, model, warm):
    models.path_of(model)
    samples = {OURS: [], JUDGE: []}
    with tempfile.TemporaryDirectory() as folder:

        def turn(engine, cache):
            saved, cache = str(Path(folder, f"{engine}.npz")), str(Path(folder, cache))
            return in_child(timed, engine, settings.threads, model, saved, SARDONYX_CACHE_DIR=cache)

        if warm:
            turn(OURS, "warm")
        for index in range(1 if settings.quick else 5):
            for engine, times in samples.items():
                times.append(turn(engine, "warm" if warm else f"empty-{index}"))
            with np.load(Path(folder, f"{OURS}.npz")) as ours, np.load(Path(folder, f"{JUDGE}.npz")) as theirs:
                check(ours.values(), theirs.values(), TOLERANCE)
    return Row(name, {engine: statistics.median(times) for engine, times in samples.items()})
