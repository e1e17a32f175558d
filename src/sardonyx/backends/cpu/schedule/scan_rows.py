"""Splits a for loop along its batch axis, if the rows of the batch are independent."""

from __future__ import annotations

from collections.abc import Sequence

from sardonyx.compiler.loop_ir.steps import ForLoop, LoopNest, Step
from sardonyx.compiler.loop_ir.tensors import Buffer, Tensor
from sardonyx.ir.dims import Dim


def independent_rows(for_loop: ForLoop) -> Dim:
    """The length of the first axis, if all steps have it and none mixes its rows; otherwise 1."""
    steps = [*for_loop.body, *for_loop.latch]
    loops = [step for step in steps if isinstance(step, LoopNest) and step.space and not step.a_producer]
    if len(loops) < len(steps) or len({loop.space[0] for loop in loops}) != 1:
        return 1
    rows = loops[0].space[0]
    stacks = {buffer for loop in loops if loop.scatters and loop in for_loop.latch for buffer in loop.writes()}
    carried = set(for_loop.writes()) - stacks - {for_loop.counter.buffer}
    return rows if all(_keeps_rows_apart(loop, carried) for loop in loops) else 1


def _keeps_rows_apart(loop: LoopNest, carried: set[Buffer]) -> bool:
    """Whether each row accesses only its own part of the `carried` buffers, which the for loop writes and reads."""
    accesses = [(store.tensor, store.offset is not None) for store in loop.stores]
    accesses += [(tensor, bool(expression.operands)) for expression, tensor in loop.loads()]
    if gemm := loop.gemm:
        if gemm.batch_rank or not gemm.row_rank or gemm.b.buffer in carried:
            return False
        accesses.append((gemm.a, False))
    # If the row stride times the number of rows is the buffer's size, each row stays within its own slice.
    return 0 not in loop.reduced and all(
        not is_indexed and tensor.strides[0] * loop.space[0] == tensor.buffer.size
        for tensor, is_indexed in accesses
        if tensor.buffer in carried
    )


def slice_rows(for_loop: ForLoop, start: Dim, count: Dim) -> ForLoop:
    """The for loop restricted to `count` of its `independent_rows`, with an iteration counter of its own."""
    counter = Tensor.fresh(for_loop.counter.dtype, ())

    def view(tensor: Tensor) -> Tensor:
        own = tensor._replace(buffer=counter.buffer) if tensor.buffer is for_loop.counter.buffer else tensor
        return own.sliced(0, start, count)

    def parts(steps: Sequence[Step]) -> list[Step]:
        return [step.viewed(view) for step in steps if isinstance(step, LoopNest)]

    return ForLoop(for_loop.iterations, counter, parts(for_loop.body), parts(for_loop.latch), for_loop.nodes)
