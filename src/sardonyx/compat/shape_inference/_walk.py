"""Sardonyx's shape rules, applied with the conventions of onnx's inference."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

import onnx

from sardonyx.compat.shape_inference._errors import InferenceError
from sardonyx.compat.shape_inference._merging import bare_name, merged
from sardonyx.compat.shape_inference._strictness import ALWAYS_TYPE_CHECKED, check_strictly, shape_sources
from sardonyx.errors import Error, ShapeError
from sardonyx.ir import dims
from sardonyx.ir.dims import Dim
from sardonyx.ir.graph import Graph, Node
from sardonyx.ir.types import (
    UNKNOWN,
    MapType,
    OptionalType,
    SequenceType,
    SparseTensorType,
    TensorType,
    ValueType,
)
from sardonyx.ops.contrib.retired import Retired
from sardonyx.ops.operator import Operator
from sardonyx.ops.registry import Registry
from sardonyx.shapes.survey import Survey
from sardonyx.transforms.inference import Types


class OnnxStyleInference(Survey):
    """Believes declarations, keeps no expression in a shape, and goes on after a node that fails."""

    def __init__(
        self,
        registry: Registry,
        *,
        checks_types: bool = False,
        follows_values: bool = False,
        protos: Mapping[Graph, onnx.GraphProto] | None = None,
        literals: Iterable[str] = (),
    ) -> None:
        """`literals` name outer values to treat like initializers."""
        super().__init__(registry, trusts_bodies=True)
        self._checks_types = checks_types
        self._follows_values = follows_values
        self._protos = protos or {}
        self._failures: dict[str, None] = {}
        #: After an unknown operator, onnx no longer reports failures.
        self._met_unknown = False
        #: The fresh symbols in earlier outputs. Later nodes may propagate these.
        self._issued: set[Dim] = set()
        self._literals = set(literals)

    def raise_failures(self) -> None:
        if self._failures:
            raise InferenceError("\n".join(self._failures))

    def given(self, graph: Graph, inputs: Sequence[ValueType]) -> dict[str, ValueType]:
        """An initializer counts as a constant even if it is also an input."""
        types = super().given(graph, ())
        constants = (node for node in graph.nodes if node.op_type == "Constant")
        self._literals.update(types, *(node.outputs for node in constants))
        for sparse in self._protos[graph].sparse_initializer if graph in self._protos else ():
            dense = types[sparse.values.name]
            assert isinstance(dense, TensorType)
            types[sparse.values.name] = SparseTensorType(dense.dtype, dense.shape)
        for name, stored in types.items():
            declared = graph.types.get(name, UNKNOWN)
            both = merged(declared, stored)
            if isinstance(declared, TensorType) and isinstance(both, TensorType) and name in graph.inputs:
                types[name] = replace(both, shape=declared.shape)
        for name, each in zip(graph.inputs, inputs, strict=False):
            types.setdefault(name, merged(graph.types.get(name, UNKNOWN), each))
        return types

    def step(self, graph: Graph, node: Node, scope: Types) -> dict[str, ValueType]:
        declared = {name: graph.types.get(name, UNKNOWN) for name in node.outputs if name}
        definition = self.registry.find(node)
        if definition is None or issubclass(definition, Retired):  # onnx has no schema for a retired operator.
            self._met_unknown = True
            return declared
        keeps_values = self._follows_values or node.op_type == "Constant"
        try:
            found = super().step(graph, node, scope)
        except InferenceError:
            raise
        except Error as error:
            return self._fail(str(error), declared)
        try:
            return {
                name: merged(declared[name], self._conventional(each, node, keeps_values))
                for name, each in found.items()
            }
        except Error as error:
            return self._fail(f"{node}: {error}", declared)

    def operator(self, operator: Operator, scope: Types) -> dict[str, ValueType]:
        node = operator.node
        if operator.schema is None:
            return super().operator(operator, scope)
        inputs = [scope.get(name, UNKNOWN) if name else None for name in node.inputs]
        is_control = node.op_type in ("If", "Loop")
        found = self._control_flow(node, scope) if is_control else super().operator(operator, scope)
        check_strictly(operator, inputs, self._literals, follows_values=self._follows_values)
        if any(map(_is_untyped, inputs)) and any(map(_is_untyped, found.values())):
            raise ShapeError(f"{node}: an input has no element type")
        if self._checks_types:
            with _refusing(node):
                operator.schema.check_results([found.get(name) for name in node.outputs])
        for name, source in zip(node.outputs, shape_sources(operator, inputs), strict=False):
            match found.get(name), source:
                case TensorType() as output, TensorType(shape=tuple(shape)) if output.shape != shape:
                    found[name] = output.with_shape(shape)
        return found

    def _control_flow(self, node: Node, scope: Types) -> dict[str, ValueType]:
        """As in onnx, a constant condition is ignored, and a loop-carried value has no shape."""
        controls = {name: each.plain() for name in node.inputs[:2] if isinstance(each := scope.get(name), TensorType)}
        carried = {name: _shapeless(scope.get(name, UNKNOWN)) for name in node.inputs[2:]}
        # Under names of their own, since the body may also read these values from outside.
        inputs = tuple(name and f"{name} of {node}" for name in node.inputs)
        blurred = {f"{name} of {node}": each for name, each in (controls | carried).items()}
        try:
            found = super().operator(self.registry.bind(replace(node, inputs=inputs)), ChainMap(blurred, scope))  # type: ignore[arg-type]
        except Error as error:
            error.args = (str(error).replace(f" of {node}", ""),)
            raise
        return found | {name: _shapeless(found[name]) for name in node.outputs[: len(node.inputs[2:])] if name}

    def check_types(self, operator: Operator, inputs: Sequence[ValueType | None]) -> None:
        """With `check_type` a wrong element type is an error at once. Without it, only a wrong kind of value is."""
        if self._checks_types:
            with _refusing(operator.node):
                super().check_types(operator, inputs)
        elif operator.op_type in ALWAYS_TYPE_CHECKED or not all(isinstance(each, TensorType | None) for each in inputs):
            super().check_types(operator, inputs)

    def _fail(self, message: str, declared: dict[str, ValueType]) -> dict[str, ValueType]:
        if not self._met_unknown:
            self._failures[message] = None
        return declared

    def _conventional(self, found: ValueType, node: Node, keeps_values: bool) -> ValueType:
        match found:
            case SequenceType(inner) | OptionalType(inner):
                return type(found)(self._conventional(inner, node, False))
            case MapType():
                return found
        shape = None if found.shape is None else tuple(self._conventional_dim(dim, node) for dim in found.shape)
        return replace(found, shape=shape, value=found.value if keeps_values else None)

    def _conventional_dim(self, dim: Dim, node: Node) -> Dim:
        if isinstance(dim, int) or dim in self._issued or bare_name(dim):
            return dim
        self._issued.add(fresh := dims.unknown(str(node)))
        return fresh


def _shapeless(found: ValueType) -> ValueType:
    match found:
        case SequenceType(inner) | OptionalType(inner):
            return type(found)(_shapeless(inner))
        case TensorType():
            return found.with_shape(None)
    return found


def _is_untyped(found: ValueType | None) -> bool:
    return isinstance(found, TensorType) and found.dtype is None


@contextmanager
def _refusing(node: Node) -> Iterator[None]:
    """Turn an error into one that ends inference, in strict mode or not."""
    try:
        yield
    except Error as error:
        raise InferenceError(f"{node}: {error}") from error
