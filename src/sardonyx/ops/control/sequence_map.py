"""SequenceMap."""

from __future__ import annotations

from typing import Any

from sardonyx.errors import ShapeError
from sardonyx.graph.ir import Graph
from sardonyx.graph.types import UNKNOWN, SequenceType, ValueType
from sardonyx.ops.control.bodies import check_arity
from sardonyx.ops.operator import Operator, RunScope, TypeScope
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
            results = scope.infer(
                self.body,
                [each.any_item(str(self.node)) if isinstance(each, SequenceType) else each for each in inputs],
            )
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


def _check_lengths(lengths: list[int]) -> None:
    if len(set(lengths)) > 1:
        raise ShapeError(f"the sequences must have one length, but have {lengths}")
