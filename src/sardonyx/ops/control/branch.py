"""If."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from sardonyx.errors import ShapeError
from sardonyx.ir.builder import Builder, Value
from sardonyx.ir.dtypes import Array
from sardonyx.ir.graph import Graph
from sardonyx.ir.types import TensorType, ValueType, either
from sardonyx.ops.control.backward import WantedCaptures, walk_back, write_body
from sardonyx.ops.control.bodies import check_arity, is_true, known_truth
from sardonyx.ops.operator import Backward, Operator, RunScope, TypeScope
from sardonyx.ops.registry import register

Result = TypeVar("Result")


@register
class If(Operator):
    then_branch: Graph
    else_branch: Graph

    def validate(self) -> None:
        check_arity(self.then_branch, "then_branch", 0, len(self.node.outputs))
        check_arity(self.else_branch, "else_branch", 0, len(self.node.outputs))

    def branch(self, truth: bool) -> Graph:
        return self.then_branch if truth else self.else_branch

    def reference(self, condition: Array, *, scope: RunScope) -> tuple[Any, ...]:
        return tuple(scope.run(self.branch(is_true(condition)), []))

    def infer(self, condition: TensorType, *, scope: TypeScope) -> tuple[ValueType, ...]:
        possible = self._for_possible_branches(condition, lambda branch: scope.infer(branch, []))
        return tuple(either(options, str(self.node)) for options in zip(*possible, strict=True))

    def gradient(self, b: Builder, back: Backward, condition: Value) -> tuple[Value | None, ...]:
        """Another If, each of whose branches recomputes the forward branch and differentiates it."""
        outer = WantedCaptures(b, self.node, back)

        def backward(branch: Graph) -> Graph:
            return write_body(b, [], lambda: walk_back(back, b.inline(branch, []), back.grads, outer.values))

        possible = self._for_possible_branches(condition.type, backward)  # If only one is, it is used twice.
        if not outer.values:
            return ()
        grads = b.multi("If", condition, outputs=len(outer.values), then_branch=possible[0], else_branch=possible[-1])
        return (None, *outer.spread(grads))

    def _for_possible_branches(self, condition: ValueType, work: Callable[[Graph], Result]) -> list[Result]:
        """The result of `work` for each branch that a successful run may take."""
        truth = known_truth(condition)
        results, contradictions = [], []
        for branch in (self.then_branch, self.else_branch) if truth is None else (self.branch(truth),):
            try:
                results.append(work(branch))
            except ShapeError as error:  # A run that succeeds has taken the other branch.
                contradictions.append(error)
        if not results:
            raise contradictions[0]
        return results
