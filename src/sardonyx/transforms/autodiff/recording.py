"""Loads a graph into a builder, so that nodes can be appended to it."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import contextmanager

from sardonyx.ir.builder import Builder
from sardonyx.ir.graph import Graph, Node
from sardonyx.ir.opsets import NEWEST
from sardonyx.ir.types import UNKNOWN, TensorType
from sardonyx.ops.operator import Operator
from sardonyx.transforms.inference import Inference, TypedBuilder


def builder_for(graph: Graph, inference: Inference) -> TypedBuilder:
    """A builder that knows the inputs and initializers of `graph`, and none of its nodes yet."""
    b = TypedBuilder(inference, taken=(name for each in graph.walk() for name in each.defined))
    for name, array in graph.initializers.items():
        b.constant(array, name=name)
    for name in graph.inputs:
        b.declare(graph.types.get(name, UNKNOWN), name)
        b.constants.pop(name, None)
    return b


def record(graph: Graph, inference: Inference, variables: Collection[str] = ()) -> TypedBuilder:
    """A builder that holds `graph` under its own names. `variables` are never treated as constants."""
    b = builder_for(graph, inference)

    def hide(names: Collection[str]) -> None:
        for name in names:
            if name in variables and isinstance(value_type := b.types[name], TensorType):
                b.types[name] = value_type.plain()
                b.constants.pop(name, None)

    hide(graph.initializers)
    for node in graph.nodes:
        b.add(node)
        hide(node.outputs)
    return b


@contextmanager
def aside(b: Builder) -> Iterator[list[Node]]:
    """Inside the block, new nodes go to a separate list instead of the builder's own."""
    own, b.nodes = b.nodes, []
    try:
        yield b.nodes
    finally:
        b.nodes = own


def expansion(b: Builder, operator: Operator) -> list[Node]:
    """Nodes that can take the place of the operator's node: they give its outputs, under the same names."""
    node = operator.node
    with aside(b) as nodes:
        results = operator.expand(b, [b.value(name) if name else None for name in node.inputs])
    pairs = zip(results, node.outputs, strict=True)
    return nodes + [alias(result.name, name) for result, name in pairs if name and result is not None]


def alias(source: str, name: str) -> Node:
    return Node("Identity", (source,), (name,), version=NEWEST[""])
