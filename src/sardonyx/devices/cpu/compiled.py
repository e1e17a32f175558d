"""A graph on the cpu device. It is planned at its first run, and again only for inputs that fail a guard."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from sardonyx.devices.cpu.execution import Execution, Fault, Variant, Watcher
from sardonyx.devices.cpu.plan.fusion import fuse
from sardonyx.devices.cpu.plan.planner import Plan, Planner
from sardonyx.devices.cpu.plan.updates import split_off_updates, update_in_place
from sardonyx.devices.cpu.report import explanation, watch_steps
from sardonyx.devices.cpu.runtime.program import Program
from sardonyx.devices.cpu.signature import Signature, generalize, key_of, with_equalities
from sardonyx.devices.protocol import StepReport
from sardonyx.graph.dims import Example
from sardonyx.graph.ir import Graph
from sardonyx.graph.types import UNKNOWN, ValueType

if TYPE_CHECKING:
    from sardonyx.devices.cpu.device import CpuDevice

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
        try:
            key = (inherited, *[(value.shape, value.dtype) for value in inputs])
        except AttributeError:
            key = (inherited, *map(key_of, inputs))
        if (execution := self._executions.get(key)) is None:
            inputs = [np.asarray(value) if isinstance(value, np.generic) else value for value in inputs]
            execution = self._prepare(key, inputs, dict(inherited))
        try:
            return execution.run(inputs, watcher)
        except Fault:
            pass
        return self.device.reference.compile(self.graph, self.updates).run(inputs)

    def explain(self, inputs: Sequence[Any]) -> str:
        return explanation(self.device, self.profile(inputs))

    def profile(self, inputs: Sequence[Any]) -> list[StepReport]:
        updated = set(self.updates.values())
        inputs = [value.copy() if name in updated else value for name, value in zip(self.names, inputs, strict=True)]
        reports: list[StepReport] = []
        self.run(inputs, (), watch_steps(reports))
        return reports

    def _prepare(self, key: Any, inputs: Sequence[Any], inherited: Mapping[str, int]) -> Execution:
        with _planning:
            for variant in self._candidates(inputs, inherited):
                if (sizes := variant.signature.sizes_for(inputs, inherited)) is not None:
                    break
            assert sizes is not None
            if len(self._executions) >= _MOST_EXECUTIONS:
                del self._executions[next(iter(self._executions))]
            execution = self._executions[key] = Execution(self, variant, sizes)
            return execution

    def _candidates(self, inputs: Sequence[Any], inherited: Mapping[str, int]) -> Iterator[Variant]:
        yield from self._variants
        self._expected = generalize(self.names, self._expected, inputs, inherited)
        plan, signature = self._plan(self._expected, inputs, inherited)
        if (simpler := with_equalities(signature.types, signature.guards)) != signature.types:
            plan, signature = self._plan(simpler, inputs, inherited)
        self._variants = [self._build(plan, signature), *self._variants][:_MOST_VARIANTS]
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

    def _build(self, plan: Plan, signature: Signature) -> Variant:
        device = self.device
        arrays = {tensor.buffer: position for position, tensor in plan.inputs.items()}
        replaces = {
            plan.outputs[output].buffer: old.buffer
            for output, name in self.updates.items()
            if not plan.rest
            and output in plan.outputs
            and (old := plan.inputs.get(self.names.index(name)))
            and (old.dtype, old.shape) == (plan.outputs[output].dtype, plan.outputs[output].shape)
        }
        kept = {tensor.buffer for tensor in plan.outputs.values()}
        others, updates = split_off_updates(plan.steps, replaces) if replaces else (plan.steps, [])
        steps = fuse(others, kept.union(*(step.reads() for step in updates))) + fuse(updates, kept)
        steps, in_place = update_in_place(steps, replaces) if replaces else (steps, set())
        fresh = [tensor for tensor in plan.outputs.values() if tensor.buffer not in in_place]
        arrays |= {buffer: arrays[replaces[buffer]] for buffer in in_place}
        arrays |= {tensor.buffer: position for position, tensor in enumerate(fresh, len(self.names))}
        calls = device.scheduler.schedule(steps)
        device.weights.replace_originals(self.graph.initializers)
        return Variant(
            signature,
            Program(calls, arrays, device.target, device.threads),
            fresh,
            {name: arrays[tensor.buffer] for name, tensor in plan.outputs.items()},
            list(plan.inputs),
            plan.constants,
            CompiledGraph(device, plan.rest, {}, self._stage + 1, lends=True) if plan.rest else None,
        )
