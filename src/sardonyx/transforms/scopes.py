"""Naming and rewriting the graphs that are nested in a graph, such as the branches of an If."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TypeAlias

from sardonyx.ir.graph import Graph, Node

#: The way to a subgraph: for each enclosing node, its first output and the attribute. The main graph's is empty.
Scope: TypeAlias = tuple[str, ...]


def scopes(graph: Graph, scope: Scope = ()) -> Iterator[tuple[Scope, Graph]]:
    yield scope, graph
    for node in graph.nodes:
        for attribute, subgraph in _subgraphs(node).items():
            yield from scopes(subgraph, _inner(scope, node, attribute))


def rewrite_scopes(graph: Graph, rewrite: Callable[[Scope, Graph], Graph], scope: Scope = ()) -> Graph:
    """`graph` with `rewrite` applied to each subgraph, innermost first, and then to itself."""

    def visit(node: Node) -> Node:
        new = {key: rewrite_scopes(each, rewrite, _inner(scope, node, key)) for key, each in _subgraphs(node).items()}
        return replace(node, attributes={**node.attributes, **new}) if new else node

    return rewrite(scope, replace(graph, nodes=list(map(visit, graph.nodes))))


def _subgraphs(node: Node) -> dict[str, Graph]:
    return {key: each for key, each in node.attributes.items() if isinstance(each, Graph)} if node.subgraphs else {}


def _inner(scope: Scope, node: Node, attribute: str) -> Scope:
    return (*scope, next(filter(None, node.outputs), ""), attribute)
