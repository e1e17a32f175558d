"""What the gradients of the operators with subgraphs share.

Values computed inside a subgraph are gone once it has run, so a backward body computes them again.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from sardonyx.ir.builder import Builder, Value
from sardonyx.ir.graph import Graph, Node
from sardonyx.ir.order import needed_nodes
from sardonyx.ir.types import ValueType
from sardonyx.ops.gradients import or_zeros
from sardonyx.ops.operator import Backward


class WantedCaptures:
    """The outer values that a node's subgraphs capture and whose gradients are needed."""

    def __init__(self, b: Builder, node: Node, back: Backward) -> None:
        self._needed = back.needed[len(node.inputs) :]
        self.values = [b.value(name) for name in itertools.compress(node.captures, self._needed)]

    def spread(self, grads: Iterable[Value]) -> list[Value | None]:
        """`grads`, one for each of `values`, with None inserted for the other captures."""
        remaining = iter(grads)
        return [next(remaining) if is_needed else None for is_needed in self._needed]


def walk_back(
    back: Backward, outputs: Sequence[Value], grads: Sequence[Value | None], variables: Sequence[Value]
) -> list[Value]:
    """The gradient of each variable within the body being built. A body cannot output None, so it gives zeros."""
    return list(map(or_zeros, back.differentiate(outputs, grads, variables), variables))


def write_body(b: Builder, input_types: Iterable[ValueType], write: Callable[..., Sequence[Value]]) -> Graph:
    """`b.subgraph`, without the nodes that no output needs."""
    body = b.subgraph(input_types, write)
    return replace(body, nodes=needed_nodes(body.nodes, body.outputs))


def split(values: Sequence[Value], *counts: int) -> list[list[Value]]:
    """Split `values` into consecutive groups of these lengths, and a last group of the rest."""
    edges = [0, *itertools.accumulate(counts), len(values)]
    return [list(values[start:end]) for start, end in itertools.pairwise(edges)]
