"""Scan."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from itertools import compress, repeat
from typing import Any

import numpy as np

from sardonyx.errors import ModelError, ShapeError
from sardonyx.ir import dims
from sardonyx.ir.builder import Builder, Value
from sardonyx.ir.dims import Dim
from sardonyx.ir.dtypes import Array
from sardonyx.ir.graph import Graph
from sardonyx.ir.primitives import Recurrence, ScanAxis
from sardonyx.ir.types import UNKNOWN, TensorType, ValueType, normalize_axis
from sardonyx.ops.control.backward import WantedCaptures, split, walk_back, write_body
from sardonyx.ops.control.bodies import check_arity, empty_stacks, stack, stacked_type, with_declarations
from sardonyx.ops.gradients import add, is_continuous, or_zeros, zeros_like
from sardonyx.ops.linear.matmul import sum_of_outer_products, transposed
from sardonyx.ops.operator import Backward, Operator, RunScope, TypeScope
from sardonyx.ops.registry import register


@register
class Scan(Operator):
    """The body takes (*states, *one slice of each scanned input) and gives (*states, *scan outputs)."""

    since = 9
    body: Graph
    num_scan_inputs: int

    def validate(self) -> None:
        lengths = 1 if self.is_outdated else 0  # In opset 8, the first input is the sequences' lengths.
        given, outputs = len(self.node.inputs) - lengths, len(self.node.outputs)
        if not 1 <= self.num_scan_inputs <= given:
            raise ModelError(f"num_scan_inputs is {self.num_scan_inputs}, but there are {given} inputs")
        self.state_count = given - self.num_scan_inputs
        if outputs < self.state_count:
            raise ModelError(f"it has {self.state_count} states, but {outputs} outputs")
        check_arity(self.body, "body", given, outputs)
        directions = "directions" if self.is_outdated else "scan_input_directions"
        self.input_axes = self._one_each("scan_input_axes", self.num_scan_inputs)
        self.input_directions = self._one_each(directions, self.num_scan_inputs)
        self.output_axes = self._one_each("scan_output_axes", outputs - self.state_count)
        self.output_directions = self._one_each("scan_output_directions", outputs - self.state_count)
        for direction in (*self.input_directions, *self.output_directions):
            if direction not in (0, 1):
                raise ModelError(f"a direction is 0 or 1, not {direction}")

    def _one_each(self, attribute: str, count: int) -> tuple[int, ...]:
        values: tuple[int, ...] = self.attributes.get(attribute) or (0,) * count
        if len(values) != count:
            raise ModelError(f"{attribute} must have {count} entries, but is {list(values)}")
        return values

    def reference(self, *inputs: Array, scope: RunScope) -> tuple[Array, ...]:
        count = self.state_count
        types = [TensorType(each.dtype, each.shape) for each in inputs]
        length = self._length(types)
        if length == 0:
            return (*inputs[:count], *empty_stacks(self.body, self.body_types(types), self.output_axes, scope))
        series = [
            np.moveaxis(each, axis, 0)[:: -1 if backwards else 1]
            for each, axis, backwards in zip(inputs[count:], self.input_axes, self.input_directions, strict=True)
        ]
        state, history = inputs[:count], []
        for step in range(len(series[0])):
            results = scope.run(self.body, [*state, *(each[step, ...].copy() for each in series)])
            for old, new in zip(state, results, strict=False):
                if old.shape != new.shape:
                    raise ShapeError(f"a state must keep its shape {list(old.shape)}, but becomes {list(new.shape)}")
            state = tuple(results[:count])
            history.append(results[count:])
        columns = zip(zip(*history, strict=True), self.output_axes, self.output_directions, strict=True)
        return (*state, *(stack(items[:: -1 if backwards else 1], axis) for items, axis, backwards in columns))

    def infer(self, *inputs: TensorType, scope: TypeScope) -> tuple[TensorType, ...]:
        length, body_types = self._length(inputs), self.body_types(inputs)
        states = body_types[: self.state_count]
        try:
            results = with_declarations(self.body, scope.infer(self.body, body_types), scope)
        except ShapeError:
            if length != 0:
                raise
            return (*states, *[UNKNOWN] * len(self.output_axes))
        if not dims.equal(length, 0):  # The standard requires the body to keep the states' shapes.
            kept = list(map(_kept_state, states, results))
            # What the body says about a state is true only if the body runs.
            states = kept if dims.is_nonnegative(length - 1) else states
            declared = with_declarations(self.body, [*states, *results[self.state_count :]], scope)
            states = [each for each in declared[: self.state_count] if isinstance(each, TensorType)]
        items = zip(results[self.state_count :], self.output_axes, strict=True)
        return (*states, *(stacked_type(item, length, axis) for item, axis in items))

    def lower(self, *inputs: TensorType) -> Recurrence:
        return Recurrence(
            self.body,
            tuple(map(ScanAxis, self.input_axes, map(bool, self.input_directions))),
            tuple(map(ScanAxis, self.output_axes, map(bool, self.output_directions))),
        )

    def body_types(self, inputs: Sequence[TensorType]) -> list[TensorType]:
        slices = map(_without_axis, inputs[self.state_count :], self.input_axes)
        return [*(each.plain() for each in inputs[: self.state_count]), *slices]

    def _length(self, inputs: Sequence[TensorType]) -> Dim:
        lengths = [
            each.dims[normalize_axis(axis, each.rank)]
            for each, axis in zip(inputs[self.state_count :], self.input_axes, strict=True)
            if each.shape is not None
        ]
        return reduce(lambda left, right: dims.agree(left, right, "the scanned lengths"), lengths or [self.unknown()])

    def gradient(self, b: Builder, back: Backward, *inputs: Value) -> tuple[Value | None, ...]:
        """One scan records the state before each step. A second recomputes and differentiates each, last first.

        The second accumulates the gradients of captured values. Where a step's contribution is a matrix product, as
        for a recurrent weight, it stacks the two operands instead, and one large GEMM sums them all afterwards.
        """
        count, outer = self.state_count, WantedCaptures(b, self.node, back)
        body_types = self.body_types([each.tensor for each in inputs])
        recorded = self._states_before_each_step(b, inputs, body_types) if count else []
        states = [index for index in range(count) if is_continuous(inputs[index].type)]
        series = [index for index in range(count, len(inputs)) if back.needed[index]]
        flows = {index: grad for index, grad in enumerate(back.grads) if index >= count and grad is not None}
        input_axes = (*[0] * count, *self.input_axes)
        input_directions = (*[0] * count, *self.input_directions)
        flow_axes = [self.output_axes[index - count] for index in flows]
        flow_directions = [self.output_directions[index - count] for index in flows]
        flow_types = [*map(_without_axis, (grad.tensor for grad in flows.values()), flow_axes)]
        last_grads = [or_zeros(back.grads[index], inputs[index]) for index in states]
        #: Whether each captured value's gradient is a sum of matrix products. Building the body once finds out.
        is_product = [False] * len(outer.values)

        def write() -> tuple[list[Value], Graph]:
            is_summed = [not each for each in is_product]

            def step(*given: Value) -> list[Value]:
                state_grads, totals, step_inputs, flow_grads = split(given, len(states), sum(is_summed), len(inputs))
                results = b.inline(self.body, step_inputs)
                variables = [*(step_inputs[i] for i in states), *outer.values, *(step_inputs[i] for i in series)]
                grads = walk_back(back, [results[i] for i in (*states, *flows)], [*state_grads, *flow_grads], variables)
                earlier, shares, slices = split(grads, len(states), len(outer.values))
                sides = [_sides_of_product(b, share) for share in shares]
                is_product[:] = map(bool, sides)
                stacked = (side for pair, summed in zip(sides, is_summed, strict=True) if not summed for side in pair)
                return [*earlier, *map(add, totals, compress(shares, is_summed)), *slices, *stacked]

            carried = [*last_grads, *map(zeros_like, compress(outer.values, is_summed))]
            return carried, write_body(b, [*(each.tensor.plain() for each in carried), *body_types, *flow_types], step)

        carried, body = write()
        if any(is_product):
            carried, body = write()
        plain = [0] * 2 * sum(is_product)
        results = b.multi(
            "Scan",
            *(*carried, *recorded, *inputs[count:], *flows.values()),
            outputs=len(body.outputs),
            body=body,
            num_scan_inputs=len(inputs) + len(flows),
            scan_input_axes=[*input_axes, *flow_axes],
            scan_input_directions=[1 - each for each in (*input_directions, *flow_directions)],
            scan_output_axes=[*(input_axes[index] for index in series), *plain] or None,
            scan_output_directions=[*(1 - input_directions[index] for index in series), *plain] or None,
        )
        first, totals, stacks, sides = split(results, len(states), len(carried) - len(states), len(series))
        products = map(sum_of_outer_products, repeat(b), sides[::2], sides[1::2])
        by_input = dict(zip((*states, *series), (*first, *stacks), strict=True))
        of_outer = [next(products) if each else totals.pop(0) for each in is_product]
        return (*map(by_input.get, range(len(inputs))), *outer.spread(of_outer))

    def _states_before_each_step(
        self, b: Builder, inputs: Sequence[Value], body_types: Sequence[TensorType]
    ) -> list[Value]:
        count = self.state_count
        return b.multi(
            "Scan",
            *inputs,
            outputs=2 * count,
            body=write_body(b, body_types, lambda *given: [*b.inline(self.body, given)[:count], *given[:count]]),
            num_scan_inputs=self.num_scan_inputs,
            scan_input_axes=self.input_axes,
            scan_input_directions=self.input_directions,
        )[count:]

    def upgrade(self, b: Builder, lengths: Value | None, *inputs: Value) -> tuple[Value, ...]:
        """Scan-8 has a batch axis in front of everything: it is a scan over the batch, of a scan over time."""
        count, outputs = self.state_count, len(self.node.outputs)

        def over_time(*values: Value) -> list[Value]:
            attributes: dict[str, Any] = {"body": self.body, "scan_input_directions": self.input_directions}
            return b.multi("Scan", *values, outputs=outputs, num_scan_inputs=self.num_scan_inputs, **attributes)

        def over_valid_time(length: Value, *values: Value) -> list[Value]:
            end = b.Unsqueeze(length, [0])
            results = over_time(*values[:count], *(b.Slice(each, [0], end, [0]) for each in values[count:]))
            padding = b.size(values[count], 0) - end
            return [*results[:count], *(b.Pad(each, [0, padding], None, [0]) for each in results[count:])]

        batched, write = (inputs, over_time) if lengths is None else ((lengths, *inputs), over_valid_time)
        body = b.subgraph([_without_axis(each.tensor, 0) for each in batched], write)
        return tuple(b.multi("Scan", *batched, outputs=outputs, num_scan_inputs=len(batched), body=body))


def _without_axis(tensor: TensorType, axis: int) -> TensorType:
    if tensor.shape is None:
        return tensor
    axis = normalize_axis(axis, tensor.rank)
    return tensor.with_shape(tensor.dims[:axis] + tensor.dims[axis + 1 :])


def _kept_state(initial: TensorType, result: ValueType) -> TensorType:
    if not isinstance(result, TensorType):
        raise ShapeError(f"a state must be a tensor, not a {result}")
    if initial.shape is None or result.shape is None:
        return initial
    if initial.rank != result.rank:
        raise ShapeError(f"a state must keep its shape, but {initial} becomes {result}")
    pairs = zip(initial.shape, result.shape, strict=True)
    agreed = [(old, dims.agree(old, new, "a state's old and new sizes")) for old, new in pairs]
    # A named size stays as it is, so that it still matches the initial state's where the two meet after an If.
    return initial.with_shape(old if dims.is_determined(old) else size for old, size in agreed)


def _sides_of_product(b: Builder, value: Value) -> tuple[Value, ...]:
    """If `value` is a product of two matrices, its operands, each with the contracted axis first."""
    source = b.producer(value)
    if not source or (source.domain, source.op_type) != ("", "MatMul"):
        return ()
    left, right = map(b.value, source.inputs)
    return (transposed(b, left), right) if len(left.tensor.shape or ()) == len(right.tensor.shape or ()) == 2 else ()
