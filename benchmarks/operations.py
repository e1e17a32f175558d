"""Counts the arithmetic that an FMA peak is a yardstick for: that of matrix products and convolutions."""

from sardonyx.formats.load import load
from sardonyx.ir.types import type_of
from sardonyx.ops.registry import Registry
from sardonyx.shapes.costs import count_operations
from sardonyx.transforms.inference import Inference

_PRODUCTS = {"Attention", "Conv", "ConvTranspose", "Gemm", "LSTM", "MatMul"}


def count(path, feeds):
    """None if some size depends on the data."""
    model = load(path)
    inference = Inference(Registry(model.functions))
    types = inference.graph(model.graph, [type_of(feeds[name]).plain() for name in model.graph.inputs if name in feeds])
    counts = [count_operations(node, types, inference) for node in model.graph.nodes if node.op_type in _PRODUCTS]
    return sum(counts) if all(isinstance(each, int) for each in counts) else None
