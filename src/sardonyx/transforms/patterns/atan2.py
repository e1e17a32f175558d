"""atan2(y, x), as PyTorch's exporters spell it, gets atan2's value at the origin.

ONNX has no such operator, so they write Atan(y / x) and correct the quadrant. At the origin that is NaN. Whether a
spectrum's bin is exactly zero depends on an engine's rounding, so a model that works elsewhere would fail by chance.
This changes a model's meaning, so it applies to every device, when the model is loaded.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np

from sardonyx.ir.graph import Graph, Node
from sardonyx.ir.opsets import NEWEST
from sardonyx.ops.registry import Registry
from sardonyx.transforms.patterns.matching import Edits, GraphIndex, Match, Op, replace_matches

_ANGLE = Op("Atan", Op("Div", "y", "x", name="slope"), name="angle")
_PATTERN = Op(
    "Where",
    Op("Less", "x", "zero"),
    Op(
        "Where",
        Op("Greater|GreaterOrEqual", "y", "other zero"),
        Op("Add", _ANGLE, "pi", commutes=True),
        Op("Sub", _ANGLE, "other pi"),
    ),
    _ANGLE,
)
_CONSTANTS = {"zero": 0, "other zero": 0, "pi": math.pi, "other pi": math.pi}


def define_atan2_at_origin(graph: Graph, registry: Registry) -> Graph:
    """Also in subgraphs."""
    if not any(node.op_type == "Atan" for each in graph.walk() for node in each.nodes):
        return graph

    def inside(node: Node) -> Node:
        bodies = {
            key: define_atan2_at_origin(each, registry)
            for key, each in node.attributes.items()
            if isinstance(each, Graph)
        }
        return replace(node, attributes={**node.attributes, **bodies}) if bodies else node

    return replace_matches(replace(graph, nodes=[*map(inside, graph.nodes)]), registry, _PATTERN, _with_origin)


def _with_origin(match: Match) -> Edits | None:
    if not all(_is_near(match.index, match.values[label], number) for label, number in _CONSTANTS.items()):
        return None
    y, x, slope, (result,) = match.values["y"], match.values["x"], match.nodes["slope"], match.root.outputs
    nodes: list[Node] = []

    def op(op_type: str, *inputs: str, **attributes: Any) -> str:
        name = f"{result}/{op_type}_{len(nodes)}"
        nodes.append(Node(op_type, inputs, (name,), attributes, version=NEWEST[""], name=match.root.name))
        return name

    zero, one, pi = (op("CastLike", op("Constant", value=np.array(number)), x) for number in (0.0, 1.0, math.pi))
    at_origin = op("And", op("Equal", y, zero), op("Equal", x, zero))
    # A zero's sign shows in its reciprocal. As in C, atan2(±0, +0) is ±0, and atan2(±0, -0) is ±pi.
    y_is_negative, x_is_negative = (op("Less", op("Reciprocal", each), zero) for each in (y, x))
    value = op("Where", x_is_negative, op("Where", y_is_negative, op("Neg", pi), pi), op("Mul", y, zero))
    # Dividing by zero would make the gradient NaN even where the quotient is not chosen.
    is_private = match.index.uses[slope.outputs[0]] == 1 and match.index.uses[match.nodes["angle"].outputs[0]] == 3
    divisor = op("Where", at_origin, one, x) if is_private else x
    elsewhere = replace(match.root, outputs=(f"{result}/elsewhere",))
    chosen = Node("Where", (at_origin, value, *elsewhere.outputs), (result,), version=NEWEST[""], name=match.root.name)
    if not is_private:
        return {match.root: [*nodes, elsewhere, chosen]}
    return {slope: [*nodes, replace(slope, inputs=(y, divisor))], match.root: [elsewhere, chosen]}


def _is_near(index: GraphIndex, name: str, number: float) -> bool:
    """Whether the value is this number, as exactly as bfloat16 can hold it."""
    while (node := index.producers.get(name)) and node.op_type in ("Cast", "CastLike", "Identity"):
        name = node.inputs[0]
    constant = index.small_constant(name)
    if constant is None or constant.size != 1 or constant.dtype.hasobject:
        return False
    return math.isclose(constant.item(), number, rel_tol=2**-8)
