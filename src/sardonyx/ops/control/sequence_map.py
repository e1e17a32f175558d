"""SequenceMap."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from sardonyx.errors import ShapeError
from sardonyx.ir.builder import Builder, Value
from sardonyx.ir.graph import Graph
from sardonyx.ir.types import UNKNOWN, SequenceType, ValueType
from sardonyx.ops.control.backward import WantedCaptures, split, walk_back, write_body
from sardonyx.ops.control.bodies import check_arity
from sardonyx.ops.gradients import zeros_like
from sardonyx.ops.operator import Backward, Operator, RunScope, TypeScope
from sardonyx.ops.registry import register


@register
class SequenceMap(Operator):
    body: Graph

    def validate(self) -> None:
        check_arity(self.body, "body", len(self.node.inputs), len(self.node.outputs))

    def reference(self, sequence: list[Any], *others: Any, scope: RunScope) -> tuple[list[Any], ...]:
        columns = [each if isinstance(each, list) else [each] * len(sequence) for each in (sequence, *others)]
        _check_lengths([len(column) for column in columns])
        rows = [scope.run(self.body, items) for items in zip(*columns, strict=True)]
        return tuple([row[index] for row in rows] for index in range(len(self.node.outputs)))

    def infer(self, *inputs: ValueType, scope: TypeScope) -> tuple[SequenceType, ...]:
        lengths = [len(each.items) for each in inputs if isinstance(each, SequenceType) and each.items is not None]
        _check_lengths(lengths)
        try:
            results = scope.infer(self.body, self._item_types(inputs))
        except ShapeError:
            if 0 not in lengths:
                raise
            results = [UNKNOWN] * len(self.node.outputs)
        mapped = map(SequenceType, results)
        if not lengths:
            return tuple(mapped)
        return tuple(
            SequenceType(each.item, tuple(each.any_item(str(self.node)) for _ in range(lengths[0]))) for each in mapped
        )

    def gradient(self, b: Builder, back: Backward, *inputs: Value) -> tuple[Value | None, ...]:
        """Another map, which recomputes and differentiates the body. A shared tensor gets the sum over all items."""
        outer = WantedCaptures(b, self.node, back)
        wanted = [index for index in range(len(inputs)) if back.needed[index]]
        flows = {index: grad for index, grad in enumerate(back.grads) if grad is not None}

        def item(*given: Value) -> list[Value]:
            items, grads = split(given, len(inputs))
            results = b.inline(self.body, items)
            variables = [*(items[index] for index in wanted), *outer.values]
            return walk_back(back, [results[index] for index in flows], grads, variables)

        def collect(source: Value, grads: Value) -> Value:
            if isinstance(source.type, SequenceType):
                return grads
            never_empty = b.SequenceInsert(grads, zeros_like(source))
            return b.ReduceSum(b.ConcatFromSequence(never_empty, axis=0, new_axis=1), [0], keepdims=0)

        operands = (*inputs, *flows.values())
        body = write_body(b, self._item_types(each.type for each in operands), item)
        mapped = b.multi("SequenceMap", *operands, outputs=len(body.outputs), body=body)
        sources = [*(inputs[index] for index in wanted), *outer.values]
        own, captured = split(list(map(collect, sources, mapped)), len(wanted))
        return (*map(dict(zip(wanted, own, strict=True)).get, range(len(inputs))), *outer.spread(captured))

    def _item_types(self, inputs: Iterable[ValueType]) -> list[ValueType]:
        return [each.any_item(str(self.node)) if isinstance(each, SequenceType) else each for each in inputs]


def _check_lengths(lengths: list[int]) -> None:
    if len(set(lengths)) > 1:
        raise ShapeError(f"the sequences must have one length, but have {lengths}")
