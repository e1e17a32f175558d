"""The frame of a routine's kernel whose tasks each take some rows; see `schedule.rows`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from sardonyx.backends.cpu.codegen.arguments import TASK, ArgumentBuffer, should_stop
from sardonyx.backends.cpu.codegen.builder import IRValue, Module
from sardonyx.backends.cpu.codegen.tasks import split_block


class RowTaskArguments(NamedTuple):
    #: The routine's own arguments.
    own: Any
    #: The rows in all, and in each task.
    rows: Any
    row_block: Any
    #: The address of the scratch memory, and each thread's share of it.
    scratch: Any
    scratch_bytes: Any


class RowTask:
    """Starts a task function. `fields` are those of the routine's own arguments."""

    def __init__(self, module: Module, name: str, fields: Sequence[str]) -> None:
        self.code, (buffer, self.frame, task, thread, previous) = module.function(name, TASK)
        shared = ArgumentBuffer(buffer, self.frame, RowTaskArguments._fields)
        self.arguments = shared.nested("own", fields)
        _, self.first_row, self.end_row = split_block(task, shared["rows"], shared["row_block"])
        #: This thread's memory. It keeps its contents from one task of a call to the next.
        self.scratch = shared.address("scratch") + thread * shared["scratch_bytes"]
        self.is_threads_first = previous < 0

    def rows(self) -> Iterator[IRValue]:
        return self.code.loop(self.first_row, self.end_row)

    def poll(self) -> None:
        """Returns from the task if a time limit or Ctrl-C has ended the run. A row that may take long needs this."""
        with self.code.when(should_stop(self.frame)):
            self.code.ret()
