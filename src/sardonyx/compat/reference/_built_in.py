"""Sardonyx's own operators, wrapped as `OpRun` classes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, ClassVar

import numpy as np
import onnx

from sardonyx.backends.reference.interpreter import ReferenceDevice
from sardonyx.compat.reference import _conventions
from sardonyx.compat.reference._attributes import core_attribute
from sardonyx.compat.reference._errors import OperatorError, RuntimeTypeError, error
from sardonyx.compat.reference._subgraphs import DelegatingRunner
from sardonyx.compat.reference.op_run import OpRun, run_nested
from sardonyx.errors import Error, UnsupportedError
from sardonyx.ir import dtypes
from sardonyx.ir.graph import Graph, Node
from sardonyx.ir.opsets import NEWEST
from sardonyx.ops.contrib.retired import Retired
from sardonyx.ops.operator import Operator
from sardonyx.ops.registry import Registry, built_in
from sardonyx.ops.schema import Schema, find_schema

REGISTRY = Registry()
_PLAIN_RUNNER = ReferenceDevice(REGISTRY, check_types=False).runner
#: What the trace calls a run of a subgraph, by its operator and attribute.
_TRACED = {("If", "then_branch"): "then", ("If", "else_branch"): "else", ("Loop", "body"): "loop"}


def is_built_in(domain: str, op_type: str) -> bool:
    """The operators that the standard withdrew do not count, since onnx.reference refuses them."""
    definition = built_in(domain, op_type)
    return definition is not None and not issubclass(definition, Retired)


def version_for(domain: str, op_type: str, declared: int, node: onnx.NodeProto | None = None) -> int:
    """`declared`, or the first later opset that has the operator and the node's attributes and inputs.

    onnx.reference does not look at opsets this closely, so it runs models that declare too old a one.
    """
    newest = NEWEST.get(domain, declared)
    for version in range(min(declared, newest), newest + 1):
        if (schema := find_schema(domain, op_type, version)) and (node is None or _admits(schema, node)):
            return version
    return min(declared, newest) if node is None else version_for(domain, op_type, declared)


def _admits(schema: Schema, node: onnx.NodeProto) -> bool:
    has_attributes = all(each.name in schema.defaults for each in node.attribute)
    return has_attributes and schema.source.min_input <= len(node.input) <= schema.source.max_input


@cache
def built_in_class(domain: str, op_type: str, version: int) -> type[BuiltIn]:
    schema = find_schema(domain, op_type, version)
    if schema and schema.since != version:
        return built_in_class(domain, op_type, schema.since)
    fields = {"op_domain": domain, "op_schema": schema and schema.source, "_identity": (op_type, version)}
    return type(_conventions.class_name(domain, op_type, version), (BuiltIn,), {"__module__": __name__, **fields})


def core_value(value: Any) -> Any:
    """A value as operators take it: arrays for scalars, and objects for strings."""
    if isinstance(value, list):
        return [core_value(item) for item in value]
    if value is None or isinstance(value, dict):
        return value
    array = np.asarray(value)
    return array.astype(str).astype(dtypes.STRING) if array.dtype.kind in "US" else array


class BuiltIn(OpRun):
    _identity: ClassVar[tuple[str, int]]

    def __init__(self, onnx_node: onnx.NodeProto, run_params: dict[str, Any], schema: Any = None) -> None:
        super().__init__(onnx_node, run_params, schema)
        self._kinds = {each.name: each.type for each in onnx_node.attribute}
        self._defaults = {name: getattr(self, name) for name in self.attributes_names_ - self._kinds.keys()}
        self._latest: _BoundOperator | None = None

    @classmethod
    def infer_name(cls) -> tuple[str, int]:
        return cls._identity

    def need_context(self) -> bool:
        return self.has_subgraph

    def core_node(self, inputs: Sequence[str], keywords: Mapping[str, Any]) -> Node:
        """The node with these input names, and with the attributes among `keywords` that are not defaults."""
        op_type, version = self._identity
        formal = self._formal_attributes()
        attributes = {}
        for name, value in keywords.items():
            if value is not None and value is not self._defaults.get(name):
                kind = int(formal[name].type) if name in formal else self._kinds.get(name)
                attributes[name] = core_attribute(name, value, kind, self.run_params["opsets"])
        outputs = tuple(self.output)
        return Node(op_type, tuple(inputs), outputs, attributes, self.op_domain, version, self.onnx_node.name)

    def _run(
        self,
        *inputs: Any,
        context: dict[str, Any] | None = None,
        attributes: Mapping[str, Any] | None = None,
        bindings: Any = None,
        **keywords: Any,
    ) -> tuple[Any, ...]:
        inputs = tuple(map(core_value, inputs))
        if self._identity[0] in _conventions.BINARY:
            types = dict.fromkeys(getattr(each, "dtype", None) for each in inputs)
            if len(types) > 1:
                raise error(
                    RuntimeTypeError, f"{self._describe()}: input type mismatch: {' != '.join(map(str, types))}"
                )
        self._check_like_onnx(inputs)
        runner = _PLAIN_RUNNER
        try:
            binding = self._bind(inputs, keywords)
            node = binding.operator.node
            values = dict(zip(node.inputs, inputs, strict=True))
            if node.subgraphs:
                outer = context or {}
                values |= {name: core_value(outer[name]) for name in node.captures if name in outer}
                bodies = {
                    graph: self._subgraph_runner(name, binding.keywords[name], graph, outer, attributes, bindings)
                    for name, graph in node.attributes.items()
                    if isinstance(graph, Graph)
                }
                runner = DelegatingRunner(REGISTRY, bodies, self.run_params, attributes or {})
            results = runner.run(binding.operator, values)
        except Error as cause:
            if isinstance(runner, DelegatingRunner) and runner.failure is not None:
                raise runner.failure from runner.failure.__cause__
            if isinstance(cause, UnsupportedError):
                raise
            raise OperatorError(str(cause)) from cause
        return tuple(results.get(name) for name in node.outputs)

    def _check_like_onnx(self, inputs: Sequence[Any]) -> None:
        """Refuse inputs that onnx.reference refuses, although our operator has a result for them."""
        match self._identity[0], inputs:
            case "TopK", [_, np.ndarray() as count] if (count < 1).any():
                raise OperatorError(f"{self._describe()}: k must be a single positive value, but is {count.tolist()}")
            case "MaxUnpool", [_, *integers]:
                for name, each in zip(("indices", "output_shape"), integers, strict=False):
                    if each is not None and each.dtype != dtypes.INT64:
                        raise OperatorError(f"{self._describe()}: {name} must have dtype int64, but has {each.dtype}")

    def _bind(self, inputs: Sequence[Any], keywords: Mapping[str, Any]) -> _BoundOperator:
        """The operator for one call. Links, subclasses and assignments to fields can all change its attributes."""
        names = self._input_names(inputs)
        if len(keywords) < len(self.attributes_names_):
            keywords = {name: getattr(self, name) for name in self.attributes_names_} | dict(keywords)
        latest = self._latest
        if latest is None or not latest.serves(names, keywords):
            latest = self._latest = _BoundOperator(names, keywords, REGISTRY.bind(self.core_node(names, keywords)))
        return latest

    def _input_names(self, inputs: Sequence[Any]) -> tuple[str, ...]:
        """A name for each value; none for an optional input that is None, as one that a function's caller left out."""
        names = self._given_names
        if len(names) == len(inputs) and all(
            name and each is not None for name, each in zip(names, inputs, strict=True)
        ):
            return names
        schema = find_schema(self.op_domain, *self._identity)
        required = {index for index, formal in enumerate(schema.inputs if schema else ()) if formal.is_required}
        named = dict(enumerate(names))
        return tuple(
            "" if each is None and index not in required else named.get(index) or f"#{index}"
            for index, each in enumerate(inputs)
        )

    @cached_property
    def _given_names(self) -> tuple[str, ...]:
        """The node's input names, made distinct: a direct call may pass different values for one name."""
        names = tuple(self.input)
        return tuple(f"{name}#{index}" if name and name in names[:index] else name for index, name in enumerate(names))

    def _subgraph_runner(
        self, name: str, evaluator: Any, graph: Graph, outer: dict[str, Any], attributes: Any, bindings: Any
    ) -> Callable[[Sequence[Any]], list[Any]]:
        label = _TRACED.get((self.op_type, name))
        shown = graph.captures if self.op_type == "SequenceMap" else outer
        visible = {key: outer[key] for key in shown if key in outer and key not in graph.initializers}

        def run(inputs: Sequence[Any]) -> list[Any]:
            own = dict(zip(graph.inputs, inputs, strict=False))
            if label:
                self._log(f"  -- {label}> {{%r}}", outer)
            # Either way the graph's inputs hide outer values; the order is that of onnx.reference's trace.
            feeds = own | visible | own if label == "loop" else visible | own
            results = run_nested(evaluator, feeds, attributes, bindings)
            if label:
                self._log(f"  -- {label}<")
            return [core_value(each) for each in results]

        return run

    def _count_inputs(self, count: int) -> str:
        return "1 input" if self._identity[0] in _conventions.UNARY else super()._count_inputs(count)

    def _check_and_fix_outputs(self, res: Any) -> tuple[Any, ...]:
        """An empty optional is None. Only a subclass's `_run` needs checking."""
        return tuple(res) if type(self)._run is BuiltIn._run else super()._check_and_fix_outputs(res)


@dataclass(frozen=True)
class _BoundOperator:
    names: tuple[str, ...]
    keywords: Mapping[str, Any]
    operator: Operator

    def serves(self, names: tuple[str, ...], keywords: Mapping[str, Any]) -> bool:
        same_keys = names == self.names and keywords.keys() == self.keywords.keys()
        return same_keys and all(value is self.keywords[name] for name, value in keywords.items())
