"""ONNX protos to graphs in memory."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto

from sardonyx.errors import ModelError
from sardonyx.formats.tensors import TensorReader
from sardonyx.ir import dims, dtypes
from sardonyx.ir.dtypes import Array, DType
from sardonyx.ir.graph import Function, Graph, Link, Node
from sardonyx.ir.lists import LongList, numbered
from sardonyx.ir.order import sort_nodes
from sardonyx.ir.types import (
    SMALL,
    UNKNOWN,
    MapType,
    OptionalType,
    SequenceType,
    SparseTensorType,
    TensorType,
    ValueType,
)

_PLACEHOLDER_WORDS = "none|null|nil|nan|n/a|any|unk|unknown|undefined|unspecified|dyn|dynamic|variable|free"
#: Punctuation alone, a negative number, a numbered question mark, or one of those words, perhaps in brackets.
_PLACEHOLDER = re.compile(rf"[\W_]*|\s*-\d+\s*|\?\d+|[\W_]*({_PLACEHOLDER_WORDS})[\W_]*", re.IGNORECASE)


def read_opsets(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {_domain(entry.domain): entry.version for entry in imports}


def read_type(proto: onnx.TypeProto, origin: str) -> ValueType:
    """The type that `proto` declares. `origin` labels the dimensions that it leaves open."""
    match proto.WhichOneof("value"):
        case "tensor_type" | "sparse_tensor_type" as kind:
            tensor = getattr(proto, kind)
            dtype = dtypes.from_code(tensor.elem_type) if tensor.elem_type else None
            shape = tuple(_dim(dim, origin) for dim in tensor.shape.dim) if tensor.HasField("shape") else None
            return (TensorType if kind == "tensor_type" else SparseTensorType)(dtype, shape)
        case "sequence_type":
            return SequenceType(read_type(proto.sequence_type.elem_type, origin))
        case "optional_type":
            return OptionalType(read_type(proto.optional_type.elem_type, origin))
        case "map_type":
            key = dtypes.from_code(proto.map_type.key_type)
            return MapType(key, read_type(proto.map_type.value_type, origin))
    return UNKNOWN


class ProtoReader:
    """Reads the graphs, functions and nodes that share one set of opsets."""

    def __init__(self, opsets: Mapping[str, int], tensors: TensorReader | None = None) -> None:
        self.opsets = opsets
        self.tensors = tensors or TensorReader()

    def graph(self, proto: onnx.GraphProto, weights: Mapping[int, Array] | None = None) -> Graph:
        """`weights` are the bytes of initializers that were read apart from `proto`, by position."""
        initializers = {
            tensor.name: self.tensors.dense(tensor, (weights or {}).get(position))
            for position, tensor in enumerate(proto.initializer)
        }
        initializers |= {tensor.values.name: self.tensors.sparse(tensor) for tensor in proto.sparse_initializer}
        declared = (*proto.value_info, *proto.output, *proto.input)
        _check_text(proto.name, *initializers, *(value.name for value in declared))
        return Graph(
            sort_nodes([self.node(node) for node in proto.node]),
            tuple(value.name for value in proto.input),
            tuple(value.name for value in proto.output),
            initializers,
            {value.name: read_type(value.type, f"the declaration of {value.name!r}") for value in declared},
            proto.name,
        )

    def function(self, proto: onnx.FunctionProto) -> Function:
        reader = type(self)({**self.opsets, **read_opsets(proto.opset_import)}, self.tensors)
        _check_text(proto.name, proto.overload, *proto.input, *proto.output)
        nodes = sort_nodes([reader.node(node) for node in proto.node])
        body = Graph(nodes, tuple(proto.input), tuple(proto.output), name=proto.name)
        defaults = {attribute.name: reader.attribute(attribute) for attribute in proto.attribute_proto}
        return Function(proto.name, _domain(proto.domain), body, defaults, proto.overload)

    def node(self, proto: onnx.NodeProto) -> Node:
        domain = _domain(proto.domain)
        attributes = {attribute.name: self.attribute(attribute) for attribute in proto.attribute[:]}
        # Converters often leave out the import of a custom domain, whose version nothing depends on.
        version = self.opsets.get(domain, 1)
        inputs, outputs = tuple(proto.input[:]), tuple(proto.output[:])  # Slicing is quicker than iterating.
        node = Node(proto.op_type, inputs, outputs, attributes, domain, version, proto.name, proto.overload)
        _check_text(node.op_type, node.name, node.overload, *inputs, *outputs, *attributes)
        if not domain and domain not in self.opsets:
            raise ModelError(f"{node} is in the default domain, for which the model imports no opset")
        return node

    def attribute(self, proto: AttributeProto) -> Any:
        if proto.ref_attr_name:
            return Link(proto.ref_attr_name)
        match proto.type:
            case AttributeProto.INT:
                return proto.i
            case AttributeProto.INTS:
                return _numbers(proto.ints, dtypes.INT64)
            case AttributeProto.FLOAT:
                return proto.f
            case AttributeProto.FLOATS:
                return _numbers(proto.floats, dtypes.FLOAT32)
            case AttributeProto.STRING:
                return _text(proto.s)
            case AttributeProto.STRINGS:
                return _strings(proto.strings[:])
            case AttributeProto.TENSOR:
                return self.tensors.dense(proto.t)
            case AttributeProto.TENSORS:
                return tuple(map(self.tensors.dense, proto.tensors))
            case AttributeProto.SPARSE_TENSOR:
                return self.tensors.sparse(proto.sparse_tensor)
            case AttributeProto.SPARSE_TENSORS:
                return tuple(map(self.tensors.sparse, proto.sparse_tensors))
            case AttributeProto.GRAPH:
                return self.graph(proto.g)
            case AttributeProto.GRAPHS:
                return tuple(map(self.graph, proto.graphs))
            case AttributeProto.TYPE_PROTO:
                return read_type(proto.tp, f"attribute {proto.name!r}")
            case AttributeProto.TYPE_PROTOS:
                return tuple(read_type(each, f"attribute {proto.name!r}") for each in proto.type_protos)
        raise ModelError(f"attribute {proto.name!r} has no type")


def _numbers(entries: Sequence[float], dtype: DType) -> tuple[float, ...]:
    return LongList(np.array(entries, dtype)) if len(entries) > SMALL else tuple(entries)


def _strings(entries: Sequence[bytes]) -> tuple[str, ...]:
    if len(entries) <= SMALL:
        return tuple(map(_text, entries))
    distinct, positions = numbered(entries)
    return LongList(positions, [*map(_text, distinct)])


def _check_text(*names: str | bytes) -> None:
    """Protobuf gives bytes for a string that is not UTF-8."""
    for name in names:
        if isinstance(name, bytes):
            raise ModelError(f"the name {name!r:.80} is not valid UTF-8: the model is damaged")


def _domain(name: str) -> str:
    _check_text(name)
    return "" if name == "ai.onnx" else name


def _text(data: bytes) -> str:
    return data.decode(errors="surrogateescape")


def is_placeholder_name(dim_param: str) -> bool:
    """Whether a `dim_param` such as "?", "None" or "-1" just says "any size", so that two such axes may differ."""
    return _PLACEHOLDER.fullmatch(dim_param) is not None


def _dim(proto: onnx.TensorShapeProto.Dimension, origin: str) -> dims.Dim:
    if proto.HasField("dim_value") and proto.dim_value >= 0:
        return int(proto.dim_value)
    _check_text(proto.dim_param)
    return dims.unknown(origin) if is_placeholder_name(proto.dim_param) else dims.symbol(proto.dim_param)
