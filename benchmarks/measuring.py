"""The rules of a race: check first, take turns, report medians."""

import json
import os
import resource
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

#: An idle thread pool spins for a while, on the cores that the next engine needs.
PAUSE = 0.2
TURN = 0.15


@dataclass(frozen=True)
class Settings:
    threads: int = 2
    quick: bool = False
    torch_compile: bool = False

    @property
    def rounds(self):
        return 2 if self.quick else 5


class WrongResult(Exception):
    """An engine that gives another answer gets no time."""


def check(results, expected, tolerance):
    """The largest relative L2 error among `results`, which must be under `tolerance`."""
    errors = []
    for result, truth in zip(results, expected, strict=True):
        if np.shape(result) != np.shape(truth):
            raise WrongResult(f"shape {np.shape(result)}, not {np.shape(truth)}")
        truth = np.asarray(truth, np.float64)
        # Not through BLAS, whose own threads would wake and spin.
        errors.append(error := float(np.sqrt(np.sum((result - truth) ** 2) / np.sum(truth**2))))
        if not error < tolerance:
            raise WrongResult(f"relative error {error:.1e}, limit {tolerance:.0e}")
    return max(errors)


def seconds(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def peak_memory():
    """The most resident bytes that this process has had."""
    if sys.platform == "linux":  # Its `ru_maxrss` would start at the parent's.
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) << 10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def race(runners, settings):
    """The median seconds of a call, by name."""
    samples = {name: [] for name in runners}
    for _ in range(settings.rounds):
        for name, run in runners.items():
            time.sleep(PAUSE)
            # The first call wakes the threads and refills the caches, which matters only if it is short.
            first = seconds(run)
            turn = [first] if first > 2 * TURN else []
            deadline = time.perf_counter() + TURN
            while not turn or (first <= 2 * TURN and time.perf_counter() < deadline):
                turn.append(seconds(run))
            samples[name] += turn
    return {name: statistics.median(times) for name, times in samples.items()}


def in_child(function, *arguments, **environment):
    """The result of `function(*arguments)` in a fresh process. Both travel as JSON."""
    program = (
        f"import json, sys; from {function.__module__} import {function.__name__} as function; "
        "print(); print(json.dumps(function(*json.loads(sys.argv[1]))))"
    )
    output = subprocess.check_output(
        [sys.executable, "-c", program, json.dumps(arguments)],
        env=os.environ | environment,
        cwd=Path(__file__).parent.parent,
    )
    return json.loads(output.splitlines()[-1])
