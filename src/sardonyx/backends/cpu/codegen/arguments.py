"""How kernels get their arguments.

All arguments of a specialization are in one *table* of 64-bit words. An *argument buffer* is a struct in that table:
Python fills it from a named tuple, and generated code reads it by the same field names. A field that is itself a tuple
is stored elsewhere in the table, and its word holds the distance in bytes from the start of the outer buffer.

Addresses differ between runs. So the table holds an address as a pair: a slot of the run's *frame*, which holds a base
pointer, and an offset from that.
"""

from __future__ import annotations

from collections.abc import Sequence
from enum import IntEnum
from typing import Any

from sardonyx.backends.cpu.codegen.builder import I64, POINTER, IRValue

WORD = 8

#: The size of an element of a GEMM's C, in every weight format.
C_BYTES = 4


class Slot(IntEnum):
    """The words of the frame, which holds the state of one run at the start of its arena."""

    #: Holds 0: the base of addresses that are the same in every run.
    ABSOLUTE = 0
    STATUS = 1
    POOL = 2
    #: The function that tells whether the run should stop; see `runner._write_poll`.
    POLL = 3
    #: The time of the next callback into Python, or 0 for never, and the interval between callbacks, in nanoseconds.
    DUE = 4
    INTERVAL = 5
    #: The thread that made the call, and its Python thread state.
    CALLER = 6
    THREAD_STATE = 7
    #: The arena's address. Those of the run's input and output arrays follow it.
    ARENA = 8


class Status(IntEnum):
    """How native code ended. Anything but DONE and STOPPED is a *trap*."""

    DONE = 0
    #: A time limit or a signal handler has raised an exception.
    STOPPED = 1
    INDEX_OUT_OF_RANGE = 2
    DIVISION_BY_ZERO = 3
    WEIGHT_NOT_FINITE = 4
    #: A result whose size depends on data needs more room. The run is repeated with a larger capacity.
    CAPACITY_EXCEEDED = 5
    #: An input that an operator allows only in some range, such as a threshold, lies outside it.
    VALUE_OUT_OF_RANGE = 6


def slot(frame: IRValue, which: Slot) -> IRValue:
    return frame + int(which) * WORD


#: The parameters of a task function: its argument buffer, the frame, the task's number, the thread's number, and the
#: number of the previous task that this thread ran for the same command, or -1.
TASK = (POINTER, POINTER, I64, I64, I64)


class ArgumentBuffer:
    """Generates the code that reads an argument buffer. A field is given by its name or its position."""

    def __init__(self, start: IRValue, frame: IRValue, fields: Sequence[str] = ()) -> None:
        self.start, self.frame, self._fields = start, frame, fields

    def __getitem__(self, field: str | int | IRValue) -> IRValue:
        index = self._fields.index(field) if isinstance(field, str) else field
        return self.start.code.load(self.start + index * WORD)

    def nested(self, field: str | int | IRValue, fields: Sequence[str] = ()) -> ArgumentBuffer:
        return ArgumentBuffer(self.start + self[field], self.frame, fields)

    def pointer(self, field: str) -> IRValue:
        """A field that holds an absolute address, such as a kernel's."""
        return self[field].convert("inttoptr", POINTER)

    def address(self, field: str | int) -> IRValue:
        """A field that holds a frame slot and an offset, resolved to a pointer."""
        address = self.nested(field, ("slot", "offset"))
        return self.start.code.load(self.frame + address["slot"] * WORD, POINTER) + address["offset"]

    def offset(self, field: str, index: IRValue) -> IRValue:
        """The offset of the element with the flat index `index`, along the axes of the `axes_buffer` in `field`."""
        code, axes = self.start.code, self.nested(field)
        rest, total = code.variable(index), code.variable(0)
        last = axes[0] * 2 - 1
        for position in code.loop(1, last, 2):
            size = axes[position]
            total.value += rest.value % size * axes[position + 1]
            rest.value //= size
        return total.value + rest.value * axes[last + 1]

    def list_offsets(self, field: str, first: IRValue, count: IRValue, table: IRValue) -> None:
        """Fills `table` with the `offset` of `count` elements from `first` on, without dividing for each of them."""
        code, axes = self.start.code, self.nested(field)
        size, stride, done = axes[1], axes[2], code.variable(0)
        with code.repeat_while(lambda: done.value < count):
            index, entries = first + done.value, table + done.value * WORD
            start, length = self.offset(field, index), code.minimum(count - done.value, size - index % size)
            for within in code.loop(0, length):
                code.store(entries + within * WORD, start + within * stride)
            done.value += length


class StridedTensor:
    """Generates the code that reads a field which holds an address, followed by strides in bytes."""

    def __init__(self, arguments: ArgumentBuffer, field: str, rank: int) -> None:
        fields = arguments.nested(field)
        self._start, self.strides = fields.address(0), [fields[1 + axis] for axis in range(rank)]

    def at(self, *indices: IRValue | int) -> IRValue:
        return sum((stride * index for stride, index in zip(self.strides, indices, strict=False)), start=self._start)


def axes_buffer(axes: Sequence[tuple[Any, Any]]) -> tuple[Any, ...]:
    """Encodes (size, stride) pairs, given outermost first, as their number and then the pairs, innermost first."""
    axes = axes or [(1, 0)]
    return (len(axes), *(word for axis in reversed(axes) for word in axis))


def innermost_stride(axes: tuple[Any, ...]) -> Any:
    """The stride of the innermost axis of an `axes_buffer`."""
    return axes[2]


def end_run(frame: IRValue, status: Status) -> None:
    """Sets the run's status, so that no further command starts."""
    frame.code.store(slot(frame, Slot.STATUS), frame.code.constant(status))


def should_stop(frame: IRValue) -> IRValue:
    code = frame.code
    return code.call(code.load(slot(frame, Slot.POLL), POINTER), I64, frame).differs(0)
