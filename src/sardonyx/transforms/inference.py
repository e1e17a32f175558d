"""Type, shape and small-value inference, one node at a time."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from sardonyx.errors import Error, ModelError, ShapeError
from sardonyx.ir.builder import Builder
from sardonyx.ir.dtypes import STRING
from sardonyx.ir.graph import Graph, Node
from sardonyx.ir.types import MAX_RANK, UNKNOWN, TensorType, Unknown, ValueType, is_small, type_of
from sardonyx.limits import check_time
from sardonyx.ops.operator import Operator
from sardonyx.ops.registry import Registry

Types = Mapping[str, ValueType]


class Inference:
    """Applies the shape rules of one registry's operators."""

    def __init__(self, registry: Registry, *, trusts_bodies: bool = False) -> None:
        """With `trusts_bodies`, static sizes that a loop body declares fill in for those that the rules leave open.

        No run checks those, so they may be reported, but a compiler must not rely on them.
        """
        self.registry = registry
        self.trusts_bodies = trusts_bodies

    def graph(
        self, graph: Graph, inputs: Sequence[ValueType] | None = None, outer: Types | None = None
    ) -> dict[str, ValueType]:
        """The type of every value that `graph` defines. `inputs` replace the declared input types."""
        if inputs is None:
            inputs = [graph.types.get(name, UNKNOWN) for name in graph.inputs]
        types = self.given(graph, inputs)
        scope = ChainMap(types, outer) if outer else types  # type: ignore[arg-type]
        for node in graph.nodes:
            check_time()
            types.update(self.step(graph, node, scope))
        return types

    def given(self, graph: Graph, inputs: Sequence[ValueType]) -> dict[str, ValueType]:
        """The types of the inputs and initializers of `graph`."""
        types = {name: type_of(array) for name, array in graph.initializers.items()}
        types.update(zip(graph.inputs, inputs, strict=False))
        return types

    def step(self, graph: Graph, node: Node, scope: Types) -> dict[str, ValueType]:
        """Infer one node of `graph`. Unlike `node`, this is never called for the parts of a decomposition."""
        return self.node(node, scope)

    def node(self, node: Node, scope: Types) -> dict[str, ValueType]:
        """The types of the outputs of `node`, by name. Those of an unknown operator are unknown."""
        if self.registry.find(node) is None:
            return dict.fromkeys(filter(None, node.outputs), UNKNOWN)
        return self.operator(self.registry.bind(node), scope)

    def operator(self, operator: Operator, scope: Types) -> dict[str, ValueType]:
        node = operator.node
        inputs = [scope.get(name, UNKNOWN) if name else None for name in node.inputs]
        try:
            self.check_types(operator, inputs)
            outputs = self._apply_rule(operator, inputs, scope)
        except (ModelError, ShapeError) as error:
            given = ", ".join(f"{name!r}: {each}" for name, each in zip(node.inputs, inputs, strict=True) if name)
            error.args = (f"{node}: {error} (its inputs are {given})",)
            raise
        return {name: _with_bounded_rank(each) for name, each in zip(node.outputs, outputs, strict=True) if name}

    def check_types(self, operator: Operator, inputs: Sequence[ValueType | None]) -> None:
        if operator.schema:
            operator.schema.check_types(inputs)

    def _apply_rule(
        self, operator: Operator, inputs: Sequence[ValueType | None], scope: Types
    ) -> Sequence[ValueType | None]:
        try:
            if operator.has("infer"):
                context = {"scope": _InferenceScope(self, scope)} if operator.node.subgraphs else {}
                return _with_values(operator, inputs, operator.results(operator.infer(*inputs, **context)))
            if operator.can_expand:
                b = TypedBuilder(self, scope)
                values = operator.expand(b, [b.value(name) if name else None for name in operator.node.inputs])
                return [None if value is None else value.type for value in values]
        except Unknown:
            pass
        schema = operator.schema
        return [
            TensorType(schema.output_dtype(index, inputs)) if schema else UNKNOWN
            for index in range(len(operator.node.outputs))
        ]


class TypedBuilder(Builder):
    """A builder that records nodes and infers their types."""

    def __init__(self, inference: Inference, types: Types | None = None, taken: Iterable[str] = ()) -> None:
        super().__init__(types, taken)
        self.inference = inference

    def add(self, node: Node) -> None:
        self.types.update(self.inference.node(node, self.types))
        self.nodes.append(node)


@dataclass(frozen=True)
class _InferenceScope:
    inference: Inference
    outer: Types

    def infer(self, graph: Graph, inputs: Sequence[ValueType]) -> list[ValueType]:
        types = self.inference.graph(graph, inputs, self.outer)
        return [types.get(name) or self.outer.get(name, UNKNOWN) for name in graph.outputs]

    def declared(self, graph: Graph, name: str) -> ValueType:
        return graph.types.get(name, UNKNOWN) if self.inference.trusts_bodies else UNKNOWN


def _with_values(
    operator: Operator, inputs: Sequence[ValueType | None], outputs: Sequence[ValueType | None]
) -> Sequence[ValueType | None]:
    """`outputs` with their elements, where these are few and the inputs' elements determine them."""
    moved = range(len(inputs))[operator.moves or slice(0)]
    values = []
    symbolic = False
    for index, each in enumerate(inputs):
        if each is not None:
            if not isinstance(each, TensorType) or each.value is None or (each.is_symbolic and index not in moved):
                return outputs
            symbolic |= each.is_symbolic
        values.append(None if each is None else each.value)
    tensors = [each for each in outputs if isinstance(each, TensorType) and is_small(each.shape) and each.value is None]
    if len(tensors) < len(outputs) or not operator.has("reference"):
        return outputs
    if operator.is_random or operator.may_be_costly or operator.node.subgraphs:
        return outputs
    if symbolic:
        values = [
            each.astype(object) if index in moved and each is not None else each for index, each in enumerate(values)
        ]
    try:
        with np.errstate(all="ignore"):
            results = operator.compute(values)
    except (Error, ArithmeticError, LookupError, TypeError, ValueError):
        return outputs  # The run will fail here too, and say why.
    return [
        TensorType.holding(result, each.dtype)
        if symbolic
        else TensorType(each.dtype, each.shape, np.asarray(result, STRING if each.dtype == STRING else None))
        for each, result in zip(tensors, results, strict=True)
    ]


def _with_bounded_rank(found: ValueType | None) -> ValueType:
    """A chain of Gathers can double the rank at every node."""
    if isinstance(found, TensorType) and len(found.shape or ()) > MAX_RANK:
        return found.with_shape(None)
    return found or UNKNOWN
