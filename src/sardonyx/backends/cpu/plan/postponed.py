"""Nodes that wait for a shape which only the data can tell. They form a second graph, planned once it is known."""

from __future__ import annotations

from collections.abc import Sequence

from sardonyx.backends.cpu.plan.values import Values
from sardonyx.ir.graph import Graph, Node


class Postponed:
    def __init__(self) -> None:
        #: The values whose shapes only the run can tell, and the outputs of the nodes that wait.
        self.unshaped: set[str] = set()
        self.outputs: set[str] = set()
        self._nodes: list[Node] = []

    def add(self, node: Node) -> None:
        self._nodes.append(node)
        self.outputs.update(filter(None, node.outputs))

    def graph(self, wanted: Sequence[str], values: Values) -> Graph | None:
        """It gives those of `wanted` that wait, from values that the first graph must deliver."""
        if not self._nodes:
            return None
        read = dict.fromkeys(name for node in self._nodes for name in node.reads if name not in self.outputs)
        inputs = tuple(name for name in read if name not in values.constants)
        outputs = tuple(name for name in dict.fromkeys(wanted) if name in self.outputs)
        initializers = {name: values.constants[name] for name in read if name in values.constants}
        return Graph(self._nodes, inputs, outputs, initializers, {name: values.types[name] for name in inputs})
