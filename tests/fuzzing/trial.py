"""Trying mutants in child processes, under a memory cap and a time limit, and judging what happens."""

import copy
import faulthandler
import multiprocessing
import os
import resource
import traceback
from pathlib import Path

import numpy as np

import sardonyx as sx
from sardonyx.formats.tensors import TensorReader
from sardonyx.ir import dtypes
from tests.fuzzing.guards import guard_arrays, handler
from tests.fuzzing.mutations import RANDOM_GRAPH, mutant, originals

SECONDS = 10
MEMORY = 2 << 30
LIMITS = sx.Limits(memory=64 << 20)
#: Their results differ from run to run.
_RANDOM = (b"Random", b"Bernoulli", b"Multinomial", b"Dropout")


def findings(seeds):
    """A line for each seed whose mutant shows a fault. A child that dies is replaced."""
    originals(), handler()
    seeds = list(seeds)
    while seeds:
        receiver, sender = multiprocessing.Pipe(duplex=False)
        child = multiprocessing.get_context("fork").Process(target=_serve, args=(seeds, sender))
        child.start()
        sender.close()
        alive = True
        while seeds and alive:
            seed = seeds.pop(0)
            try:
                finding = receiver.recv()
            except EOFError:
                child.join()
                alive, finding = False, "hang" if child.exitcode == 1 else f"crash with status {child.exitcode}"
            if finding:
                yield f"seed {seed} ({mutant(seed).description}): {finding}"
        child.join()


def _serve(seeds, sender):
    faulthandler.enable(2)
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * os.sysconf("SC_PAGE_SIZE")
    resource.setrlimit(resource.RLIMIT_AS, (mapped + MEMORY,) * 2)
    # Weights would otherwise lie in bytes objects, which have no guards.
    dense = TensorReader.dense
    TensorReader.dense = lambda *arguments: _frozen(dense(*arguments).copy())
    for seed in seeds:
        guard_arrays(at_start=seed % 4 == 0)
        faulthandler.dump_traceback_later(SECONDS, exit=True, file=2)
        sender.send(judge(mutant(seed)))
    faulthandler.cancel_dump_traceback_later()


def _frozen(array):
    array.flags.writeable = False
    return array


def judge(case):
    """What is wrong with the way that the devices treat `case`, or None."""
    outcomes = []
    for device in ("reference", "cpu"):
        try:
            outcomes.append(
                sx.Evaluator(case.serialized, device, 1, limits=LIMITS).run(None, copy.deepcopy(case.feeds))
            )
        except sx.Error as error:
            outcomes.append(error)
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            return f"{device} raises {error!r:.150} at {Path(place.filename).name}:{place.lineno}"
    expected, actual = outcomes
    if isinstance(expected, sx.Error) != isinstance(actual, sx.Error):
        device, error = ("cpu", actual) if isinstance(actual, sx.Error) else ("reference", expected)
        return f"only {device} refuses: {error!s:.300}"
    if isinstance(expected, sx.Error) or any(word in case.serialized for word in _RANDOM):
        return None
    if case.description.startswith(RANDOM_GRAPH):  # Their values take tests/random_graphs, which allows for rounding.
        actual, expected = ([(each.dtype, each.shape) for each in results] for results in (actual, expected))
    return _difference(actual, expected)


def _difference(actual, expected):
    if isinstance(expected, list) and isinstance(actual, list) and len(actual) == len(expected):
        return next(filter(None, map(_difference, actual, expected)), None)
    if not (isinstance(expected, np.ndarray) and isinstance(actual, np.ndarray)):
        return None if repr(actual) == repr(expected) else f"cpu gives {actual!r:.80}, reference {expected!r:.80}"
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return f"cpu gives {actual.dtype}{actual.shape}, reference {expected.dtype}{expected.shape}"
    with np.errstate(all="ignore"):
        if dtypes.is_float(expected.dtype) or expected.dtype.kind == "c":
            actual, expected = dtypes.widen(actual), dtypes.widen(expected)
            # Sums in another order differ by a fraction of their largest term.
            scale = np.abs(expected[np.isfinite(expected)]).max(initial=1)
            wrong = ~np.isclose(actual, expected, 1e-2, 1e-3 * scale, equal_nan=True)
        else:
            wrong = np.asarray(actual != expected)
    return f"cpu gives {actual[wrong][:3]}, reference {expected[wrong][:3]}" if wrong.any() else None
