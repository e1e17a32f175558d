"""Attribute values in the forms that an `OpRun` sees, and their conversion to protos and to `Node` attributes."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto

from sardonyx.formats.from_proto import ProtoReader
from sardonyx.formats.tensors import TensorReader
from sardonyx.ir.dtypes import Array, DType


@dataclass(frozen=True, repr=False)
class RefAttrName:
    """An attribute that takes its value from the enclosing function's attribute `name`."""

    name: str

    def __repr__(self) -> str:
        return f"RefAttrName({self.name!r})"


@dataclass(eq=False)
class OnnxType:
    type_proto: onnx.TypeProto


@dataclass(eq=False)
class SparseTensor:
    values: Array
    indices: Array
    shape: tuple[int, ...]

    @property
    def dtype(self) -> DType:
        return self.values.dtype


def read_attribute(proto: AttributeProto, evaluator_for: Callable[[onnx.GraphProto], Any]) -> Any:
    if proto.ref_attr_name:
        return RefAttrName(proto.ref_attr_name)

    def convert(value: Any) -> Any:
        match value:
            case list():
                return [convert(each) for each in value]
            case float():
                return np.float32(value)
            case bytes():
                return value.decode(errors="surrogateescape")
            case onnx.TensorProto():
                return TensorReader().dense(value)
            case onnx.SparseTensorProto():
                return SparseTensor(convert(value.values), convert(value.indices), tuple(value.dims))
            case onnx.TypeProto():
                return OnnxType(value)
            case onnx.GraphProto():
                return evaluator_for(value)
        return value

    return convert(onnx.helper.get_attribute_value(proto))


def write_attribute(name: str, value: Any, kind: Any) -> AttributeProto:
    """The proto for a value that `read_attribute` gave, or that a user wrote. `kind` is its type, if known."""

    def convert(value: Any) -> Any:
        if isinstance(value, np.ndarray | np.generic):
            is_tensor = kind in (AttributeProto.TENSOR, AttributeProto.TENSORS) or (not kind and value.ndim)
            if is_tensor:
                return onnx.numpy_helper.from_array(np.asarray(value))
            value = value.tolist()
        if isinstance(value, list | tuple):
            return [convert(each) for each in value]
        if kind in (AttributeProto.FLOAT, AttributeProto.FLOATS):
            return float(value)
        if hasattr(value, "indices") and hasattr(value, "shape"):
            values, indices = map(onnx.numpy_helper.from_array, (value.values, value.indices))
            return onnx.helper.make_sparse_tensor(values, indices, value.shape)
        return getattr(value, "type_proto", getattr(value, "proto_", value))

    if not kind and isinstance(value, list | tuple) and not value:
        kind = AttributeProto.INTS  # An empty list of any type reads back alike.
    return onnx.helper.make_attribute(name, convert(value), attr_type=kind or None)


def core_attribute(name: str, value: Any, kind: Any, opsets: Mapping[str, int]) -> Any:
    """`value` as an attribute of a `Node`."""
    if isinstance(value, np.ndarray) and kind == AttributeProto.TENSOR and value.dtype.kind not in "UST":
        view = value.view()  # It may be a large weight, which must be neither copied nor handed out to be changed.
        view.flags.writeable = False
        return view
    return ProtoReader(opsets).attribute(write_attribute(name, value, kind))
