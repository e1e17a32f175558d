"""Lets Sardonyx's control-flow operators run their subgraphs on nested evaluators."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sardonyx.backends.reference.interpreter import ReferenceDevice
from sardonyx.backends.reference.nodes import NodeRunner
from sardonyx.compat.reference._attributes import core_attribute
from sardonyx.formats.from_proto import ProtoReader
from sardonyx.ir.graph import Graph
from sardonyx.ir.rename import resolve_links
from sardonyx.ir.types import ValueType
from sardonyx.ops.registry import Registry
from sardonyx.transforms.inference import Inference

Body = Callable[[Sequence[Any]], list[Any]]


class DelegatingRunner(NodeRunner):
    """Runs one node once. Its subgraphs go to `bodies`, which know the user's operators and print the trace."""

    def __init__(
        self,
        registry: Registry,
        bodies: Mapping[Graph, Body],
        run_params: Mapping[str, Any],
        attributes: Mapping[str, Any],
    ) -> None:
        super().__init__(registry, self._prepare, check_types=False)
        self.inference = _BodyInference(registry, run_params, attributes)
        self.bodies = bodies
        #: What a body raised, which must reach the user as it is.
        self.failure: Exception | None = None

    def _prepare(self, graph: Graph) -> Any:
        if graph in self.bodies:
            return _Delegated(self, graph)
        return ReferenceDevice(self.registry, check_types=False).compile(graph)  # One that an upgrade has built.


@dataclass(frozen=True)
class _Delegated:
    runner: DelegatingRunner
    graph: Graph

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        try:
            return self.runner.bodies[self.graph](inputs)
        except Exception as failure:
            self.runner.failure = failure
            raise


class _BodyInference(Inference):
    """Infers the outputs of a body that never runs. That is rare, so functions and links are converted only then."""

    def __init__(self, registry: Registry, run_params: Mapping[str, Any], attributes: Mapping[str, Any]) -> None:
        super().__init__(registry)
        self._run_params = run_params
        self._attributes = attributes

    def graph(self, graph: Graph, *args: Any, **kwargs: Any) -> dict[str, ValueType]:
        opsets, evaluators = self._run_params["opsets"], self._run_params.get("existing_functions", {}).values()
        registry = Registry(ProtoReader(opsets).function(each.proto_) for each in evaluators)
        given = {
            name: core_attribute(name, value, None, opsets)
            for name, value in self._attributes.items()
            if value is not None
        }
        return Inference(registry).graph(resolve_links(graph, given), *args, **kwargs)
