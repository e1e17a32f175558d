"""Which integers an input may hold, judged by the tables that they index."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Mapping
from contextlib import suppress

from sardonyx.errors import Error
from sardonyx.ir.graph import Graph, Node
from sardonyx.ir.types import UNKNOWN, TensorType, Unknown, ValueType, static, type_of
from sardonyx.ops.registry import Registry
from sardonyx.transforms.inference import Inference

#: Operators that pass elements on unchanged, besides those that say so through `moves`.
_CARRIERS = {"Cast": slice(1), "CastLike": slice(1), "Where": slice(1, 3), "Clip": slice(1), "Abs": slice(1)}
_ALONG_AN_AXIS = {"Gather", "GatherElements", "Scatter", "ScatterElements", "GatherBlockQuantized"}

#: For each value, the inputs whose elements it holds, and what was added to them.
_Origins = Mapping[str, Mapping[str, int]]


def index_limits(graph: Graph, registry: Registry, inputs: Mapping[str, ValueType]) -> dict[str, int]:
    """For each of `inputs` that is used as an index, the length of the shortest table that it indexes."""
    search = _IndexSearch(registry)
    search.visit(graph, inputs, {name: {name: 0} for name in inputs})
    return search.limits


class _IndexSearch:
    def __init__(self, registry: Registry) -> None:
        self.registry = registry
        self.inference = Inference(registry)
        self.limits: dict[str, int] = {}

    def visit(self, graph: Graph, outer: Mapping[str, ValueType], outer_origins: _Origins) -> None:
        types = ChainMap({name: type_of(array) for name, array in graph.initializers.items()}, dict(outer))
        origins = dict(outer_origins)
        for node in graph.nodes:
            with suppress(Error):  # The run will report it.
                types.update(self.inference.node(node, types))
            if not any(origins.get(name) for name in node.reads):
                continue
            inputs = [each if isinstance(each := types.get(name), TensorType) else UNKNOWN for name in node.inputs]
            with suppress(Unknown, IndexError):
                for position, length in _tables(node, inputs).items():
                    for name, offset in origins.get(node.inputs[position], {}).items():
                        self.limits[name] = min(length - offset, self.limits.get(name, length - offset))
            origins.update(dict.fromkeys(filter(None, node.outputs), self._carried(node, inputs, origins)))
            for subgraph in node.subgraphs:
                self.visit(subgraph, types, origins)
            if function := self.registry.functions.get((node.domain, node.op_type, node.overload)):
                actual = dict(zip(function.body.inputs, node.inputs, strict=False))
                self.visit(
                    function.body,
                    {formal: types.get(name, UNKNOWN) for formal, name in actual.items()},
                    {formal: origins.get(name, {}) for formal, name in actual.items()},
                )

    def _carried(self, node: Node, inputs: list[TensorType], origins: _Origins) -> dict[str, int]:
        if node.op_type == "Add":
            for name, other in zip(node.inputs, reversed(inputs), strict=True):
                if other.constant is not None and other.constant.dtype.kind in "iu":
                    added = int(other.constant.max(initial=0))
                    return {source: offset + added for source, offset in origins.get(name, {}).items()}
        moves = _CARRIERS.get(node.op_type) or getattr(self.registry.find(node), "moves", None) or slice(0)
        return {source: offset for name in node.inputs[moves] for source, offset in origins.get(name, {}).items()}


def _tables(node: Node, inputs: list[TensorType]) -> dict[int, int]:
    """For each input of `node` that holds indices, the length of what they index."""
    match node.op_type:
        case name if name in _ALONG_AN_AXIS:
            axis = node.attributes.get("axis", node.attributes.get("gather_axis", 0))
            return {1: static(inputs[0].dims[axis])} if isinstance(axis, int) else {}
        case "GatherND" | "ScatterND":
            indexed = inputs[0].dims[node.attributes.get("batch_dims", 0) :][: static(inputs[1].dims[-1])]
            return {1: min(map(static, indexed), default=1)}
        case "ArrayFeatureExtractor":
            return {1: static(inputs[0].dims[-1])}
        case "OneHot":
            return {0: inputs[1].ints()[0]}
        case "SoftmaxCrossEntropyLoss" | "NegativeLogLikelihoodLoss":
            return {1: static(inputs[0].dims[1])}
        case "RotaryEmbedding":
            return {1: static(inputs[2].dims[0])} if node.domain else {3: static(inputs[1].dims[0])}
        case "EmbedLayerNormalization":
            tables = {0: 2, 1: 4, 8: 3}
            return {
                index: static(inputs[table].dims[0])
                for index, table in tables.items()
                if index < len(inputs) and node.inputs[index]
            }
    return {}
