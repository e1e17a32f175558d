"""A short seeded run, and proof that the guard pages work."""

import ctypes
import faulthandler
import multiprocessing
import signal
import sys

import numpy as np
import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the fuzzer's memory cap reads /proc")


def test_mutants():
    from tests.fuzzing.trial import findings

    assert list(findings(range(0, 1200, 3))) == []


def read_byte(at_start, offset):
    from tests.fuzzing.guards import guard_arrays

    faulthandler.disable()
    guard_arrays(at_start)
    array = np.zeros(12, np.uint8)
    ctypes.string_at(array.ctypes.data + offset, 2)


@pytest.mark.parametrize(("at_start", "offset", "survives"), [(0, 10, 1), (0, 11, 0), (1, 0, 1), (1, -1, 0)])
def test_guards(at_start, offset, survives):
    child = multiprocessing.get_context("fork").Process(target=read_byte, args=(at_start, offset))
    child.start()
    child.join()
    assert child.exitcode == (0 if survives else -signal.SIGSEGV)
