"""Changing the order of steps, for locality and for parallelism."""

from __future__ import annotations

from sardonyx.compiler.loop_ir.plan import Plan
from sardonyx.compiler.loop_ir.steps import Fallback, ForLoop, LoopNest, Step
from sardonyx.compiler.loop_ir.tensors import Buffer
from sardonyx.compiler.loop_ir.uses import Uses
from sardonyx.compiler.options import Tuning


def hoist_reductions(plan: Plan, tuning: Tuning) -> None:
    """A loop that only reduces, such as the sum for a bias's gradient, runs while its operands are still in cache."""
    uses = Uses(plan.steps)
    position: dict[Step, int] = {}
    ready: dict[Buffer, int] = {}
    for index, step in enumerate(plan.steps):
        position[step] = index
        if _only_reduces(step) and all(len(uses.writers[buffer]) == 1 for buffer in step.writes()):
            position[step] = max((ready[buffer] for buffer in step.reads() if buffer in ready), default=index)
        ready.update(dict.fromkeys(step.writes(), position[step]))
    plan.steps.sort(key=position.__getitem__)


def _only_reduces(step: Step) -> bool:
    if not isinstance(step, LoopNest) or not step.reduced or step.gemm:
        return False
    return all(store.tensor.strides[axis] == 0 for store in step.stores for axis in step.reduced)


def group_independent_scans(plan: Plan, tuning: Tuning) -> None:
    """Makes neighbours of for loops that do not depend on each other, so that different threads can take them."""
    if sum(isinstance(step, ForLoop) for step in plan.steps) < 2:
        return
    # A step's wave is the length of the longest chain of for loops that it waits for. Fallbacks keep their order,
    # since values pass between them that are in no buffer.
    ready: dict[Buffer | None, int] = {}
    wave: dict[Step, int] = {}
    for step in plan.steps:
        written = [*step.writes(), None] if isinstance(step, Fallback) else step.writes()
        wave[step] = max((ready.get(each, 0) for each in (*step.reads(), *written)), default=0)
        ready.update(dict.fromkeys(written, wave[step] + isinstance(step, ForLoop)))
    plan.steps.sort(key=lambda step: (wave[step], isinstance(step, ForLoop)))
