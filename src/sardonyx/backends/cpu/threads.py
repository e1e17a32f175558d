"""The process's one pool of worker threads. They are native threads, which Python's interpreter knows nothing of."""

from __future__ import annotations

import ctypes
import os
import sys
import threading
import time
from typing import Any

from sardonyx.backends.cpu import jit
from sardonyx.backends.cpu.codegen.arguments import WORD
from sardonyx.backends.cpu.codegen.runner import SPACING, PerThread, Pool, WorkerKernel, pool_words
from sardonyx.backends.cpu.target import host_target
from sardonyx.limits import check_time

MAX_THREADS = 1024
_CLOCK_MONOTONIC_COARSE = 6
_PYTHON_FUNCTIONS = {
    Pool.ACQUIRE: "PyThread_acquire_lock",
    Pool.RELEASE: "PyThread_release_lock",
    Pool.RELEASE_GIL: "PyEval_SaveThread",
    Pool.ACQUIRE_GIL: "PyEval_RestoreThread",
    Pool.THIS_THREAD: "PyThread_get_thread_ident",
    Pool.CALL: "PyObject_CallNoArgs",
    Pool.EXCEPTION: "PyErr_Occurred",
    Pool.NEW_INTEGER: "PyLong_FromLongLong",
}


class _Workers:
    """Python's own C functions start the threads and put them to sleep, which works on every platform."""

    def __init__(self) -> None:
        # Workers read the pool until the process ends, so its memory is never freed.
        self._words = pool_words(MAX_THREADS)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object((self._words, check_time)))
        self.address = self._words.ctypes.data
        self._forget_threads()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._forget_threads)

    def _forget_threads(self) -> None:
        """A forked child has the pool's memory but none of its threads."""
        self._lock = threading.Lock()
        self.threads = 1
        self._words[:] = 0
        if sys.platform == "win32":
            functions = {
                Pool.YIELD: ctypes.windll.kernel32.SwitchToThread,
                Pool.READ_CLOCK: ctypes.windll.kernel32.GetTickCount64,
            }
        else:
            functions = {Pool.YIELD: ctypes.CDLL(None).sched_yield, Pool.READ_CLOCK: ctypes.CDLL(None).clock_gettime}
            self._words[Pool.CLOCK] = _CLOCK_MONOTONIC_COARSE if sys.platform == "linux" else time.CLOCK_MONOTONIC
        functions |= {position: getattr(ctypes.pythonapi, name) for position, name in _PYTHON_FUNCTIONS.items()}
        for position, function in functions.items():
            self._words[position] = ctypes.cast(function, ctypes.c_void_p).value or 0
        # Calling any Python function also runs the handlers of pending signals.
        self._words[Pool.CALLBACK], self._words[Pool.TRUE] = id(check_time), id(True)
        self._words[Pool.MAIN_THREAD] = threading.main_thread().ident or 0

    def grow(self, threads: int) -> None:
        """Starts workers until there are `threads` threads, counting the caller."""
        with self._lock:
            while self.threads < threads:
                per_thread = Pool.PER_THREAD + self.threads * SPACING
                lock = _c_function("PyThread_allocate_lock")()
                _c_function("PyThread_acquire_lock", 2)(lock, 1)
                self._words[per_thread + PerThread.LOCK] = lock
                self._words[per_thread + PerThread.NUMBER] = self.threads
                worker = jit.address_of(WorkerKernel(), host_target())
                # If the system refuses a thread, the others take its tasks.
                _c_function("PyThread_start_new_thread", 2)(worker, self.address + per_thread * WORD)
                self.threads += 1


def _c_function(name: str, parameters: int = 0) -> Any:
    return ctypes.PYFUNCTYPE(ctypes.c_void_p, *[ctypes.c_void_p] * parameters)((name, ctypes.pythonapi))


WORKERS = _Workers()
