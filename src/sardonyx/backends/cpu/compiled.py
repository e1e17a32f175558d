"""A graph on the cpu device. It is planned at its first run, and again only for inputs that fail a guard."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from sardonyx.backends.cpu.execution import Execution, Fault, Watcher
from sardonyx.backends.cpu.plan.planner import Plan, Planner
from sardonyx.backends.cpu.report import explanation, watch_steps
from sardonyx.backends.cpu.signature import Signature, generalize, key_of, with_equalities
from sardonyx.backends.cpu.variant import Variant, build_variant
from sardonyx.backends.protocol import StepReport
from sardonyx.ir.dims import Example
from sardonyx.ir.dtypes import Array
from sardonyx.ir.graph import Graph
from sardonyx.ir.types import UNKNOWN, ValueType

if TYPE_CHECKING:
    from sardonyx.backends.cpu.device import CpuDevice

_MOST_VARIANTS = 16
_MOST_EXECUTIONS = 128
#: Data-dependent shapes that wait on one another. Past this many, the reference takes what is left.
_MOST_STAGES = 48

#: Planning is all Python, so threads would gain nothing by doing it at once.
_planning = threading.RLock()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_planning._at_fork_reinit)  # type: ignore[attr-defined]


class CompiledGraph:
    def __init__(
        self, device: CpuDevice, graph: Graph, updates: Mapping[str, str], stage: int = 0, *, lends: bool = False
    ) -> None:
        """One that `lends` is a part of another's run, and may return its inputs and weights without a copy."""
        self.device, self.graph, self.updates, self._stage, self.lends = device, graph, updates, stage, lends
        self.names = (*graph.inputs, *graph.captures)
        self._expected = [graph.types.get(name, UNKNOWN) for name in self.names]
        self._variants: list[Variant] = []
        self._executions: dict[Any, Execution] = {}

    def run(
        self, inputs: Sequence[Any], inherited: tuple[tuple[str, int], ...] = (), watcher: Watcher | None = None
    ) -> list[Any]:
        """`inherited` are the sizes that an earlier stage knew."""
        return self._run(self._executions, (), inputs, inherited, watcher)

    def holding(self, held: Sequence[Array]) -> Callable[[Sequence[Any]], list[Any]]:
        return partial(self._run, {}, held)

    def explain(self, inputs: Sequence[Any]) -> str:
        return explanation(self.device, self.profile(inputs))

    def profile(self, inputs: Sequence[Any]) -> list[StepReport]:
        updated = set(self.updates.values())
        inputs = [value.copy() if name in updated else value for name, value in zip(self.names, inputs, strict=True)]
        reports: list[StepReport] = []
        self.run(inputs, (), watch_steps(reports))
        return reports

    def next_stage(self, rest: Graph) -> CompiledGraph:
        return CompiledGraph(self.device, rest, {}, self._stage + 1, lends=True)

    def _run(
        self,
        executions: dict[Any, Execution],
        held: Sequence[Array],
        inputs: Sequence[Any],
        inherited: tuple[tuple[str, int], ...] = (),
        watcher: Watcher | None = None,
    ) -> list[Any]:
        """`executions` are those with these `held` arrays, which therefore need no place in the key."""
        key = inherited, key_of(inputs)
        try:
            if (execution := executions.get(key)) is None:
                execution = _remember(executions, key, self._prepare([*inputs, *held], dict(inherited)))
            return execution.run(inputs, watcher, held)
        except Fault:
            pass
        return self._on_reference([*inputs, *held])

    def _on_reference(self, inputs: Sequence[Any]) -> list[Any]:
        return self.device.reference.compile(self.graph, self.updates).run(inputs)

    def _prepare(self, inputs: Sequence[Any], inherited: Mapping[str, int]) -> Execution:
        inputs = [np.asarray(value) if isinstance(value, np.generic) else value for value in inputs]
        with _planning:
            for variant in self._candidates(inputs, inherited):
                if (sizes := variant.signature.sizes_for(inputs, inherited)) is not None:
                    break
            assert sizes is not None
            return Execution(self, variant, sizes)

    def _candidates(self, inputs: Sequence[Any], inherited: Mapping[str, int]) -> Iterator[Variant]:
        yield from self._variants
        self._expected = generalize(self.names, self._expected, inputs, inherited)
        plan, signature = self._plan(self._expected, inputs, inherited)
        if (simpler := with_equalities(signature.types, signature.guards)) != signature.types:
            plan, signature = self._plan(simpler, inputs, inherited)
        self._variants = [build_variant(self, plan, signature), *self._variants][:_MOST_VARIANTS]
        yield self._variants[0]

    def _plan(
        self, types: Sequence[ValueType], inputs: Sequence[Any], inherited: Mapping[str, int]
    ) -> tuple[Plan, Signature]:
        sizes = Signature(types).sizes_for(inputs, inherited)
        assert sizes is not None
        with Example(sizes) as example:
            named = dict(zip(self.names, types, strict=True))
            plan = Planner(
                self.graph, named, self.device.runner, self.device.target, sizes, self._stage < _MOST_STAGES
            ).plan()
        return plan, Signature(types, list(example.guards))


def _remember(executions: dict[Any, Execution], key: Any, execution: Execution) -> Execution:
    with _planning:
        if len(executions) >= _MOST_EXECUTIONS:
            del executions[next(iter(executions))]
        executions[key] = execution
    return execution
