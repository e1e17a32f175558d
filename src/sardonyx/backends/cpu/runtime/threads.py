"""The process's one pool of worker threads. They are native: started here, and never again seen by Python."""

from __future__ import annotations

import contextlib
import ctypes
import os
import sys
import threading
from collections.abc import Iterator
from typing import Any

from sardonyx.backends.cpu.codegen.records import WORD
from sardonyx.backends.cpu.codegen.runner import SPACING, Pool, Seat, WorkerKernel, pool_words
from sardonyx.backends.cpu.runtime import jit
from sardonyx.backends.cpu.target import host_target

MOST_THREADS = 1024


class _Workers:
    """Python's own C functions start the threads and put them to sleep, which works on every platform."""

    def __init__(self) -> None:
        # Workers read the pool until the process ends, so its memory is never freed.
        self._words = pool_words(MOST_THREADS)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._words))
        self.address = self._words.ctypes.data
        self._forget_threads()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._forget_threads)

    def _forget_threads(self) -> None:
        """A forked child has the pool's memory but none of its threads."""
        self._lock, self._stop_lock = threading.Lock(), threading.Lock()
        self.threads = 1
        self._words[:] = 0
        if sys.platform == "win32":
            self._words[Pool.YIELD] = _address(ctypes.windll.kernel32.SwitchToThread)
        else:
            self._words[Pool.YIELD] = _address(ctypes.CDLL(None).sched_yield)
        self._words[Pool.ACQUIRE] = _address(ctypes.pythonapi.PyThread_acquire_lock)
        self._words[Pool.RELEASE] = _address(ctypes.pythonapi.PyThread_release_lock)

    def grow(self, threads: int) -> None:
        """See to it that there are workers for `threads`, of which the caller is one."""
        with self._lock:
            while self.threads < threads:
                seat = Pool.SEATS + self.threads * SPACING
                lock = _c_function("PyThread_allocate_lock")()
                _c_function("PyThread_acquire_lock", 2)(lock, 1)
                self._words[seat + Seat.LOCK], self._words[seat + Seat.NUMBER] = lock, self.threads
                worker = jit.address_of(WorkerKernel(), host_target())
                # If the system refuses a thread, the others take its tasks.
                _c_function("PyThread_start_new_thread", 2)(worker, self.address + seat * WORD)
                self.threads += 1

    @contextlib.contextmanager
    def stopping(self, arena: int) -> Iterator[None]:
        """Meanwhile, the run whose arena has this address skips its tasks and ends with a fault."""
        with self._stop_lock:
            try:
                self._words[Pool.STOP] = arena
                yield
            finally:
                self._words[Pool.STOP] = 0


def _address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def _c_function(name: str, parameters: int = 0) -> Any:
    return ctypes.PYFUNCTYPE(ctypes.c_void_p, *[ctypes.c_void_p] * parameters)((name, ctypes.pythonapi))


WORKERS = _Workers()
