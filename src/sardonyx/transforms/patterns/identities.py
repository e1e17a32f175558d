"""Identity(x) becomes x."""

from __future__ import annotations

from dataclasses import replace

from sardonyx.ir.graph import Graph
from sardonyx.ops.registry import Registry
from sardonyx.transforms.aliases import Aliases
from sardonyx.transforms.patterns.matching import GraphIndex


def remove_identities(graph: Graph, registry: Registry) -> Graph:
    aliases, index = Aliases(graph), GraphIndex(graph, registry)
    for node in map(aliases.apply, graph.nodes):
        if node.op_type == "Identity" and index.is_standard(node) and aliases.can_replace(node.outputs[0]):
            aliases.replace(node.outputs[0], node.inputs[0])
        else:
            aliases.nodes.append(node)
    return replace(graph, nodes=aliases.nodes)
