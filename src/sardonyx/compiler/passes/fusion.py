"""Loop fusion: a loop that reads what another has written, element for element, is merged with it.

Nothing here knows an operator. Softmax and layer normalization become one loop because their pieces reduce the
same rows. Bias, activation and residual become an epilogue because they read a GEMM's result element for element.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from functools import partial

from sardonyx.compiler.loop_ir.plan import Plan
from sardonyx.compiler.loop_ir.spaces import IncompatibleSpace, change_of_space, moved_axes
from sardonyx.compiler.loop_ir.steps import GemmOp, LoopNest, Step
from sardonyx.compiler.loop_ir.tensors import Buffer, nominal
from sardonyx.compiler.loop_ir.uses import Uses
from sardonyx.compiler.options import Tuning
from sardonyx.compiler.passes.dead_code import without_dead_steps
from sardonyx.ir import dims


def fuse_into_reductions(plan: Plan, tuning: Tuning) -> None:
    """Fuses x*x into the reduction that consumes it. Fused into the producer of x, the squares would be stored."""

    def is_wanted(loop: LoopNest, consumer: LoopNest) -> bool:
        return bool(consumer.reduced) and len(set(loop.reads())) == 1

    plan.rewrite_blocks(partial(sink_maps, tuning, is_wanted))


def fuse_into_producers(plan: Plan, tuning: Tuning) -> None:
    """Each loop moves up into a loop that writes one of its operands."""
    plan.rewrite_blocks(partial(_join_producers, tuning))


def fuse_into_consumers(plan: Plan, tuning: Tuning) -> None:
    """Each element-wise loop that is left, and has one reader, moves down into that."""
    plan.rewrite_blocks(partial(sink_maps, tuning, lambda loop, consumer: True))


def fuse_sibling_reductions(plan: Plan, tuning: Tuning) -> None:
    """Reductions of the same elements, such as a tensor's minimum and maximum, read them once."""
    plan.rewrite_blocks(partial(_join_siblings, tuning))


def fuse_loop_bodies_again(plan: Plan, tuning: Tuning) -> None:
    """Every step counts in a for loop. Gates of an LSTM that were computed apart and combined late can now join."""
    plan.rewrite_loop_bodies(partial(_join_producers, tuning))


def suits_whole_rows(gemm: GemmOp, tuning: Tuning) -> bool:
    """Whether a task may take whole rows, and so read all of B. Large weights are better split between threads."""
    return gemm.b.buffer.constant is None and (gemm.batch_rank > 0 or nominal(gemm.b.size) <= tuning.small_weights)


def _join_producers(tuning: Tuning, steps: Sequence[Step], live_out: Collection[Buffer]) -> list[Step]:
    """A loop joins its last producer, or an earlier one that nothing has read yet and that can move down to it."""
    position: dict[Step, int] = {}
    writers: dict[Buffer, list[Step]] = defaultdict(list)  # Of the steps so far, as they are after fusion.
    was_read: set[Step] = set()
    for index, step in enumerate(steps):
        written = step.writes()
        producers = sorted({each for buffer in step.reads() for each in writers[buffer]}, key=position.__getitem__)
        home = step
        if isinstance(step, LoopNest) and step.gemm is None and not step.scatters:
            for producer in reversed(producers):
                is_last = producer is producers[-1]
                if (
                    isinstance(producer, LoopNest)
                    and (is_last or producer not in was_read)
                    and _join(producer, step, writers, tuning)
                ):
                    home = producer
                    if not is_last:
                        position[home] = index
                    break
        position.setdefault(home, index)
        was_read.update(producer for producer in producers if producer is not home)
        for buffer in written:
            writers[buffer].append(home)
    return without_dead_steps(sorted(position, key=position.__getitem__), live_out)


def _join(producer: LoopNest, consumer: LoopNest, writers: Mapping[Buffer, list[Step]], tuning: Tuning) -> bool:
    """Moves the consumer's stores into the producer's iteration space, if that can be done."""
    made = {store.tensor.buffer: store for store in producer.stores}
    links = [(expression, tensor) for expression, tensor in consumer.loads() if tensor.buffer in made]
    if not _fit_together(producer, consumer, tuning) or any(
        each.operands or len(writers[tensor.buffer]) > 1 for each, tensor in links
    ):
        return False
    # The tensor that moves along the most axes ties the two spaces together best.
    link = min((tensor for _, tensor in links), key=lambda tensor: tensor.strides.count(0))
    try:
        view = change_of_space(link, made[link.buffer].tensor)
        if any(view(tensor) != made[tensor.buffer].tensor for _, tensor in links):
            return False
        if consumer.reduced:
            reduced = moved_axes(consumer.reduced, link, made[link.buffer].tensor)
            same_work = dims.product(consumer.space) == dims.product(producer.space)
            if not same_work or not _can_reduce(producer, reduced, tuning):
                return False
        producer.stores += consumer.rewritten(view, {store.tensor: store.value for store in producer.stores})
    except IncompatibleSpace:
        return False
    if consumer.reduced:
        producer.reduced = reduced
    producer.nodes += consumer.nodes
    return True


def _can_reduce(producer: LoopNest, axes: frozenset[int], tuning: Tuning) -> bool:
    if producer.reduced:
        return producer.reduced == axes
    if (gemm := producer.gemm) is None:
        return True
    # In a weight's gradient K is the batch, which may turn out to be of any size.
    is_bounded = gemm.batch_rank > 0 or all(isinstance(size, int) for size in gemm.b.shape[:-1])
    return axes == {len(producer.space) - 1} and is_bounded and suits_whole_rows(gemm, tuning)


def _join_siblings(tuning: Tuning, steps: Sequence[Step], live_out: Collection[Buffer]) -> list[Step]:
    uses, result = Uses(steps), []
    latest: dict[Hashable, LoopNest] = {}
    for step in steps:
        if isinstance(step, LoopNest) and step.reduced and not (step.gemm or step.scatters):
            key = step.space, step.reduced, frozenset(tensor for _, tensor in step.loads())
            first = latest.get(key)
            if (
                first
                and _fit_together(first, step, tuning)
                and all(len(uses.writers[buffer]) == 1 for buffer in step.writes())
                and all(uses.position[each] < uses.position[first] for at in step.reads() for each in uses.writers[at])
            ):
                first.stores += step.stores
                first.nodes += step.nodes
                continue
            latest[key] = step
        result.append(step)
    return result


def sink_maps(
    tuning: Tuning,
    is_wanted: Callable[[LoopNest, LoopNest], bool],
    steps: Sequence[Step],
    live_out: Collection[Buffer],
) -> list[Step]:
    uses, result = Uses(steps), []
    sunk: set[Step] = set()
    for step in steps:
        written = step.writes()
        consumers = {reader for buffer in written for reader in uses.readers[buffer]} - sunk
        if (
            len(consumers) == 1
            and all(len(uses.writers[buffer]) == 1 and buffer not in live_out for buffer in written)
            and isinstance(step, LoopNest)
            and isinstance(consumer := consumers.pop(), LoopNest)
            and is_wanted(step, consumer)
            and _sink(step, consumer, tuning)
        ):
            sunk.add(step)
            uses.add_reads(consumer, step.reads())
        else:
            result.append(step)
    return result


def _sink(producer: LoopNest, consumer: LoopNest, tuning: Tuning) -> bool:
    """Puts the producer's expressions in place of the consumer's loads of them, if that can be done."""
    made = {store.tensor.buffer: store for store in producer.stores}
    links = [(expression, tensor) for expression, tensor in consumer.loads() if tensor.buffer in made]
    factors = (consumer.gemm.a, consumer.gemm.b) if consumer.gemm else ()
    if (
        not producer.is_map
        or not _fit_together(producer, consumer, tuning)
        or any(tensor.buffer in made for tensor in factors)
        or any(expression.operands for expression, _ in links)
        or dims.product(producer.space) != dims.product(consumer.space)
    ):
        return False
    try:
        stores = producer.rewritten(change_of_space(made[links[0][1].buffer].tensor, links[0][1]), {})
    except IncompatibleSpace:
        return False
    known = {store.tensor: store.value for store in stores}
    if any(tensor not in known for _, tensor in links):
        return False
    consumer.stores = consumer.rewritten(lambda tensor: tensor, known)
    consumer.nodes[:0] = producer.nodes
    return True


def _fit_together(first: LoopNest, second: LoopNest, tuning: Tuning) -> bool:
    return not first.scatters and len(first.expressions()) + len(second.expressions()) <= tuning.max_fused_operations
