"""The native runner, which walks a plan's steps, and the worker threads that help it.

The runner opens a step to the pool, takes tasks like any worker, closes the step, and waits only for workers
that are inside it. A worker that is asleep or has lost its core therefore delays nobody. Each thread starts on
its own range of tasks, so its data stays in its cache from step to step, and then takes what others have left.

Python handles signals only between its own instructions. So before each task the runner reads a coarse clock, and
now and then takes the GIL to call a Python function. If that raises, at Ctrl-C or a time limit, the rest is skipped.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from sardonyx.backends.cpu.codegen.arguments import (
    TASK,
    WORD,
    ArgumentBuffer,
    Slot,
    Status,
    end_run,
    should_stop,
    slot,
)
from sardonyx.backends.cpu.codegen.builder import I32, I64, POINTER, VOID, Code, IRValue, Module, Type

#: Words between fields that different threads write: two cache lines, since lines are fetched in pairs.
SPACING = 16

#: Pauses before an idle worker sleeps: several hundred microseconds, which bridges the gap between two runs.
_SPINS = 20_000
_SPINS_PER_YIELD = 1024
#: Nanoseconds between two looks at the time limit, and between two chances for Ctrl-C.
_TIME_LIMIT_INTERVAL, _SIGNAL_INTERVAL = 10**7, 10**8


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
    #: The C function that reads a clock, and which clock.
    READ_CLOCK = ACQUIRE + 3
    CLOCK = ACQUIRE + 4
    #: Functions of Python's C interface, which `threads.py` names.
    RELEASE_GIL = ACQUIRE + 5
    ACQUIRE_GIL = ACQUIRE + 6
    THIS_THREAD = ACQUIRE + 7
    CALL = ACQUIRE + 8
    EXCEPTION = ACQUIRE + 9
    NEW_INTEGER = ACQUIRE + 10
    #: The Python function to call now and then, the thread that handles signals, and the object `True`.
    CALLBACK = ACQUIRE + 11
    MAIN_THREAD = ACQUIRE + 12
    TRUE = ACQUIRE + 13
    SEATS = 4 * SPACING


class Seat(IntEnum):
    """Positions in the memory of one thread. Seat 0 is the runner's."""

    NEXT = 0
    END = 1
    ASLEEP = 2
    LOCK = 3
    NUMBER = 4


class Command(NamedTuple):
    function: Any
    tasks: Any
    arguments: Any
    may_stop: Any


class CommandList(NamedTuple):
    """Commands that run without a return to Python."""

    threads: Any
    commands: Any


class TableHead(NamedTuple):
    """The first words of a table."""

    pool: Any
    command_list: Any


@dataclass(frozen=True)
class RunnerKernel:
    """A function for Python's METH_FASTCALL convention, which is a microsecond quicker to call than one of ctypes.

    `run(arrays, has_time_limit)` runs a range of commands without the GIL, and gives a `Status`. `arrays` is a tuple:
    the arena, inputs and outputs. Its `self` is an array of the table's address, the first command and the end.
    """

    #: Reading the data pointers here saves a microsecond of Python for each array.
    tuple_items: int = tuple.__basicsize__
    array_data: int = object.__basicsize__
    tuple_length: int = object.__basicsize__

    def write(self, module: Module, name: str) -> None:
        work, poll = _write_work(module, f"{name}.work"), _write_poll(module, f"{name}.poll")
        code, (own, arguments, _) = module.function(name, (POINTER, POINTER, I64), POINTER)
        launch, arrays = code.load(own + self.array_data, POINTER), code.load(arguments, POINTER)
        table, first, end = code.load(launch, POINTER), code.load(launch + WORD), code.load(launch + 2 * WORD)

        def data_of(index: IRValue | int) -> IRValue:
            return code.load(code.load(arrays + (index * WORD + self.tuple_items), POINTER) + self.array_data, POINTER)

        # Not on the stack: at exit, Python ends a daemon thread that asks for the GIL, while workers use its frame.
        frame = data_of(0)
        for index in code.loop(0, code.load(arrays + self.tuple_length)):
            code.store(slot(frame, Slot.ARENA) + index * WORD, data_of(index))
        head = ArgumentBuffer(table, frame, TableHead._fields)
        pool = head.function("pool")
        caller = _call(pool, Pool.THIS_THREAD, I64)
        has_time_limit = code.load(arguments + WORD).equals(code.load(_at(pool, Pool.TRUE)))
        interval = code.select(has_time_limit, _TIME_LIMIT_INTERVAL, _SIGNAL_INTERVAL)
        polls = has_time_limit | caller.equals(code.load(_at(pool, Pool.MAIN_THREAD)))
        initial = {
            Slot.ABSOLUTE: code.constant(0),
            Slot.STATUS: code.constant(Status.DONE),
            Slot.POOL: pool,
            Slot.POLL: poll,
            Slot.DUE: code.select(polls, _now(pool) + interval, 0),
            Slot.INTERVAL: interval,
            Slot.CALLER: caller,
            Slot.THREAD_STATE: _call(pool, Pool.RELEASE_GIL, POINTER),
        }
        for which, value in initial.items():
            code.store(slot(frame, which), value)
        _walk(code, head.nested("command_list", CommandList._fields), first, end, work)
        _call(pool, Pool.ACQUIRE_GIL, VOID, code.load(slot(frame, Slot.THREAD_STATE), POINTER))
        with code.when(_call(pool, Pool.EXCEPTION, I64).differs(0)):
            code.leave(IRValue(code, POINTER, "null"))
        code.leave(_call(pool, Pool.NEW_INTEGER, POINTER, code.load(slot(frame, Slot.STATUS))))


class ForLoopArguments(NamedTuple):
    iterations: Any
    counter: Any
    body: Any
    body_length: Any


@dataclass(frozen=True)
class ForLoopKernel:
    """Each task runs a command list again and again. If the step has only one task, the pool is free for that list."""

    def write(self, module: Module, name: str) -> None:
        work = _write_work(module, f"{name}.work")
        code, (own, frame, task, *_) = module.function(name, TASK)
        arguments = ArgumentBuffer(own, frame).nested(task, ForLoopArguments._fields)
        for iteration in code.loop(0, arguments["iterations"]):
            code.store(arguments.address("counter"), iteration)
            _walk(code, arguments.nested("body", CommandList._fields), code.constant(0), arguments["body_length"], work)
            with code.when(_has_ended(frame)):
                code.leave()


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
                _call(pool, Pool.ACQUIRE, I32, lock, code.constant(1, I32))
                idle.value = code.constant(0)


def pool_words(seats: int) -> np.ndarray[Any, np.dtype[np.int64]]:
    """Zeroed memory for a pool, starting on a pair of cache lines."""
    words = np.zeros(Pool.SEATS + (seats + 1) * SPACING, np.int64)
    return words[-words.ctypes.data // WORD % SPACING :]


def _walk(code: Code, command_list: ArgumentBuffer, first: IRValue, end: IRValue, work: IRValue) -> None:
    """Runs commands until the last, or until the run has ended."""
    frame, commands, index = command_list.frame, command_list.nested("commands"), code.variable(first)
    pool = code.load(slot(frame, Slot.POOL), POINTER)
    with code.repeat_while(lambda: (index.value < end) & ~_has_ended(frame)):
        step = commands.nested(index.value, Command._fields)
        threads = code.minimum(command_list["threads"], step["tasks"])
        alone = code.variable(threads <= 1)
        with code.when(~alone.value):
            # If another run has the workers, this step goes without them.
            alone.value = _atomic("xchg", _at(pool, Pool.BUSY), 1).differs(0)
            with code.when(~alone.value):
                _share(code, pool, step, threads, work)
                _publish(_at(pool, Pool.BUSY), 0)
        with code.when(alone.value):
            for task in code.loop(0, step["tasks"]):
                _do_task(code, step, task, 0, task - 1)
        index.value += 1


def _share(code: Code, pool: IRValue, step: ArgumentBuffer, threads: IRValue, work: IRValue) -> None:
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
            _call(pool, Pool.RELEASE, VOID, code.load(_at(seat, Seat.LOCK), POINTER))
    code.call(work, VOID, pool, 0)
    _publish(_at(pool, Pool.OPEN), 0)
    waited = code.variable(0)
    with code.repeat_while(lambda: _observe(_at(pool, Pool.INSIDE)).differs(0)):
        waited.value += 1
        _pause(code, pool, waited.value)
        with code.when((waited.value % _SPINS_PER_YIELD).equals(0) & step["may_stop"].differs(0)):
            should_stop(step.frame)  # Only this thread can find out, and a worker may be in a long task.


def _write_work(module: Module, name: str) -> IRValue:
    code, (pool, thread) = module.function(name, (POINTER, I64), internal=True)
    frame, threads = code.load(_at(pool, Pool.FRAME), POINTER), code.load(_at(pool, Pool.THREADS))
    step = ArgumentBuffer(code.load(_at(pool, Pool.STEP), POINTER), frame, Command._fields)
    previous = code.variable(-1)
    for turn in code.loop(0, threads):
        seat = _seat(pool, (thread + turn) % threads)
        task, end = code.variable(_atomic("add", _at(seat, Seat.NEXT), 1)), code.load(_at(seat, Seat.END))
        with code.repeat_while(lambda: task.value < end):  # noqa: B023
            _do_task(code, step, task.value, thread, previous.value)
            previous.value = task.value
            task.value = _atomic("add", _at(seat, Seat.NEXT), 1)
    return code.address


def _do_task(code: Code, step: ArgumentBuffer, task: IRValue, thread: IRValue | int, previous: IRValue) -> None:
    skips = code.variable(step["may_stop"].differs(0))
    with code.when(skips.value):
        skips.value = should_stop(step.frame)
    with code.when(~skips.value):
        code.call(step.function("function"), VOID, step.nested("arguments").start, step.frame, task, thread, previous)


def _write_poll(module: Module, name: str) -> IRValue:
    """`poll(frame)` gives the run's status. On the caller's thread, and when it is due, it first lets Python run."""
    code, (frame,) = module.function(name, (POINTER,), I64, internal=True)
    pool, due = code.load(slot(frame, Slot.POOL), POINTER), _observe(slot(frame, Slot.DUE))
    with (
        code.when(due.differs(0) & ~_has_ended(frame)),
        code.when(_now(pool) >= due),
        code.when(_call(pool, Pool.THIS_THREAD, I64).equals(code.load(slot(frame, Slot.CALLER)))),
    ):
        _call(pool, Pool.ACQUIRE_GIL, VOID, code.load(slot(frame, Slot.THREAD_STATE), POINTER))
        # The callback returns None, or null with an exception, which then waits until the runner returns.
        result = _call(pool, Pool.CALL, I64, code.load(_at(pool, Pool.CALLBACK), POINTER))
        code.store(slot(frame, Slot.THREAD_STATE), _call(pool, Pool.RELEASE_GIL, POINTER))
        _publish(slot(frame, Slot.DUE), _now(pool) + code.load(slot(frame, Slot.INTERVAL)))
        with code.when(result.equals(0)):
            end_run(frame, Status.STOPPED)
    code.leave(_observe(slot(frame, Slot.STATUS)))
    return code.address


def _has_ended(frame: IRValue) -> IRValue:
    return _observe(slot(frame, Slot.STATUS)).differs(int(Status.DONE))


def _now(pool: IRValue) -> IRValue:
    """In nanoseconds."""
    code = pool.code
    if "windows" in code.target.triple:
        return _call(pool, Pool.READ_CLOCK, I64) * 10**6
    timespec = code.allocate(I64.times(2))
    _call(pool, Pool.READ_CLOCK, I32, code.load(_at(pool, Pool.CLOCK), I32), timespec)
    return code.load(timespec) * 10**9 + code.load(timespec + WORD)


def _call(pool: IRValue, function: Pool, result: Type, *arguments: IRValue) -> IRValue:
    return pool.code.call(pool.code.load(_at(pool, function), POINTER), result, *arguments)


def _pause(code: Code, pool: IRValue, spins: IRValue) -> None:
    if code.target.is_x86:
        code.call("llvm.x86.sse2.pause", VOID)
    elif code.target.triple.startswith(("aarch64", "arm64")):
        code.call("llvm.aarch64.isb", VOID, code.constant(15, I32))
    with code.when((spins % _SPINS_PER_YIELD).equals(0)):
        _call(pool, Pool.YIELD, I32)


def _at(start: IRValue, position: int) -> IRValue:
    return start + int(position) * WORD


def _seat(pool: IRValue, thread: IRValue) -> IRValue:
    return pool + (thread * SPACING + Pool.SEATS) * WORD


def _atomic(operation: str, place: IRValue, operand: int) -> IRValue:
    return place.code.emit(I64, f"atomicrmw {operation} {place}, i64 {operand} seq_cst")


def _observe(place: IRValue) -> IRValue:
    return place.code.emit(I64, f"load atomic i64, {place} seq_cst, align 8")


def _publish(place: IRValue, value: IRValue | int) -> None:
    place.code.emit(VOID, f"store atomic {place.code.typed(value, I64)}, {place} seq_cst, align 8")
