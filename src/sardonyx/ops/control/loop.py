"""Loop."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np

from sardonyx.errors import ModelError, ShapeError
from sardonyx.ir import dims
from sardonyx.ir.builder import Builder, Value
from sardonyx.ir.dims import Dim
from sardonyx.ir.dtypes import BOOL, INT64, Array
from sardonyx.ir.graph import Graph
from sardonyx.ir.types import (
    UNKNOWN,
    MapType,
    OptionalType,
    SequenceType,
    TensorType,
    Unknown,
    ValueType,
    either,
    type_of,
)
from sardonyx.ops.checks import check_one_element
from sardonyx.ops.control.backward import WantedCaptures, split, walk_back, write_body
from sardonyx.ops.control.bodies import (
    check_arity,
    empty_stacks,
    is_true,
    known_truth,
    stack,
    stacked_type,
    with_declarations,
)
from sardonyx.ops.control.tape import LoopTape
from sardonyx.ops.gradients import add, is_continuous, or_zeros, zeros_like
from sardonyx.ops.operator import Backward, Operator, RunScope, TypeScope
from sardonyx.ops.registry import register

#: Each level of loops infers its body several times, so the work grows exponentially with their depth.
_MOST_INNER_LOOPS = 5


@register
class Loop(Operator):
    """The body takes (iteration, condition, *carried) and gives (condition, *carried, *scan outputs)."""

    body: Graph

    def validate(self) -> None:
        if len(self.node.outputs) < self.carried_count:
            raise ModelError(f"it carries {self.carried_count} values, but has {len(self.node.outputs)} outputs")
        check_arity(self.body, "body", 2 + self.carried_count, 1 + len(self.node.outputs))

    @property
    def carried_count(self) -> int:
        return len(self.node.inputs[2:])

    @property
    def heeds_condition(self) -> bool:
        """With a trip count and no condition it is a plain `for` loop, whatever its body says."""
        has_limit, has_condition = map(bool, (*self.node.inputs, "")[:2])
        return has_condition or not has_limit

    def control_shape(self, position: int) -> tuple[int, ...]:
        """The iteration number and the condition are scalars, unless the body declares them as vectors."""
        declared = self.body.types.get(self.body.inputs[position])
        return (1,) if isinstance(declared, TensorType) and declared.shape and declared.rank == 1 else ()

    def body_types(self, carried: Sequence[ValueType]) -> list[ValueType]:
        """The types of the body's inputs. It only ever sees a condition that is true."""
        return [TensorType(INT64, self.control_shape(0)), type_of(np.full(self.control_shape(1), True)), *carried]

    def reference(
        self, limit: Array | None, condition: Array | None = None, *carried: Any, scope: RunScope
    ) -> tuple[Any, ...]:
        if limit is not None:
            check_one_element(limit.shape, "the trip count")
        iterations = itertools.count() if limit is None else range(limit.item())
        counter_shape, true = self.control_shape(0), np.full(self.control_shape(1), True)
        count, heeds_condition = len(carried), self.heeds_condition
        state, history = list(carried), []
        for iteration in iterations if condition is None or is_true(condition) else ():
            goes_on, *results = scope.run(self.body, [np.full(counter_shape, iteration, INT64), true, *state])
            state = results[:count]
            if scanned := results[count:]:
                scope.keep(scanned)
                history.append(scanned)
            if heeds_condition and not is_true(goes_on):
                break
        if history or len(self.node.outputs) == count:
            return (*state, *map(stack, zip(*history, strict=True)))
        inputs = self.body_types([type_of(each) for each in state])
        return (*state, *empty_stacks(self.body, inputs, [0] * (len(self.node.outputs) - count), scope))

    def infer(
        self, limit: TensorType | None, condition: TensorType | None = None, *initial: ValueType, scope: TypeScope
    ) -> tuple[ValueType, ...]:
        starts = True if condition is None else known_truth(condition)
        most = 0 if starts is False else self._most_trips(limit)
        runs = starts and (limit is None or (most is not None and dims.is_nonnegative(most - 1)))
        initial = tuple(either([each or UNKNOWN] * 2, str(self.node)) for each in initial)  # Without their values.
        try:
            goes_on, *results = self._fixed_point(initial, scope)
        except ShapeError:
            if runs:
                raise
            return (*initial, *[UNKNOWN] * (len(self.node.outputs) - len(initial)))
        exhausts = starts is False or (starts and (not self.heeds_condition or known_truth(goes_on)))
        trips = most if exhausts and most is not None else self.unknown()
        final = results[: len(initial)] if runs else map(self._first_or_last, initial, results)
        items = with_declarations(self.body, results[len(initial) :], scope)
        return (*final, *(stacked_type(item, trips) for item in items))

    def gradient(self, b: Builder, back: Backward, *inputs: Value | None) -> tuple[Value | None, ...]:
        """One loop records the state before each iteration. A second recomputes and differentiates each, last first."""
        count, outer = self.carried_count, WantedCaptures(b, self.node, back)
        tape = LoopTape(self, b, (*inputs, None)[:2])
        states = [index for index, each in enumerate(tape.types) if is_continuous(each)]
        flows = {index: grad for index, grad in enumerate(back.grads) if index >= count and grad is not None}
        carried = [*(or_zeros(back.grads[i], tape.final[i]) for i in states), *map(zeros_like, outer.values)]

        def trip(countdown: Value, goes_on: Value, *given: Value) -> list[Value]:
            state_grads, totals = split(given, len(states))
            iteration = tape.trips - 1 - countdown
            state = tape.state_before(iteration)
            recall, b.nodes = b.nodes, []  # Differentiate only the body, not the nodes that restore the state.
            results = tape.run_body(iteration, state)[1:]
            seeds = [*state_grads, *(b.Gather(grad, iteration) for grad in flows.values())]
            variables = [*(state[index] for index in states), *outer.values]
            grads = walk_back(back, [results[index] for index in (*states, *flows)], seeds, variables)
            b.nodes[:0] = recall
            earlier, shares = split(grads, len(states))
            return [goes_on, *earlier, *map(add, totals, shares)]

        # A gradient has the shape of the next iteration's state, so its varying sizes get fresh symbols.
        types = [*(tape.covering_type(index) for index in states), *(each.type for each in outer.values)]
        body = write_body(b, [TensorType(INT64, ()), TensorType(BOOL, ()), *types], trip)
        results = b.multi("Loop", tape.trips, np.array(True), *carried, outputs=len(carried), body=body)
        by_state = dict(zip(states, results, strict=False))
        of_controls = [None] * (len(inputs) - count)
        return (*of_controls, *map(by_state.get, range(count)), *outer.spread(results[len(states) :]))

    def _most_trips(self, limit: TensorType | None) -> Dim | None:
        if limit is None or limit.value is None:
            return None
        dims.agree(limit.size, 1, "the size of the trip count and 1")
        return dims.maximum(limit.elements()[0], 0)

    def _first_or_last(self, first: ValueType, last: ValueType) -> ValueType:
        if isinstance(first, OptionalType) and not isinstance(last, OptionalType):
            first = first.content  # The standard gives the output the kind that the body returns.
        return either([first, last], str(self.node))

    def _fixed_point(self, initial: Sequence[ValueType], scope: TypeScope) -> list[ValueType]:
        """The body's output types, on carried types that have been widened until they cover every iteration."""
        if _loop_depth(self.body) > _MOST_INNER_LOOPS:
            raise Unknown("the types of loops that nest this deep")
        state = initial
        lasting = {dim for each in initial for dim in _facts(each) if isinstance(dim, dims.Expression)}
        while True:
            results = scope.infer(self.body, self.body_types(state))
            widened = [either(pair, str(self.node)) for pair in zip(state, results[1:], strict=False)]
            if _claims(state, lasting) == _claims(widened, lasting):
                return results
            for old, new in zip(state, widened, strict=True):
                if isinstance(old, SequenceType) and old.items == ():  # Its first items define its sizes.
                    lasting.update(dim for dim in _facts(new) if isinstance(dim, dims.Expression))
            state = widened


def _loop_depth(graph: Graph) -> int:
    depths = (_loop_depth(each) + (node.op_type == "Loop") for node in graph.nodes for each in node.subgraphs)
    return max(depths, default=0)


def _claims(types: Sequence[ValueType], lasting: Collection[Dim]) -> list[object]:
    """`_facts` of `types`, ignoring symbols not in `lasting`: each join gives a varying size a new symbol."""
    facts = (fact for each in types for fact in _facts(each))
    return [None if isinstance(fact, dims.Expression) and fact not in lasting else fact for fact in facts]


def _facts(value_type: ValueType) -> Iterator[object]:
    """A type's class, element type, rank and sizes, flattened so that two types can be compared."""
    yield type(value_type).__name__
    match value_type:
        case TensorType(dtype, shape):
            yield from (str(dtype), "any rank" if shape is None else len(shape), *(shape or ()))
        case SequenceType(item, items):
            yield from (items == (), *_facts(item))
        case OptionalType(inner) | MapType(_, inner):
            yield from _facts(inner)
