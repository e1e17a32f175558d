"""The cpu device."""

from __future__ import annotations

from collections.abc import Mapping

from sardonyx.backends.cpu.compiled import CompiledGraph
from sardonyx.backends.cpu.runtime.threads import MOST_THREADS, WORKERS
from sardonyx.backends.cpu.runtime.weights import PackedWeights
from sardonyx.backends.cpu.schedule.scheduler import Scheduler
from sardonyx.backends.cpu.target import chosen_target
from sardonyx.backends.reference.interpreter import ReferenceDevice
from sardonyx.backends.reference.nodes import NodeRunner
from sardonyx.host import available_cores
from sardonyx.ir.dtypes import Array
from sardonyx.ir.graph import Graph
from sardonyx.ops.registry import Registry


class CpuDevice:
    """What the graphs of one model share: the target, packed weights, and arenas that no run is using."""

    def __init__(self, registry: Registry, threads: int | None = None, *, check_types: bool = True) -> None:
        self.target = chosen_target()
        # Threads beyond the cores would only take turns, and wait for each other.
        self.threads = min(threads or MOST_THREADS, available_cores(), MOST_THREADS)
        self.runner = NodeRunner(registry, self._compile_subgraph, check_types=check_types)
        self.reference = ReferenceDevice(registry, check_types=check_types)
        self.idle_arenas: list[Array] = []
        self.weights = PackedWeights(self.target, self.threads)
        self.scheduler = Scheduler(self.target, self.threads, WORKERS.address, self.weights.pack)
        WORKERS.grow(self.threads)

    def compile(self, graph: Graph, updates: Mapping[str, str] | None = None) -> CompiledGraph:
        return CompiledGraph(self, graph, updates or {})

    def _compile_subgraph(self, graph: Graph) -> CompiledGraph:
        return CompiledGraph(self, graph, {}, lends=True)
