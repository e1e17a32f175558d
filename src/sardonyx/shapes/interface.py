"""A model's inputs and outputs, described in plain Python values."""

from __future__ import annotations

from dataclasses import dataclass, replace

import onnx

from sardonyx.errors import ModelError, ShapeError
from sardonyx.formats.to_proto import write_type
from sardonyx.ir import dims, dtypes
from sardonyx.ir.dtypes import DType
from sardonyx.ir.graph import Graph
from sardonyx.ir.types import UNKNOWN, ValueType
from sardonyx.ops.registry import Registry
from sardonyx.transforms.inference import Inference

Size = int | str | None


@dataclass(frozen=True)
class ValueInfo:
    """An input or an output. None means not known. An optional value has the `dtype` and `shape` of its content."""

    name: str
    #: In the notation of ONNX's operator schemas, such as "tensor(float)" or "seq(tensor(int64))".
    type: str | None = None
    dtype: DType | None = None
    #: Each size is a number, the name of a symbolic dimension, or None.
    shape: tuple[Size, ...] | None = None

    @staticmethod
    def read(name: str, proto: onnx.TypeProto) -> ValueInfo:
        content = proto.optional_type.elem_type if proto.HasField("optional_type") else proto
        tensor = content.sparse_tensor_type if content.HasField("sparse_tensor_type") else content.tensor_type
        dtype = dtypes.from_code(tensor.elem_type) if tensor.elem_type else None
        shape = tuple(map(_size, tensor.shape.dim)) if tensor.HasField("shape") else None
        return ValueInfo(name, _notation(proto), dtype, shape)

    def completed_by(self, inferred: ValueInfo) -> ValueInfo:
        """This declaration with its gaps filled. Where it is stale, what was inferred takes its place."""
        if self.shape is None or inferred.shape is None or len(self.shape) != len(inferred.shape):
            shape = self.shape if inferred.shape is None else inferred.shape
        else:
            pairs = zip(self.shape, inferred.shape, strict=True)
            shape = tuple(found if own is None or isinstance(found, int) else own for own, found in pairs)
        return replace(self if self.type else inferred, shape=shape)


def describe_inputs(graph: Graph) -> list[ValueInfo]:
    """The inputs that have no initializer, as they are declared."""
    return [_describe(name, graph.types.get(name, UNKNOWN)) for name in graph.inputs if name not in graph.initializers]


def describe_outputs(graph: Graph, registry: Registry) -> list[ValueInfo]:
    """The outputs as they are declared, completed by shape inference."""
    declared = [_describe(name, graph.types.get(name, UNKNOWN)) for name in graph.outputs]
    try:
        inferred = Inference(registry).graph(graph)
    except (ModelError, ShapeError):
        return declared  # A run that needs the broken node will report it.
    return [each.completed_by(_describe(each.name, inferred.get(each.name, UNKNOWN))) for each in declared]


def _describe(name: str, value_type: ValueType) -> ValueInfo:
    return ValueInfo.read(name, write_type(value_type, lambda dim: str(dim) if dims.is_determined(dim) else None))


def _size(dim: onnx.TensorShapeProto.Dimension) -> Size:
    return int(dim.dim_value) if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None


def _notation(proto: onnx.TypeProto) -> str | None:
    match proto.WhichOneof("value"):
        case "tensor_type" | "sparse_tensor_type" as kind if code := getattr(proto, kind).elem_type:
            return f"{kind.removesuffix('_type')}({dtypes.onnx_name(dtypes.from_code(code))})"
        case "sequence_type" if item := _notation(proto.sequence_type.elem_type):
            return f"seq({item})"
        case "optional_type" if content := _notation(proto.optional_type.elem_type):
            return f"optional({content})"
        case "map_type" if item := _notation(proto.map_type.value_type):
            return f"map({dtypes.onnx_name(dtypes.from_code(proto.map_type.key_type))},{item})"
    return None
