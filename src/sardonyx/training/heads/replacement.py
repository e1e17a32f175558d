"""Cutting a model at its features, and adding pooling and a linear layer."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import onnx

from sardonyx.errors import InputError, UnsupportedError
from sardonyx.formats.container import ModelContainer
from sardonyx.formats.load import check_names, load
from sardonyx.formats.reading import required_inputs
from sardonyx.ir import dtypes
from sardonyx.ir.builder import Builder, Value
from sardonyx.ir.dtypes import Array
from sardonyx.ir.graph import Graph, Node
from sardonyx.ops.registry import Registry
from sardonyx.training.decoder import has_cache
from sardonyx.training.heads.batch_axis import retain
from sardonyx.training.losses.logits import feature_axis
from sardonyx.training.parameters.stored import producers_in, unused_name
from sardonyx.transforms.autodiff.recording import record
from sardonyx.transforms.inference import Inference
from sardonyx.transforms.pruning import prune

_LAYERS = {"Conv", "ConvInteger", "FusedGemm", "FusedMatMul", "Gemm", "MatMul", "MatMulInteger", "MatMulNBits"}
_POOLING = {"AveragePool", "GlobalAveragePool", "ReduceMean"}
_SOFTMAX = {"LogSoftmax", "Softmax"}
#: What may follow a classifier's last layer: its bias, its activation, and changes of shape and type.
_TAIL = {"Add", "Mul", "Div", "Sigmoid", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze", "Dropout", "Cast"}
_TAIL |= {"Relu", "DequantizeLinear", "QuantizeLinear", *_POOLING, *_SOFTMAX}
_IMAGENET_CLASSES = 1000
_PREFIX = "new_head"


@dataclass(frozen=True)
class _Cut:
    features: Value
    #: The name and the closing activation of the new output. A classifier keeps its own.
    output: str = "logits"
    activation: str | None = None


def replace_head(container: ModelContainer, count: int, output: str | None) -> list[str]:
    """Edits the proto in `container`, and returns the names of the new weights."""
    model, proto = load(container), container.proto
    if model.opsets.get("", 0) < 7:
        raise UnsupportedError("a new head needs opset 7 or later: convert the model with onnx.version_converter")
    graph = model.graph
    if has_cache(graph):
        raise UnsupportedError(
            "a new head needs an encoder or a classifier, but this language model takes a cache of past tokens: "
            "export it without one, or teach it the labels as the answers of chats"
        )
    check_names(graph, [output] if output else [])
    inputs = required_inputs(graph)
    b = record(prune(graph, list(inputs), [output] if output else graph.outputs), Inference(Registry(model.functions)))
    floats = (
        name
        for name in ([output] if output else graph.outputs)
        if dtypes.is_float(getattr(b.types[name], "dtype", None))
    )
    if (start := next(floats, None)) is None:
        raise InputError("a new head needs floating-point features: name such a value of the model with `output`")
    cut = _find_cut(graph, b.value(start))
    body = prune(graph, list(inputs), [cut.features.name])
    _keep_only(proto.graph, body)

    head = _Head(container, model.opsets[""], {name for each in body.walk() for name in each.defined})
    pooled, width = _pool(head, cut.features, list(map(b.value, inputs)))
    # PyTorch's way to begin a linear layer. The seed is fixed, so that a resumed run gets the same model.
    dtype, bound = cut.features.dtype, 1 / math.sqrt(width)
    weight = head.tensor("weight", np.random.default_rng(0).uniform(-bound, bound, (count, width)).astype(dtype))
    bias = head.tensor("bias", np.zeros(count, dtype))
    result = head.node("Gemm", pooled, weight, bias, transB=1)
    if cut.activation:
        head.node(cut.activation, result, axis=1)
    proto.graph.node[-1].output[0] = name = unused_name(cut.output, head.taken)
    first = next((each for each in proto.graph.input if each.name in inputs), None)
    sizes = first.type.tensor_type.shape.dim if first else ()
    batch = (sizes[0].dim_param or sizes[0].dim_value or None) if sizes else None
    proto.graph.output.append(onnx.helper.make_tensor_value_info(name, dtypes.to_code(dtype), [batch, count]))
    proto.ir_version = max(proto.ir_version, 4)  # Before that, every initializer had to be an input too.
    return [weight, bias]


def _find_cut(graph: Graph, output: Value) -> _Cut:
    """The input of the layer that gives the scores, or for an encoder its output."""
    shape = output.tensor.shape
    has_positions = shape is not None and sum(size != 1 for size in shape[1:]) > 1
    if has_positions and output.name != "logits":
        return _Cut(output)
    if (found := _Layers(graph, output.builder).before(output.name)) is None:
        return _Cut(output)
    activation = next((each for each in found.tail if each in _SOFTMAX), None)
    return _Cut(found.features, "logits" if "Sigmoid" in found.tail else output.name, activation)


class _LastLayer(NamedTuple):
    features: Value
    weight: Value
    #: The operators between the layer and the output.
    tail: tuple[str, ...]


class _Layers:
    """Walks back from a classifier's scores to the layer that gives them."""

    def __init__(self, graph: Graph, b: Builder) -> None:
        self._b, self._producers = b, producers_in(graph.nodes)
        #: The values that depend on the inputs.
        self._computed = set(required_inputs(graph))
        for node in graph.nodes:
            self._computed.update(node.outputs if self._computed.intersection(node.reads) else ())

    def before(self, name: str, tail: tuple[str, ...] = ()) -> _LastLayer | None:
        while node := self._producers.get(name):
            operands = [each for each in node.inputs if each in self._computed]
            if self._is_linear(node):
                return self._as_last(node, tail)
            if node.op_type == "Add" and len(operands) == 2 and ("Div" in tail or "Mul" in tail):
                # A distilled network averages two heads of one shape. The first stands for both.
                first, second = (self.before(each, (*tail, "Add")) for each in operands)
                return first if first and second and first.weight.dims == second.weight.dims else None
            has_one_source = len(operands) == 1 or (operands and _is_rescaling(node, self._producers))
            if node.op_type not in _TAIL or not has_one_source:
                break
            name, tail = operands[0], (*tail, node.op_type)
        return None

    def _is_linear(self, node: Node) -> bool:
        if node.op_type not in _LAYERS or node.inputs[1] in self._computed or node.attributes.get("transA"):
            return False
        kernel = (self._b.value(node.inputs[1]).tensor.shape or ())[2:] if "Conv" in node.op_type else ()
        return node.inputs[0] in self._computed and all(size == 1 for size in kernel)

    def _as_last(self, layer: Node, tail: tuple[str, ...]) -> _LastLayer | None:
        source, weight = self._producers.get(layer.inputs[0]), self._b.value(layer.inputs[1])
        # SqueezeNet rectifies its scores and then pools them. Many encoders do the same with their features.
        if "Relu" in tail and not (_IMAGENET_CLASSES in weight.dims[:1] and _POOLING.intersection(tail)):
            return None
        reader = source if source and source.op_type == "DynamicQuantizeLinear" else layer
        return _LastLayer(self._b.value(reader.inputs[0]), weight, tail)


def _is_rescaling(node: Node, producers: dict[str, Node]) -> bool:
    """Whether the other computed inputs are only a shape, or the scale of a dynamically quantized layer."""
    source = producers.get(node.inputs[0])
    return node.op_type == "Reshape" or (node.op_type == "Mul" and source is not None and source.op_type == "Cast")


def _keep_only(proto: onnx.GraphProto, body: Graph) -> None:
    retain(proto.node, lambda node: not body.defined.isdisjoint(node.output))
    for named in (proto.initializer, proto.input, proto.value_info):
        retain(named, lambda each: each.name in body.defined)
    retain(proto.sparse_initializer, lambda each: each.values.name in body.defined)
    del proto.output[:]


class _Head:
    """Appends nodes to a model in that model's own opset."""

    def __init__(self, container: ModelContainer, opset: int, taken: set[str]) -> None:
        self._container, self._opset, self.taken = container, opset, taken

    def tensor(self, name: str, array: Array) -> str:
        name = unused_name(f"{_PREFIX}.{name}", self.taken)
        self._container.put(self._container.proto.graph.initializer.add(name=name), array)
        return name

    def node(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        name = unused_name(f"/{_PREFIX}/{op_type}", self.taken)
        self._container.proto.graph.node.append(onnx.helper.make_node(op_type, inputs, [name], name, **attributes))
        return name

    def along(self, op_type: str, x: str, axes: list[int], **attributes: Any) -> str:
        """An operator whose axes were an attribute before they became an input."""
        if self._opset < (18 if op_type == "ReduceMean" else 13):
            return self.node(op_type, x, axes=axes, **attributes)
        return self.node(op_type, x, self.tensor("axes", np.array(axes, np.int64)), **attributes)


def _pool(head: _Head, features: Value, inputs: list[Value]) -> tuple[str, int]:
    """A vector for each example, and its length."""
    shape = features.tensor.shape
    if shape is None or len(shape) < 2 or not dtypes.is_float(features.tensor.dtype):
        raise InputError(f"{features.name!r} is {features.type}, and no batch of features: choose others with `output`")
    axis = (feature_axis(features) or (-1 if len(shape) < 4 else 1)) % len(shape) or len(shape) - 1
    if not isinstance(width := shape[axis], int):
        raise InputError(f"{features.name!r} is {features.type}, so the number of its features is not known")
    positions = [each for each in range(1, len(shape)) if each != axis]
    if not positions:
        return features.name, width
    mask = _mask_of(features, positions[0], inputs) if len(positions) == 1 else None
    if mask is None:
        return head.along("ReduceMean", features.name, positions, keepdims=0), width
    weights = head.along("Unsqueeze", head.node("Cast", mask.name, to=dtypes.to_code(features.dtype)), [axis])
    total = head.along("ReduceSum", head.node("Mul", features.name, weights), positions, keepdims=0)
    counts = head.along("ReduceSum", weights, positions, keepdims=0)
    tiny = head.tensor("epsilon", np.array(np.finfo(np.float16).tiny, features.dtype))  # For a row of only padding.
    return head.node("Div", total, head.node("Add", counts, tiny)), width


def _mask_of(features: Value, position_axis: int, inputs: list[Value]) -> Value | None:
    """The attention mask, if it has an element for each position. A speech model's has one for each sample instead."""
    shapes = {each.name: getattr(each.type, "shape", None) or () for each in inputs}
    masks = [each for each in inputs if "mask" in each.name.lower() and len(shapes[each.name]) in (0, 2)]
    reads_tokens = any(
        dtypes.is_integer(getattr(each.type, "dtype", None)) for each in inputs if "mask" not in each.name.lower()
    )
    keeps_length = any(shape[1:2] == (features.dims[position_axis],) for shape in shapes.values())
    return masks[0] if masks and (reads_tokens or keeps_length) else None
