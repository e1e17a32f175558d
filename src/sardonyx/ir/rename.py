"""Copies of nodes and graphs with other value names, or with their linked attributes filled in."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from sardonyx.ir.graph import Graph, Link, Node


def rename_node(node: Node, names: Mapping[str, str], fresh_name: Callable[[str], str]) -> Node:
    """`node` with `names` applied. Values inside its subgraphs get fresh names, so none can be shadowed."""
    attributes = node.attributes
    if node.subgraphs:
        attributes = {
            key: _rename_graph(value, names, fresh_name) if isinstance(value, Graph) else value
            for key, value in attributes.items()
        }
    inputs, outputs = (tuple(names.get(name, name) for name in each) for each in (node.inputs, node.outputs))
    return replace(node, inputs=inputs, outputs=outputs, attributes=attributes)


def resolve_links(graph: Graph, given: Mapping[str, Any]) -> Graph:
    """`graph` with each link, at any depth, replaced by its value. A link without a value drops the attribute."""
    return replace(graph, nodes=[resolve_node(node, given) for node in graph.nodes])


def resolve_node(node: Node, given: Mapping[str, Any]) -> Node:
    if not node.subgraphs and Link not in map(type, node.attributes.values()):
        return node
    attributes = {}
    for key, value in node.attributes.items():
        if isinstance(value, Graph):
            attributes[key] = resolve_links(value, given)
        elif not isinstance(value, Link):
            attributes[key] = value
        elif given.get(value.name) is not None:
            attributes[key] = given[value.name]
    return replace(node, attributes=attributes)


def _rename_graph(graph: Graph, outer: Mapping[str, str], fresh_name: Callable[[str], str]) -> Graph:
    names = ChainMap({name: fresh_name(name) for name in sorted(graph.defined)}, outer)  # type: ignore[arg-type]
    return Graph(
        [rename_node(node, names, fresh_name) for node in graph.nodes],
        tuple(names[name] for name in graph.inputs),
        tuple(names.get(name, name) for name in graph.outputs),
        {names[name]: array for name, array in graph.initializers.items()},
        {names[name]: value_type for name, value_type in graph.types.items() if name in graph.defined},
        graph.name,
    )
