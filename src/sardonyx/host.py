"""What this process may use of the machine: the hardware, less what affinity and control groups withhold."""

from __future__ import annotations

import contextlib
import gc
import importlib
import math
import os
import pkgutil
import sys
import threading
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")


def allowed_cores() -> set[int]:
    """The numbers of the cores that this process may run on."""
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def available_cores(cgroups: Path = _CGROUPS) -> int:
    """How many threads can run at once."""
    quotas = _settings(cgroups, "cpu.max", "cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")
    return min([len(allowed_cores()), *(math.ceil(quota / period) for quota, period in quotas if quota > 0)])


@cache
def available_memory(cgroups: Path = _CGROUPS) -> int:
    """In bytes. Where the system does not tell, only its refusal to allocate is a limit."""
    physical = sys.maxsize
    with contextlib.suppress(AttributeError, ValueError, OSError):
        physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([physical, *(limit for (limit,) in _settings(cgroups, "memory.max", "memory/memory.limit_in_bytes"))])


def _settings(cgroups: Path, name: str, *version1: str) -> Iterator[tuple[int, ...]]:
    """The numbers in the file `name` of this process's group and of those above it, and in the older files."""
    own = Path()
    with contextlib.suppress(OSError, IndexError):
        own = Path(Path("/proc/self/cgroup").read_text().partition("0::/")[2].splitlines()[0])
    places = [[cgroups / group / name] for group in (own, *own.parents)]
    for files in (*places, [cgroups / each for each in version1]):
        try:
            numbers = tuple(int(word) for file in files for word in file.read_text().split())
        except (OSError, ValueError):  # No such file, or "max".
            continue
        if numbers:
            yield numbers


@contextlib.contextmanager
def collection_paused() -> Iterator[None]:
    """For work that builds many objects and drops few. Python's cycle collector would take a third of its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def in_background(work: Callable[[], object]) -> Callable[[], None]:
    """Starts work that only saves time: the caller must do whatever it leaves undone. The result waits for it."""

    def attempt() -> None:
        with contextlib.suppress(Exception):  # The caller meets the same error.
            work()

    thread = threading.Thread(target=attempt, name="sardonyx")
    try:
        thread.start()
    except RuntimeError:  # The interpreter is shutting down, or the system has no thread to give.
        return lambda: None
    return thread.join


@cache
def import_submodules(package: str) -> None:
    """Imports every module of a package whose modules register themselves."""
    for module in pkgutil.walk_packages(importlib.import_module(package).__path__, f"{package}."):
        importlib.import_module(module.name)
