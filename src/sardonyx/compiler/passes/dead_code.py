"""Dead code elimination."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from sardonyx.compiler.loop_ir.plan import Plan
from sardonyx.compiler.loop_ir.steps import LoopNest, Step
from sardonyx.compiler.loop_ir.tensors import Buffer
from sardonyx.compiler.options import Tuning


def eliminate_dead_code(plan: Plan, tuning: Tuning) -> None:
    plan.rewrite_blocks(without_dead_steps)


def without_dead_steps(steps: Sequence[Step], live_out: Collection[Buffer]) -> list[Step]:
    """Drops the stores that nothing reads, and the loops that are left without any."""
    live, result = set(live_out), []
    for step in reversed(steps):
        if isinstance(step, LoopNest):
            step.stores = [store for store in step.stores if store.tensor.buffer in live]
        if not isinstance(step, LoopNest) or step.stores:
            live.update(step.reads())
            result.append(step)
    return result[::-1]
