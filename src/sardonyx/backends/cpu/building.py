"""Getting the artifact for some inputs: from the cache, or through the compiler."""

from __future__ import annotations

import logging
import operator
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from sardonyx.backends.cpu.jit import TOOLCHAIN
from sardonyx.backends.cpu.specialization import Uncompiled
from sardonyx.host import in_background
from sardonyx.ir.constants import Constant, Initializers, digest
from sardonyx.ir.fingerprint import attributes_text, graph_digest
from sardonyx.ir.graph import Graph
from sardonyx.ir.types import TensorType, ValueType
from sardonyx.runtime.artifact import Artifact
from sardonyx.runtime.weight_store import drop_unpacked

if TYPE_CHECKING:
    from sardonyx.backends.cpu.compiling import GraphCompiler
    from sardonyx.backends.cpu.device import CpuDevice

_log = logging.getLogger("sardonyx")

#: A weight with fewer elements is hashed faster than a thread starts.
_WORTH_A_THREAD = 1 << 16


class ArtifactBuilder:
    """Finds or compiles the artifacts of one graph."""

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
            device.precision,
            registry.limits,
        )
        return digest(
            TOOLCHAIN, settings, [*self._weights], graph_digest(self._graph), functions, self._updates, self._may_break
        )

    @cached_property
    def _compiler(self) -> GraphCompiler:
        """The compiler is imported only now, so that a process whose artifacts are all cached starts sooner."""
        from sardonyx.backends.cpu.compiling import GraphCompiler

        return GraphCompiler(self._device, self._graph, self._updates, may_break=self._may_break)

    def _compile(
        self, types: Sequence[ValueType], inputs: Sequence[Any], inherited: Mapping[str, int]
    ) -> Artifact | Uncompiled:
        _log.debug("compiling for %s", ", ".join(map(str, types)))
        return self._compiler.compile(types, inputs, inherited)
