"""What `sardonyx inspect` tells about a model, as plain data."""

from __future__ import annotations

from collections import ChainMap, Counter
from collections.abc import Iterator
from typing import Any

from sardonyx.ir.dims import Dim
from sardonyx.ir.graph import Graph, Node
from sardonyx.ir.types import SMALL, UNKNOWN, MapType, OptionalType, SequenceType, TensorType, ValueType
from sardonyx.shapes.annotation import Analysis
from sardonyx.shapes.costs import count_operations
from sardonyx.transforms.inference import Inference, Types


def describe(analysis: Analysis) -> dict[str, Any]:
    """The report, ready for JSON. A size or a count is a number, the text of an expression, or None if unknown."""
    return _InspectReport(analysis).contents()


class _InspectReport:
    def __init__(self, analysis: Analysis) -> None:
        self.analysis = analysis
        self.inference = Inference(analysis.survey.registry)
        self.operations: Dim = 0

    def contents(self) -> dict[str, Any]:
        model, registry = self.analysis.model, self.inference.registry
        graph, types = model.graph, self.analysis.survey.found[model.graph]
        graphs = [each for top in (graph, *(function.body for function in model.functions)) for each in top.walk()]
        unsupported = Counter(_qualified(node) for each in graphs for node in each.nodes if registry.find(node) is None)
        nodes = list(self.nodes(graph, {}, {}, 0))
        return {
            "ir_version": self.analysis.proto.ir_version,
            "opsets": {domain or "ai.onnx": version for domain, version in model.opsets.items()},
            "inputs": [self.value(name, types) for name in graph.inputs if name not in graph.initializers],
            "outputs": [self.value(name, types) for name in graph.outputs],
            "nodes": nodes,
            "parameters": sum(sum(_weights(each).values()) for each in graphs),
            "flops": self.size(self.operations),
            "nodes_without_flops": sum(row["flops"] is None for row in nodes if row["depth"] == 0),
            "unsupported": dict(sorted(unsupported.items())),
            "data_dependent_sizes": dict(self.analysis.speller.origins),
        }

    def nodes(self, graph: Graph, outer: Types, weights: dict[str, int], depth: int) -> Iterator[dict[str, Any]]:
        """A subgraph's nodes follow the node that holds it. Their counts are for one pass, and not in the total."""
        found = self.analysis.survey.found
        types: Types = ChainMap(found.get(graph, {}), outer)  # type: ignore[arg-type]
        weights = weights | _weights(graph)
        for node in graph.nodes:
            count = count_operations(node, types, self.inference) if graph in found else None
            if count is not None and depth == 0:
                self.operations += count
            yield {
                "name": node.name,
                "operator": _qualified(node),
                "depth": depth,
                "inputs": list(node.inputs),
                "outputs": [self.value(name, types) for name in node.outputs if name],
                "parameters": sum(weights.get(name, 0) for name in set(node.inputs)),
                "flops": None if count is None else self.size(count),
            }
            for subgraph in node.subgraphs:
                yield from self.nodes(subgraph, types, weights, depth + 1)

    def value(self, name: str, types: Types) -> dict[str, Any]:
        found = types.get(name, UNKNOWN)
        shape = found.shape if isinstance(found, TensorType) else None
        return {
            "name": name,
            "type": str(self.public(found)),
            "shape": None if shape is None else [self.size(dim) for dim in shape],
        }

    def public(self, found: ValueType) -> ValueType:
        match found:
            case SequenceType(inner) | OptionalType(inner):
                return type(found)(self.public(inner))
            case MapType(key, item):
                return MapType(key, self.public(item))
        return found if found.shape is None else found.with_shape(map(self.analysis.speller.public, found.shape))

    def size(self, dim: Dim) -> int | str:
        return dim if isinstance(dim, int) else self.analysis.speller(dim)


def _weights(graph: Graph) -> dict[str, int]:
    """The sizes of the initializers, and of those Constant nodes that are too large to be shapes or settings."""
    sizes = {name: array.size for name, array in graph.initializers.items()}
    for node in graph.nodes:
        if node.op_type == "Constant":
            size = max((getattr(value, "size", 0) for value in node.attributes.values()), default=0)
            sizes.update(dict.fromkeys(node.outputs if size > SMALL else (), size))
    return sizes


def _qualified(node: Node) -> str:
    return f"{node.domain}.{node.op_type}" if node.domain else node.op_type
