"""Bounds on what a model may ask for, and on how long a run may take."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, fields
from numbers import Integral, Real

from sardonyx.errors import InputError, LimitError, TimeLimitError
from sardonyx.host import available_memory


@dataclass(frozen=True, kw_only=True)
class Limits:
    """What an `Evaluator` or a `Trainer` refuses to exceed. The defaults are far above what real models need."""

    #: Bytes for the values that one run computes. By default, all that the machine or the container has.
    memory: int = field(default_factory=available_memory)
    #: How deep subgraphs and calls of functions may lie within each other.
    nesting: int = 48
    #: How many nodes the calls of functions may expand to.
    expansion: int = 1_000_000

    def __post_init__(self) -> None:
        for each in fields(self):
            if not isinstance(value := getattr(self, each.name), Integral) or value < 1:
                raise InputError(f"the limit on {each.name} must be a positive integer, not {value!r}")

    def check_memory(self, size: int, what: str) -> None:
        if size > self.memory:
            raise LimitError(
                f"{what} would need {size:,} bytes of memory, but the limit is {self.memory:,}; see Limits(memory=...)"
            )


def exhausted(error: MemoryError | RecursionError) -> LimitError:
    """The error to raise when the machine or Python gives out before a limit is reached."""
    if isinstance(error, RecursionError):
        return LimitError("the model nests too deeply for Python's stack; see sys.setrecursionlimit")
    return LimitError(f"there is not enough memory. {error}".strip())


#: The conditions on which this thread's run must stop, each with the message for its error.
_stop_conditions: ContextVar[tuple[tuple[Callable[[], bool], str], ...]] = ContextVar("stop_conditions", default=())


@contextmanager
def stop_when(condition: Callable[[], bool], message: str) -> Iterator[None]:
    """Inside, `check_time` raises once `condition` holds. Another thread may make it hold, to cancel the run."""
    token = _stop_conditions.set((*_stop_conditions.get(), (condition, message)))
    try:
        yield
    finally:
        _stop_conditions.reset(token)


def time_limit(seconds: float) -> AbstractContextManager[None]:
    """Inside, `check_time` raises once `seconds` have passed."""
    if not (isinstance(seconds, Real) and seconds > 0):
        raise InputError(f"timeout must be a positive number of seconds or None, not {seconds!r}")
    deadline = time.monotonic() + seconds
    message = f"the run was stopped at its time limit of {float(seconds):g} s"
    return stop_when(lambda: time.monotonic() > deadline, message)


def has_time_limit() -> bool:
    """Whether `check_time` can raise. If not, compiled code need not call it."""
    return _stop_conditions.get() != ()


def check_time() -> None:
    for condition, message in _stop_conditions.get():
        if condition():
            raise TimeLimitError(message)
