"""How kernels get their arguments.

All arguments of a specialization lie in one table of 64-bit words. An *argument buffer* is a run of words that Python
fills from a tuple, and that generated code reads by the same field names. A field that is itself a tuple lies elsewhere
in the table, and its word holds the distance to it in bytes.

Addresses differ between runs, so the table holds an address as an offset from a slot of the run's *frame*.
"""

from __future__ import annotations

from collections.abc import Sequence
from enum import IntEnum
from typing import Any

from sardonyx.backends.cpu.codegen.builder import I64, POINTER, IRValue

WORD = 8

#: An element of a GEMM's result, in every weight format.
C_BYTES = 4


class Slot(IntEnum):
    """The words of a frame, which lies at the start of the run's arena."""

    #: Zero, for addresses that are the same in every run.
    ABSOLUTE = 0
    STATUS = 1
    POOL = 2
    #: The function that tells whether the run should stop; see `runner._write_poll`.
    POLL = 3
    #: When the interpreter is next to be asked, or 0 for never; and the nanoseconds between two such times.
    DUE = 4
    INTERVAL = 5
    #: The thread that made the call, and its Python thread state.
    CALLER = 6
    THREAD_STATE = 7
    #: The run's input and output arrays follow.
    ARENA = 8


class Status(IntEnum):
    """How native code ended. Anything but DONE and STOPPED is a *trap*."""

    DONE = 0
    #: A time limit or a signal handler has raised an exception.
    STOPPED = 1
    INDEX_OUT_OF_RANGE = 2
    DIVISION_BY_ZERO = 3
    WEIGHT_NOT_FINITE = 4


def slot(frame: IRValue, which: Slot) -> IRValue:
    return frame + int(which) * WORD


#: The parameters of a task: its record, the frame, the task's number, the thread's number, and the number of the
#: task of this step that the thread has just done, or -1.
TASK = (POINTER, POINTER, I64, I64, I64)


class ArgumentBuffer:
    """Reads a record in generated code."""

    def __init__(self, start: IRValue, frame: IRValue, fields: Sequence[str] = ()) -> None:
        self.start, self.frame, self._fields = start, frame, fields

    def __getitem__(self, field: str | int | IRValue) -> IRValue:
        index = self._fields.index(field) if isinstance(field, str) else field
        return self.start.code.load(self.start + index * WORD)

    def nested(self, field: str | int | IRValue, fields: Sequence[str] = ()) -> ArgumentBuffer:
        return ArgumentBuffer(self.start + self[field], self.frame, fields)

    def function(self, field: str) -> IRValue:
        return self[field].convert("inttoptr", POINTER)

    def address(self, field: str | int) -> IRValue:
        address = self.nested(field, ("slot", "offset"))
        return self.start.code.load(self.frame + address["slot"] * WORD, POINTER) + address["offset"]

    def offset(self, field: str, index: IRValue) -> IRValue:
        """Where element number `index` lies along the axes that `axes_record` put in `field`."""
        code, axes = self.start.code, self.nested(field)
        rest, total = code.variable(index), code.variable(0)
        last = axes[0] * 2 - 1
        for position in code.loop(1, last, 2):
            size = axes[position]
            total.value += rest.value % size * axes[position + 1]
            rest.value //= size
        return total.value + rest.value * axes[last + 1]

    def list_offsets(self, field: str, first: IRValue, count: IRValue, table: IRValue) -> None:
        """Fills `table` with those of `count` elements from `first` on. Along the last axis, they take no division."""
        code, axes = self.start.code, self.nested(field)
        size, stride, done = axes[1], axes[2], code.variable(0)
        with code.repeat_while(lambda: done.value < count):
            index, place = first + done.value, table + done.value * WORD
            start, run = self.offset(field, index), code.minimum(count - done.value, size - index % size)
            for within in code.loop(0, run):
                code.store(place + within * WORD, start + within * stride)
            done.value += run


def axes_buffer(axes: Sequence[tuple[Any, Any]]) -> tuple[Any, ...]:
    """Sizes and strides, given outermost first, in the form that `Record.offset` reads."""
    axes = axes or [(1, 0)]
    return (len(axes), *(word for axis in reversed(axes) for word in axis))


def innermost_stride(record: tuple[Any, ...]) -> Any:
    """Of an `axes_record`."""
    return record[2]


def end_run(frame: IRValue, status: Status) -> None:
    """The run ends after this step."""
    frame.code.store(slot(frame, Slot.STATUS), frame.code.constant(status))


def should_stop(frame: IRValue) -> IRValue:
    code = frame.code
    return code.call(code.load(slot(frame, Slot.POLL), POINTER), I64, frame).differs(0)
