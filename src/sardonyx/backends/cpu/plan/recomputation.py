"""Computing a value again where that is cheaper than keeping it.

The gradient of an activation function that a model spells out reads several of its intermediate values, long
after they were made. All follow from the function's input, so only that needs to stay in memory.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from sardonyx.backends.cpu.plan.steps import Loop, Step
from sardonyx.backends.cpu.plan.tensors import Buffer, Tensor
from sardonyx.ir.scalar import Scalar, ordered

_MOST_OPERATIONS = 24


class _Derived(NamedTuple):
    """A tensor that is an element-wise function of one other."""

    root: Buffer
    value: Scalar


def recompute(steps: Sequence[Step]) -> None:
    """Rewrites the loops of `steps` before they are fused."""
    derived: dict[Tensor, _Derived] = {}
    made: dict[Buffer, int] = {}
    writes = Counter(buffer for step in steps for buffer in step.writes())
    read_late: dict[Buffer, set[Buffer]] = defaultdict(set)
    for era, step, is_map in _with_eras(steps):
        made.update(dict.fromkeys(step.writes(), era))
        if is_map and isinstance(step, Loop):
            for _, tensor in step.loads():
                if made.get(tensor.buffer, era) < era:
                    read_late[derived[tensor].root if tensor in derived else tensor.buffer].add(tensor.buffer)
            # A buffer with a second writer, such as a scatter, may change after this loop.
            if all(writes[buffer] <= 1 for buffer in (*step.reads(), *step.writes())):
                _note(step, derived)

    derived = {tensor: each for tensor, each in derived.items() if len(read_late[each.root]) > 1}
    for era, step, is_map in _with_eras(steps) if derived else ():
        if is_map and isinstance(step, Loop):
            late = {
                tensor: derived[tensor].value
                for _, tensor in step.loads()
                if tensor in derived and made.get(derived[tensor].root, era) < era
            }
            if late:
                step.stores = step.rewritten(lambda tensor: tensor, late)


def eras(steps: Sequence[Step]) -> dict[Step, int]:
    """For each step, the number of products up to it.

    Loops on either side of a product do not fuse, so what passes from one era to a later one is kept in memory.
    """
    counts = accumulate(int(isinstance(step, Loop) and step.product is not None) for step in steps)
    return dict(zip(steps, counts, strict=True))


def _with_eras(steps: Sequence[Step]) -> Iterator[tuple[int, Step, bool]]:
    """Each step, with its era, and whether it is a map that loads only in place."""
    for step, era in eras(steps).items():
        yield era, step, isinstance(step, Loop) and step.is_map and not any(each.operands for each, _ in step.loads())


def _note(loop: Loop, derived: dict[Tensor, _Derived]) -> None:
    sources = {tensor for _, tensor in loop.loads() if tensor.buffer.constant is None}
    roots = {derived[tensor].root if tensor in derived else tensor.buffer for tensor in sources}
    if len(roots) == 1 and len(loop.stores) == 1:
        known = {tensor: derived[tensor].value for tensor in sources if tensor in derived}
        (store,) = loop.rewritten(lambda tensor: tensor, known) if known else loop.stores
        if len(ordered([store.value])) <= _MOST_OPERATIONS:
            derived[store.tensor] = _Derived(roots.pop(), store.value)
