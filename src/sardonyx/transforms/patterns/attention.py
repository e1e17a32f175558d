"""Attention as exporters spell it becomes one node, whose decomposition uses the primitive if the shapes fit.

    MatMul(q, k), times or over a constant, plus a mask, Softmax, zeros in place of NaN, MatMul with v

The scale, the mask and the zeros are optional. Nothing else may read a value in between.
"""

from __future__ import annotations

from sardonyx.ir.dtypes import FLOAT32
from sardonyx.ir.graph import Graph, Node
from sardonyx.ops.registry import Registry
from sardonyx.ops.statistics.graphs import DOMAIN
from sardonyx.transforms.patterns.matching import Edits, Match, Op, replace_matches

_PRODUCT = Op("MatMul", "q", "k", name="product")
_SCALED = Op("Mul", _PRODUCT, "factor", name="scaling", commutes=True), Op("Div", _PRODUCT, "factor", name="scaling")
_MASKED = (Op("Add", each, "mask", name="masking", commutes=True) for each in (*_SCALED, _PRODUCT))
_SOFTMAXES = [Op("Softmax", each, name="softmax") for each in (*_MASKED, *_SCALED, _PRODUCT)]
_GUARDED = (Op("Where", Op("IsNaN", each, name="test"), "zero", each, name="guard") for each in _SOFTMAXES)
_PATTERNS = [Op("MatMul", each, "v") for each in (*_SOFTMAXES, *_GUARDED)]


def fuse_attention(graph: Graph, registry: Registry) -> Graph:
    if not any(node.op_type == "Softmax" for node in graph.nodes):
        return graph
    return replace_matches(graph, registry, _PATTERNS, _fused)


def _fused(match: Match) -> Edits | None:
    root, nodes, softmax = match.root, match.nodes, match.nodes["softmax"]
    is_guarded = "guard" in nodes
    if any(match.index.uses[node.outputs[0]] != 1 + (is_guarded and node is softmax) for node in nodes.values()):
        return None
    numbers = {"factor": 1.0, "zero": 0.0}
    ranks = {"factor": 0, "zero": 1}  # Up to these, they cannot change the shape of the scores.
    for label in numbers.keys() & match.values.keys():
        if (
            (array := match.constant(label)) is None
            or array.dtype != FLOAT32
            or array.size != 1
            or array.ndim > ranks[label]
        ):
            return None
        numbers[label] = array.item()
    if numbers["zero"] != 0 or not 1e-9 < numbers["factor"] < 1e9:
        return None
    axis = softmax.attributes.get("axis", -1 if softmax.version >= 13 else 1)
    attributes = {
        "scale": 1 / numbers["factor"]
        if "scaling" in nodes and nodes["scaling"].op_type == "Div"
        else numbers["factor"],
        "axis": axis,
        "flattens": int(softmax.version < 13),
        "zero_rows": "nan" if is_guarded else "none",
    }
    inputs = tuple(match.values.get(label, "") for label in ("q", "k", "v", "mask"))
    return {
        root: [Node("DotProductAttention", inputs, root.outputs, attributes, DOMAIN, name=root.name or root.outputs[0])]
    }
