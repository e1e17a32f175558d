"""Bounds on what a model may ask for, and on how long a run may take."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager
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


#: When this thread's run must end on the monotonic clock, and the timeout that said so.
_deadline: ContextVar[tuple[float, float] | None] = ContextVar("deadline", default=None)


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """Inside, `check_time` raises once `seconds` have passed."""
    if not (isinstance(seconds, Real) and seconds > 0):
        raise InputError(f"timeout must be a positive number of seconds or None, not {seconds!r}")
    own = time.monotonic() + seconds, seconds
    token = _deadline.set(min(own, _deadline.get() or own))
    try:
        yield
    finally:
        _deadline.reset(token)


def has_time_limit() -> bool:
    return _deadline.get() is not None


def check_time() -> None:
    if (deadline := _deadline.get()) and time.monotonic() > deadline[0]:
        raise TimeLimitError(f"the run was stopped at its time limit of {deadline[1]:g} s")
