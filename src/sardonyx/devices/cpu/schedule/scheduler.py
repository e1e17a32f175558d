"""Calls for each kind of step."""

from __future__ import annotations

from collections.abc import Sequence

from sardonyx.devices.cpu.codegen import runner
from sardonyx.devices.cpu.codegen.tasks import PackTask
from sardonyx.devices.cpu.plan.steps import Fallback, Loop, Repeat, Selection, Step
from sardonyx.devices.cpu.schedule.blocking import Machine
from sardonyx.devices.cpu.schedule.calls import Call, address, stretch_of
from sardonyx.devices.cpu.schedule.loops import loop_call
from sardonyx.devices.cpu.schedule.products import PackNow, ProductScheduler
from sardonyx.devices.cpu.schedule.selection import selection_call
from sardonyx.devices.cpu.target import Target


class Scheduler:
    def __init__(self, target: Target, threads: int, pool: int, pack_now: PackNow) -> None:
        """`pool` is the address of the thread pool."""
        self._machine, self._pool = Machine(threads, target.lanes, target.cache_bytes), pool
        self._target, self._pack_now = target, pack_now

    def schedule(self, steps: Sequence[Step], *, repeated: bool = False) -> list[Call | Fallback]:
        scheduled: list[Call | Fallback] = []
        for step in steps:
            scheduled += [step] if isinstance(step, Fallback) else self._calls(step, repeated)
        return scheduled

    def _calls(self, step: Loop | Selection | Repeat, repeated: bool) -> list[Call]:
        if isinstance(step, Repeat):
            return self._repeat(step)
        if isinstance(step, Selection):
            return [selection_call(step, self._machine)]
        if step.product:
            return ProductScheduler(self._target, self._machine, self._pack_now, packs_ahead=repeated).calls(step)
        return [loop_call(step, self._machine)]

    def _repeat(self, step: Repeat) -> list[Call]:
        """Weights that are trained are no constants, but they still need packing only once for all turns."""
        changing = set(step.writes())
        calls = [call for call in self.schedule([*step.body, *step.ending], repeated=True) if isinstance(call, Call)]
        before = [call for call in calls if isinstance(call.kernel, PackTask) and changing.isdisjoint(call.inputs)]
        turn = [call for call in calls if call not in before]
        repeat = Call(
            runner.RepeatKernel(),
            1,
            runner.RepeatArguments(
                step.turns, address(step.counter), stretch_of(turn, self._pool, self._machine.threads)
            ),
            [buffer for call in turn for buffer in call.inputs],
            [step.counter.buffer, *(buffer for call in turn for buffer in call.outputs)],
            title=f"{len(turn)} steps, repeated",
            sizes=(step.turns,),
            nodes=step.nodes,
            operations=step.turns * sum(call.operations for call in turn),
            scratch={buffer: size for call in turn for buffer, size in call.scratch.items()},
        )
        return [*before, repeat]
