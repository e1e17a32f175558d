"""The cpu device."""

from __future__ import annotations

from collections.abc import Mapping

from sardonyx.backends.cpu.executable import CpuExecutable
from sardonyx.backends.cpu.options import CpuOptions
from sardonyx.backends.cpu.schedule.blocking import Machine
from sardonyx.backends.cpu.threads import MAX_THREADS, WORKERS
from sardonyx.backends.reference.interpreter import ReferenceDevice
from sardonyx.backends.reference.nodes import NodeRunner
from sardonyx.compiler.options import Options, Precision
from sardonyx.formats.alignment import Slabs
from sardonyx.ir.graph import Graph
from sardonyx.ops.registry import Registry
from sardonyx.runtime.arena import ArenaPool
from sardonyx.runtime.artifact_cache import ArtifactCache
from sardonyx.runtime.cache import ARTIFACTS
from sardonyx.runtime.weight_store import WeightStore


class CpuDevice:
    """What the graphs of one model share: settings, packed weights, and arenas that no run is using."""

    def __init__(
        self,
        registry: Registry,
        threads: int | None = None,
        *,
        fallback: bool = True,
        precision: Precision = "float32",
        options: Options | None = None,
    ) -> None:
        self.registry, self.fallback, self.precision = registry, fallback, precision
        self.options = options if isinstance(options, CpuOptions) else CpuOptions(**vars(options or Options()))
        target = self.options.target
        # More threads than cores would only compete for them, and wait for each other.
        self.threads = min(threads or MAX_THREADS, self.options.cores, MAX_THREADS)
        self.machine = Machine(self.threads, target.lanes, target.cache_bytes, self.options.schedule_tuning)
        self.runner = NodeRunner(registry, self._compile_subgraph)
        self.reference = ReferenceDevice(registry)
        self.arenas, self.weights, self.slabs = ArenaPool(), WeightStore(), Slabs()
        # No cache key can cover a custom operator's Python code, and a dump needs the compiler to run.
        is_cached = self.options.cache and not (registry.has_custom_operators or self.options.dump)
        self.artifacts = ArtifactCache(ARTIFACTS, self.weights) if is_cached else None
        WORKERS.grow(self.threads)

    def compile(self, graph: Graph, updates: Mapping[str, str] | None = None) -> CpuExecutable:
        return CpuExecutable(self, graph, updates or {})

    def _compile_subgraph(self, graph: Graph) -> CpuExecutable:
        return CpuExecutable(self, graph, {}, borrowed_outputs=True)
