"""Lowering of If, Loop and Scan. Their subgraphs are planned in line, and the native runner chooses or repeats them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from operator import and_
from typing import NamedTuple, TypeAlias

import numpy as np

from sardonyx import scalar
from sardonyx.compiler.loop_ir.plan import Bounded, capacity_for
from sardonyx.compiler.loop_ir.steps import Branch, ForLoop, LoopNest, Step, Store, load, size
from sardonyx.compiler.loop_ir.tensors import Tensor
from sardonyx.compiler.lowering.emitter import Emitter, require
from sardonyx.compiler.lowering.operands import Operands
from sardonyx.ir import dims
from sardonyx.ir.dims import Dim
from sardonyx.ir.dtypes import BOOL, INT64
from sardonyx.ir.graph import Graph
from sardonyx.ir.primitives import Recurrence, ScanAxis
from sardonyx.ops.control.branch import If
from sardonyx.ops.control.loop import Loop
from sardonyx.scalar import Scalar

#: An If would copy a constant result in every run. If that has more elements, it is better to specialize on the branch.
_MAX_COPIED_CONSTANT = 1 << 14
#: A larger trip count is a way to write "no limit". No memory is set aside for so many iterations.
_MAX_COUNTED = 1 << 31


class Block(NamedTuple):
    """A planned subgraph. None of its steps falls back."""

    steps: list[Step]
    results: list[Tensor]


#: Plans a subgraph on the given inputs.
PlanBlock: TypeAlias = Callable[[Graph, Sequence[Tensor]], Block]


def lower_if(emitter: Emitter, operator: If, operands: Operands, plan_block: PlanBlock) -> list[Tensor]:
    """Each branch ends with copies to the outputs, which fusion merges into the steps that compute them."""
    condition = _one_element(operands[0])
    blocks = [plan_block(operator.branch(truth), []) for truth in (True, False)]
    outputs = [Tensor.fresh(each.dtype, each.shape, each.memory_order()) for each in blocks[0].results]
    for steps, results in blocks:
        for result, output in zip(results, outputs, strict=True):
            is_weight = result.buffer.constant is not None and result.buffer.constant.size > _MAX_COPIED_CONSTANT
            require(not is_weight, "a branch that gives a weight")
            value = load(_matched(result, output, "branches that differ in shape"))
            steps += [] if 0 in output.shape else [LoopNest(output.shape, [Store(output, value)])]
    emitter.steps.append(Branch(condition, blocks[0].steps, blocks[1].steps, outputs))
    return outputs


def lower_scan(
    emitter: Emitter, primitive: Recurrence, operands: Operands, plan_block: PlanBlock
) -> list[Tensor | None]:
    inputs, outputs = [operands[index] for index in range(operands.count)], operands.outputs
    count = len(inputs) - len(primitive.inputs)
    length = inputs[count].shape[primitive.inputs[0].axis]
    loop = _LoopBuilder(emitter)
    states = [loop.state(each) for each in inputs[:count]]
    slices = [loop.read_slice(each, axis, length) for each, axis in zip(inputs[count:], primitive.inputs, strict=True)]
    steps, results = plan_block(primitive.body, [*states, *slices])
    loop.body += steps
    for state, result in zip(states, results, strict=False):
        loop.carry(state, load(_matched(result, state, "a changing state")))
    stacks = [Tensor.fresh(each.element, each.dims) if each else None for each in outputs[count:]]
    for stack, axis, result in zip(stacks, primitive.outputs, results[count:], strict=True):
        if stack:
            loop.write_slice(stack, axis, length, result)
    loop.finish(length)
    return [*(state if output else None for state, output in zip(states, outputs, strict=False)), *stacks]


def lower_loop(emitter: Emitter, operator: Loop, operands: Operands, plan_block: PlanBlock) -> list[Tensor | Bounded]:
    """Unless the trip count follows from shapes, the loop runs on a condition, and its scan outputs have a capacity."""
    limit, starts = (operands.optional(index) and _one_element(operands[index]) for index in range(2))
    loop = _LoopBuilder(emitter)
    states = [loop.state(operands[index]) for index in range(2, operands.count)]
    most, inferred = _known_count(limit) if limit else None, operands.outputs[len(states) :]
    if most == 0 and all(inferred):  # A body need not fit inputs that it is not run on.
        return [*states, *(Tensor.fresh(each.element, each.dims) for each in inferred if each)]
    iteration = loop.counter.with_axes((1, 0) for _ in operator.control_shape(0))
    true = Tensor.of_array(np.full(operator.control_shape(1), True))
    steps, (goes_on, *results) = plan_block(operator.body, [iteration, true, *states])
    loop.body += steps
    for state, result in zip(states, results, strict=False):
        loop.carry(state, load(_matched(result, state, "a changing state")))
    require(goes_on.dtype == BOOL or not operator.heeds_condition, "a condition that is not boolean")
    heeded = _one_element(goes_on) if operator.heeds_condition else None
    items = results[len(states) :]

    if most is not None and all(each is None or (each.is_constant and each.evaluate()) for each in (starts, heeded)):
        stacks = [loop.stack(item, most) for item in items]
        loop.finish(most)
        return [*states, *stacks]

    def is_due(number: Scalar, condition: Tensor | None) -> Scalar:
        tests = [*([load(condition)] if condition else []), *([number < load(limit)] if limit else [])]
        return reduce(and_, tests or [scalar.constant(True, BOOL)])

    zero, following = scalar.constant(0, INT64), load(loop.counter) + 1
    running = emitter.write(Tensor.fresh(BOOL, ()), is_due(zero, starts))
    loop.carry(running, is_due(following, heeded))
    if not items:
        loop.finish(dims.UNREACHABLE, running)
        return [*states]
    trips = emitter.write(Tensor.fresh(INT64, ()), zero)
    loop.carry(trips, following)
    capacity = capacity_for(sum(item.size * item.dtype.itemsize for item in items), most)
    bounded = [Bounded(loop.stack(item, capacity), 0, trips) for item in items]
    loop.finish(capacity, running)
    return [*states, *bounded]


class _LoopBuilder:
    def __init__(self, emitter: Emitter) -> None:
        self._emitter = emitter
        self.counter = Tensor.fresh(INT64, ())
        self.body: list[Step] = []
        self._stacking: list[Step] = []
        self._carrying: list[Step] = []

    def state(self, initial: Tensor) -> Tensor:
        return self._emitter.write(Tensor.fresh(initial.dtype, initial.shape), load(initial))

    def carry(self, state: Tensor, value: Scalar) -> None:
        """Gives `state` its next value. Every next state is whole before any old one is overwritten."""
        following = self._computed(state, value)
        self._carrying.append(LoopNest(state.shape, [Store(state, load(following))]))

    def read_slice(self, tensor: Tensor, axis: ScanAxis, length: Dim) -> Tensor:
        first, offset = self._current_slice(tensor, axis, length)
        return self._computed(first, load(first, offset))

    def write_slice(self, tensor: Tensor, axis: ScanAxis, length: Dim, item: Tensor) -> None:
        first, offset = self._current_slice(tensor, axis, length)
        value = load(_matched(item, first, "a changing scan output"))
        self._stacking.append(LoopNest(first.shape, [Store(first, value, offset)]))

    def stack(self, item: Tensor, length: Dim) -> Tensor:
        """The tensor that holds `item` of each iteration, along a new first axis."""
        stack = Tensor.fresh(item.dtype, (length, *item.shape))
        if 0 not in stack.shape:
            self.write_slice(stack, ScanAxis(0, False), length, item)
        return stack

    def finish(self, iterations: Dim, condition: Tensor | None = None) -> None:
        if iterations != 0:
            # An item may be an old state, so items are stacked before states are overwritten.
            latch = [*self._stacking, *self._carrying]
            self._emitter.steps.append(ForLoop(iterations, self.counter, self.body, latch, condition=condition))

    def _computed(self, like: Tensor, value: Scalar) -> Tensor:
        result = Tensor.fresh(like.dtype, like.shape)
        self.body.append(LoopNest(result.shape, [Store(result, value)]))
        return result

    def _current_slice(self, tensor: Tensor, along: ScanAxis, length: Dim) -> tuple[Tensor, Scalar]:
        """The slice of the first iteration, and the bytes from there to that of the current one."""
        axes = tensor.axes
        own_length, stride = axes.pop(along.axis)
        require(dims.equal(own_length, length), "the lengths of a scan")
        first = tensor.with_axes(axes, (length - 1) * stride if along.backwards else 0)
        iteration = load(self.counter.with_axes((each, 0) for each in first.shape))
        return first, iteration * size((-stride if along.backwards else stride) * tensor.dtype.itemsize, first.shape)


def _known_count(limit: Tensor) -> Dim | None:
    """A trip count, if it is a constant or follows from shapes, and is not meant as no limit."""
    if limit.is_constant:
        count: Dim = int(limit.evaluate())
    elif limit.buffer.symbolic is not None and isinstance(limit.offset, int):
        count = limit.buffer.symbolic[limit.offset]
    else:
        return None
    return (count if dims.at_most(1, count) else 0) if dims.at_most(count, _MAX_COUNTED) else None


def _one_element(tensor: Tensor) -> Tensor:
    require(all(dims.equal(each, 1) for each in tensor.shape), "a condition or a trip count with several elements")
    return tensor.with_axes(())


def _matched(result: Tensor, into: Tensor, what: str) -> Tensor:
    same_rank = len(result.shape) == len(into.shape)
    require(same_rank and result.dtype == into.dtype and all(map(dims.equal, result.shape, into.shape)), what)
    return result.with_axes(zip(into.shape, result.strides, strict=True))
