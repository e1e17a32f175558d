"""Recognizing a quantized model, and the real numbers that its integer tensors stand for."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from sardonyx.comparison.case import Case
from sardonyx.ir.graph import Node
from sardonyx.ir.order import needed_nodes

_QUANTIZED = re.compile(r"[Qq]uantize|^Q(Linear|Gemm|Attention|Embed|MoE)|Integer|NBits|Bnb4")
_CONVERSIONS = ("QuantizeLinear", "DequantizeLinear")

#: The positions of an operator's quantized inputs, each followed by its scale and zero point; and the position of
#: its output's scale, followed by its zero point.
_UNARY = slice(0, 1), 3
_BINARY = slice(0, 4, 3), 6
_LAYOUTS: Mapping[str, tuple[slice, int | None]] = {
    "QuantizeLinear": (slice(0), 1),
    "DequantizeLinear": (slice(0, 1), None),
    **dict.fromkeys(("QLinearConv", "QLinearMatMul", "QLinearAdd", "QLinearMul"), _BINARY),
    **dict.fromkeys(("QLinearSigmoid", "QLinearLeakyRelu", "QLinearSoftmax"), _UNARY),
    **dict.fromkeys(("QLinearAveragePool", "QLinearGlobalAveragePool"), _UNARY),
    "QGemm": (slice(0, 4, 3), 7),
    "QLinearWhere": (slice(1, 5, 3), 7),
    "QLinearConcat": (slice(2, None, 3), 0),
}


@dataclass(frozen=True)
class Encoding:
    """How an integer tensor holds real numbers: the names of its scale and its zero point, which are constants."""

    scale: str
    zero_point: str
    domain: str = ""
    attributes: Mapping[str, Any] = field(default_factory=dict)

    def quantize(self, real: str, integers: str) -> Node:
        return self._node("QuantizeLinear", real, integers)

    def dequantize(self, integers: str, real: str) -> Node:
        return self._node("DequantizeLinear", integers, real)

    def _node(self, op_type: str, source: str, result: str) -> Node:
        return Node(op_type, (source, self.scale, self.zero_point), (result,), self.attributes, self.domain)


def is_quantized(node: Node) -> bool:
    """Whether the node, or any node in its subgraphs, belongs to quantization."""
    inner = (each for graph in node.subgraphs for each in graph.nodes)
    return bool(_QUANTIZED.search(node.op_type)) or any(map(is_quantized, inner))


def with_shared_integers(case: Case) -> Case:
    """The same model with each value quantized once, where the quantizer gave every reader its own copy."""
    firsts: dict[Any, str] = {}
    renames = {}
    for node in case.nodes:
        if node.op_type == "QuantizeLinear":
            first = firsts.setdefault((node.inputs, *sorted(node.attributes.items())), node.outputs[0])
            if first != node.outputs[0]:
                renames[node.outputs[0]] = first
    if not renames:
        return case
    nodes = [replace(node, inputs=tuple(renames.get(name, name) for name in node.inputs)) for node in case.nodes]
    return case.cut(needed_nodes(nodes, case.graph.outputs), case.graph.outputs, {})


def find_encodings(case: Case) -> dict[str, Encoding]:
    """The activations that have a calibrated range. A range that is computed in each run is not an encoding."""
    encodings: dict[str, Encoding] = {}
    for node in case.nodes:
        for name, parameters in _parameters(node):
            are_constant = len(parameters) == 2 and all(parameters) and case.activations.isdisjoint(parameters)
            if are_constant and name in case.activations and name in case.producers:
                encodings.setdefault(name, _encoding(node, *parameters))
    return encodings


def _parameters(node: Node) -> Iterator[tuple[str, tuple[str, ...]]]:
    """Each quantized input and output, with the names of its scale and zero point as far as they are given."""
    inputs, output = _LAYOUTS.get(node.op_type, (slice(0), None))
    for position in range(*inputs.indices(len(node.inputs))):
        yield node.inputs[position], node.inputs[position + 1 : position + 3]
    if output is not None:
        yield node.outputs[0], node.inputs[output : output + 2]


def _encoding(node: Node, scale: str, zero_point: str) -> Encoding:
    if node.op_type not in _CONVERSIONS:
        return Encoding(scale, zero_point)
    granularity = {name: node.attributes[name] for name in ("axis", "block_size") if name in node.attributes}
    return Encoding(scale, zero_point, node.domain, granularity)
