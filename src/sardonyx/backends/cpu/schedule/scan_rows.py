"""Splitting a for loop by the rows of its batch, where none depends on another."""

from __future__ import annotations

from collections.abc import Sequence

from sardonyx.compiler.loop_ir.steps import ForLoop, LoopNest, Step
from sardonyx.compiler.loop_ir.tensors import Buffer, Tensor
from sardonyx.ir.dims import Dim


def independent_rows(repeat: ForLoop) -> Dim:
    """The length of the first axis, if all steps have it and none mixes its rows; otherwise 1."""
    steps = [*repeat.body, *repeat.ending]
    loops = [step for step in steps if isinstance(step, LoopNest) and step.space and not step.a_producer]
    if len(loops) < len(steps) or len({loop.space[0] for loop in loops}) != 1:
        return 1
    rows = loops[0].space[0]
    stacks = {buffer for loop in loops if loop.scatters and loop in repeat.ending for buffer in loop.writes()}
    carried = set(repeat.writes()) - stacks - {repeat.counter.buffer}
    return rows if all(_keeps_rows_apart(loop, carried) for loop in loops) else 1


def _keeps_rows_apart(loop: LoopNest, carried: set[Buffer]) -> bool:
    """`carried` are the buffers through which a row could reach another."""
    accesses = [(store.tensor, store.offset is not None) for store in loop.stores]
    accesses += [(tensor, bool(expression.operands)) for expression, tensor in loop.loads()]
    if gemm := loop.gemm:
        if gemm.batch_rank or not gemm.row_rank or gemm.b.buffer in carried:
            return False
        accesses.append((gemm.a, False))
    # A view whose rows take up the whole buffer between them has each within its own share of that.
    return 0 not in loop.reduced and all(
        not is_indexed and tensor.strides[0] * loop.space[0] == tensor.buffer.size
        for tensor, is_indexed in accesses
        if tensor.buffer in carried
    )


def some_rows(repeat: ForLoop, start: Dim, count: Dim) -> ForLoop:
    """The recurrence for some of its `independent_rows`. It counts its turns by itself."""
    counter = Tensor.fresh(repeat.counter.dtype, ())

    def view(tensor: Tensor) -> Tensor:
        own = tensor._replace(buffer=counter.buffer) if tensor.buffer is repeat.counter.buffer else tensor
        return own.sliced(0, start, count)

    def parts(steps: Sequence[Step]) -> list[Step]:
        return [step.viewed(view) for step in steps if isinstance(step, LoopNest)]

    return ForLoop(repeat.iterations, counter, parts(repeat.body), parts(repeat.ending), repeat.nodes)
