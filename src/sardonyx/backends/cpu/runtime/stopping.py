"""Stopping native code at a time limit or at Ctrl-C.

Python handles signals only between its own instructions. So long work goes to another thread while the caller
waits where it can be interrupted, and then tells the runner to skip its remaining tasks. Short work is called
directly, and pays nothing.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import partial

from sardonyx.backends.cpu.runtime.program import native_runner
from sardonyx.backends.cpu.runtime.threads import WORKERS
from sardonyx.formats.alignment import aligned
from sardonyx.ir.dtypes import Array
from sardonyx.limits import check_time, has_time_limit

#: In operations: about ten milliseconds, by which a time limit may be overrun, and about half a second, for which
#: Ctrl-C may have to wait. Handing work to a thread takes about a tenth of a millisecond.
_BRIEF, _BEARABLE = 10**9, 5 * 10**10
_POLL_SECONDS = 0.02


def stoppable_runner(work: int) -> Callable[[int, tuple[Array, ...]], int]:
    """The native runner, for a stretch of about `work` operations."""
    return native_runner() if work < _BRIEF else partial(_run, work >= _BEARABLE)


def _run(is_long: bool, start: int, arrays: tuple[Array, ...]) -> int:
    native = native_runner()
    if not (is_long or has_time_limit()):
        return native(start, arrays)
    status: list[int] = []
    begun, done = threading.Lock(), threading.Event()

    def work() -> None:
        if begun.acquire(blocking=False):
            status.append(native(start, arrays))
            done.set()

    try:
        try:
            threading.Thread(target=work, name="sardonyx run").start()
        except RuntimeError:  # The interpreter is shutting down, or the system has no thread to give.
            work()
        while not done.wait(_POLL_SECONDS):
            check_time()
    except BaseException:
        if not begun.acquire(blocking=False):
            _stop(arrays[0], done)
        raise
    return status[0]


def _stop(memory: Array, done: threading.Event) -> None:
    """Returns only once no kernel uses the run's memory, however often the user presses Ctrl-C."""
    while not done.is_set():
        try:
            with WORKERS.stopping(aligned(memory).ctypes.data):
                done.wait()
        except KeyboardInterrupt:
            continue
