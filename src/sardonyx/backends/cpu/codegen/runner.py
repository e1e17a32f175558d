"""The native runner, which executes a table's commands, and the worker threads that help it.

The runner opens a command to the pool, takes tasks like any worker, closes the command, and then waits only for the
workers that have joined it. So a worker that is asleep or descheduled delays nobody. Each thread starts on its own
range of tasks, so that its data stays in its cache from one command to the next, and then steals from the others.

Python handles signals only between bytecodes. So before each task the runner reads a coarse clock, and at intervals
takes the GIL to call a Python function. If that raises, on Ctrl-C or at a time limit, the remaining tasks are skipped.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from sardonyx.backends.cpu.codegen.arguments import (
    WORD,
    ArgumentBuffer,
    Slot,
    Status,
    end_run,
    should_stop,
    slot,
)
from sardonyx.backends.cpu.codegen.builder import I32, I64, POINTER, VOID, Code, IRValue, Module, Type

#: Words between fields that different threads write, to avoid false sharing. Cache lines are fetched in pairs.
SPACING = 16

#: Spins before an idle worker sleeps: several hundred microseconds, which bridges the gap between two runs.
_SPINS = 20_000
_SPINS_PER_YIELD = 1024
#: Nanoseconds between callbacks into Python: with a time limit, and when only Ctrl-C needs to be noticed.
_TIME_LIMIT_INTERVAL, _SIGNAL_INTERVAL = 10**7, 10**8


class Pool(IntEnum):
    """The layout of the thread pool's shared memory, as offsets in words."""

    #: The serial number of the command that workers may join, or 0 if there is none.
    OPEN = 0
    #: That command's argument buffer, the frame of its run, and how many threads it uses.
    COMMAND = 1
    FRAME = 2
    THREADS = 3
    #: How many workers have joined the command and not yet left it.
    ACTIVE_WORKERS = SPACING
    #: A try-lock that gives the pool to one command at a time, and the last serial number that was used.
    BUSY = 2 * SPACING
    SERIAL = BUSY + 1
    #: The functions that acquire and release the lock on which a worker sleeps, and that yield the processor.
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
    #: The Python function to call at intervals, the id of the thread that handles signals, and the object `True`.
    CALLBACK = ACQUIRE + 11
    MAIN_THREAD = ACQUIRE + 12
    TRUE = ACQUIRE + 13
    #: The start of each thread's own fields, which are `SPACING` words apart; see `PerThread`.
    PER_THREAD = 4 * SPACING


class PerThread(IntEnum):
    """The layout of one thread's part of the pool, as offsets in words. Thread 0 is the runner."""

    #: The thread's range of tasks. Any thread claims one by incrementing `NEXT` atomically.
    NEXT = 0
    END = 1
    #: Whether the worker sleeps, and the lock whose release wakes it.
    ASLEEP = 2
    LOCK = 3
    #: The thread's own number.
    NUMBER = 4


class Command(NamedTuple):
    """One parallel call: `function` is called with `arguments` once for each of `tasks`."""

    function: Any
    tasks: Any
    arguments: Any
    #: Whether a time limit or Ctrl-C may skip its tasks.
    may_stop: Any


class CommandList(NamedTuple):
    """Commands that run without a return to Python."""

    threads: Any
    commands: Any
    length: Any


class TableHead(NamedTuple):
    """The first words of a table."""

    pool: Any
    command_list: Any


@dataclass(frozen=True)
class RunnerKernel:
    """A function with Python's METH_FASTCALL convention, which is a microsecond faster to call than one through ctypes.

    `run(arrays, has_time_limit)` runs a range of commands without the GIL, and returns a `Status`. `arrays` is a tuple
    of the arena, the inputs and the outputs. Its `self` is an array of the table's address and the range's start and
    end.
    """

    #: Offsets into CPython's tuple and NumPy's array. Reading data pointers natively saves a microsecond per array.
    tuple_items: int = tuple.__basicsize__
    array_data: int = object.__basicsize__
    tuple_length: int = object.__basicsize__

    def write(self, module: Module, name: str) -> None:
        work, poll = write_work(module, f"{name}.work"), _write_poll(module, f"{name}.poll")
        code, (self_array, arguments, _) = module.function(name, (POINTER, POINTER, I64), POINTER)
        launch, arrays = code.load(self_array + self.array_data, POINTER), code.load(arguments, POINTER)
        table, first, end = code.load(launch, POINTER), code.load(launch + WORD), code.load(launch + 2 * WORD)

        def data_of(index: IRValue | int) -> IRValue:
            return code.load(code.load(arrays + (index * WORD + self.tuple_items), POINTER) + self.array_data, POINTER)

        # The frame is in the arena, not on the stack. At exit, Python kills a daemon thread that asks for the GIL, and
        # workers may then still be using its frame.
        frame = data_of(0)
        for index in code.loop(0, code.load(arrays + self.tuple_length)):
            code.store(slot(frame, Slot.ARENA) + index * WORD, data_of(index))
        head = ArgumentBuffer(table, frame, TableHead._fields)
        pool = head.pointer("pool")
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
        run_commands(code, head.nested("command_list", CommandList._fields), first, end, work)
        _call(pool, Pool.ACQUIRE_GIL, VOID, code.load(slot(frame, Slot.THREAD_STATE), POINTER))
        with code.when(_call(pool, Pool.EXCEPTION, I64).differs(0)):
            code.ret(IRValue(code, POINTER, "null"))
        code.ret(_call(pool, Pool.NEW_INTEGER, POINTER, code.load(slot(frame, Slot.STATUS))))


@dataclass(frozen=True)
class WorkerKernel:
    """A worker thread's main function, given the address of its `PerThread` fields. It holds no Python state."""

    def write(self, module: Module, name: str) -> None:
        work = write_work(module, f"{name}.work")
        code, (per_thread,) = module.function(name, (POINTER,))
        number = code.load(_at(per_thread, PerThread.NUMBER))
        pool = per_thread + (number * SPACING + Pool.PER_THREAD) * -WORD
        seen, idle = code.variable(0), code.variable(0)
        with code.repeat_while(lambda: number >= 0):
            serial = _atomic_load(_at(pool, Pool.OPEN))
            with code.when(serial.differs(0) & serial.differs(seen.value)):
                seen.value = serial
                _atomic("add", _at(pool, Pool.ACTIVE_WORKERS), 1)
                # Check again: the runner may have closed the command before it could see this worker join.
                with code.when(_atomic_load(_at(pool, Pool.OPEN)).equals(serial)):
                    is_wanted = number < code.load(_at(pool, Pool.THREADS))
                    with code.when(is_wanted):
                        code.call(work, VOID, pool, number)
                        idle.value = code.constant(0)
                _atomic("sub", _at(pool, Pool.ACTIVE_WORKERS), 1)
            idle.value += 1
            _pause(code, pool, idle.value)
            with code.when(idle.value > _SPINS):
                _atomic_store(_at(per_thread, PerThread.ASLEEP), 1)
                lock = code.load(_at(per_thread, PerThread.LOCK), POINTER)
                _call(pool, Pool.ACQUIRE, I32, lock, code.constant(1, I32))
                idle.value = code.constant(0)


def pool_words(threads: int) -> np.ndarray[Any, np.dtype[np.int64]]:
    """Zeroed memory for a pool, starting on a pair of cache lines."""
    words = np.zeros(Pool.PER_THREAD + (threads + 1) * SPACING, np.int64)
    return words[-words.ctypes.data // WORD % SPACING :]


def run_commands(code: Code, command_list: ArgumentBuffer, first: IRValue, end: IRValue, work: IRValue) -> None:
    """Runs the commands from `first` to `end`, unless a trap or a stop ends the run earlier."""
    frame, commands, index = command_list.frame, command_list.nested("commands"), code.variable(first)
    pool = code.load(slot(frame, Slot.POOL), POINTER)
    with code.repeat_while(lambda: (index.value < end) & ~_has_ended(frame)):
        command = commands.nested(index.value, Command._fields)
        threads = code.minimum(command_list["threads"], command["tasks"])
        alone = code.variable(threads <= 1)
        with code.when(~alone.value):
            # If another command holds the pool, this one runs on the calling thread alone.
            alone.value = _atomic("xchg", _at(pool, Pool.BUSY), 1).differs(0)
            with code.when(~alone.value):
                _run_in_parallel(code, pool, command, threads, work)
                _atomic_store(_at(pool, Pool.BUSY), 0)
        with code.when(alone.value):
            for task in code.loop(0, command["tasks"]):
                _do_task(code, command, task, 0, task - 1)
        index.value += 1


def _run_in_parallel(code: Code, pool: IRValue, command: ArgumentBuffer, threads: IRValue, work: IRValue) -> None:
    """Deals a command's tasks out to `threads` threads, wakes the workers, takes part, and waits for them."""
    for thread in code.loop(0, threads):
        per_thread = _per_thread(pool, thread)
        code.store(_at(per_thread, PerThread.NEXT), command["tasks"] * thread // threads)
        code.store(_at(per_thread, PerThread.END), command["tasks"] * (thread + 1) // threads)
    serial = code.load(_at(pool, Pool.SERIAL)) + 1
    for position, value in ((Pool.SERIAL, serial), (Pool.COMMAND, command.start), (Pool.FRAME, command.frame)):
        code.store(_at(pool, position), value)
    code.store(_at(pool, Pool.THREADS), threads)
    _atomic_store(_at(pool, Pool.OPEN), serial)
    for thread in code.loop(1, threads):
        per_thread = _per_thread(pool, thread)
        with code.when(_atomic_load(_at(per_thread, PerThread.ASLEEP)).differs(0)):
            _atomic_store(_at(per_thread, PerThread.ASLEEP), 0)
            _call(pool, Pool.RELEASE, VOID, code.load(_at(per_thread, PerThread.LOCK), POINTER))
    code.call(work, VOID, pool, 0)
    _atomic_store(_at(pool, Pool.OPEN), 0)
    waited = code.variable(0)
    with code.repeat_while(lambda: _atomic_load(_at(pool, Pool.ACTIVE_WORKERS)).differs(0)):
        waited.value += 1
        _pause(code, pool, waited.value)
        with code.when((waited.value % _SPINS_PER_YIELD).equals(0) & command["may_stop"].differs(0)):
            # Keep polling: only this thread can call Python, and a worker may be in a long task.
            should_stop(command.frame)


def write_work(module: Module, name: str) -> IRValue:
    """`work(pool, thread)` runs the thread's own tasks of the open command, and then steals those of the others."""
    code, (pool, thread) = module.function(name, (POINTER, I64), internal=True)
    frame, threads = code.load(_at(pool, Pool.FRAME), POINTER), code.load(_at(pool, Pool.THREADS))
    command = ArgumentBuffer(code.load(_at(pool, Pool.COMMAND), POINTER), frame, Command._fields)
    previous = code.variable(-1)
    for distance in code.loop(0, threads):
        per_thread = _per_thread(pool, (thread + distance) % threads)
        task = code.variable(_atomic("add", _at(per_thread, PerThread.NEXT), 1))
        end = code.load(_at(per_thread, PerThread.END))
        with code.repeat_while(lambda: task.value < end):  # noqa: B023
            _do_task(code, command, task.value, thread, previous.value)
            previous.value = task.value
            task.value = _atomic("add", _at(per_thread, PerThread.NEXT), 1)
    return code.address


def _do_task(code: Code, command: ArgumentBuffer, task: IRValue, thread: IRValue | int, previous: IRValue) -> None:
    skips = code.variable(command["may_stop"].differs(0))
    with code.when(skips.value):
        skips.value = should_stop(command.frame)
    with code.when(~skips.value):
        code.call(
            command.pointer("function"), VOID, command.nested("arguments").start, command.frame, task, thread, previous
        )


def _write_poll(module: Module, name: str) -> IRValue:
    """`poll(frame)` returns the run's status. On the caller's thread it first calls back into Python, if due."""
    code, (frame,) = module.function(name, (POINTER,), I64, internal=True)
    pool, due = code.load(slot(frame, Slot.POOL), POINTER), _atomic_load(slot(frame, Slot.DUE))
    with (
        code.when(due.differs(0) & ~_has_ended(frame)),
        code.when(_now(pool) >= due),
        code.when(_call(pool, Pool.THIS_THREAD, I64).equals(code.load(slot(frame, Slot.CALLER)))),
    ):
        _call(pool, Pool.ACQUIRE_GIL, VOID, code.load(slot(frame, Slot.THREAD_STATE), POINTER))
        # The callback returns None, or null with an exception, which then waits until the runner returns.
        result = _call(pool, Pool.CALL, I64, code.load(_at(pool, Pool.CALLBACK), POINTER))
        code.store(slot(frame, Slot.THREAD_STATE), _call(pool, Pool.RELEASE_GIL, POINTER))
        _atomic_store(slot(frame, Slot.DUE), _now(pool) + code.load(slot(frame, Slot.INTERVAL)))
        with code.when(result.equals(0)):
            end_run(frame, Status.STOPPED)
    code.ret(_atomic_load(slot(frame, Slot.STATUS)))
    return code.address


def _has_ended(frame: IRValue) -> IRValue:
    return _atomic_load(slot(frame, Slot.STATUS)).differs(int(Status.DONE))


def _now(pool: IRValue) -> IRValue:
    """The time in nanoseconds."""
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


def _per_thread(pool: IRValue, thread: IRValue) -> IRValue:
    return pool + (thread * SPACING + Pool.PER_THREAD) * WORD


def _atomic(operation: str, address: IRValue, operand: int) -> IRValue:
    return address.code.emit(I64, f"atomicrmw {operation} {address}, i64 {operand} seq_cst")


def _atomic_load(address: IRValue) -> IRValue:
    return address.code.emit(I64, f"load atomic i64, {address} seq_cst, align 8")


def _atomic_store(address: IRValue, value: IRValue | int) -> None:
    address.code.emit(VOID, f"store atomic {address.code.typed(value, I64)}, {address} seq_cst, align 8")
