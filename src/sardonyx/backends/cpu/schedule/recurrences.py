"""Calls for a group of independent recurrences. Threads either share every step, or each run a part by themselves.

Which is faster depends on the batch. If only the run can tell that, both ways get calls, and one gets no tasks.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from sardonyx.backends.cpu.codegen.runner import RepeatArguments, RepeatKernel
from sardonyx.backends.cpu.codegen.tasks import PackTask
from sardonyx.backends.cpu.plan.steps import Fallback, Loop, Repeat, Step
from sardonyx.backends.cpu.plan.turns import independent_rows, some_rows
from sardonyx.backends.cpu.schedule.blocking import Machine, ceil, task_count
from sardonyx.backends.cpu.schedule.calls import Call, Chosen, address, choose, stretch_of
from sardonyx.backends.cpu.schedule.products import Setting
from sardonyx.ir import dims
from sardonyx.ir.dims import Dim

#: Each part of a batch takes time to plan.
_MOST_PARTS = 8
#: With so many rows, arithmetic hides the fetching of weights that are too large for a core's cache.
_ENOUGH_ROWS = 8


class _Tasks(NamedTuple):
    """Of each call whose steps are shared, and of the one call whose parts run apart."""

    shared: int
    apart: int


class RecurrenceScheduler:
    def __init__(
        self, schedule: Callable[[Sequence[Step], Setting], Sequence[Call | Fallback]], pool: int, setting: Setting
    ) -> None:
        self._schedule, self._pool, self._setting = schedule, pool, setting
        #: Weights that are trained are no constants, but they still need packing only once for all turns.
        self._packing: list[Call] = []

    def calls(self, group: Sequence[Repeat]) -> list[Call]:
        machine, all_rows = self._setting.machine, set(map(independent_rows, group))
        rows = all_rows.pop() if len(all_rows) == 1 else 1
        splits = min(ceil(machine.threads, len(group)), _MOST_PARTS, rows if isinstance(rows, int) else _MOST_PARTS)
        weights = sum(step.product.right.size for step in group[0].body if isinstance(step, Loop) and step.product)
        work = sum(map(_work, group[0].body))
        tasks = choose(_tasks, machine, len(group), splits, rows, weights, work, group[0].turns)

        calls = [self._call([each], tasks.shared, machine) for each in group] if tasks.shared != 0 else []
        if tasks.apart != 0 and len(group) * splits > 1 and machine.threads > 1:
            bounds = list(itertools.pairwise(rows * part // splits for part in range(splits + 1)))
            parts = [some_rows(each, start, end - start) for each in group for start, end in bounds if splits > 1]
            calls.append(self._call(parts or group, tasks.apart, machine._replace(threads=1)))
        return [*self._packing, *calls]

    def _call(self, parts: Sequence[Repeat], tasks: int | Chosen, machine: Machine) -> Call:
        turns = [self._turn(part, machine) for part in parts]
        pairs, calls = list(zip(parts, turns, strict=True)), [call for turn in turns for call in turn]
        return Call(
            RepeatKernel(),
            tasks,
            tuple(
                RepeatArguments(part.turns, address(part.counter), stretch_of(turn, self._pool, machine.threads))
                for part, turn in pairs
            ),
            [buffer for call in calls for buffer in call.inputs],
            [*(part.counter.buffer for part in parts), *(buffer for call in calls for buffer in call.outputs)],
            title=f"{len(turns[0])} steps{f' in {len(parts)} parts' * (len(parts) > 1)}, repeated",
            sizes=(parts[0].turns,),
            nodes=[node for part in parts for node in part.nodes],
            operations=sum(part.turns * call.operations for part, turn in pairs for call in turn),
            scratch={buffer: size for call in calls for buffer, size in call.scratch.items()},
        )

    def _turn(self, repeat: Repeat, machine: Machine) -> list[Call]:
        changing = frozenset(repeat.writes())
        setting = Setting(machine, self._setting.packed, repeat.counter, changing | self._setting.changing)
        turn: list[Call] = []
        for call in self._schedule([*repeat.body, *repeat.ending], setting):
            assert isinstance(call, Call)
            is_constant = isinstance(call.kernel, PackTask) and changing.isdisjoint(call.inputs)
            (self._packing if is_constant else turn).append(call)
        return turn


def _work(step: Step) -> Dim:
    """In operations on single elements."""
    if not isinstance(step, Loop):
        return 0
    depth = dims.product(step.product.right.shape[step.product.batch_rank : -1]) if step.product else 0
    return dims.product(step.space) * (depth + len(step.expressions()))


def _tasks(machine: Machine, count: int, splits: int, rows: int, weights: int, work: int, turns: int) -> _Tasks:
    """For `count` recurrences that may each be split into `splits` parts. `weights` and `work` are those of a turn."""
    cycles = max(work, 3 * weights) // (2 * machine.lanes)
    busy = count * min(splits, rows)
    reads_too_much = min(splits, rows) > 1 and weights * 4 > machine.cache_bytes and rows < _ENOUGH_ROWS * splits
    is_worth_it = busy > 1 and task_count(machine, count * turns * cycles) > 1
    if is_worth_it and not reads_too_much and busy >= min(task_count(machine, cycles), machine.threads):
        return _Tasks(0, count * splits)
    return _Tasks(1, 0)
