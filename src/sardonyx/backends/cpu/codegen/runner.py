"""The native runner, which walks a plan's steps, and the worker threads that help it.

The runner opens a step to the pool, takes tasks like any worker, closes the step, and waits only for workers
that are inside it. A worker that is asleep or has lost its core therefore delays nobody. Each thread starts on
its own range of tasks, so its data stays in its cache from step to step, and then takes what others have left.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from sardonyx.backends.cpu.codegen.ir import I32, I64, POINTER, VOID, Code, Module, Value
from sardonyx.backends.cpu.codegen.records import ABSOLUTE_SLOT, ARENA_SLOT, FAULT_SLOT, TASK, WORD, Record
from sardonyx.formats.alignment import ALIGNMENT

#: Words between fields that different threads write: two cache lines, since lines are fetched in pairs.
SPACING = 16

#: Pauses before an idle worker sleeps: several hundred microseconds, which bridges the gap between two runs.
_SPINS = 20_000
_SPINS_PER_YIELD = 1024


class Pool(IntEnum):
    """Positions in the pool's shared memory, in words."""

    OPEN = 0
    STEP = 1
    FRAME = 2
    THREADS = 3
    INSIDE = SPACING
    BUSY = 2 * SPACING
    SERIAL = BUSY + 1
    ACQUIRE = 3 * SPACING
    RELEASE = ACQUIRE + 1
    YIELD = ACQUIRE + 2
    #: The address of the arena of a run that is to stop, or 0.
    STOP = ACQUIRE + 3
    SEATS = 4 * SPACING


class Seat(IntEnum):
    """Positions in the memory of one thread. Seat 0 is the runner's."""

    NEXT = 0
    END = 1
    ASLEEP = 2
    LOCK = 3
    NUMBER = 4


class StepRecord(NamedTuple):
    function: Any
    tasks: Any
    arguments: Any
    may_stop: Any


class StretchRecord(NamedTuple):
    """Steps that run without a return to Python."""

    pool: Any
    threads: Any
    count: Any
    steps: Any


@dataclass(frozen=True)
class RunnerKernel:
    """`run(stretch, arrays)` gives 0, or 1 after a fault. `arrays` is a tuple: the arena, inputs and outputs."""

    #: Reading the data pointers here saves a microsecond of Python for each array.
    tuple_items: int = tuple.__basicsize__
    array_data: int = object.__basicsize__
    tuple_length: int = object.__basicsize__
    alignment: int = ALIGNMENT

    def write(self, module: Module, name: str) -> None:
        work = _write_work(module, f"{name}.work")
        code, (record, arrays) = module.function(name, (POINTER, POINTER), I64)
        count = code.load(arrays + self.tuple_length)
        frame = code.emit(POINTER, f"alloca i64, {count + ARENA_SLOT}")
        for slot in (ABSOLUTE_SLOT, FAULT_SLOT):
            code.store(frame + slot * WORD, code.constant(0))
        for index in code.loop(0, count):
            array = code.load(arrays + (index * WORD + self.tuple_items), POINTER)
            code.store(frame + (index + ARENA_SLOT) * WORD, code.load(array + self.array_data))
        arena = frame + ARENA_SLOT * WORD
        code.store(arena, (code.load(arena) + (self.alignment - 1)) & -self.alignment)

        _walk(code, Record(record, frame, StretchRecord._fields), work)
        code.leave(code.constant(0))


class RepeatArguments(NamedTuple):
    turns: Any
    counter: Any
    stretch: Any


@dataclass(frozen=True)
class RepeatKernel:
    """Each task runs a stretch again and again. If the step has only one, the pool is free for that stretch."""

    def write(self, module: Module, name: str) -> None:
        work = _write_work(module, f"{name}.work")
        code, (record, frame, task, *_) = module.function(name, TASK, I64)
        arguments = Record(record, frame).nested(task, RepeatArguments._fields)
        for turn in code.loop(0, arguments["turns"]):
            code.store(arguments.address("counter"), turn)
            _walk(code, arguments.nested("stretch", StretchRecord._fields), work)
        code.leave(code.constant(0))


@dataclass(frozen=True)
class WorkerKernel:
    """The whole life of a worker, given its seat. It holds no Python state."""

    def write(self, module: Module, name: str) -> None:
        work = _write_work(module, f"{name}.work")
        code, (seat,) = module.function(name, (POINTER,))
        number = code.load(_at(seat, Seat.NUMBER))
        pool = seat + (number * SPACING + Pool.SEATS) * -WORD
        seen, idle = code.variable(0), code.variable(0)
        with code.repeat_while(lambda: number >= 0):
            serial = _observe(_at(pool, Pool.OPEN))
            with code.when(serial.differs(0) & serial.differs(seen.value)):
                seen.value = serial
                _atomic("add", _at(pool, Pool.INSIDE), 1)
                # The step may have closed before the runner could see this worker come in.
                with code.when(_observe(_at(pool, Pool.OPEN)).equals(serial)):
                    is_wanted = number < code.load(_at(pool, Pool.THREADS))
                    with code.when(is_wanted):
                        code.call(work, VOID, pool, number)
                        idle.value = code.constant(0)
                _atomic("sub", _at(pool, Pool.INSIDE), 1)
            idle.value += 1
            _pause(code, pool, idle.value)
            with code.when(idle.value > _SPINS):
                _publish(_at(seat, Seat.ASLEEP), 1)
                lock = code.load(_at(seat, Seat.LOCK), POINTER)
                code.call(code.load(_at(pool, Pool.ACQUIRE), POINTER), I32, lock, code.constant(1, I32))
                idle.value = code.constant(0)


def pool_words(seats: int) -> np.ndarray[Any, np.dtype[np.int64]]:
    """Zeroed memory for a pool, starting on a pair of cache lines."""
    words = np.zeros(Pool.SEATS + (seats + 1) * SPACING, np.int64)
    return words[-words.ctypes.data // WORD % SPACING :]


def _walk(code: Code, stretch: Record, work: Value) -> None:
    """Runs the steps, and leaves the function with 1 after a fault."""
    pool = stretch.function("pool")
    steps = stretch.nested("steps")
    for index in code.loop(0, stretch["count"]):
        step = steps.nested(index, StepRecord._fields)
        threads = code.minimum(stretch["threads"], step["tasks"])
        alone = code.variable(threads <= 1)
        with code.when(~alone.value):
            # If another run has the workers, this step goes without them.
            alone.value = _atomic("xchg", _at(pool, Pool.BUSY), 1).differs(0)
            with code.when(~alone.value):
                _share(code, pool, step, threads, work)
                _publish(_at(pool, Pool.BUSY), 0)
        with code.when(alone.value):
            for task in code.loop(0, step["tasks"]):
                _do_task(code, pool, step, task, 0, task - 1)
        with code.when(code.load(stretch.frame + FAULT_SLOT * WORD).differs(0)):
            code.leave(code.constant(1))


def _share(code: Code, pool: Value, step: Record, threads: Value, work: Value) -> None:
    for thread in code.loop(0, threads):
        seat = _seat(pool, thread)
        code.store(_at(seat, Seat.NEXT), step["tasks"] * thread // threads)
        code.store(_at(seat, Seat.END), step["tasks"] * (thread + 1) // threads)
    serial = code.load(_at(pool, Pool.SERIAL)) + 1
    for position, value in ((Pool.SERIAL, serial), (Pool.STEP, step.start), (Pool.FRAME, step.frame)):
        code.store(_at(pool, position), value)
    code.store(_at(pool, Pool.THREADS), threads)
    _publish(_at(pool, Pool.OPEN), serial)
    for thread in code.loop(1, threads):
        seat = _seat(pool, thread)
        with code.when(_observe(_at(seat, Seat.ASLEEP)).differs(0)):
            _publish(_at(seat, Seat.ASLEEP), 0)
            code.call(code.load(_at(pool, Pool.RELEASE), POINTER), VOID, code.load(_at(seat, Seat.LOCK), POINTER))
    code.call(work, VOID, pool, 0)
    _publish(_at(pool, Pool.OPEN), 0)
    waited = code.variable(0)
    with code.repeat_while(lambda: _observe(_at(pool, Pool.INSIDE)).differs(0)):
        waited.value += 1
        _pause(code, pool, waited.value)


def _write_work(module: Module, name: str) -> Value:
    code, (pool, thread) = module.function(name, (POINTER, I64), internal=True)
    frame, threads = code.load(_at(pool, Pool.FRAME), POINTER), code.load(_at(pool, Pool.THREADS))
    step = Record(code.load(_at(pool, Pool.STEP), POINTER), frame, StepRecord._fields)
    previous = code.variable(-1)
    for turn in code.loop(0, threads):
        seat = _seat(pool, (thread + turn) % threads)
        task, end = code.variable(_atomic("add", _at(seat, Seat.NEXT), 1)), code.load(_at(seat, Seat.END))
        with code.repeat_while(lambda: task.value < end):  # noqa: B023
            _do_task(code, pool, step, task.value, thread, previous.value)
            previous.value = task.value
            task.value = _atomic("add", _at(seat, Seat.NEXT), 1)
    return code.address


def _do_task(code: Code, pool: Value, step: Record, task: Value, thread: Value | int, previous: Value) -> None:
    is_stopped = _observe(_at(pool, Pool.STOP)).equals(code.load(step.frame + ARENA_SLOT * WORD))
    is_stopped &= step["may_stop"].differs(0)
    with code.when(is_stopped):
        code.store(step.frame + FAULT_SLOT * WORD, code.constant(1))
    with code.when(~is_stopped):
        code.call(step.function("function"), VOID, step.nested("arguments").start, step.frame, task, thread, previous)


def _pause(code: Code, pool: Value, spins: Value) -> None:
    if code.target.is_x86:
        code.call("llvm.x86.sse2.pause", VOID)
    elif code.target.triple.startswith(("aarch64", "arm64")):
        code.call("llvm.aarch64.isb", VOID, code.constant(15, I32))
    with code.when((spins % _SPINS_PER_YIELD).equals(0)):
        code.call(code.load(_at(pool, Pool.YIELD), POINTER), I32)


def _at(start: Value, position: int) -> Value:
    return start + int(position) * WORD


def _seat(pool: Value, thread: Value) -> Value:
    return pool + (thread * SPACING + Pool.SEATS) * WORD


def _atomic(operation: str, place: Value, operand: int) -> Value:
    return place.code.emit(I64, f"atomicrmw {operation} {place}, i64 {operand} seq_cst")


def _observe(place: Value) -> Value:
    return place.code.emit(I64, f"load atomic i64, {place} seq_cst, align 8")


def _publish(place: Value, value: Value | int) -> None:
    place.code.emit(VOID, f"store atomic {place.code.typed(value, I64)}, {place} seq_cst, align 8")
