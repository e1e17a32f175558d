"""A model with its inputs, and smaller ones cut out of it."""

from __future__ import annotations

from collections.abc import Collection, Container, Iterable, Mapping, Sequence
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
from sardonyx.formats.to_proto import write_node, write_type
from sardonyx.formats.writing import write_values
from sardonyx.ir.dtypes import Array
from sardonyx.ir.graph import Graph, Model, Node
from sardonyx.ir.order import needed_nodes
from sardonyx.ir.types import UNKNOWN, TensorType, ValueType, type_of
from sardonyx.ops.operator import Operator
from sardonyx.ops.registry import Registry
from sardonyx.transforms.inference import Inference

_SHOWN_ELEMENTS = 16


def element_reads(node: Node) -> tuple[str, ...]:
    """The values whose elements `node` reads, and not just their shapes."""
    return () if node.op_type in ("Shape", "Size") else node.reads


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

    @cached_property
    def producers(self) -> dict[str, Node]:
        return {name: node for node in self.nodes for name in node.outputs if name}

    @cached_property
    def readers(self) -> dict[str, list[Node]]:
        """For each input and computed value, the nodes that read its elements."""
        readers: dict[str, list[Node]] = {name: [] for name in (*self.feeds, *self.computed)}
        for node in self.nodes:
            for name in readers.keys() & element_reads(node):
                readers[name].append(node)
        return readers

    @cached_property
    def activations(self) -> set[str]:
        """The values that depend on the elements of the feeds, or on an embedding, as that of positions does."""
        return self._dependents((*self.feeds, *(node.outputs[0] for node in self.nodes if self._is_embedding(node))))

    def proto_of(self, node: Node) -> onnx.NodeProto:
        return self._protos[node] if node in self._protos else write_node(node)

    def exposed(self) -> Case:
        """This case with every computed value as an output."""
        return self.cut(self.nodes, self.computed, {})

    def cut(self, nodes: Sequence[Node], outputs: Iterable[str], values: Mapping[str, Any]) -> Case:
        """A model of just `nodes`, which may include new ones. What else they read is taken from `values`.

        An engine should treat the part as it does within the whole, so constants stay constant, and symbolic
        dimensions symbolic. A value with a new name becomes an input.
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
            if isinstance(value, np.ndarray) and name in self.graph.defined and name not in self._varying:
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

    def upstream(self, names: Iterable[str], boundary: Container[str]) -> tuple[list[Node], set[str]]:
        """The nodes that compute the elements of `names` from the nearest values in `boundary`, and those values."""
        nodes, reached = set[Node](), set[str]()
        pending = list(names)
        while pending:
            node = self.producers.get(pending.pop())
            if node and node not in nodes:
                nodes.add(node)
                reached.update(name for name in element_reads(node) if name in boundary)
                pending.extend(name for name in element_reads(node) if name not in boundary)
        return sorted(nodes, key=self._positions.__getitem__), reached

    @cached_property
    def _positions(self) -> dict[Node, int]:
        return {node: position for position, node in enumerate(self.nodes)}

    @cached_property
    def _protos(self) -> dict[Node, onnx.NodeProto]:
        by_outputs = {tuple(proto.output): proto for proto in self.model.graph.node}
        return {node: by_outputs[node.outputs] for node in self.nodes}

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
        return self._dependents(self.feeds)

    def _dependents(self, names: Iterable[str]) -> set[str]:
        dependents = set(names)
        for node in self.nodes:
            if dependents.intersection(element_reads(node)):
                dependents.update(filter(None, node.outputs))
        return dependents

    def _is_embedding(self, node: Node) -> bool:
        if node.op_type not in ("Gather", "GatherBlockQuantized"):
            return False
        source = self.producers.get(node.inputs[0])
        table = source.inputs[0] if source and source.op_type == "DequantizeLinear" else node.inputs[0]
        return table in self.graph.initializers and self.graph.initializers[table].ndim == 2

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
