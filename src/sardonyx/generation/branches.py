"""Deciding a decoder's If nodes before it is compiled, so that a step is one native call."""

from __future__ import annotations

from collections.abc import Mapping

from sardonyx.generation.editing import Editor, is_standard
from sardonyx.ir.constants import Initializers
from sardonyx.ir.graph import Graph
from sardonyx.ir.rename import rename_node


def take_branches(graph: Graph, conditions: Mapping[str, bool]) -> Graph:
    """`graph` with each If on one of `conditions` replaced by the branch that it takes."""
    if not conditions:
        return graph
    b = Editor(graph)
    for node in graph.nodes:
        if not is_standard(node, "If") or node.inputs[0] not in conditions:
            b.add(node)
            continue
        branch: Graph = node.attributes["then_branch" if conditions[node.inputs[0]] else "else_branch"]
        names = {name: b.fresh_name(name) for name in sorted(branch.defined)}
        for name, constant in Initializers.of(branch.initializers).constants.items():
            b.initializers.constants[names[name]] = constant
        b.nodes += [rename_node(inner, names, b.fresh_name) for inner in branch.nodes]
        for name, result in zip(node.outputs, branch.outputs, strict=True):
            if name:
                b.define(name, b.value(names.get(result, result)))
    return b.edited()


def length_thresholds(graph: Graph, mask: str | None) -> dict[str, int]:
    """The conditions of Ifs that ask whether `mask` is longer than some number, each with its number.

    That is how Phi-3 chooses between the rotary embeddings for short and for long texts.
    """
    conditions = [node.inputs[0] for node in graph.nodes if is_standard(node, "If")]
    if not conditions:
        return {}
    b, thresholds = Editor(graph), {}
    for condition in conditions:
        greater = b.made_by(condition, "Greater")
        gather = greater and b.made_by(b.source(greater.inputs[0], ("Identity", "Cast")), "Gather")
        shape = gather and b.made_by(gather.inputs[0], "Shape")
        if greater and gather and shape and shape.inputs[0] == mask and not shape.attributes:
            threshold = b.integer(greater.inputs[1])
            if threshold is not None and b.integer(gather.inputs[1]) in (1, -1):
                thresholds[condition] = threshold
    return thresholds
