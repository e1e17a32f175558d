"""Rematerialization: computing a value again in its readers, where that is cheaper than keeping it in memory.

A *recipe* is a loop with one store, which says how a tensor follows from others that stay in memory. `_inlined` puts
it in place of a reader's loads. Two passes choose recipes: one before fusion, to save memory, and one after it, to
save memory traffic.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection
from functools import partial
from typing import NamedTuple

from sardonyx.compiler.loop_ir.plan import Plan
from sardonyx.compiler.loop_ir.spaces import IncompatibleSpace, change_of_space
from sardonyx.compiler.loop_ir.steps import LoopNest, Step, Store, load
from sardonyx.compiler.loop_ir.tensors import Buffer, Tensor, nominal
from sardonyx.compiler.loop_ir.uses import Uses
from sardonyx.compiler.options import Tuning
from sardonyx.compiler.passes.dead_code import without_dead_steps
from sardonyx.ir.scalar import substitute

_CHEAP = frozenset(("constant", "load", "count", "add", "subtract", "multiply", "divide", "negate"))


def _inlined(recipe: LoopNest, reader: LoopNest) -> list[Store] | None:
    """The reader's stores with the recipe in place of its loads, or None if their spaces do not fit."""
    made, known = recipe.stores[0].tensor, {}
    for link in dict.fromkeys(tensor for _, tensor in reader.loads() if tensor.buffer is made.buffer):
        try:
            (moved,) = recipe.stores if link == made else recipe.rewritten(change_of_space(made, link), {})
        except IncompatibleSpace:
            return None
        if moved.tensor != link:
            return None
        known[link] = moved.value
    return reader.rewritten(lambda tensor: tensor, known)


def rematerialize_activations(plan: Plan, tuning: Tuning) -> None:
    """Keeps only the input of a spelled-out activation function for the backward pass.

    Its gradient reads several intermediate values, long after they were computed. All follow from that one input.
    """
    plan.rewrite_blocks(partial(_recompute_late_reads, tuning))


class _Derived(NamedTuple):
    """A tensor that is an element-wise function of one other."""

    root: Buffer
    recipe: LoopNest


def _recompute_late_reads(tuning: Tuning, steps: list[Step], live_out: Collection[Buffer]) -> list[Step]:
    uses = Uses(steps)
    maps = [
        step
        for step in steps
        if isinstance(step, LoopNest) and step.is_map and not any(each.operands for each, _ in step.loads())
    ]

    def is_late(buffer: Buffer, reader: Step) -> bool:
        return bool(writers := uses.writers[buffer]) and uses.region[writers[-1]] < uses.region[reader]

    def root_of(tensor: Tensor) -> Buffer:
        return derived[tensor].root if tensor in derived else tensor.buffer

    derived: dict[Tensor, _Derived] = {}
    read_late: dict[Buffer, set[Buffer]] = defaultdict(set)
    for loop in maps:
        sources = dict.fromkeys(tensor for _, tensor in loop.loads() if tensor.buffer.constant is None)
        for tensor in sources:
            if is_late(tensor.buffer, loop):
                read_late[root_of(tensor)].add(tensor.buffer)
        roots = set(map(root_of, sources))
        # A buffer with a second writer, such as a scatter, may change after this loop.
        is_stable = all(len(uses.writers[buffer]) <= 1 for buffer in (*loop.reads(), *loop.writes()))
        if is_stable and len(roots) == len(loop.stores) == 1:
            recipe = LoopNest(loop.space, loop.stores)
            for tensor in filter(derived.__contains__, sources):
                recipe.stores = _inlined(derived[tensor].recipe, recipe) or recipe.stores
            if len(recipe.expressions()) <= tuning.max_recomputed_operations:
                derived[recipe.stores[0].tensor] = _Derived(roots.pop(), recipe)

    derived = {tensor: each for tensor, each in derived.items() if len(read_late[each.root]) > 1}
    if not derived:
        return steps
    for loop in maps:
        for tensor in dict.fromkeys(tensor for _, tensor in loop.loads()):
            if tensor in derived and is_late(derived[tensor].root, loop):
                loop.stores = _inlined(derived[tensor].recipe, loop) or loop.stores
    return without_dead_steps(steps, live_out)


def rematerialize_cheap_values(plan: Plan, tuning: Tuning) -> None:
    """Does not store a large value that follows cheaply from others in memory: each reader computes it.

    A normalization's gradient, say, multiplies one tensor in three ways, each for a sum of its own.
    """
    steps, outputs = [*plan.steps, *plan.update_steps], plan.output_buffers
    uses = Uses(steps)
    for loop in reversed(steps):
        if isinstance(loop, LoopNest) and not loop.scatters:
            for store in loop.stores[::-1]:
                if _is_large(store.tensor, tuning) and store.tensor.buffer not in outputs:
                    _drop_store(loop, store, uses, tuning)


def _drop_store(loop: LoopNest, store: Store, uses: Uses, tuning: Tuning) -> None:
    buffer = store.tensor.buffer
    everyone = dict.fromkeys(uses.readers[buffer])
    readers = [each for each in everyone if isinstance(each, LoopNest) and _reads_once(each, buffer, tuning)]
    if len(readers) < len(everyone) or len(uses.writers[buffer]) > 1:
        return
    if (recipe := _cheap_recipe(loop, store, uses, tuning)) is None:
        return
    sources = {tensor.buffer for _, tensor in recipe.loads() if _is_large(tensor, tuning)}
    # A store costs as much as two loads. And the arena must not grow: one buffer may live longer in place of this one.
    added = sum(reader not in uses.readers[source] for reader in readers for source in sources)
    prolonged = sum(max(uses.last_region(each), uses.region[loop]) < uses.last_region(buffer) for each in sources)
    if added >= len(readers) + 2 or prolonged > 1:
        return
    rewritten = {reader: stores for reader in readers if (stores := _inlined(recipe, reader)) is not None}
    if len(rewritten) < len(readers):
        return
    loop.stores = [each for each in loop.stores if each is not store]
    for reader, stores in rewritten.items():
        reader.stores = stores
        if not loop.stores:
            reader.nodes[:0] = loop.nodes
        uses.add_reads(reader, recipe.reads())


def _cheap_recipe(loop: LoopNest, store: Store, uses: Uses, tuning: Tuning) -> LoopNest | None:
    """The store in terms of what stays in memory after the loop, if that takes little arithmetic."""
    others = {
        each.value: load(each.tensor)
        for each in loop.stores
        if each is not store and len(uses.writers[each.tensor.buffer]) == 1
    }
    (value,) = substitute([store.value], lambda each: each, others)
    recipe = LoopNest(loop.space, [store._replace(value=value)])
    expressions = recipe.expressions()
    if sum(bool(each.operands) for each in expressions) > tuning.max_inlined_operations:
        return None
    for each in expressions:
        writers = uses.writers[each.detail.buffer] if isinstance(each.detail, Tensor) else ()
        if each.operation not in _CHEAP or any(uses.position[writer] > uses.position[loop] for writer in writers):
            return None
    return None if recipe.can_trap() else recipe


def _reads_once(reader: LoopNest, buffer: Buffer, tuning: Tuning) -> bool:
    """Whether the reader takes each element once, and only in its own expressions."""
    links = [(expression, tensor) for expression, tensor in reader.loads() if tensor.buffer is buffer]
    return len(links) == reader.reads().count(buffer) and all(
        not expression.operands and _is_large(tensor, tuning) for expression, tensor in links
    )


def _is_large(tensor: Tensor, tuning: Tuning) -> bool:
    """Whether a loop touches a different element of it at each of very many points."""
    moves = all(stride != 0 or size == 1 for size, stride in tensor.axes)
    return moves and nominal(tensor.size) >= tuning.large_tensor
