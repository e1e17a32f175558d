"""Lowering of a recurrence: its body is planned in line, and the native runner repeats it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

from sardonyx.backends.cpu.plan.emitter import Emitter, require
from sardonyx.backends.cpu.plan.steps import Loop, Repeat, Step, Store, load, size
from sardonyx.backends.cpu.plan.tensors import Tensor
from sardonyx.ir import dims
from sardonyx.ir.dtypes import INT64
from sardonyx.ir.graph import Graph
from sardonyx.ir.primitives import Recurrence, ScanAxis
from sardonyx.ir.types import TensorType
from sardonyx.scalar import Scalar

#: Plans a subgraph on the given inputs: its steps, none of which falls back, and its outputs.
PlanBody: TypeAlias = Callable[[Graph, Sequence[Tensor]], tuple[list[Step], list[Tensor]]]


def repeat(
    emitter: Emitter,
    kind: Recurrence,
    inputs: Sequence[Tensor],
    outputs: Sequence[TensorType | None],
    plan_body: PlanBody,
) -> list[Tensor | None]:
    count = len(inputs) - len(kind.inputs)
    length = inputs[count].shape[kind.inputs[0].axis]
    counter = Tensor.fresh(INT64, ())
    states = [emitter.write(Tensor.fresh(each.dtype, each.shape), load(each)) for each in inputs[:count]]

    def current_slice(tensor: Tensor, series: ScanAxis) -> tuple[Tensor, Scalar]:
        """The slice of the first turn, and the bytes from there to that of the current turn."""
        axes = tensor.axes
        own_length, stride = axes.pop(series.axis)
        require(dims.equal(own_length, length), "the lengths of a scan")
        first = tensor.with_axes(axes, (length - 1) * stride if series.backwards else 0)
        turn = load(counter.with_axes((each, 0) for each in first.shape))
        return first, turn * size((-stride if series.backwards else stride) * tensor.dtype.itemsize, first.shape)

    body = emitter.sibling()
    slices = [current_slice(*pair) for pair in zip(inputs[count:], kind.inputs, strict=True)]
    given = [body.write(Tensor.fresh(first.dtype, first.shape), load(first, offset)) for first, offset in slices]
    steps, results = plan_body(kind.body, [*states, *given])
    body.loops += steps

    # Every next state is whole before any old one is overwritten.
    carry = emitter.sibling()
    for state, result in zip(states, results, strict=False):
        carry.write(state, load(body.write(Tensor.fresh(state.dtype, state.shape), load(_matched(result, state)))))
    stacks: list[Tensor | None] = []
    for result, series, output in zip(results[count:], kind.outputs, outputs[count:], strict=True):
        stacks.append(stack := Tensor.fresh(output.element, output.dims) if output else None)
        if stack:
            first, offset = current_slice(stack, series)
            carry.loops.append(Loop(first.shape, [Store(first, load(_matched(result, first)), offset)]))
    # A result that is an old state must be stacked before that is overwritten.
    ending = sorted(carry.loops, key=lambda step: not (isinstance(step, Loop) and step.scatters))
    emitter.loops.append(Repeat(length, counter, body.loops, ending))
    return [*(state if output else None for state, output in zip(states, outputs, strict=False)), *stacks]


def _matched(result: Tensor, place: Tensor) -> Tensor:
    same_rank = len(result.shape) == len(place.shape)
    require(
        same_rank and result.dtype == place.dtype and all(map(dims.equal, result.shape, place.shape)),
        "a changing state",
    )
    return result.with_axes(zip(place.shape, result.strides, strict=True))
