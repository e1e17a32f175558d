"""Less traffic between fused loops and memory: reading values while they are in cache, and storing fewer."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence

from sardonyx.backends.cpu.plan.recomputation import eras
from sardonyx.backends.cpu.plan.spaces import Misfit, change_of_space
from sardonyx.backends.cpu.plan.steps import Loop, Step, Store, load
from sardonyx.backends.cpu.plan.tensors import Buffer, Tensor, nominal
from sardonyx.ir.scalar import substitute

#: A tensor with fewer elements stays in a core's own caches, where storing it costs less than computing it twice.
_LARGE = 1 << 16
_CHEAP = frozenset(("constant", "load", "count", "add", "subtract", "multiply", "divide", "negate"))
_MOST_OPERATIONS = 8


def hoist_reductions(steps: Sequence[Step]) -> list[Step]:
    """A loop that only reduces, such as the sum for a bias's gradient, runs as soon as its operands are written."""
    writers = Counter(buffer for step in steps for buffer in step.writes())
    position: dict[Step, int] = {}
    ready: dict[Buffer, int] = {}
    for index, step in enumerate(steps):
        position[step] = index
        if isinstance(step, Loop) and _only_reduces(step) and all(writers[each] == 1 for each in step.writes()):
            position[step] = max((ready[buffer] for buffer in step.reads() if buffer in ready), default=index)
        ready.update(dict.fromkeys(step.writes(), position[step]))
    return sorted(steps, key=position.__getitem__)


def _only_reduces(loop: Loop) -> bool:
    is_plain = bool(loop.reduced) and loop.product is None
    return is_plain and all(store.tensor.strides[axis] == 0 for store in loop.stores for axis in loop.reduced)


def spare_stores(steps: Sequence[Step], kept: Collection[Buffer]) -> None:
    """A large value that follows cheaply from others in memory is not stored: each reader computes it.

    A normalization's gradient, say, multiplies one tensor in three ways, each for a sum of its own.
    """
    uses = _Uses(steps)
    for loop in reversed(steps):
        if isinstance(loop, Loop) and not loop.scatters:
            for store in loop.stores[::-1]:
                if _is_large(store.tensor) and store.tensor.buffer not in kept:
                    _spare(loop, store, uses)


class _Uses:
    def __init__(self, steps: Sequence[Step]) -> None:
        self.position = {step: index for index, step in enumerate(steps)}
        self.readers: dict[Buffer, set[Step]] = defaultdict(set)
        self.writers: dict[Buffer, list[Step]] = defaultdict(list)
        self.era = eras(steps)
        for step in steps:
            for buffer in step.reads():
                self.readers[buffer].add(step)
            for buffer in step.writes():
                self.writers[buffer].append(step)

    def last_era(self, buffer: Buffer) -> int:
        return max(map(self.era.__getitem__, self.readers[buffer]), default=0)


def _spare(loop: Loop, store: Store, uses: _Uses) -> None:
    buffer = store.tensor.buffer
    readers = [each for each in uses.readers[buffer] if isinstance(each, Loop) and _reads_in_place(each, buffer)]
    if len(readers) < len(uses.readers[buffer]) or len(uses.writers[buffer]) > 1:
        return
    if (recipe := _from_memory(loop, store, uses)) is None:
        return
    streams = {tensor.buffer for _, tensor in recipe.loads() if _is_large(tensor)}
    # A store costs as much as two loads. And the arena must not grow: one buffer may live longer in place of this one.
    added = sum(reader not in uses.readers[stream] for reader in readers for stream in streams)
    prolonged = sum(max(uses.last_era(stream), uses.era[loop]) < uses.last_era(buffer) for stream in streams)
    if added >= len(readers) + 2 or prolonged > 1:
        return
    try:
        rewritten = [_inlined(recipe, reader) for reader in readers]
    except Misfit:
        return
    loop.stores = [each for each in loop.stores if each is not store]
    for reader, stores in zip(readers, rewritten, strict=True):
        reader.stores = stores
        if not loop.stores:
            reader.nodes[:0] = loop.nodes
        for source in recipe.reads():
            uses.readers[source].add(reader)


def _from_memory(loop: Loop, store: Store, uses: _Uses) -> Loop | None:
    """The one store, in terms of what stays in memory after the loop, if that takes little arithmetic."""
    others = {
        each.value: load(each.tensor)
        for each in loop.stores
        if each is not store and len(uses.writers[each.tensor.buffer]) == 1
    }
    (value,) = substitute([store.value], lambda each: each, others)
    recipe = Loop(loop.space, [store._replace(value=value)])
    expressions = recipe.expressions()
    if sum(bool(each.operands) for each in expressions) > _MOST_OPERATIONS:
        return None
    for each in expressions:
        writers = uses.writers[each.detail.buffer] if isinstance(each.detail, Tensor) else ()
        if each.operation not in _CHEAP or any(uses.position[writer] > uses.position[loop] for writer in writers):
            return None
    return None if recipe.can_fault() else recipe


def _reads_in_place(reader: Loop, buffer: Buffer) -> bool:
    """Whether the reader takes each element once, and only in its own expressions."""
    links = [(expression, tensor) for expression, tensor in reader.loads() if tensor.buffer is buffer]
    return len(links) == reader.reads().count(buffer) and all(
        not expression.operands and _is_large(tensor) for expression, tensor in links
    )


def _inlined(recipe: Loop, reader: Loop) -> list[Store]:
    made = recipe.stores[0].tensor
    known = {}
    for link in {tensor for _, tensor in reader.loads() if tensor.buffer is made.buffer}:
        (moved,) = recipe.rewritten(change_of_space(made, link), {})
        if moved.tensor != link:
            raise Misfit
        known[link] = moved.value
    return reader.rewritten(lambda tensor: tensor, known)


def _is_large(tensor: Tensor) -> bool:
    """Whether a loop touches a different element of it at each of very many points."""
    return all(stride != 0 or size == 1 for size, stride in tensor.axes) and nominal(tensor.size) >= _LARGE
