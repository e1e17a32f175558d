"""Inlining the model's own functions, so that later rewrites see across calls."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from sardonyx.ir.builder import Builder
from sardonyx.ir.constants import Initializers
from sardonyx.ir.graph import Graph, Node
from sardonyx.limits import check_time
from sardonyx.ops.registry import Registry
from sardonyx.transforms.aliases import identity_node


def inline_functions(graph: Graph, registry: Registry) -> Graph:
    """Calls inside subgraphs stay: each subgraph is rewritten, or expanded, when it is compiled."""
    if not registry.functions:
        return graph
    b = _Inliner(registry, {name for each in graph.walk() for name in (*each.defined, *each.captures)})
    for node in graph.nodes:
        b.add(node)
    initializers = Initializers.of(graph.initializers)
    initializers.update(b.constants)
    return replace(graph, nodes=b.nodes, initializers=initializers)


class _Inliner(Builder):
    def __init__(self, registry: Registry, taken: Iterable[str]) -> None:
        super().__init__(taken=taken)
        self._registry = registry

    def add(self, node: Node) -> None:
        if (node.domain, node.op_type, node.overload) not in self._registry.functions:
            self.nodes.append(node)
            return
        check_time()
        first = len(self.nodes)
        results = self._registry.bind(node).expand(self, [self.value(name) if name else None for name in node.inputs])
        self.nodes += [
            identity_node(result.name, name)
            for name, result in zip(node.outputs, results, strict=True)
            if name and result is not None
        ]
        for inner in self.nodes[first:]:  # Errors and profiles name the call.
            inner.name = node.name or next(filter(None, node.outputs), "")
