"""Digests of nodes and graphs, which are equal only if these compute the same."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from sardonyx.ir.constants import Initializers, array_digest, digest
from sardonyx.ir.graph import Graph, Node
from sardonyx.ir.lists import LongList


def operation_of(node: Node) -> tuple[Any, ...]:
    """What a node computes, apart from which values it reads and writes. The result is hashable."""
    attributes = attributes_text(node.attributes) if node.attributes else ""
    return node.op_type, node.domain, node.version, node.overload, attributes


def attributes_text(attributes: Mapping[str, Any]) -> str:
    return repr([(name, _spelled(attributes[name])) for name in sorted(attributes)])


def graph_digest(graph: Graph) -> str:
    """Declared types are left out, since no result depends on them."""
    nodes = [(*operation_of(node), node.name, node.inputs, node.outputs) for node in graph.nodes]
    initializers = [(name, each.key) for name, each in Initializers.of(graph.initializers).constants.items()]
    return digest(graph.name, graph.inputs, graph.outputs, nodes, initializers)


def _spelled(value: Any) -> Any:
    """An attribute in a form whose `repr` leaves nothing out."""
    if isinstance(value, np.ndarray):
        return "tensor", array_digest(value)
    if isinstance(value, Graph):
        return "graph", graph_digest(value)
    if isinstance(value, LongList):
        return "long list", value.digest
    if isinstance(value, tuple) and value and isinstance(value[0], np.ndarray | Graph):
        return tuple(map(_spelled, value))
    return value
