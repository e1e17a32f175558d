"""Reading a model for its structure alone, and finding the types that it declares."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx

from sardonyx.errors import ModelError
from sardonyx.formats.from_proto import ProtoReader, read_opsets
from sardonyx.formats.tensors import TensorReader
from sardonyx.ir import dtypes
from sardonyx.ir.dtypes import Array
from sardonyx.ir.graph import Graph, Model, Node
from sardonyx.ir.types import SMALL, Placeholder


class WeightlessReader(TensorReader):
    """Reads only small tensors. Large ones, and external ones that are missing, become `Placeholder`s."""

    def dense(self, tensor: onnx.TensorProto, raw_data: Array | None = None) -> Array:
        if math.prod(tensor.dims) > SMALL:
            return _placeholder(tensor, tensor.dims)
        try:
            return super().dense(tensor, raw_data)
        except ModelError:
            if tensor.data_location != onnx.TensorProto.EXTERNAL:
                raise
            return _placeholder(tensor, tensor.dims)

    def sparse(self, tensor: onnx.SparseTensorProto) -> Array:
        parts = (tensor.values, tensor.indices)
        if math.prod(tensor.dims) > SMALL or any(isinstance(self.dense(part), Placeholder) for part in parts):
            return _placeholder(tensor.values, tensor.dims)
        return super().sparse(tensor)


def _placeholder(tensor: onnx.TensorProto, shape: Sequence[int]) -> Array:
    dtype = dtypes.from_code(tensor.data_type)
    try:
        return np.broadcast_to(np.zeros((), dtype), tuple(shape)).view(Placeholder)
    except ValueError as error:
        raise ModelError(f"tensor {tensor.name!r} cannot have the shape {list(shape)}: {error}") from error


class OutlineReader(ProtoReader):
    """Reads graphs without their weights, and remembers the proto of each."""

    def __init__(self, opsets: Mapping[str, int], tensors: TensorReader | None = None) -> None:
        super().__init__(opsets, tensors or WeightlessReader())
        self.protos: dict[Graph, onnx.GraphProto] = {}

    @classmethod
    def of(cls, proto: onnx.ModelProto, origin: Path | None) -> OutlineReader:
        return cls(read_opsets(proto.opset_import), WeightlessReader(origin))

    def model(self, proto: onnx.ModelProto) -> Model:
        return Model(self.graph(proto.graph), self.opsets, [self.function(each) for each in proto.functions])

    def graph(self, proto: onnx.GraphProto, weights: Mapping[int, Array] | None = None) -> Graph:
        graph = super().graph(proto, weights)
        self.protos[graph] = proto
        return graph

    def node(self, proto: onnx.NodeProto) -> Node:
        if proto.domain == "ai.onnx.ml":  # The tensors of a tree ensemble are its structure, which gets checked.
            return ProtoReader(self.opsets, TensorReader(self.tensors.origin)).node(proto)
        return super().node(proto)


def declarations(graph: onnx.GraphProto) -> Iterator[onnx.ValueInfoProto]:
    """What `graph` and the graphs inside it declare."""
    yield from (*graph.input, *graph.output, *graph.value_info)
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.type == onnx.AttributeProto.GRAPH:
                yield from declarations(attribute.g)


def tensor_part(declared: onnx.TypeProto) -> onnx.TypeProto.Tensor | onnx.TypeProto.SparseTensor:
    """The tensor type inside any sequences, optionals and maps."""
    match declared.WhichOneof("value"):
        case "sequence_type" | "optional_type" as kind:
            return tensor_part(getattr(declared, kind).elem_type)
        case "map_type":
            return tensor_part(declared.map_type.value_type)
        case "sparse_tensor_type":
            return declared.sparse_tensor_type
    return declared.tensor_type


def size_names(types: Iterable[onnx.TypeProto]) -> set[str]:
    names = {dim.dim_param for each in types for dim in tensor_part(each).shape.dim}
    return {name for name in names if name and isinstance(name, str)}  # Damaged text is for the reader to report.
