"""Making the turns of a recurrence short, and finding recurrences that need not wait for each other.

A turn is often over in microseconds, so threads that share each of its steps spend much of that time meeting.
They do better apart: on the two directions of a layer, or on different rows of a batch.
"""

from __future__ import annotations

from collections.abc import Sequence

from sardonyx.backends.cpu.plan.steps import Fallback, Loop, Repeat, Step
from sardonyx.backends.cpu.plan.tensors import Buffer, Tensor
from sardonyx.ir.dims import Dim


def carry_in_place(repeat: Repeat) -> None:
    """A map that is the last to read a state, and computes the next one, writes that straight over it."""
    for copy in [step for step in repeat.ending if isinstance(step, Loop) and step.is_map]:
        state, (new,) = copy.stores[0].tensor, (tensor for _, tensor in copy.loads())
        steps = [step for step in (*repeat.body, *repeat.ending) if step is not copy]
        *_, last = (None, *(step for step in steps if state.buffer in step.reads() or new.buffer in step.writes()))
        if not (isinstance(last, Loop) and last.is_map) or any(new.buffer in step.reads() for step in steps):
            continue
        for index, store in enumerate(last.stores):
            target = store.tensor._replace(buffer=state.buffer)
            reads = (each for each in last.loads() if each[1].buffer is state.buffer)
            if store.tensor.buffer is new.buffer and all(
                tensor == target and not load.operands for load, tensor in reads
            ):
                last.stores[index] = store._replace(tensor=target)
                repeat.ending.remove(copy)


def side_by_side(steps: Sequence[Step]) -> Sequence[Step]:
    """The steps in an order in which recurrences that are independent follow each other."""
    if sum(isinstance(step, Repeat) for step in steps) < 2:
        return steps
    # A step's wave is the number of recurrences that it must wait for in turn. Fallbacks keep their order, since
    # values pass between them that are in no buffer.
    ready: dict[Buffer | None, int] = {}
    wave: dict[Step, int] = {}
    for step in steps:
        written = [*step.writes(), None] if isinstance(step, Fallback) else step.writes()
        wave[step] = max((ready.get(each, 0) for each in (*step.reads(), *written)), default=0)
        ready.update(dict.fromkeys(written, wave[step] + isinstance(step, Repeat)))
    return sorted(steps, key=lambda step: (wave[step], isinstance(step, Repeat)))


def independent_rows(repeat: Repeat) -> Dim:
    """The length of the first axis, if all steps have it and none mixes its rows; otherwise 1."""
    steps = [*repeat.body, *repeat.ending]
    loops = [step for step in steps if isinstance(step, Loop) and step.space and not step.feeder]
    if len(loops) < len(steps) or len({loop.space[0] for loop in loops}) != 1:
        return 1
    rows = loops[0].space[0]
    stacks = {buffer for loop in loops if loop.scatters and loop in repeat.ending for buffer in loop.writes()}
    carried = set(repeat.writes()) - stacks - {repeat.counter.buffer}
    return rows if all(_keeps_rows_apart(loop, carried) for loop in loops) else 1


def _keeps_rows_apart(loop: Loop, carried: set[Buffer]) -> bool:
    """`carried` are the buffers through which a row could reach another."""
    accesses = [(store.tensor, store.offset is not None) for store in loop.stores]
    accesses += [(tensor, bool(expression.operands)) for expression, tensor in loop.loads()]
    if product := loop.product:
        if product.batch_rank or not product.row_rank or product.right.buffer in carried:
            return False
        accesses.append((product.left, False))
    # A view whose rows take up the whole buffer between them has each within its own share of that.
    return 0 not in loop.reduced and all(
        not is_indexed and tensor.strides[0] * loop.space[0] == tensor.buffer.size
        for tensor, is_indexed in accesses
        if tensor.buffer in carried
    )


def some_rows(repeat: Repeat, start: Dim, count: Dim) -> Repeat:
    """The recurrence for some of its `independent_rows`. It counts its turns by itself."""
    counter = Tensor.fresh(repeat.counter.dtype, ())

    def view(tensor: Tensor) -> Tensor:
        own = tensor._replace(buffer=counter.buffer) if tensor.buffer is repeat.counter.buffer else tensor
        return own.sliced(0, start, count)

    def parts(steps: Sequence[Step]) -> list[Step]:
        return [step.viewed(view) for step in steps if isinstance(step, Loop)]

    return Repeat(repeat.turns, counter, parts(repeat.body), parts(repeat.ending), repeat.nodes)
