"""Transpose(Transpose(x)) becomes one Transpose. Converters from channels-last frameworks write many such pairs."""

from __future__ import annotations

from dataclasses import replace

from sardonyx.ir.graph import Graph
from sardonyx.ops.registry import Registry
from sardonyx.transforms.patterns.matching import Edits, Match, Op, replace_matches

_PATTERN = Op("Transpose", Op("Transpose", "x", name="inner"))


def merge_transposes(graph: Graph, registry: Registry) -> Graph:
    return replace_matches(graph, registry, _PATTERN, _merged)


def _merged(match: Match) -> Edits | None:
    first, second = (node.attributes.get("perm", ()) for node in (match.nodes["inner"], match.root))
    if not first or not sorted(first) == sorted(second) == list(range(len(first))):
        return None
    permutation = tuple(first[axis] for axis in second)
    return {match.root: [replace(match.root, inputs=(match.values["x"],), attributes={"perm": permutation})]}
