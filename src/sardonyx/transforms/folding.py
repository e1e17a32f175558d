"""Constant folding of small tensors: shapes, axes, scalars.

Weights are left as they are, and so is every node that reads one. A quantized or float16 weight therefore stays
narrow, and its DequantizeLinear or Cast stays in the graph for later stages to match. Lowering evaluates what is left
of such nodes one weight at a time, and keeps only the packed result.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from sardonyx.errors import ModelError, ShapeError, UnsupportedError
from sardonyx.ir.constants import Initializers
from sardonyx.ir.dtypes import Array
from sardonyx.ir.graph import Graph, Node
from sardonyx.ir.types import SMALL, TensorType, ValueType, type_of
from sardonyx.ops.registry import Registry
from sardonyx.ops.tensor.constants import Constant as ConstantOperator
from sardonyx.transforms.inference import Inference


def fold_constants(graph: Graph, registry: Registry) -> Graph:
    inference, initializers = Inference(registry), Initializers.of(graph.initializers)
    known: dict[str, ValueType] = {
        name: type_of(constant.evaluate())
        for name, constant in initializers.constants.items()
        if constant.size <= SMALL and name not in graph.inputs
    }
    nodes = []
    for node in graph.nodes:
        results = _evaluate(node, known, inference) if all(name in known for name in node.reads) else None
        if results is None:
            nodes.append(node)
            continue
        initializers.update(results)
        known.update((name, type_of(array)) for name, array in results.items() if array.size <= SMALL)
    return replace(graph, nodes=nodes, initializers=initializers)


def _evaluate(node: Node, known: Mapping[str, ValueType], inference: Inference) -> dict[str, Array] | None:
    """The outputs, if the node is a Constant or they are small. Inference computes the elements of small tensors."""
    operator = inference.registry.bind(node)
    if isinstance(operator, ConstantOperator):
        return {node.outputs[0]: operator.array}
    try:
        types = inference.operator(operator, known)
    except (ModelError, ShapeError, UnsupportedError):
        return None  # The node stays, and fails when it runs.
    results = {
        name: each.constant
        for name, each in types.items()
        if isinstance(each, TensorType) and each.constant is not None
    }
    return results if len(results) == len(types) else None
