"""Tree ensembles and table pipelines, a row at a time and in batches.

TL2cgen, which turns each tree into C, joins one suite if it and a C compiler are installed.
"""

import importlib.util
import os
import pickle
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import tabular
from benchmarks.engines import ENGINES, JUDGE, OURS
from benchmarks.measuring import WrongResult, check, in_child, race
from benchmarks.results import Row

_TOLERANCE = 1e-5


def _first_rows(feeds, count):
    return {name: rows[:count] for name, rows in feeds.items()}


def _check(results, expected):
    """Labels must be equal, and probabilities close."""
    if not np.array_equal(results[0], expected[0]):
        raise WrongResult(f"{np.sum(results[0] != expected[0])} labels differ")
    ours, theirs = (
        [[*row.values()] if isinstance(row, dict) else row for row in each[1]] for each in (results, expected)
    )
    return check([np.array(ours)], [theirs], _TOLERANCE)


def predict(model, rows, name, settings):
    path, feeds, _ = tabular.fetch(model)
    runners = {
        engine: partial(ENGINES[engine](settings.threads)(path), _first_rows(feeds, rows)) for engine in (OURS, JUDGE)
    }
    # On more threads, ONNX Runtime adds the trees in another order, and so breaks a tie of votes another way.
    error = _check(runners[OURS](), ENGINES[JUDGE](1)(path)(_first_rows(feeds, rows)))
    return [Row(name, race(runners, settings), notes={"error": f"{error:.0e}"})]


def beside_tl2cgen(model, rows, name, settings):
    """Scores as a matrix from both, without a ZipMap."""
    import onnx
    import tl2cgen

    import sardonyx as sx

    path, feeds, booster = tabular.fetch(model)
    x, scores = feeds["X"][:rows], onnx.load(path).graph.node[0].output[1]
    evaluator = sx.Evaluator(path, threads=settings.threads)
    predictor = tl2cgen.Predictor(_library(path, booster), nthread=settings.threads)
    runners = {
        OURS: lambda: evaluator.run([scores], {"X": x})[0],
        "TL2cgen": lambda: predictor.predict(tl2cgen.DMatrix(x)),
    }
    theirs = runners["TL2cgen"]().reshape(rows, -1)
    check([runners[OURS]()[:, -theirs.shape[1] :]], [theirs], _TOLERANCE)
    return [Row(name, race(runners, settings))]


def _library(path, booster):
    import tl2cgen
    import treelite

    if not (library := Path(path).with_suffix(".so")).exists():
        trees = treelite.frontend.from_lightgbm(pickle.loads(booster).booster_)
        unfinished = library.with_suffix(f".{os.getpid()}.partial.so")
        tl2cgen.export_lib(trees, "gcc", unfinished, {"parallel_comp": 8})
        unfinished.replace(library)
    return library


def time_first_result(engine, threads, model, earlier):
    """`earlier` is a model that the process runs before, if any."""
    load = ENGINES[engine](threads)
    for name in filter(None, (earlier, model)):
        path, feeds, _ = tabular.fetch(name)
        feeds, start = _first_rows(feeds, 1), time.perf_counter()
        (run := load(path))(feeds)
        elapsed = time.perf_counter() - start
        del run
    return elapsed


def first_result(model, name, settings):
    """In a process with an empty cache, in the next process, and for a new model in a process that has run another."""
    for each in (model, "lightgbm"):
        tabular.fetch(each)
    states = {"empty cache": ("first", None), "warm cache": ("first", None), "second model": ("second", "lightgbm")}
    samples = {(state, engine): [] for state in states for engine in (OURS, JUDGE)}
    for _ in range(1 if settings.quick else 3):
        with tempfile.TemporaryDirectory() as folder:
            for (state, engine), times in samples.items():
                cache, earlier = states[state]
                arguments = engine, settings.threads, model, earlier
                times.append(in_child(time_first_result, *arguments, SARDONYX_CACHE_DIR=str(Path(folder, cache))))
    return [
        Row(f"{name}, {state}", {engine: statistics.median(samples[state, engine]) for engine in (OURS, JUDGE)})
        for state in states
    ]


def _races(measure, models, label=""):
    return {
        f"{model}{label}-{rows}-row{'s' * (rows > 1)}": partial(measure, model, rows)
        for model in models
        for rows in (1, tabular.ROWS)
    }


SUITES = {
    "trees": (
        "Tree ensembles",
        _races(predict, ("lightgbm", "random-forest", "xgboost", "lightgbm-categorical", "random-forest-strings")),
    ),
    "pipelines": ("Table pipelines", _races(predict, ("logistic-regression", "mixed-columns", "tf-idf", "svm"))),
    "trees-start-up": (
        "From a file of trees to the first result, imports aside",
        {f"lightgbm-{trees}-trees": partial(first_result, f"lightgbm-{trees}") for trees in (100, 1000)},
    ),
    "trees-tl2cgen": (
        "Trees beside a compiler of trees",
        _races(beside_tl2cgen, ["lightgbm"], "-scores") if importlib.util.find_spec("tl2cgen") else {},
    ),
}
