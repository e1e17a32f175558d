"""Rewrites a graph so that other runtimes can run it: standard operators only, all of one opset."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from sardonyx.errors import ModelError, UnsupportedError
from sardonyx.ir.builder import Value
from sardonyx.ir.graph import Graph, Node
from sardonyx.ir.opsets import NEWEST
from sardonyx.ir.types import UNKNOWN, Unknown, ValueType
from sardonyx.ops.operator import Operator
from sardonyx.ops.schema import find_schema, spell
from sardonyx.transforms.autodiff.recording import aside, builder_for, expansion
from sardonyx.transforms.inference import Inference, TypedBuilder
from sardonyx.transforms.pruning import prune

#: Schemas tell when an attribute was added, but not one of its values. All that our rules use exist by this opset.
_OLDEST_OPSET = 20


def make_portable(graph: Graph, inference: Inference, opsets: Mapping[str, int]) -> tuple[Graph, dict[str, int]]:
    """`graph` with outdated nodes upgraded and non-standard ones decomposed, and the lowest opsets that fit it.

    A non-standard operator that has no decomposition stays. No opset is lower than in `opsets`.
    """
    b = builder_for(graph, inference)
    _Rewriter(b).add(graph.nodes)
    whole = b.finish(map(b.value, graph.inputs), map(b.value, graph.outputs))
    result = _without_dead_nodes(replace(whole, name=graph.name))
    result.initializers.update((name, graph.initializers[name]) for name in graph.inputs if name in graph.initializers)

    nodes = [node for each in result.walk() for node in each.nodes]
    chosen = {node.domain: opsets.get(node.domain, node.version) for node in nodes}
    standard = [inference.registry.bind(node) for node in nodes if not node.domain]
    for version in range(max(opsets.get("", 1), _OLDEST_OPSET), NEWEST[""] + 1):
        misfit = next((operator for operator in standard if not _is_valid(operator, version, b.types)), None)
        if misfit is None:
            return result, {**chosen, "": version}
    raise UnsupportedError(f"{misfit and misfit.node} cannot be written in one opset with the other nodes")


class _Rewriter:
    def __init__(self, b: TypedBuilder) -> None:
        self.b = b
        self._subgraph_inputs: dict[Graph, Sequence[ValueType]] = {}

    def add(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            operator = self.b.inference.registry.bind(node)
            is_standard = operator.schema is not None and node.domain in ("", "ai.onnx.ml")
            if (operator.is_outdated and not node.domain) or (operator.can_expand and not is_standard):
                try:
                    self.add(expansion(self.b, operator))
                    continue
                except Unknown as error:
                    if operator.is_outdated or (operator.schema is None and not operator.has("reference")):
                        raise UnsupportedError(f"{node} cannot be rewritten without knowing: {error}") from error
            self.b.add(self._with_subgraphs_rewritten(operator) if node.subgraphs else node)

    def infer(self, graph: Graph, inputs: Sequence[ValueType]) -> list[ValueType]:
        """As a `TypeScope`, this records the input types that a shape rule gives each subgraph."""
        self._subgraph_inputs[graph] = inputs
        types = self.b.inference.graph(graph, inputs, self.b.types)
        return [types.get(name) or self.b.value(name).type for name in graph.outputs]

    def declared(self, graph: Graph, name: str) -> ValueType:
        return UNKNOWN

    def _with_subgraphs_rewritten(self, operator: Operator) -> Node:
        node = operator.node
        if operator.has("infer"):
            with suppress(Unknown):
                operator.infer(*(self.b.value(name).type if name else None for name in node.inputs), scope=self)
        graphs = {name: self._subgraph(each) for name, each in node.attributes.items() if isinstance(each, Graph)}
        return replace(node, attributes={**node.attributes, **graphs})

    def _subgraph(self, graph: Graph) -> Graph:
        b = self.b

        def write(*inputs: Value) -> list[Value]:
            with aside(b) as nodes:
                outputs = b.inline(graph, inputs)
            self.add(nodes)
            return outputs

        declared = [graph.types.get(name, UNKNOWN) for name in graph.inputs]
        return _without_dead_nodes(b.subgraph(self._subgraph_inputs.get(graph, declared), write))


def _without_dead_nodes(graph: Graph) -> Graph:
    return prune(graph, graph.inputs, graph.outputs)


def _is_valid(operator: Operator, version: int, types: Mapping[str, ValueType]) -> bool:
    node = operator.node
    schema = find_schema(node.domain, node.op_type, version)
    if schema is None or version < operator.since or schema.source.deprecated:
        return False
    try:
        schema.bind(node)
        schema.check_types([types.get(name) for name in node.inputs])
    except ModelError:
        return False
    spellings = (spell(types.get(name, UNKNOWN)) for name in node.outputs)
    return all(each is None or each in formal.allowed for each, formal in zip(spellings, schema.outputs, strict=False))
