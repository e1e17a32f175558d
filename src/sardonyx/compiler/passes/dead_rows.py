"""Dead-row elimination: a step computes only the rows that later steps read.

A classifier reads one token of its encoder's output. Going backwards from there, the last layer's normalizations,
GEMMs and attention queries all shrink to that token. Buffers keep their size and layout.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from sardonyx.compiler.loop_ir.plan import Plan
from sardonyx.compiler.loop_ir.steps import LoopNest, RoutineStep, Step
from sardonyx.compiler.loop_ir.tensors import Buffer, Tensor, nominal, quotient
from sardonyx.compiler.loop_ir.uses import Uses
from sardonyx.compiler.options import Tuning
from sardonyx.ir import dims
from sardonyx.ir.dims import Dim
from sardonyx.ir.routines.attention import Attention

#: The axis of the queries in attention's query, bias and result.
_QUERIES = 2


class _Span(NamedTuple):
    """Of every `period` items, `length` from `start` on. Items are a buffer's elements, or the indices of an axis."""

    period: Dim
    start: Dim
    length: Dim


def eliminate_dead_rows(plan: Plan, tuning: Tuning) -> None:
    plan.rewrite_blocks(partial(_without_dead_rows, tuning))


def _without_dead_rows(tuning: Tuning, steps: list[Step], live_out: Collection[Buffer]) -> list[Step]:
    uses = Uses(steps)
    #: What the steps so far read of each buffer; None stands for all of it.
    live: dict[Buffer, _Span | None] = dict.fromkeys(live_out)

    def live_rows(result: Tensor) -> tuple[int, _Span] | None:
        span = live.get(result.buffer)
        if span is None or nominal(span.length) > tuning.max_live_share * nominal(span.period):
            return None
        return _rows_of(result, span) if len(uses.writers[result.buffer]) == 1 and result.covers_buffer() else None

    for step in reversed(steps):
        match step:
            case LoopNest(a_producer=None):
                found, *others = {live_rows(store.tensor) for store in step.stores}
                if found and not (others or step.scatters or step.can_trap()):
                    _narrow_loop(step, *found)
            case RoutineStep(Attention(before=None, after=None), _, [Tensor() as result]):
                match live_rows(result):
                    case axis, rows if axis == _QUERIES and rows.period == result.shape[axis]:
                        _narrow_attention(step, rows)
        for buffer, span in _spans_read(step):
            live[buffer] = _hull(live.get(buffer, span), span)
    return steps


def _narrow_loop(loop: LoopNest, axis: int, rows: _Span) -> None:
    """The axis becomes two: one for the periods, and one for the live rows of each."""
    gemm, periods = loop.gemm, quotient(loop.space[axis], rows.period)
    assert periods is not None
    if axis in loop.reduced or (gemm and not gemm.batch_rank <= axis < gemm.batch_rank + gemm.row_rank):
        return

    def narrowed(tensor: Tensor) -> Tensor:
        axes, stride = tensor.axes, tensor.strides[axis]
        axes[axis : axis + 1] = (periods, stride * rows.period), (rows.length, stride)
        return tensor.with_axes(axes, stride * rows.start)

    loop.stores = loop.rewritten(narrowed, {})
    loop.space, loop.reduced = loop.stores[0].tensor.shape, frozenset(each + (each > axis) for each in loop.reduced)
    loop.gemm = gemm and replace(gemm, a=narrowed(gemm.a), row_rank=gemm.row_rank + 1)


def _narrow_attention(step: RoutineStep, rows: _Span) -> None:
    query, key, value, bias, *rest = step.inputs
    query, bias, result = (each and each.sliced(_QUERIES, *rows[1:]) for each in (query, bias, *step.outputs))
    step.inputs, step.outputs = (query, key, value, bias, *rest), [result]


def _spans_read(step: Step) -> Iterator[tuple[Buffer, _Span | None]]:
    match step:
        case LoopNest(a_producer=None, gemm=gemm) if not step.scatters:
            for load, tensor in step.loads():
                yield tensor.buffer, None if load.operands else _span_of(tensor)
            if gemm:
                yield gemm.a.buffer, _span_of(gemm.a.with_axes([*gemm.a.axes, (gemm.types.group, 1)]))
                yield gemm.b.buffer, None
        case RoutineStep(Attention(), [Tensor() as query, *others]):
            yield query.buffer, _span_of(query)
            yield from ((each.buffer, None) for each in others if each)
        case _:
            yield from ((buffer, None) for buffer in step.reads())


def _span_of(view: Tensor) -> _Span | None:
    """The elements that a view reaches. Its outer axes that step over the whole buffer give the period.

    The view lies within its buffer, and so the span lies within the period, whatever the symbolic sizes are.
    """
    if view.buffer.constant or not all(map(dims.is_nonnegative, view.strides)):
        return None
    period, axes = view.buffer.size, [axis for axis in view.permuted(view.memory_order()).axes if axis[1] != 0]
    while axes and axes[0][0] * axes[0][1] == period:
        period = axes.pop(0)[1]
    return _Span(period, view.offset, sum(((size - 1) * stride for size, stride in axes), 1)) if period != 1 else None


def _hull(first: _Span | None, second: _Span | None) -> _Span | None:
    if first is None or second is None or first.period != second.period:
        return None
    start = dims.minimum(first.start, second.start)
    return _Span(first.period, start, dims.maximum(first.start + first.length, second.start + second.length) - start)


def _rows_of(result: Tensor, elements: _Span) -> tuple[int, _Span] | None:
    """The axis of `result` of which `elements` are whole slices, and those as indices. Vectors are never cut."""
    for axis, (size, stride) in enumerate(result.axes):
        if stride not in (0, 1) and quotient(size * stride, elements.period) is not None:
            period, start, length = (0 if each == 0 else quotient(each, stride) for each in elements)
            if period is not None and start is not None and length is not None:
                return axis, _Span(period, start, length)
    return None
