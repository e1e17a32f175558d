"""A walk that rebuilds a graph node by node, for rewrites that need the types of values."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from sardonyx.errors import ModelError, ShapeError, UnsupportedError
from sardonyx.ir.builder import Value
from sardonyx.ir.constants import Initializers
from sardonyx.ir.graph import Graph, Node
from sardonyx.ir.types import SMALL, UNKNOWN, TensorType, Unknown, ValueType, type_of
from sardonyx.limits import check_time
from sardonyx.ops.operator import Operator
from sardonyx.ops.registry import Registry
from sardonyx.transforms.aliases import identity_node
from sardonyx.transforms.inference import Inference, TypedBuilder


class Rewriter(TypedBuilder):
    """A node that is invalid stays as it is, and fails when it runs."""

    #: Whether to infer from the shapes that the inputs declare. Otherwise they are unknown, which is quicker.
    uses_input_shapes = False

    def __init__(self, graph: Graph, registry: Registry) -> None:
        names = {name for each in graph.walk() for name in (*each.defined, *each.captures)}
        super().__init__(Inference(registry), taken=names)
        self.graph, self.registry = graph, registry
        self._initializers = Initializers.of(graph.initializers)
        #: The values that depend on no input.
        self.fixed = self._initializers.keys() - graph.inputs
        for name in self.fixed:
            each = self._initializers.constants[name]
            self.types[name] = type_of(each.evaluate()) if each.size <= SMALL else TensorType(each.dtype, each.shape)
        for name in graph.inputs:
            if isinstance(declared := graph.types.get(name), TensorType):
                self.types[name] = declared if self.uses_input_shapes else TensorType(declared.dtype)

    @abstractmethod
    def rewrite(self, operator: Operator, *inputs: Value | None) -> Sequence[Value | None] | None:
        """Builds the outputs of a built-in operator from other nodes. With None or `Unknown`, the node stays."""

    def run(self) -> Graph:
        for node in self.graph.nodes:
            check_time()
            self._visit(node)
        self._initializers.update(self.constants)
        return replace(self.graph, nodes=self.nodes, initializers=self._initializers)

    def add(self, node: Node) -> None:
        super().add(node)
        if self.fixed.issuperset(node.reads):
            self.fixed.update(node.outputs)

    def declare(self, value_type: ValueType, name: str | None = None) -> Value:
        value = super().declare(value_type, name)
        self.fixed.add(value.name)  # Only constants are declared during the walk.
        return value

    def _visit(self, node: Node) -> None:
        first, results = len(self.nodes), None
        self.types.update(dict.fromkeys(filter(None, node.outputs), UNKNOWN))
        if not node.subgraphs and self.registry.is_built_in(node):
            with suppress(Unknown, ModelError, ShapeError, UnsupportedError):
                operator = self.registry.bind(node)
                self.types.update(self.inference.operator(operator, self.types))
                if self.fixed.issuperset(node.reads):
                    self.fixed.update(node.outputs)
                results = self.rewrite(operator, *(self.value(name) if name else None for name in node.inputs))
        if results is None:
            self.nodes[first:] = [node]
            return
        pairs = zip(node.outputs, results, strict=True)
        self.nodes += [identity_node(result.name, name) for name, result in pairs if name and result is not None]
        for inner in self.nodes[first:]:  # Errors and profiles name the model's own node.
            inner.name = node.name or next(filter(None, node.outputs))
