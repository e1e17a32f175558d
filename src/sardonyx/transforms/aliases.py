"""Replacing all uses of one value by another, during a walk over a graph's nodes."""

from __future__ import annotations

from sardonyx.ir.graph import Graph, Node
from sardonyx.ir.opsets import NEWEST


class Aliases:
    def __init__(self, graph: Graph) -> None:
        #: For the walk to collect the nodes that it keeps.
        self.nodes: list[Node] = []
        self._names: dict[str, str] = {}
        # Outputs are known by their names, and a subgraph may use the other name for a value of its own.
        self._fixed = {*graph.outputs, *(name for node in graph.nodes for name in node.captures)}

    def can_replace(self, name: str) -> bool:
        return name not in self._fixed

    def replace(self, name: str, by: str) -> None:
        if name != by and self.can_replace(name):
            self._names[name] = by

    def apply(self, node: Node) -> Node:
        """`node`, reading the replacements."""
        if self._names.keys().isdisjoint(node.inputs):
            return node
        inputs = tuple(self._names.get(name, name) for name in node.inputs)
        return Node(
            node.op_type, inputs, node.outputs, node.attributes, node.domain, node.version, node.name, node.overload
        )


def identity_node(source: str, result: str) -> Node:
    return Node("Identity", (source,), (result,), version=NEWEST[""])
