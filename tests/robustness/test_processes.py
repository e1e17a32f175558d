"""Threads, child processes, a clean exit, and memory that stays flat."""

import gc
import multiprocessing
import os
import subprocess
import sys
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import numpy as np
import pytest

import sardonyx as sx
from tests.support.matching import assert_same
from tests.support.models import residual_stack

MODEL = residual_stack(2).SerializeToString()
#: Enough for several threads to share each step.
MANY_ROWS = 50_000
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it forks, or reads /proc")


def feeds(rows):
    return {"x": np.random.default_rng(rows).standard_normal((rows, 8), np.float32)}


@cache
def expected(rows):
    return sx.Evaluator(MODEL, "reference").run(None, feeds(rows))


def check(evaluator, rows):
    assert_same(evaluator.run(None, feeds(rows)), expected(rows), atol=1e-5)


def test_one_evaluator_serves_many_threads(device):
    evaluator = sx.Evaluator(MODEL, device)
    # More shapes than the device remembers, from a cold start, with large runs that compete for the workers.
    sizes = [rows if rows % 20 else MANY_ROWS + rows for rows in range(1, 160)] * 2
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda rows: check(evaluator, rows), sizes))


@on_linux
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_fork_while_another_thread_runs():
    evaluator = sx.Evaluator(MODEL)
    check(evaluator, MANY_ROWS)
    given = feeds(MANY_ROWS)
    with ThreadPoolExecutor(1) as pool:
        for _ in range(3):
            pool.submit(lambda: [evaluator.run(None, given) for _ in range(50)])
            child = multiprocessing.get_context("fork").Process(target=check, args=(evaluator, MANY_ROWS), daemon=True)
            child.start()
            child.join(120)
            assert child.exitcode == 0


SCRIPT = """
import multiprocessing, threading, numpy as np, onnx, sardonyx as sx

def run(_=None):
    square = np.ones((300, 300), np.float32)
    return sx.Evaluator(onnx.helper.make_node("MatMul", ["x", "x"], ["y"])).run(None, {"x": square})[0][0, 0]

if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(run(), pool.apply(run))
    threading.Thread(target=lambda: list(iter(run, None)), daemon=True).start()
    print(run())
"""


def test_spawn_and_an_exit_in_the_middle_of_a_run(tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    finished = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=300)
    assert (finished.returncode, finished.stdout.split(), finished.stderr) == (0, ["300.0"] * 3, "")


@on_linux
def test_idle_workers_sleep():
    def running_threads():
        states = [
            (task / "stat").read_text().rpartition(")")[2].split()[0] for task in Path("/proc/self/task").iterdir()
        ]
        return states.count("R")

    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("with one core there are no workers")
    check(sx.Evaluator(MODEL), MANY_ROWS)
    for _ in range(3000):
        time.sleep(0.01)
        if running_threads() == 1:
            return
    pytest.fail("a thread keeps running")


def growth(action, warm_up, count):
    """The bytes that `count` further calls leave behind."""
    tracemalloc.start()
    try:
        marks = []
        for indices in (range(warm_up), range(warm_up, warm_up + count)):
            for index in indices:
                action(index)
            gc.collect()
            sys._clear_type_cache()  # It holds a few thousand strings that C code looked attributes up by.
            marks.append(tracemalloc.get_traced_memory()[0])
        return marks[1] - marks[0]
    finally:
        tracemalloc.stop()


def test_runs_leave_nothing_behind(device):
    evaluator, given = sx.Evaluator(MODEL, device), feeds(3)
    evaluator.run(None, given)
    assert growth(lambda _: evaluator.run(None, given), 10, 1000) < 8000


def test_shapes_leave_nothing_behind_once_the_caches_are_full():
    evaluator = sx.Evaluator(MODEL)
    evaluator.run(None, feeds(1500))
    assert growth(lambda index: evaluator.run(None, feeds(1500 - index)), 1200, 300) < 100_000


def test_evaluators_leave_nothing_behind(device):
    check(sx.Evaluator(MODEL, device), 3)
    assert growth(lambda _: sx.Evaluator(MODEL, device).run(None, feeds(3)), 5, 20) < 20_000
