"""Attention reads the source of an operand that is only a copy. A factor in the copy goes to the scores.

Exporters spell grouped heads by repeating the keys and values, which copies a decoder's whole cache for each token. And
they scale queries and keys apart, after slicing both from the result of one GEMM.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from sardonyx.compiler.loop_ir.plan import Plan
from sardonyx.compiler.loop_ir.steps import LoopNest, RoutineStep, Step
from sardonyx.compiler.loop_ir.tensors import Buffer, Tensor, merged_axes
from sardonyx.compiler.loop_ir.uses import Uses
from sardonyx.compiler.options import Tuning
from sardonyx.ir.routines.attention import Attention
from sardonyx.ir.scalar import Scalar


def read_attention_operands_in_place(plan: Plan, tuning: Tuning) -> None:
    plan.rewrite_blocks(_with_sources)


def _with_sources(steps: list[Step], live_out: Collection[Buffer]) -> list[Step]:
    attentions = [each for each in steps if isinstance(each, RoutineStep) and isinstance(each.routine, Attention)]
    uses = Uses(steps if attentions else ())
    for step in attentions:
        query, key, value, *rest = step.inputs
        routine = step.routine
        assert query and key and value and isinstance(routine, Attention)
        (queries, query_factor), (keys, key_factor), (values, value_factor) = (
            _source(each, uses) for each in (query, key, value)
        )
        if queries.shape != query.shape:
            queries, query_factor = query, 1
        if value_factor != 1 or not _gains(values, value, routine):
            values = value
        if keys.shape[1] != values.shape[1] or not _gains(keys, key, routine):
            keys, key_factor, values = key, 1, value
        step.inputs = queries, keys, values, *rest
        step.routine = replace(routine, scale=routine.scale * query_factor * key_factor)
    return steps


def _gains(source: Tensor, copy: Tensor, routine: Attention) -> bool:
    """A copy that only brings a head's rows together is there on purpose, since many queries will read them."""
    is_gathered = copy.strides[2] == copy.shape[3] != source.strides[2]
    return routine.is_decoding or source.shape != copy.shape or not is_gathered


def _source(tensor: Tensor, uses: Uses) -> tuple[Tensor, float]:
    """What `tensor` is a multiple of, with each of its heads once, and the factor."""
    match uses.writers[tensor.buffer]:
        case [LoopNest(stores=[store]) as loop] if (
            loop.is_map and tensor.covers_buffer() and store.tensor.covers_buffer()
        ):
            pass
        case _:
            return tensor, 1
    match store.value:
        case Scalar("load", _, (), Tensor() as source):
            factor = 1.0
        case Scalar(
            "multiply", _, (Scalar("load", _, (), Tensor() as source), Scalar("constant", detail=float(factor)))
        ):
            pass
        case _:
            return tensor, 1
    # In the order in which the copy is written, the source is the same elements, with a broadcast axis for the group.
    order = tensor.memory_order()
    source = source.permuted(store.tensor.memory_order())
    shape = [tensor.shape[axis] for axis in order]
    groups = [size for size, stride in merged_axes(source.axes) if stride == 0] or [1]
    heads, (group, *others) = order.index(1), groups
    if others or not isinstance(group, int) or shape[heads] % group:
        return tensor, 1
    split = source.reshaped([*shape[:heads], shape[heads] // group, group, *shape[heads + 1 :]])
    if split is None or split.strides[heads + 1] != 0 or 0 in (stride for size, stride in tensor.axes if size != 1):
        return tensor, 1
    view = split.with_axes([*split.axes[: heads + 1], *split.axes[heads + 2 :]])
    view = view.permuted([order.index(axis) for axis in range(4)])
    return (view, factor) if view.strides[3] == 1 and 1e-9 < factor < 1e9 else (tensor, 1)
