"""Writing outputs over the inputs that they replace, so that an optimizer makes one pass over its state."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from sardonyx.backends.cpu.plan.steps import Loop, Step
from sardonyx.backends.cpu.plan.tensors import Buffer


def split_off_updates(steps: Sequence[Step], outputs: Collection[Buffer]) -> tuple[list[Step], list[Step]]:
    """The other steps, and the maps that serve only to write `outputs`. Fused apart, those can all run last."""
    others: list[Step] = []
    updates: list[Step] = []
    copied: set[Buffer] = set()
    read_by_others: set[Buffer] = set()
    for step in reversed(steps):
        written = set(step.writes())
        is_copy = not written.isdisjoint(outputs)
        if isinstance(step, Loop) and step.is_map and (is_copy or written & copied) and not written & read_by_others:
            updates.append(step)
            copied.update(step.reads() if is_copy else ())
        else:
            others.append(step)
            read_by_others.update(step.reads())
    return others[::-1], updates[::-1]


def update_in_place(steps: Sequence[Step], replaces: Mapping[Buffer, Buffer]) -> tuple[list[Step], set[Buffer]]:
    """The steps in a new order, and those output buffers that can be the input which they replace.

    The loops that do this go last and cannot fault, so a run that fails leaves every input as it was.
    """
    writers: dict[Buffer, list[Step]] = defaultdict(list)
    read = {buffer for step in steps for buffer in step.reads()}
    for step in steps:
        for buffer in step.writes():
            writers[buffer].append(step)
    last = [
        step
        for step in steps
        if isinstance(step, Loop)
        and step.is_map
        and not step.can_fault()
        and read.isdisjoint(step.writes())
        and not replaces.keys().isdisjoint(step.writes())
    ]
    in_place: set[Buffer] = set()
    read_later: set[Buffer] = set()
    for loop in reversed(last):
        loads = [tensor for _, tensor in loop.loads()]
        for store in loop.stores:
            output, old = store.tensor.buffer, replaces.get(store.tensor.buffer)
            if old and old not in read_later and len(writers[output]) == 1:
                same_places = store.tensor._replace(buffer=old)
                if all(tensor == same_places for tensor in loads if tensor.buffer is old):
                    in_place.add(output)
        _skip_unchanged(loop, in_place)
        read_later.update(loop.reads())
    moved: set[Step] = set(last)
    return [*(step for step in steps if step not in moved), *last], in_place


def _skip_unchanged(loop: Loop, in_place: Collection[Buffer]) -> None:
    """A gradient that is looked up is sparse, and rows that have never had one mostly keep their state."""
    if any(expression.operands for expression, _ in loop.loads()):
        loop.stores = [
            each._replace(combine="if changed") if each.tensor.buffer in in_place else each for each in loop.stores
        ]
