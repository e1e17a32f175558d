"""Lowering of a recurrence: its body is planned in line, and the native runner repeats it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

from sardonyx.compiler.loop_ir.steps import ForLoop, LoopNest, Step, Store, load, size
from sardonyx.compiler.loop_ir.tensors import Tensor
from sardonyx.compiler.lowering.emitter import Emitter, require
from sardonyx.compiler.lowering.operands import Operands
from sardonyx.ir import dims
from sardonyx.ir.dtypes import INT64
from sardonyx.ir.graph import Graph
from sardonyx.ir.primitives import Recurrence, ScanAxis
from sardonyx.scalar import Scalar

#: Plans a subgraph on the given inputs: its steps, none of which falls back, and its outputs.
PlanBody: TypeAlias = Callable[[Graph, Sequence[Tensor]], tuple[list[Step], list[Tensor]]]


def lower_scan(emitter: Emitter, primitive: Recurrence, operands: Operands, plan_body: PlanBody) -> list[Tensor | None]:
    inputs, outputs = [operands[index] for index in range(operands.count)], operands.outputs
    count = len(inputs) - len(primitive.inputs)
    length = inputs[count].shape[primitive.inputs[0].axis]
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

    body = emitter.for_loop_body()
    slices = [current_slice(*pair) for pair in zip(inputs[count:], primitive.inputs, strict=True)]
    given = [body.write(Tensor.fresh(first.dtype, first.shape), load(first, offset)) for first, offset in slices]
    steps, results = plan_body(primitive.body, [*states, *given])
    body.steps += steps

    # Every next state is whole before any old one is overwritten.
    carry = emitter.for_loop_body()
    for state, result in zip(states, results, strict=False):
        carry.write(state, load(body.write(Tensor.fresh(state.dtype, state.shape), load(_matched(result, state)))))
    stacks: list[Tensor | None] = []
    for result, series, output in zip(results[count:], primitive.outputs, outputs[count:], strict=True):
        stacks.append(stack := Tensor.fresh(output.element, output.dims) if output else None)
        if stack:
            first, offset = current_slice(stack, series)
            carry.steps.append(LoopNest(first.shape, [Store(first, load(_matched(result, first)), offset)]))
    # A result that is an old state must be stacked before that is overwritten.
    latch = sorted(carry.steps, key=lambda step: not (isinstance(step, LoopNest) and step.scatters))
    emitter.steps.append(ForLoop(length, counter, body.steps, latch))
    return [*(state if output else None for state, output in zip(states, outputs, strict=False)), *stacks]


def _matched(result: Tensor, into: Tensor) -> Tensor:
    same_rank = len(result.shape) == len(into.shape)
    require(
        same_rank and result.dtype == into.dtype and all(map(dims.equal, result.shape, into.shape)),
        "a changing state",
    )
    return result.with_axes(zip(into.shape, result.strides, strict=True))
