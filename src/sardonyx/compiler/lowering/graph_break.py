"""Graph breaks. Nodes that wait for a shape which depends on data form a second graph, compiled once it is known."""

from __future__ import annotations

from collections.abc import Sequence

from sardonyx.compiler.lowering.values import Values
from sardonyx.ir.graph import Graph, Node


class GraphBreak:
    def __init__(self) -> None:
        #: The values whose shapes only the run can tell, and the outputs of the nodes that wait.
        self.unshaped: set[str] = set()
        self.outputs: set[str] = set()
        self._nodes: list[Node] = []

    def add(self, node: Node) -> None:
        self._nodes.append(node)
        self.outputs.update(filter(None, node.outputs))

    def graph(self, wanted: Sequence[str], values: Values) -> Graph | None:
        """The graph after the break. It computes those of `wanted` that wait, from what the first graph delivers."""
        if not self._nodes:
            return None
        read = dict.fromkeys(name for node in self._nodes for name in node.reads if name not in self.outputs)
        initializers = values.constant_tensors(read)
        inputs = tuple(name for name in read if name not in initializers)
        outputs = tuple(name for name in dict.fromkeys(wanted) if name in self.outputs)
        return Graph(self._nodes, inputs, outputs, initializers, {name: values.types[name] for name in inputs})
