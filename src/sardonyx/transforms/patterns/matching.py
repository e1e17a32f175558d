"""Declaring a tree of nodes to look for, and replacing what matches.

    Op("Transpose", Op("Transpose", "x", name="inner"))

matches two Transposes in a row. A string stands for any value, and for the same value wherever it is repeated.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TypeAlias

from sardonyx.ir.constants import Constant, Initializers
from sardonyx.ir.dtypes import Array
from sardonyx.ir.graph import Graph, Link, Node
from sardonyx.ir.types import SMALL
from sardonyx.ops.registry import Registry
from sardonyx.ops.tensor.constants import Constant as ConstantOperator


class Op:
    def __init__(self, op_types: str, *inputs: Op | str, name: str = "", commutes: bool = False) -> None:
        """A standard node of one of `op_types`, separated by "|", whose first inputs match `inputs`."""
        self.op_types, self.inputs, self.name, self.commutes = op_types.split("|"), inputs, name, commutes


@dataclass
class Match:
    root: Node
    index: GraphIndex
    #: What each string and each named `Op` of the pattern stands for.
    values: dict[str, str] = field(default_factory=dict)
    nodes: dict[str, Node] = field(default_factory=dict)

    def constant(self, label: str) -> Array | None:
        return self.index.small_constant(self.values[label])


class GraphIndex:
    """The definition and the number of uses of each value of a graph."""

    def __init__(self, graph: Graph, registry: Registry) -> None:
        self.graph, self.registry = graph, registry
        self.producers = {name: node for node in graph.nodes for name in node.outputs if name}

    @cached_property
    def uses(self) -> Counter[str]:
        return Counter((*self.graph.outputs, *(name for node in self.graph.nodes for name in node.reads)))

    @cached_property
    def _initializers(self) -> Mapping[str, Constant]:
        return Initializers.of(self.graph.initializers).constants

    def small_constant(self, name: str) -> Array | None:
        if name in self._initializers and name not in self.graph.inputs:
            return self._initializers[name].evaluate() if self._initializers[name].size <= SMALL else None
        node = self.producers.get(name)
        if node and node.op_type == "Constant" and not any(isinstance(each, Link) for each in node.attributes.values()):
            operator = self.registry.bind(node)
            return operator.array if isinstance(operator, ConstantOperator) else None
        return None

    def is_standard(self, node: Node) -> bool:
        """Whether neither a function nor a custom operator has taken the node's name."""
        return not node.domain and self.registry.is_built_in(node)


#: For some of the matched nodes, those that take their place and define their outputs.
Edits: TypeAlias = Mapping[Node, Sequence[Node]]


def replace_matches(
    graph: Graph, registry: Registry, pattern: Op | Sequence[Op], edit: Callable[[Match], Edits | None]
) -> Graph:
    """Of several patterns the first that matches counts. `edit` may decline a match.

    Nodes that only fed a replaced one stay, for a later pass to remove.
    """
    patterns = [pattern] if isinstance(pattern, Op) else pattern
    op_types = {op_type for each in patterns for op_type in each.op_types}
    roots = [node for node in graph.nodes if node.op_type in op_types]
    if not roots:
        return graph
    index = GraphIndex(graph, registry)
    edits: dict[Node, Sequence[Node]] = {}
    for root in roots:
        matches = (match for each in patterns for match in _matches(each, root, Match(root, index)))
        for old, new in next(filter(None, map(edit, matches)), {}).items():
            edits[old] = new
            index.producers.update((name, node) for node in new for name in node.outputs if name)
    return replace(graph, nodes=[new for node in graph.nodes for new in edits.get(node, (node,))])


def _matches(pattern: Op, node: Node, match: Match) -> Iterator[Match]:
    """Each way to extend `match` so that `pattern` matches `node`."""
    if node.op_type not in pattern.op_types or len(node.inputs) < len(pattern.inputs):
        return
    if not match.index.is_standard(node) or match.nodes.get(pattern.name, node) is not node:
        return
    if pattern.name:
        match = replace(match, nodes={**match.nodes, pattern.name: node})
    for inputs in (node.inputs, node.inputs[::-1]) if pattern.commutes else (node.inputs,):
        yield from _match_inputs(pattern.inputs, inputs, match)


def _match_inputs(patterns: Sequence[Op | str], names: Sequence[str], match: Match) -> Iterator[Match]:
    if not patterns:
        yield match
    elif isinstance(label := patterns[0], str):
        if match.values.get(label, names[0]) == names[0]:
            yield from _match_inputs(patterns[1:], names[1:], replace(match, values={**match.values, label: names[0]}))
    elif producer := match.index.producers.get(names[0]):
        for extended in _matches(label, producer, match):
            yield from _match_inputs(patterns[1:], names[1:], extended)
