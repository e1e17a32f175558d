"""Back-to-back GEMMs: a GEMM of activations whose only use is as A of another is never stored whole.

This is what makes attention one step: each block of scores goes through softmax and meets the values while in cache.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import partial

from sardonyx.compiler.loop_ir.plan import Plan
from sardonyx.compiler.loop_ir.steps import FLOAT32_GEMM, LoopNest, Step
from sardonyx.compiler.loop_ir.tensors import Buffer, merged_axes
from sardonyx.compiler.loop_ir.uses import Uses
from sardonyx.compiler.options import Tuning
from sardonyx.compiler.passes.fusion import suits_whole_rows
from sardonyx.ir import dims


def fuse_back_to_back_gemms(plan: Plan, tuning: Tuning) -> None:
    plan.rewrite_blocks(partial(_chained, tuning))


def _chained(tuning: Tuning, steps: Sequence[Step], live_out: Collection[Buffer]) -> list[Step]:
    uses = Uses(steps)
    candidates: dict[Buffer, LoopNest] = {}
    absorbed = set()
    for step in steps:
        if not isinstance(step, LoopNest) or step.gemm is None or step.gemm.types != FLOAT32_GEMM:
            continue
        if (first := candidates.get(step.gemm.a.buffer)) and not step.reduced and _produces_a(first, step):
            step.a_producer, step.nodes[:0] = first, first.nodes
            absorbed.add(first)
        elif len(step.stores) == 1 and suits_whole_rows(step.gemm, tuning):
            buffer = step.stores[0].tensor.buffer
            if len(uses.writers[buffer]) == len(uses.readers[buffer]) == 1 and buffer not in live_out:
                candidates[buffer] = step
    return [step for step in steps if step not in absorbed]


def _produces_a(producer: LoopNest, consumer: LoopNest) -> bool:
    """Whether each row that the producer stores is the same row of the consumer's A."""
    first, second, made = producer.gemm, consumer.gemm, producer.stores[0].tensor
    assert first is not None and second is not None
    outer = second.batch_rank + second.row_rank
    return (
        made.covers_buffer()
        and second.a.offset == 0
        and dims.product(producer.space[: first.batch_rank]) == dims.product(consumer.space[: second.batch_rank])
        and merged_axes(made.axes[:-1]) == merged_axes(second.a.axes[:outer])
        and merged_axes(made.axes[-1:]) == merged_axes(second.a.axes[outer:])
        and made.strides[-1] != 0
    )
