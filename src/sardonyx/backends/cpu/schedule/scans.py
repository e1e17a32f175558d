"""Schedules a group of independent for loops, which can use threads in two ways.

Either all threads share each step of each iteration, or each thread runs a *part* by itself: one direction of a layer,
or some rows of the batch. An iteration often takes only microseconds, so sharing spends much of its time on
synchronization. Which way is faster depends on the batch size. If that is only known at run time, both ways get calls,
and the size program gives one of them no tasks.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from sardonyx.backends.cpu.codegen.control import ForLoopArguments, ForLoopKernel
from sardonyx.backends.cpu.codegen.tasks import PackTask
from sardonyx.backends.cpu.schedule.blocking import Machine, task_count
from sardonyx.backends.cpu.schedule.calls import KernelCall, address, command_list
from sardonyx.backends.cpu.schedule.context import Context, ScheduleBlock
from sardonyx.backends.cpu.schedule.scan_rows import independent_rows, slice_rows
from sardonyx.compiler.loop_ir.steps import ForLoop, LoopNest, Step
from sardonyx.ir import dims
from sardonyx.ir.dims import Dim
from sardonyx.runtime.sizes import Integer, maximum, minimum


class _Tasks(NamedTuple):
    """The tasks of each call whose steps the threads share, and of the one call that runs the parts separately."""

    shared: Integer
    separate: Integer


class ScanScheduler:
    def __init__(self, schedule: ScheduleBlock, context: Context) -> None:
        self._schedule, self._context = schedule, context
        #: Packing calls that are hoisted out of the loops. Trained weights are not constants, but are loop-invariant.
        self._packing: list[KernelCall] = []

    def calls(self, group: Sequence[ForLoop]) -> list[KernelCall]:
        if group[0].condition:
            call = self._call(group, 1, self._context)
            return [*self._packing, call]
        context, all_rows = self._context, set(map(independent_rows, group))
        threads, rows = context.machine.threads, all_rows.pop() if len(all_rows) == 1 else 1
        splits = min(
            -(-threads // len(group)), context.tuning.max_scan_parts, rows if isinstance(rows, int) else threads
        )
        weights = sum(step.gemm.b.size for step in group[0].body if isinstance(step, LoopNest) and step.gemm)
        work = sum(map(_work, group[0].body))
        tasks = context.blocks(_tasks, len(group), splits, rows, weights, work, group[0].iterations)
        calls = [self._call([each], tasks.shared, context) for each in group] if tasks.shared != 0 else []
        if tasks.separate != 0 and len(group) * splits > 1 and threads > 1:
            bounds = list(itertools.pairwise(rows * part // splits for part in range(splits + 1)))
            parts = [slice_rows(each, start, end - start) for each in group for start, end in bounds if splits > 1]
            calls.append(self._call(parts or group, tasks.separate, context.on_one_thread()))
        return [*self._packing, *calls]

    def _call(self, parts: Sequence[ForLoop], tasks: Integer, context: Context) -> KernelCall:
        bodies = [self._body(part, context) for part in parts]
        pairs, calls = list(zip(parts, bodies, strict=True)), [call for body in bodies for call in body]
        arguments = tuple(
            ForLoopArguments(
                part.iterations,
                address(part.counter),
                address(part.condition) if part.condition else 0,
                command_list(body, context.machine.threads),
            )
            for part, body in pairs
        )
        counters, first = [part.counter.buffer for part in parts], parts[0]
        tested = [first.condition.buffer] if first.condition else []
        return KernelCall(
            ForLoopKernel(),
            tasks,
            arguments,
            [*tested, *(buffer for call in calls for buffer in call.inputs)],
            [*counters, *(buffer for call in calls for buffer in call.outputs)],
            kind="while" if tested else "scan",
            sizes=(len(calls),) if tested else (len(parts), first.iterations, len(bodies[0])),
            nodes=[node for part in parts for node in part.nodes],
            operations=0 if tested else sum(part.iterations * call.operations for part, body in pairs for call in body),
            scratch={buffer: size for call in calls for buffer, size in call.scratch.items()},
            nested=calls if len(parts) == 1 else (),
            lasting=[*counters, *(buffer for step in first.latch for buffer in step.writes())],
        )

    def _body(self, loop: ForLoop, context: Context) -> list[KernelCall]:
        changing = frozenset(loop.writes())
        inner = replace(context, counter=loop.counter, changing=changing | context.changing)
        body: list[KernelCall] = []
        for call in self._schedule([*loop.body, *loop.latch], inner):
            is_invariant = isinstance(call.kernel, PackTask) and changing.isdisjoint(call.inputs)
            (self._packing if is_invariant else body).append(call)
        return body


def _work(step: Step) -> Dim:
    """The cost of a step, in scalar operations."""
    if not isinstance(step, LoopNest):
        return 0
    k = dims.product(step.gemm.b.shape[step.gemm.batch_rank : -1]) if step.gemm else 0
    return dims.product(step.space) * (k + len(step.expressions()))


def _tasks(
    machine: Machine, count: int, splits: int, rows: Integer, weights: Integer, work: Integer, iterations: Integer
) -> _Tasks:
    """Chooses how to run `count` loops of up to `splits` parts each. `weights` and `work` are for one iteration."""
    cycles = maximum(work, 3 * weights) // (2 * machine.lanes)
    parts = minimum(splits, rows)
    reads_too_much = (
        (parts > 1) * (weights * 4 > machine.cache_bytes) * (rows < machine.tuning.enough_scan_rows * splits)
    )
    is_worth_it = (count * parts > 1) * (task_count(machine, count * iterations * cycles) > 1)
    separate = (
        is_worth_it * (1 - reads_too_much) * (count * parts >= minimum(task_count(machine, cycles), machine.threads))
    )
    return _Tasks(1 - separate, separate * (count * splits))
