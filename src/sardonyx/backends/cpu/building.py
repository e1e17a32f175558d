"""Getting the artifact for some inputs: from the cache, or through the compiler."""

from __future__ import annotations

import logging
import operator
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from sardonyx.backends.cpu import jit
from sardonyx.backends.cpu.codegen.binder import BinderKernel
from sardonyx.backends.cpu.codegen.builder import Kernel
from sardonyx.backends.cpu.codegen.gemm_tasks import GemmTask
from sardonyx.backends.cpu.codegen.runner import RunnerKernel
from sardonyx.backends.cpu.codegen.tasks import LoopTask, PackTask
from sardonyx.backends.cpu.jit import TOOLCHAIN, NotCompilable
from sardonyx.backends.cpu.linking import link, standalone
from sardonyx.backends.cpu.schedule.context import Context
from sardonyx.backends.cpu.specialization import Uncompiled
from sardonyx.compiler.loop_ir.plan import Plan
from sardonyx.host import in_background
from sardonyx.ir.constants import Constant, Initializers, digest
from sardonyx.ir.dims import Example
from sardonyx.ir.fingerprint import attributes_text, graph_digest
from sardonyx.ir.graph import Graph
from sardonyx.ir.types import SMALL, TensorType, ValueType
from sardonyx.runtime.artifact import Artifact
from sardonyx.runtime.guards import Signature, with_equalities
from sardonyx.runtime.sizes import SizeBuilder
from sardonyx.runtime.weight_store import drop_unpacked

if TYPE_CHECKING:
    from sardonyx.backends.cpu.device import CpuDevice

_log = logging.getLogger("sardonyx")

#: A weight with fewer elements is hashed faster than a thread starts.
_WORTH_A_THREAD = 1 << 16


class ArtifactBuilder:
    """Builds the artifacts of one graph. The graph rewrites run once, and only if the cache misses."""

    def __init__(self, device: CpuDevice, graph: Graph, updates: Mapping[str, str], *, may_break: bool) -> None:
        self._device, self._updates, self._may_break = device, updates, may_break
        # Captures are inputs like any other here.
        self._graph = replace(
            graph, inputs=(*graph.inputs, *graph.captures), initializers=Initializers.of(graph.initializers)
        )

    def artifact_for(
        self, types: Sequence[ValueType], inputs: Sequence[Any], inherited: Mapping[str, int]
    ) -> Artifact | Uncompiled:
        """`types` describe `inputs`, with symbols for the sizes that are expected to change."""
        cache = self._device.artifacts
        if cache is None:
            artifact = self._compile(types, inputs, inherited)
        else:
            # With the same types, any artifact whose guards hold is the one that compiling would give.
            values = [each.elements() if isinstance(each, TensorType) and each.is_symbolic else None for each in types]
            key = digest(self._digest, [*map(str, types)], values, sorted(inherited))
            found = cache.find(key, lambda signature: signature.sizes_for(inputs, inherited) is not None, self._weights)
            if found:
                _log.debug("loaded from the cache for %s", ", ".join(map(str, types)))
            artifact = found or self._compile(types, inputs, inherited)
            if not found and isinstance(artifact, Artifact):
                cache.save(key, artifact, self._weights)
        if isinstance(artifact, Artifact):
            drop_unpacked(artifact, self._constants)
        return artifact

    @cached_property
    def _constants(self) -> list[Constant]:
        return list(Initializers.of(self._graph.initializers).constants.values())

    @cached_property
    def _weights(self) -> dict[str, Constant]:
        """The graph's constants by their keys. Hashing releases the GIL."""
        large = sorted((each for each in self._constants if each.size >= _WORTH_A_THREAD), key=lambda each: -each.size)
        hashing = map(operator.attrgetter("key"), large)
        helpers = [in_background(partial(list, hashing)) for _ in range(1, min(self._device.threads, len(large)))]
        list(hashing)
        for wait in helpers:
            wait()
        return {constant.key: constant for constant in self._constants}

    @cached_property
    def _digest(self) -> str:
        """A digest of all that an artifact depends on, besides the inputs."""
        device, registry = self._device, self._device.registry
        functions = [
            (name, graph_digest(function.body), attributes_text(function.defaults))
            for name, function in registry.functions.items()
        ]
        settings = (
            device.options.target,
            device.machine,
            device.options.tuning,
            device.compiler.precision,
            registry.limits,
        )
        return digest(
            TOOLCHAIN, settings, [*self._weights], graph_digest(self._graph), functions, self._updates, self._may_break
        )

    @cached_property
    def _rewritten(self) -> Graph:
        return self._device.compiler.rewrite(self._graph)

    def _compile(
        self, types: Sequence[ValueType], inputs: Sequence[Any], inherited: Mapping[str, int]
    ) -> Artifact | Uncompiled:
        _log.debug("compiling for %s", ", ".join(map(str, types)))
        device = self._device
        if device.threads > 1:
            jit.compile_in_background(self._usual_kernels(), device.options.target)
        plan, example = self._lower(types, inputs, inherited)
        if (simpler := with_equalities(types, example.guards)) != types:
            plan, example = self._lower(types := simpler, inputs, inherited)
        device.compiler.optimize(plan, example)
        context = Context(device.options.target, device.machine, SizeBuilder(), example, standalone, device.slabs)
        try:
            return link(plan, self._graph.inputs, types, context, device.weights)
        except NotCompilable as reason:
            return Uncompiled(Signature(types, list(example.guards)), str(reason))

    def _usual_kernels(self) -> list[Kernel]:
        """The kernels that do not depend on the graph. Only a graph with weights is likely to need the last two."""
        kernels: list[Kernel] = [RunnerKernel(), BinderKernel(), LoopTask()]
        return [*kernels, PackTask(), GemmTask()] if any(each.size > SMALL for each in self._constants) else kernels

    def _lower(
        self, types: Sequence[ValueType], inputs: Sequence[Any], inherited: Mapping[str, int]
    ) -> tuple[Plan, Example]:
        sizes = Signature(types).sizes_for(inputs, inherited)
        assert sizes is not None
        example = Example(sizes)
        return self._device.compiler.lower(self._rewritten, types, self._updates, example, self._may_break), example
