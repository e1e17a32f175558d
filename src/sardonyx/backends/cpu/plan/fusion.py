"""Fusion: a loop that reads what another has just written, element for element, joins it.

Nothing here knows an operator. Softmax and layer normalization become one loop because their pieces reduce the
same rows; bias, activation and residual become an epilogue because they read a product element for element;
and attention becomes one step because a product's rows are finished one by one and feed the next product.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence

from sardonyx.backends.cpu.plan.recomputation import recompute
from sardonyx.backends.cpu.plan.rounding import multiply_by_reciprocals, shorten_exponentials, widen_means
from sardonyx.backends.cpu.plan.spaces import Misfit, change_of_space
from sardonyx.backends.cpu.plan.steps import Loop, Product, Repeat, Step
from sardonyx.backends.cpu.plan.tensors import Buffer, merged_axes, nominal
from sardonyx.backends.cpu.plan.turns import carry_in_place
from sardonyx.ir import dims

#: Bounds the time to compile one kernel, and the registers that it wants.
_MOST_OPERATIONS = 96
_SMALL_WEIGHTS = 1 << 17


def fuse(steps: Sequence[Step], kept: Collection[Buffer], *, is_turn: bool = False) -> list[Step]:
    """`kept` are the buffers whose contents outlast the steps."""
    for step in steps:
        if isinstance(step, Repeat):
            step.body = fuse(step.body, {buffer for each in step.ending for buffer in each.reads()}, is_turn=True)
            carry_in_place(step)
    recompute(steps := without_dead_work(steps, kept))
    steps = without_dead_work(steps, kept)
    # A square that is only summed belongs with the sum. Joined to its producer instead, it would be stored.
    steps = _sink_maps(steps, kept, lambda loop, reader: bool(reader.reduced) and len(set(loop.reads())) == 1)
    steps = without_dead_work(_join_producers(steps), kept)
    steps = without_dead_work(_sink_maps(steps, kept, lambda loop, reader: True), kept)
    if is_turn:  # Every step counts here, and gates that were made apart and combined late can now join.
        steps = without_dead_work(_join_producers(steps), kept)
    for step in steps:
        if isinstance(step, Loop):
            multiply_by_reciprocals(step)
            widen_means(step)
            shorten_exponentials(step)
    return _chain_products(steps, kept)


def without_dead_work(steps: Sequence[Step], kept: Collection[Buffer]) -> list[Step]:
    live, result = set(kept), []
    for step in reversed(steps):
        if isinstance(step, Loop):
            step.stores = [store for store in step.stores if store.tensor.buffer in live]
        if not isinstance(step, Loop) or step.stores:
            live.update(step.reads())
            result.append(step)
    return result[::-1]


def _join_producers(steps: Sequence[Step]) -> list[Step]:
    """Each loop moves up into a producer: its last one, or any other that can still move down to meet it."""
    position: dict[Step, int] = {}
    writers: dict[Buffer, list[Step]] = defaultdict(list)
    was_read: set[Step] = set()
    for index, step in enumerate(steps):
        written = step.writes()
        producers = sorted({each for buffer in step.reads() for each in writers[buffer]}, key=position.__getitem__)
        home = step
        if isinstance(step, Loop) and step.product is None and not step.scatters:
            for producer in reversed(producers):
                is_last = producer is producers[-1]
                if (
                    isinstance(producer, Loop)
                    and (is_last or producer not in was_read)
                    and _join(producer, step, writers)
                ):
                    home = producer
                    if not is_last:
                        position[home] = index
                    break
        position.setdefault(home, index)
        was_read.update(producer for producer in producers if producer is not home)
        for buffer in written:
            writers[buffer].append(home)
    return sorted(position, key=position.__getitem__)


def _join(producer: Loop, consumer: Loop, writers: dict[Buffer, list[Step]]) -> bool:
    made = {store.tensor.buffer: store for store in producer.stores}
    links = [(expression, tensor) for expression, tensor in consumer.loads() if tensor.buffer in made]
    if not _fit_together(producer, consumer) or any(
        each.operands or len(writers[tensor.buffer]) > 1 for each, tensor in links
    ):
        return False
    # A tensor that moves along every axis ties the two spaces together best.
    link = min((tensor for _, tensor in links), key=lambda tensor: tensor.strides.count(0))
    try:
        view = change_of_space(link, made[link.buffer].tensor)
        if any(view(tensor) != made[tensor.buffer].tensor for _, tensor in links):
            return False
        stores = consumer.rewritten(view, {store.tensor: store.value for store in producer.stores})
    except Misfit:
        return False
    if consumer.reduced:
        result = min((store.tensor for store in stores), key=lambda tensor: -tensor.strides.count(0))
        reduced = frozenset(axis for axis, (size, stride) in enumerate(result.axes) if size != 1 and stride == 0)
        same_work = dims.product(consumer.space) == dims.product(producer.space)
        if not same_work or not _can_reduce(producer, reduced):
            return False
        producer.reduced = reduced
    producer.stores += stores
    producer.nodes += consumer.nodes
    return True


def _can_reduce(producer: Loop, axes: frozenset[int]) -> bool:
    if producer.reduced:
        return producer.reduced == axes
    if producer.product is None:
        return True
    # In a weight's gradient the depth is the batch, which may turn out to be of any size.
    product = producer.product
    is_bounded = product.batch_rank > 0 or all(isinstance(size, int) for size in product.right.shape[:-1])
    return axes == {len(producer.space) - 1} and is_bounded and _suits_whole_rows(product)


def _suits_whole_rows(product: Product) -> bool:
    """A task that takes whole rows reads all of the right side. With large weights, threads should split those."""
    return product.right.buffer.constant is None and (
        product.batch_rank > 0 or nominal(product.right.size) <= _SMALL_WEIGHTS
    )


def _sink_maps(steps: Sequence[Step], kept: Collection[Buffer], wanted: Callable[[Loop, Loop], bool]) -> list[Step]:
    """An element-wise loop with one reader moves down into it."""
    readers: dict[Buffer, set[Step]] = defaultdict(set)
    writers = Counter(buffer for step in steps for buffer in step.writes())
    for step in steps:
        for buffer in step.reads():
            readers[buffer].add(step)
    result = []
    for step in steps:
        written = step.writes()
        consumers = set().union(*(readers[buffer] for buffer in written))
        is_private = len(consumers) == 1 and all(writers[buffer] == 1 and buffer not in kept for buffer in written)
        if (
            is_private
            and isinstance(step, Loop)
            and isinstance(consumer := consumers.pop(), Loop)
            and wanted(step, consumer)
            and _sink(step, consumer)
        ):
            for buffer in step.reads():
                readers[buffer] = readers[buffer] - {step} | {consumer}
        else:
            result.append(step)
    return result


def _sink(producer: Loop, consumer: Loop) -> bool:
    made = {store.tensor.buffer: store for store in producer.stores}
    links = [(expression, tensor) for expression, tensor in consumer.loads() if tensor.buffer in made]
    factors = (consumer.product.left, consumer.product.right) if consumer.product else ()
    if (
        not producer.is_map
        or not _fit_together(producer, consumer)
        or any(tensor.buffer in made for tensor in factors)
        or any(expression.operands for expression, _ in links)
        or dims.product(producer.space) != dims.product(consumer.space)
    ):
        return False
    try:
        stores = producer.rewritten(change_of_space(made[links[0][1].buffer].tensor, links[0][1]), {})
    except Misfit:
        return False
    known = {store.tensor: store.value for store in stores}
    if any(tensor not in known for _, tensor in links):
        return False
    consumer.stores = consumer.rewritten(lambda tensor: tensor, known)
    consumer.nodes[:0] = producer.nodes
    return True


def _chain_products(steps: Sequence[Step], kept: Collection[Buffer]) -> list[Step]:
    """A product of activations whose only use is as the left side of another is never stored whole."""
    uses = Counter(buffer for step in steps for buffer in (*step.reads(), *step.writes()))
    candidates: dict[Buffer, Loop] = {}
    chained = set()
    for step in steps:
        if not isinstance(step, Loop) or step.product is None or step.product.group > 1:
            continue
        if (feeder := candidates.get(step.product.left.buffer)) and not step.reduced and _feeds(feeder, step):
            step.feeder, step.nodes[:0] = feeder, feeder.nodes
            chained.add(feeder)
        elif len(step.stores) == 1 and _suits_whole_rows(step.product):
            buffer = step.stores[0].tensor.buffer
            if uses[buffer] == 2 and buffer not in kept:
                candidates[buffer] = step
    return [step for step in steps if step not in chained]


def _feeds(feeder: Loop, consumer: Loop) -> bool:
    first, second, made = feeder.product, consumer.product, feeder.stores[0].tensor
    assert first is not None and second is not None
    outer = second.batch_rank + second.row_rank
    return (
        made.covers_buffer()
        and second.left.offset == 0
        and dims.product(feeder.space[: first.batch_rank]) == dims.product(consumer.space[: second.batch_rank])
        and merged_axes(made.axes[:-1]) == merged_axes(second.left.axes[:outer])
        and merged_axes(made.axes[-1:]) == merged_axes(second.left.axes[outer:])
        and made.strides[-1] != 0
    )


def _fit_together(first: Loop, second: Loop) -> bool:
    return not first.scatters and len(first.expressions()) + len(second.expressions()) <= _MOST_OPERATIONS
