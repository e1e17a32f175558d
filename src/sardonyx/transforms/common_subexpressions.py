"""Common subexpression elimination. Exporters repeat the same shape arithmetic and the same mask in every layer."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace

from sardonyx.ir.constants import Initializers
from sardonyx.ir.fingerprint import operation_of
from sardonyx.ir.graph import Graph, Node
from sardonyx.ir.types import SMALL
from sardonyx.ops.registry import Registry
from sardonyx.transforms.aliases import Aliases


def eliminate_common_subexpressions(graph: Graph, registry: Registry) -> Graph:
    """Merges equal small constants, and nodes that apply the same operation to the same values."""
    aliases = Aliases(graph)
    first_constant: dict[str, str] = {}
    for name, constant in Initializers.of(graph.initializers).constants.items():
        if constant.size <= SMALL and name not in graph.inputs:
            aliases.replace(name, first_constant.setdefault(constant.key, name))
    first_node: dict[Hashable, Node] = {}
    for node in map(aliases.apply, graph.nodes):
        key = node if node.subgraphs else (operation_of(node), node.inputs, *map(bool, node.outputs))
        twin = first_node.setdefault(key, node)
        if twin is node or registry.is_random(node) or not all(map(aliases.can_replace, node.outputs)):
            aliases.nodes.append(node)
            continue
        for name, same in zip(node.outputs, twin.outputs, strict=True):
            aliases.replace(name, same)
    return replace(graph, nodes=aliases.nodes)
