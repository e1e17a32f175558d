"""Dead-code elimination: the part of a graph that some of its values depend on."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from sardonyx.ir.constants import select
from sardonyx.ir.graph import Graph
from sardonyx.ir.order import needed_nodes
from sardonyx.ops.registry import Registry


def prune(graph: Graph, inputs: Sequence[str], outputs: Sequence[str]) -> Graph:
    """The part of `graph` that computes `outputs` from `inputs`, which may be any of its values."""
    given = set(inputs)
    nodes = [
        replace(node, outputs=tuple(f"{name} (replaced)" if name in given else name for name in node.outputs))
        if given.intersection(node.outputs)
        else node
        for node in needed_nodes(graph.nodes, outputs, given)
    ]
    read = {*outputs, *(name for node in nodes for name in node.reads)} - given
    initializers = select(graph.initializers, (name for name in graph.initializers if name in read))
    return Graph(nodes, tuple(inputs), tuple(outputs), initializers, graph.types, graph.name)


def remove_dead_nodes(graph: Graph, registry: Registry) -> Graph:
    return prune(graph, graph.inputs, graph.outputs)
