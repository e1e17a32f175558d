"""The cpu device."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from sardonyx.devices.cpu.compiled import CompiledGraph
from sardonyx.devices.cpu.plan.steps import Fallback, Step
from sardonyx.devices.cpu.runtime.threads import WORKERS, available_cores
from sardonyx.devices.cpu.runtime.weights import PackedWeights
from sardonyx.devices.cpu.schedule.blocking import Machine
from sardonyx.devices.cpu.schedule.calls import Call
from sardonyx.devices.cpu.schedule.loops import loop_call
from sardonyx.devices.cpu.schedule.products import ProductScheduler
from sardonyx.devices.cpu.target import chosen_target
from sardonyx.devices.reference.interpreter import ReferenceDevice
from sardonyx.devices.reference.nodes import NodeRunner
from sardonyx.graph.dtypes import Array
from sardonyx.graph.ir import Graph
from sardonyx.ops.registry import Registry


class CpuDevice:
    """What the graphs of one model share: the target, packed weights, and arenas that no run is using."""

    def __init__(self, registry: Registry, threads: int | None = None, *, check_types: bool = True) -> None:
        self.target = chosen_target()
        # Threads beyond the cores would only take turns, and wait for each other.
        self.threads = min(threads or available_cores(), available_cores())
        self.runner = NodeRunner(registry, self._compile_subgraph, check_types=check_types)
        self.reference = ReferenceDevice(registry, check_types=check_types)
        self.idle_arenas: list[Array] = []
        self._machine = Machine(self.threads, self.target.lanes, self.target.cache_bytes)
        self._products = ProductScheduler(self.target, self._machine, PackedWeights(self.target, self.threads).pack)
        WORKERS.grow(self.threads)

    def compile(self, graph: Graph, updates: Mapping[str, str] | None = None) -> CompiledGraph:
        return CompiledGraph(self, graph, updates or {})

    def _compile_subgraph(self, graph: Graph) -> CompiledGraph:
        return CompiledGraph(self, graph, {}, lends=True)

    def schedule(self, steps: Sequence[Step]) -> list[Call | Fallback]:
        calls: list[Call | Fallback] = []
        for step in steps:
            if isinstance(step, Fallback):
                calls.append(step)
            else:
                calls += self._products.calls(step) if step.product else [loop_call(step, self._machine)]
        return calls
