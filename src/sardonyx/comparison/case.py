"""A model with its inputs, and smaller ones cut out of it."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from sardonyx.errors import Error
from sardonyx.formats.container import LARGEST_PROTO, ModelContainer
from sardonyx.formats.load import load
from sardonyx.formats.model_files import write_model
from sardonyx.formats.to_proto import write_type
from sardonyx.formats.writing import write_values
from sardonyx.ir.dtypes import Array
from sardonyx.ir.graph import Graph, Model, Node
from sardonyx.ir.order import needed_nodes
from sardonyx.ir.types import UNKNOWN, TensorType, ValueType, type_of
from sardonyx.ops.operator import Operator
from sardonyx.ops.registry import Registry
from sardonyx.transforms.inference import Inference

_SHOWN_ELEMENTS = 16


@dataclass(frozen=True, eq=False)
class Case:
    """The model is never modified. It holds all its data, unless that exceeds 2 GB: then `arrays` do."""

    model: onnx.ModelProto
    feeds: Mapping[str, Any]
    new_ops: Sequence[type[Operator]] = ()
    arrays: dict[str, Array] = field(default_factory=dict)

    @classmethod
    def of(cls, model: ModelContainer, feeds: Mapping[str, Any], new_ops: Sequence[type[Operator]]) -> Case:
        if model.size() > LARGEST_PROTO:
            return cls(model.proto, feeds, new_ops, model.arrays)
        return cls(model.inline(), feeds, new_ops)

    @property
    def source(self) -> onnx.ModelProto | ModelContainer:
        """The model with all its data."""
        return ModelContainer(self.model, self.arrays) if self.arrays else self.model

    @cached_property
    def loaded(self) -> Model:
        return load(self.source)

    @property
    def graph(self) -> Graph:
        return self.loaded.graph

    @cached_property
    def registry(self) -> Registry:
        return Registry(self.loaded.functions, self.new_ops)

    @cached_property
    def nodes(self) -> list[Node]:
        """The nodes that the outputs need."""
        return needed_nodes(self.graph.nodes, self.graph.outputs)

    @cached_property
    def computed(self) -> list[str]:
        return [name for node in self.nodes for name in node.outputs if name]

    def proto_of(self, node: Node) -> onnx.NodeProto:
        return self._protos[node.outputs]

    def exposed(self) -> Case:
        """This case with every computed value as an output."""
        return self.cut(self.nodes, self.computed, {})

    def cut(self, nodes: Sequence[Node], outputs: Iterable[str], values: Mapping[str, Any]) -> Case:
        """A model of just `nodes`. What they read from other nodes is taken from `values`.

        An engine should treat the part as it does within the whole, so constants stay constant, and symbolic
        dimensions symbolic.
        """
        outputs = list(outputs)
        inside = {name for node in nodes for name in node.outputs}
        model = onnx.ModelProto(
            ir_version=max(self.model.ir_version, 4),  # From 4 on, an initializer need not be an input.
            opset_import=self.model.opset_import,
            functions=self.model.functions,
        )
        part, graph = ModelContainer(model, dict(self.arrays)), model.graph
        graph.name = self.model.graph.name or "graph"
        graph.node.extend(map(self.proto_of, nodes))
        known, feeds = {**self.graph.initializers, **self.feeds, **values}, {}
        for name in dict.fromkeys((*(name for node in nodes for name in node.reads), *outputs)):
            value = known.get(name)
            if name in inside:
                continue
            if isinstance(value, np.ndarray) and name not in self._varying:
                part.put(graph.initializer.add(name=name), value)
            else:
                graph.input.append(self._declare(name, value))
                feeds[name] = value
        graph.output.extend(self._declare(name, known.get(name)) for name in outputs)
        return Case.of(part, feeds, self.new_ops)

    def region(self, outputs: Sequence[str], values: Mapping[str, Any], given: Collection[str]) -> Case:
        """The part that computes `outputs` from the nearest values that are `given`."""
        return self.cut(needed_nodes(self.nodes, outputs, set(given) - set(outputs)), outputs, values)

    def text(self) -> str:
        """The model in ONNX's text form, with large initializers written as inputs."""
        model = onnx.ModelProto()
        model.CopyFrom(self.model)
        del model.graph.initializer[:]
        for name, array in self.graph.initializers.items():
            if array.size <= _SHOWN_ELEMENTS:
                model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
            elif name not in self.graph.inputs:
                model.graph.input.append(onnx.helper.make_value_info(name, write_type(type_of(array))))
        return onnx.printer.to_text(model)

    def save(self, folder: Path) -> None:
        """Write the layout of ONNX's own test data, which most runtimes can replay."""
        inputs = {name: self.feeds[name] for name in self.graph.inputs if name in self.feeds}
        write_values(folder / "test_data_set_0", inputs, "input")
        write_model(folder / "model.onnx", ModelContainer(self.model, self.arrays))

    @cached_property
    def _protos(self) -> dict[tuple[str, ...], onnx.NodeProto]:
        return {tuple(node.output): node for node in self.model.graph.node}

    @cached_property
    def _types(self) -> dict[str, ValueType]:
        types = {name: type_of(array) for name, array in self.graph.initializers.items()}
        types.update((name, self.graph.types[name]) for name in self.graph.inputs if name in self.feeds)
        inference = Inference(self.registry)
        for node in self.nodes:
            with suppress(Error):  # The engines may know operators, and accept forms, that Sardonyx does not.
                types.update(inference.node(node, types))
        return types

    @cached_property
    def _varying(self) -> set[str]:
        """The values that depend on the elements of the feeds, and not just on their shapes."""
        varying = set(self.feeds)
        for node in self.nodes:
            if node.op_type not in ("Shape", "Size") and varying.intersection(node.reads):
                varying.update(node.outputs)
        return varying

    def _declare(self, name: str, value: Any) -> onnx.ValueInfoProto:
        declared = self._types.get(name, UNKNOWN)
        if isinstance(value, np.ndarray):
            shape = declared.shape if isinstance(declared, TensorType) else None
            fits = shape is not None and len(shape) == value.ndim
            pairs = zip(shape if fits and shape else value.shape, value.shape, strict=True)
            declared = TensorType(value.dtype, tuple(size if isinstance(dim, int) else dim for dim, size in pairs))
        elif declared == UNKNOWN and value is not None:
            declared = type_of(value)
        if declared == UNKNOWN or (isinstance(declared, TensorType) and declared.dtype is None):
            return onnx.ValueInfoProto(name=name)
        spelled = write_type(declared, lambda dim: str(dim) if str(dim).isidentifier() else None)
        return onnx.helper.make_value_info(name, spelled)
