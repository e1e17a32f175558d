"""The operator under test, as a model that any engine can run."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from sardonyx.comparison.case import Case
from sardonyx.comparison.difference import Difference, describe
from sardonyx.comparison.engines import Engine, EngineLike, open_engine
from sardonyx.errors import Error, InputError
from sardonyx.formats.feeds import conform
from sardonyx.formats.load import load
from sardonyx.formats.reading import required_inputs
from sardonyx.formats.to_proto import write_type
from sardonyx.ir import dims
from sardonyx.ir.opsets import NEWEST
from sardonyx.ir.types import UNKNOWN, TensorType, ValueType, type_of
from sardonyx.ops.operator import Operator
from sardonyx.ops.schema import find_schema
from sardonyx.testing.shapes import describes
from sardonyx.transforms.inference import Inference

#: A node gets the oldest opset, from this one on, in which it has its newest meaning: other engines lag behind.
_USUAL_OPSET = 21


class Subject:
    def __init__(
        self,
        op: onnx.NodeProto | onnx.ModelProto,
        inputs: Sequence[Any] | Mapping[str, Any],
        opset: int | None = None,
        new_ops: Iterable[type[Operator]] = (),
    ) -> None:
        """`inputs` are by name, or in the order of the node's inputs; an absent one may be None or left out."""
        self._is_node = isinstance(op, onnx.NodeProto)
        if isinstance(op, onnx.NodeProto):
            self.label = op.op_type
            self.input_names = list(op.input)
            if not isinstance(inputs, Mapping) and len(inputs) != len(op.input):
                self.input_names = list(filter(None, op.input))
            feeds = self._feeds(inputs, {})
            model = _model_of(op, feeds, opset)
        elif isinstance(op, onnx.ModelProto):
            self.label, model = op.graph.name, op
            declared = required_inputs(load(op).graph)
            self.input_names = list(declared)
            feeds = self._feeds(inputs, declared)
        else:
            raise InputError(f"the operator must be a NodeProto or a ModelProto, not {type(op).__name__}")
        self.case = Case(model, feeds, tuple(new_ops))
        self.output_names = list(self.case.graph.outputs)
        #: Backends run ONNX's checker, which wants the types of the outputs, so a bare node gets the inferred ones.
        self.model = self.case.cut(self.case.nodes, self.output_names, {}).model if self._is_node else model

    def engine(self, device: EngineLike) -> Engine:
        return open_engine(device, new_ops=self.case.new_ops)

    def run(self, engine: Engine) -> dict[str, Any]:
        return dict(zip(self.output_names, engine.run(self.model, self.case.feeds), strict=True))

    def choose(self, chosen: Iterable[int | str] | None, names: Sequence[str], what: str) -> list[str]:
        """The names that `chosen` gives by position or by name. A check of nothing is refused."""
        found = []
        for each in filter(None, names) if chosen is None else chosen:
            name = each if isinstance(each, str) else names[each] if -len(names) <= each < len(names) else ""
            if not name or name not in names:
                raise InputError(f"{self.label} has no {what} {each!r}; its {what}s are {list(names)}")
            found.append(name)
        if not found:
            raise InputError(f"no {what} of {self.label} is left to check")
        return found

    def assert_agreement(self, where: str, differences: Mapping[str, Difference]) -> None:
        __tracebackhide__ = True
        if failures := [
            f"{self.label} on {where}, {what}: {each}" for what, each in differences.items() if each.differs
        ]:
            raise AssertionError("\n".join(failures))

    def assert_inference(self, engine: Engine, results: Mapping[str, Any]) -> None:
        """The inferred types must hold for `results`, with static, constant and symbolic inputs alike."""
        __tracebackhide__ = True
        for knowledge, inputs in self._input_types():
            sizes: dict[str, int] = {}
            for name, declared in inputs.items():
                describes(declared, self.case.feeds[name], sizes)
            try:
                types = self._infer(inputs)
            except Error as error:
                raise AssertionError(f"{self.label} runs on {engine.name}, but its shape rule says: {error}") from error
            for name, value in results.items():
                if not describes(types[name], value, sizes):
                    raise AssertionError(
                        f"{self.label} on {engine.name}, output {name!r}: it is {describe(value)}, "
                        f"but from {knowledge} the shape rule infers {types[name]}"
                    )

    def _infer(self, inputs: Mapping[str, ValueType]) -> Mapping[str, ValueType]:
        graph = self.case.graph
        ordered = [inputs.get(name) or type_of(graph.initializers.get(name)) for name in graph.inputs]
        return Inference(self.case.registry).graph(graph, ordered)

    def _input_types(self) -> Iterator[tuple[str, dict[str, ValueType]]]:
        feeds = self.case.feeds
        yield "the declared inputs", {name: self.case.graph.types[name] for name in feeds}
        if self._is_node:
            yield "constant inputs", {name: type_of(value) for name, value in feeds.items()}
            yield "symbolic dimensions", {name: _symbolic(name, value) for name, value in feeds.items()}

    def _feeds(self, inputs: Sequence[Any] | Mapping[str, Any], declared: Mapping[str, ValueType]) -> dict[str, Any]:
        if not isinstance(inputs, Mapping):
            if len(inputs) != len(self.input_names):
                raise InputError(f"{self.label} has the inputs {self.input_names}, but {len(inputs)} are given")
            inputs = {name: value for name, value in zip(self.input_names, inputs, strict=True) if name}
        if inputs.keys() != set(self.input_names) - {""}:
            raise InputError(f"{self.label} has the inputs {self.input_names}, but {list(inputs)} are given")
        return {name: conform(name, value, declared.get(name, UNKNOWN)) for name, value in inputs.items()}


def default_opset(domain: str, op_type: str) -> int:
    schema = find_schema(domain, op_type, NEWEST.get(domain, 1))
    if schema and schema.source.deprecated:
        return schema.since - 1
    return max(schema.since if schema else 1, 1 if domain else _USUAL_OPSET)


def _model_of(node: onnx.NodeProto, feeds: Mapping[str, Any], opset: int | None) -> onnx.ModelProto:
    opsets: dict[str, int] = {}
    for each in (each for graph in load(node).graph.walk() for each in graph.nodes):
        opsets[each.domain] = max(opsets.get(each.domain, 0), default_opset(each.domain, each.op_type))
    opsets = {"": _USUAL_OPSET, **opsets, **({} if opset is None else {node.domain: opset})}
    imports = [onnx.helper.make_opsetid(domain, version) for domain, version in opsets.items()]
    inputs = [
        onnx.helper.make_value_info(name, write_type(type_of(each), lambda _: None)) for name, each in feeds.items()
    ]
    outputs = [onnx.ValueInfoProto(name=name) for name in node.output if name]
    return onnx.helper.make_model(
        onnx.helper.make_graph([node], node.op_type, inputs, outputs),
        opset_imports=imports,
        ir_version=max(onnx.helper.find_min_ir_version_for(imports, ignore_unknown=True), 4),
    )


def _symbolic(name: str, value: Any) -> ValueType:
    if not isinstance(value, np.ndarray):
        return type_of(value)
    return TensorType(value.dtype, tuple(dims.symbol(f"{name}_{axis}") for axis in range(value.ndim)))
