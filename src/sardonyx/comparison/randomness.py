"""Replacing random nodes by one draw, so that both sides of a comparison see the same values."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from sardonyx.comparison.case import Case
from sardonyx.comparison.engines import open_engine
from sardonyx.errors import Error
from sardonyx.ir.graph import Node


def without_randomness(first: Case, second: Case) -> tuple[Case, Case, list[str]]:
    """Both cases with a draw in place of each random node, and the names of the draws that they share.

    Two models share a draw only if the same operator makes it in both. A shared draw hides whatever led up to it,
    as that of a Dropout does, so what its node reads becomes an output.
    """
    ours, theirs = _random_nodes(first), _random_nodes(second)
    twins = [(our, their) for our in ours for their in theirs if _are_twins(first, our, second, their)]
    draws = _draw(first, ours, {})
    shared = {name: draws[name] for our, _ in twins for name in our.outputs if name}
    outputs = list(zip(first.graph.outputs, second.graph.outputs, strict=True))
    for pair in (pair for our, their in twins for pair in zip(our.reads, their.reads, strict=True)):
        is_given = pair[0] in first.feeds and pair[1] in second.feeds
        can_differ = pair[0] in first.computed if first is second else not is_given
        if can_differ and pair not in outputs:
            outputs.append(pair)
    left = _replaced(first, ours, draws, [name for name, _ in outputs])
    if first is second:
        return left, left, list(shared)
    return left, _replaced(second, theirs, _draw(second, theirs, shared), [name for _, name in outputs]), list(shared)


def _random_nodes(case: Case) -> list[Node]:
    def is_random(node: Node) -> bool:
        try:
            return case.registry.is_random(node)
        except Error:
            return False

    return list(filter(is_random, case.nodes))


def _are_twins(first: Case, our: Node, second: Case, their: Node) -> bool:
    """Whether two nodes draw the same names from the same distribution, given equal inputs."""
    if our is their:
        return True
    operator = our.domain, our.op_type, our.overload
    if operator != (their.domain, their.op_type, their.overload):
        return False
    if our.outputs != their.outputs or len(our.reads) != len(their.reads):
        return False
    if our.subgraphs or operator in first.registry.functions:
        same_bodies = first.proto_of(our).attribute == second.proto_of(their).attribute
        return same_bodies and first.model.functions == second.model.functions
    # Bound attributes include the defaults, which one model may spell out and the other not.
    left, right = first.registry.bind(our).attributes, second.registry.bind(their).attributes
    return all(np.array_equal(left.get(name, ()), right.get(name, ())) for name in {*left, *right} - {"seed"})


def _draw(case: Case, nodes: Sequence[Node], drawn: Mapping[str, Any]) -> dict[str, Any]:
    """`drawn`, and the other outputs of `nodes`."""
    if not (names := [name for node in nodes for name in node.outputs if name and name not in drawn]):
        return dict(drawn)
    part = case.region(names, drawn, drawn)
    results = open_engine("reference", new_ops=case.new_ops).run(part.source, part.feeds)
    return {**drawn, **dict(zip(names, results, strict=True))}


def _replaced(case: Case, random: Sequence[Node], draws: Mapping[str, Any], outputs: Sequence[str]) -> Case:
    return case.cut([node for node in case.nodes if node not in random], outputs, draws) if random else case
