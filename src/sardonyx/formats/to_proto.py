"""Graphs in memory to ONNX protos."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import numpy as np
import onnx

from sardonyx.ir import dims, dtypes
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


def write_type(value_type: ValueType, spell: Callable[[dims.Expression], str | None] = str) -> onnx.TypeProto:
    """`spell` gives a symbolic dimension its `dim_param`, or None to leave it open."""
    proto = onnx.TypeProto()
    match value_type:
        case TensorType(dtype, shape) if value_type != UNKNOWN:
            tensor = proto.sparse_tensor_type if isinstance(value_type, SparseTensorType) else proto.tensor_type
            tensor.elem_type = 0 if dtype is None else dtypes.to_code(dtype)
            if shape is not None:
                tensor.shape.SetInParent()
            for dim in shape or ():
                entry = tensor.shape.dim.add()
                if not isinstance(dim, dims.Expression):
                    entry.dim_value = dim
                elif (text := spell(dim)) is not None:
                    entry.dim_param = text
        case SequenceType(item):
            proto.sequence_type.elem_type.CopyFrom(write_type(item, spell))
        case OptionalType(content):
            proto.optional_type.elem_type.CopyFrom(write_type(content, spell))
        case MapType(key, item):
            proto.map_type.key_type = dtypes.to_code(key)
            proto.map_type.value_type.CopyFrom(write_type(item, spell))
    return proto


def write_graph(graph: Graph) -> onnx.GraphProto:
    """The caller sees to it that the nodes of each domain have the same meaning in one opset."""

    def declare(name: str) -> onnx.ValueInfoProto:
        return onnx.helper.make_value_info(name, write_type(graph.types.get(name, UNKNOWN), _if_determined))

    return onnx.helper.make_graph(
        [write_node(node) for node in graph.nodes],
        graph.name or "graph",
        [declare(name) for name in graph.inputs],
        [declare(name) for name in graph.outputs],
        [onnx.numpy_helper.from_array(array, name) for name, array in graph.initializers.items()],
    )


def write_node(node: Node) -> onnx.NodeProto:
    proto = onnx.helper.make_node(
        node.op_type, node.inputs, node.outputs, node.name, domain=node.domain, overload=node.overload or None
    )
    kinds = _attribute_kinds(node.domain, node.op_type, node.version)
    proto.attribute.extend(_write_attribute(name, value, kinds.get(name)) for name, value in node.attributes.items())
    return proto


def _if_determined(dim: dims.Expression) -> str | None:
    """The name of an unknown size means something only in this process."""
    return str(dim) if dims.is_determined(dim) else None


@cache
def _attribute_kinds(domain: str, op_type: str, version: int) -> Mapping[str, Any]:
    try:
        schema: Any = onnx.defs.get_schema(op_type, version, domain)
    except onnx.defs.SchemaError:
        return {}
    return {name: each.type.value for name, each in schema.attributes.items()}


def _write_attribute(name: str, value: Any, kind: Any) -> onnx.AttributeProto:
    """The schema's `kind` tells what the value cannot: what an empty tuple is of, and that an array was sparse."""
    if isinstance(value, tuple) and not value:
        return onnx.helper.make_attribute(name, [], attr_type=kind or onnx.AttributeProto.INTS)
    if kind == onnx.AttributeProto.SPARSE_TENSOR:
        stored = np.flatnonzero(value).astype(np.int64)
        values, indices = map(onnx.numpy_helper.from_array, (value.ravel()[stored], stored))
        return onnx.helper.make_attribute(name, onnx.helper.make_sparse_tensor(values, indices, value.shape))
    return onnx.helper.make_attribute(name, _attribute_value(value))


def _attribute_value(value: Any) -> Any:
    if isinstance(value, tuple):
        return [_attribute_value(each) for each in value]
    if isinstance(value, np.ndarray):
        return onnx.numpy_helper.from_array(value)
    if isinstance(value, Graph):
        return write_graph(value)
    return write_type(value) if isinstance(value, ValueType) else value
