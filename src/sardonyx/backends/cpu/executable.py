"""A graph on the cpu device. It is specialized at its first run, and again only for inputs that fail a guard."""

from __future__ import annotations

import logging
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from sardonyx.backends.cpu.binding import Binding, Trap
from sardonyx.backends.cpu.building import ArtifactBuilder
from sardonyx.backends.cpu.convention import CallingConvention
from sardonyx.backends.cpu.jit import NotCompilable
from sardonyx.backends.cpu.loading import LoadedImage
from sardonyx.backends.cpu.report import explanation
from sardonyx.backends.cpu.specialization import Specialization, Uncompiled
from sardonyx.backends.protocol import StepReport
from sardonyx.backends.reference.interpreter import read_only
from sardonyx.bounded import BoundedDict
from sardonyx.errors import UnsupportedError
from sardonyx.host import collection_paused
from sardonyx.ir.constants import Constant
from sardonyx.ir.dims import CAPACITY
from sardonyx.ir.dtypes import Array
from sardonyx.ir.graph import Graph
from sardonyx.ir.types import UNKNOWN
from sardonyx.runtime.artifact import Artifact, HostStep
from sardonyx.runtime.guards import generalize, key_of, with_named_axes

if TYPE_CHECKING:
    from sardonyx.backends.cpu.device import CpuDevice

_log = logging.getLogger("sardonyx")

_MAX_SPECIALIZATIONS = 16
_MAX_BINDINGS = 128
#: The longest chain of graph breaks. After that, nodes whose shapes depend on data run on NumPy.
_MAX_GRAPH_BREAKS = 48
#: The bytes that are set aside at first for each result whose size depends on data.
_FIRST_CAPACITY = 4 << 20

#: One thread compiles at a time. It is mostly Python code, so more would gain nothing.
_compiling = threading.RLock()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_compiling._at_fork_reinit)  # type: ignore[attr-defined]

#: The sizes that were known before a graph break.
Inherited: TypeAlias = tuple[tuple[str, int], ...]


class CpuExecutable:
    def __init__(
        self,
        device: CpuDevice,
        graph: Graph,
        updates: Mapping[str, str],
        breaks: int = 0,
        *,
        borrowed_outputs: bool = False,
    ) -> None:
        """`breaks` counts the graph breaks before this graph.

        With `borrowed_outputs` it runs as part of another graph, and may return its inputs and weights without a copy.
        """
        self.device, self.graph, self.updates, self.borrowed_outputs = device, graph, updates, borrowed_outputs
        self.names = (*graph.inputs, *graph.captures)
        self._builder = ArtifactBuilder(device, graph, updates, may_break=breaks < _MAX_GRAPH_BREAKS)
        self._breaks = breaks
        declared = [graph.types.get(name, UNKNOWN) for name in self.names]
        self._expected = declared if breaks else with_named_axes(self.names, declared)
        self._specializations: list[Specialization | Uncompiled] = []
        self._bindings: BoundedDict[Any, Binding] = BoundedDict(_MAX_BINDINGS)
        self._capacity = min(_FIRST_CAPACITY, device.registry.limits.memory // 64 + 1)

    def run(
        self, inputs: Sequence[Any], inherited: Inherited = (), profile: list[StepReport] | None = None
    ) -> list[Any]:
        return self._run(self._bindings, (), inputs, inherited, profile)

    def holding(self, held: Sequence[Array]) -> Callable[[Sequence[Any]], list[Any]]:
        return partial(self._run, BoundedDict(_MAX_BINDINGS), held)

    def plan(self, inputs: Sequence[Any]) -> list[StepReport]:
        binding = self._bind(inputs, {})
        if isinstance(binding, Trap):
            return [StepReport("reference", "fallback", (), self.graph.nodes, binding.reason)]
        return binding.plan()

    def explain(self, inputs: Sequence[Any]) -> str:
        return explanation(self.device, self.plan(inputs))

    def profile(self, inputs: Sequence[Any]) -> list[StepReport]:
        updated = set(self.updates.values())
        inputs = [value.copy() if name in updated else value for name, value in zip(self.names, inputs, strict=True)]
        reports: list[StepReport] = []
        self.run(inputs, (), reports)
        return reports

    def _run(
        self,
        bindings: BoundedDict[Any, Binding],
        held: Sequence[Array],
        inputs: Sequence[Any],
        inherited: Inherited = (),
        profile: list[StepReport] | None = None,
    ) -> list[Any]:
        """Each set of `held` arrays has its own `bindings`, so the key need not describe those arrays."""
        key = inherited, key_of(inputs)
        binding = bindings.get(key)
        while True:
            if binding is None:
                if isinstance(new := self._bind([*inputs, *held], dict(inherited)), Trap):
                    return self._run_on_reference([*inputs, *held], new)
                self._check(new)
                binding = bindings[key] = new
            if not isinstance(results := binding.run(inputs, held, profile), Trap):
                return results
            if not results.capacity:
                return self._run_on_reference([*inputs, *held], results)
            self._grow_beyond(results.capacity)
            binding = None

    def _grow_beyond(self, capacity: int) -> None:
        """Doubles the capacity. A result takes that much memory twice: in the arena, and as the copy that leaves it."""
        limits = self.device.registry.limits
        limits.check_memory(2 * (capacity + 1), "scan outputs or selected items")
        self._capacity = max(self._capacity, min(2 * capacity, limits.memory // 2))

    def _check(self, binding: Binding) -> None:
        self.device.registry.limits.check_memory(binding.memory_bytes, "the run")
        if not self.device.fallback and (fallbacks := binding.specialization.fallbacks):
            raise _refusal(fallbacks)

    def _run_on_reference(self, inputs: Sequence[Any], trap: Trap) -> list[Any]:
        """A trap nearly always means bad data, and the reference raises the error that names the node and the value."""
        updates = self.updates if self.device.fallback else {}
        results = self.device.reference.compile(self.graph, updates).run(inputs)
        if not self.device.fallback:
            raise _refusal([f"the whole graph: {trap.reason}"])
        _log.info("the whole graph ran on NumPy: %s", trap.reason)
        return results

    def _bind(self, inputs: Sequence[Any], inherited: Mapping[str, int]) -> Binding | Trap:
        inputs = [np.asarray(value) if isinstance(value, np.generic) else value for value in inputs]
        with _compiling:
            for specialization in self._candidates(inputs, inherited):
                if (sizes := specialization.signature.sizes_for(inputs, inherited)) is not None:
                    break
        assert sizes is not None
        if isinstance(specialization, Uncompiled):
            return Trap(specialization.reason)
        sizes[CAPACITY] = self._capacity
        if (table := specialization.image.bind(sizes)) is None:
            return Trap("a size or a stride does not fit in 64 bits")
        return Binding(self.device, specialization, table, sizes)

    def _candidates(self, inputs: Sequence[Any], inherited: Mapping[str, int]) -> Iterator[Specialization | Uncompiled]:
        yield from self._specializations
        self._expected = generalize(self.names, self._expected, inputs, inherited)
        with collection_paused():
            artifact = self._builder.artifact_for(self._expected, inputs, inherited)
            new = artifact if isinstance(artifact, Uncompiled) else self._load(artifact)
        self._specializations = [new, *self._specializations][:_MAX_SPECIALIZATIONS]
        yield new

    def _load(self, artifact: Artifact) -> Specialization | Uncompiled:
        try:
            image = LoadedImage(artifact.image)
        except NotCompilable as reason:
            return Uncompiled(artifact.signature, str(reason))
        device, rest = self.device, artifact.rest
        specialization = Specialization(
            artifact,
            image,
            CallingConvention(artifact, self.names, self.graph.outputs, self.updates, self.borrowed_outputs),
            {part.node: device.registry.bind(part.node) for part in artifact.sequence if isinstance(part, HostStep)},
            {
                name: read_only(each.evaluate() if isinstance(each, Constant) else each)
                for name, each in artifact.constants.items()
            },
            CpuExecutable(device, rest, {}, self._breaks + 1, borrowed_outputs=True) if rest else None,
        )
        for fallback in specialization.fallbacks:
            _log.info("on NumPy: %s", fallback)
        return specialization


def _refusal(fallbacks: Sequence[str]) -> UnsupportedError:
    more = f"; and {len(fallbacks) - 5} more" * (len(fallbacks) > 5)
    return UnsupportedError(f"fallback=False, but this would run on NumPy: {'; '.join(fallbacks[:5])}{more}")
