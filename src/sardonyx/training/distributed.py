"""The processes that train one model together, each on its share of every batch."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from functools import cache
from typing import Any, TypeVar

import numpy as np

from sardonyx.errors import UnsupportedError
from sardonyx.host import allowed_cores, available_cores
from sardonyx.ir.dtypes import Array

#: Gradients travel in buckets of this size: few messages, and no scratch space the size of the model.
_BUCKET_BYTES = 16 * 2**20

_T = TypeVar("_T")


class Group:
    """A single process, for which every collective operation is nothing to do."""

    rank = 0
    size = 1

    def abort(self, status: int) -> None:
        """End the other processes, which would otherwise wait for this one forever."""

    def threads(self) -> int | None:
        """This process's share of the machine's cores; None for all."""
        return None

    def sum(self, *numbers: float) -> tuple[float, ...]:
        return numbers

    def gather(self, own: _T) -> list[_T]:
        """Each process's value, in the order of their ranks."""
        return [own]

    def add_up(self, blocks: Iterable[Array]) -> None:
        """Replace each flat array by its sum over the processes."""

    def broadcast(self, arrays: Iterable[Array]) -> None:
        """Replace each array by that of rank 0."""


@cache
def join(distributed: bool) -> Group:
    """The group that this process belongs to."""
    return _MpiGroup() if distributed else Group()


class _MpiGroup(Group):
    """All the processes of an MPI job. From its creation on, an uncaught exception in one ends them all."""

    def __init__(self) -> None:
        try:
            from mpi4py import MPI
        except (ImportError, RuntimeError) as error:
            raise UnsupportedError(
                f"distributed training needs an MPI library and an extra: pip install 'sardonyx[mpi]' ({error})"
            ) from error
        self._mpi: Any = MPI
        self._world: Any = MPI.COMM_WORLD
        self.rank, self.size = self._world.rank, self._world.size
        report = sys.excepthook

        def report_and_abort(*exception: Any) -> None:
            report(*exception)
            self.abort(1)

        sys.excepthook = report_and_abort

    def abort(self, status: int) -> None:
        if self.size > 1:
            sys.stdout.flush()
            sys.stderr.flush()
            self._world.Abort(status)

    def threads(self) -> int | None:
        machine = self._world.Split_type(self._mpi.COMM_TYPE_SHARED)
        own = allowed_cores()
        sharers = sum(not own.isdisjoint(other) for other in machine.allgather(own))
        machine.Free()
        return max(1, available_cores() // sharers)

    def sum(self, *numbers: float) -> tuple[float, ...]:
        array = np.array(numbers, np.float64)
        self._world.Allreduce(self._mpi.IN_PLACE, array)
        return tuple(array.tolist())

    def gather(self, own: _T) -> list[_T]:
        return list(self._world.allgather(own))

    def add_up(self, blocks: Iterable[Array]) -> None:
        for block in blocks:
            length = _BUCKET_BYTES // block.itemsize
            for start in range(0, block.size, length):
                self._world.Allreduce(self._mpi.IN_PLACE, block[start : start + length])

    def broadcast(self, arrays: Iterable[Array]) -> None:
        for array in arrays:
            self._world.Bcast(array.reshape(-1))
