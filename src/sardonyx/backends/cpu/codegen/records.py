"""How kernels get their arguments.

All arguments of a plan lie in one table of 64-bit words. A *record* is a run of words that Python fills from
a tuple and generated code reads by the same field names. A field that is itself a tuple lies elsewhere in the
table, and its word holds the distance to it in bytes.

Addresses differ between runs, so the table holds an `Address` as a slot of the run's *frame* and an offset.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from sardonyx.backends.cpu.codegen.ir import I64, POINTER, Value

WORD = 8

#: The slots of a frame. The run's input and output arrays follow.
ABSOLUTE_SLOT, FAULT_SLOT, ARENA_SLOT = range(3)

#: The parameters of a task: its record, the frame, the task's number, the thread's number, and the number of the
#: task of this step that the thread has just done, or -1.
TASK = (POINTER, POINTER, I64, I64, I64)


class Address(NamedTuple):
    slot: Any
    offset: Any


class Record:
    """Reads a record in generated code."""

    def __init__(self, start: Value, frame: Value, fields: Sequence[str] = ()) -> None:
        self.start, self.frame, self._fields = start, frame, fields

    def __getitem__(self, field: str | int | Value) -> Value:
        index = self._fields.index(field) if isinstance(field, str) else field
        return self.start.code.load(self.start + index * WORD)

    def nested(self, field: str | int | Value, fields: Sequence[str] = ()) -> Record:
        return Record(self.start + self[field], self.frame, fields)

    def function(self, field: str) -> Value:
        return self[field].convert("inttoptr", POINTER)

    def address(self, field: str | int) -> Value:
        address = self.nested(field, Address._fields)
        return self.start.code.load(self.frame + address["slot"] * WORD, POINTER) + address["offset"]

    def offset(self, field: str, index: Value) -> Value:
        """Where element number `index` lies along the axes that `axes_record` put in `field`."""
        code, axes = self.start.code, self.nested(field)
        rest, total = code.variable(index), code.variable(0)
        last = axes[0] * 2 - 1
        for position in code.loop(1, last, 2):
            size = axes[position]
            total.value += rest.value % size * axes[position + 1]
            rest.value //= size
        return total.value + rest.value * axes[last + 1]

    def list_offsets(self, field: str, first: Value, count: Value, table: Value) -> None:
        """Fills `table` with those of `count` elements from `first` on. Along the last axis, they take no division."""
        code, axes = self.start.code, self.nested(field)
        size, stride, done = axes[1], axes[2], code.variable(0)
        with code.repeat_while(lambda: done.value < count):
            index, place = first + done.value, table + done.value * WORD
            start, run = self.offset(field, index), code.minimum(count - done.value, size - index % size)
            for within in code.loop(0, run):
                code.store(place + within * WORD, start + within * stride)
            done.value += run


def axes_record(axes: Sequence[tuple[Any, Any]]) -> tuple[Any, ...]:
    """Sizes and strides, given outermost first, in the form that `Record.offset` reads."""
    axes = axes or [(1, 0)]
    return (len(axes), *(word for axis in reversed(axes) for word in axis))


def innermost_stride(record: tuple[Any, ...]) -> Any:
    """Of an `axes_record`."""
    return record[2]


def raise_fault(frame: Value) -> None:
    """Stop the run after this step. The reference device then repeats it, and explains or overcomes the fault."""
    frame.code.store(frame + FAULT_SLOT * WORD, frame.code.constant(1))
