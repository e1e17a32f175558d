"""Copies the constants and types of captured values into a node's subgraphs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from sardonyx.ir.constants import Initializers
from sardonyx.ir.graph import Graph, Node
from sardonyx.ir.types import ValueType


def enclose(node: Node, constants: Initializers, types: Mapping[str, ValueType]) -> Node:
    """`node`, with subgraphs that hold the `constants` which they capture, and declare the `types` of the rest."""

    def enclosed(graph: Graph) -> Graph:
        initializers = Initializers.of(graph.initializers)
        initializers.constants.update((name, constants.constants[name]) for name in graph.captures if name in constants)
        declared = {name: types[name] for name in graph.captures if name in types}
        return replace(graph, initializers=initializers, types={**graph.types, **declared})

    attributes = {key: enclosed(value) if isinstance(value, Graph) else value for key, value in node.attributes.items()}
    return replace(node, attributes=attributes)
