"""Counts a model's arithmetic by the usual rule: two operations for each term of a product or a convolution."""

import math

from sardonyx.graph.load import load
from sardonyx.graph.types import Unknown, type_of
from sardonyx.ops.registry import Registry
from sardonyx.passes.inference import Inference


def count(path, feeds):
    """None if some size depends on the data."""
    model = load(path)
    inputs = [type_of(feeds[name]) for name in model.graph.inputs if name in feeds]
    types = Inference(Registry(model.functions)).graph(model.graph, inputs)
    try:
        terms = sum(_terms(node, types) for node in model.graph.nodes)
    except Unknown:
        return None
    return 2 * terms if isinstance(terms, int) else None


def _terms(node, types):
    inputs, output = [types.get(name) for name in node.inputs], types.get(node.outputs[0])
    match node.op_type:
        case "MatMul" | "MatMulInteger":
            return output.size * inputs[0].dims[-1]
        case "Gemm":
            return inputs[0].size * output.dims[1]
        case "Conv":
            return output.size * math.prod(inputs[1].dims[1:])
        case "ConvTranspose":
            return inputs[0].size * math.prod(inputs[1].dims[1:])
        case "LSTM":
            return math.prod(inputs[0].dims[:2]) * (inputs[1].size + inputs[2].size)
        case "Attention":
            return (inputs[0].size + output.size) * inputs[1].dims[-2]
    return 0
