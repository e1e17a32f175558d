"""What the rewrites of a decoder share. They run before the first token, so none of them infers shapes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from sardonyx.ir.builder import Builder, Value
from sardonyx.ir.constants import Initializers
from sardonyx.ir.dtypes import Array
from sardonyx.ir.graph import Graph, Node
from sardonyx.ir.types import SMALL
from sardonyx.transforms.aliases import identity_node


class Editor(Builder):
    """Looks things up in a graph, and collects the nodes of its next version."""

    def __init__(self, graph: Graph) -> None:
        super().__init__(taken=(*graph.defined, *graph.captures))
        self.graph, self.initializers = graph, Initializers.of(graph.initializers)
        self.producers = {name: node for node in graph.nodes for name in node.outputs if name}
        self.readers: defaultdict[str, list[Node]] = defaultdict(list)
        for node in graph.nodes:
            for name in node.reads:
                self.readers[name].append(node)

    def add(self, node: Node) -> None:
        self.nodes.append(node)

    def define(self, name: str, value: Value) -> None:
        self.add(identity_node(value.name, name))

    def edited(self, inputs: Iterable[str] | None = None, outputs: Iterable[str] | None = None) -> Graph:
        """The graph of the nodes that were added, by default with the old inputs and outputs."""
        old, initializers = self.graph, Initializers.of(self.initializers)
        initializers.update(self.constants)
        inputs, outputs = tuple(old.inputs if inputs is None else inputs), tuple(outputs or old.outputs)
        return Graph(self.nodes, inputs, outputs, initializers, {**old.types, **self.types}, old.name)

    def source(self, name: str, through: Iterable[str] = ("Identity",)) -> str:
        """The value that `name` is a copy of."""
        while (node := self.producers.get(name)) and any(is_standard(node, op_type) for op_type in through):
            name = node.inputs[0]
        return name

    def made_by(self, name: str, op_type: str) -> Node | None:
        node = self.producers.get(name)
        return node if node and is_standard(node, op_type) else None

    def small_constant(self, name: str) -> Array | None:
        name = self.source(name)
        if constant := self.initializers.constants.get(name):
            return constant.evaluate() if constant.size <= SMALL else None
        node = self.made_by(name, "Constant")
        array = np.asarray(*node.attributes.values()) if node and len(node.attributes) == 1 else None
        return array if array is not None and array.size <= SMALL else None

    def integer(self, name: str) -> int | None:
        """The value of `name`, if it is one constant integer."""
        array = self.small_constant(name)
        return int(array.item()) if array is not None and array.size == 1 and array.dtype.kind == "i" else None


def is_standard(node: Node, op_type: str) -> bool:
    return node.op_type == op_type and not node.domain
