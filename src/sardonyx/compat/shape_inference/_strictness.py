"""Nodes that onnx's inference refuses although runtimes accept them.

Sardonyx runs what real runtimes run, so its own shape rules accept these nodes. Only the drop-in refuses them.
"""

from __future__ import annotations

import math
import operator as arithmetic
from collections.abc import Collection, Iterable, Sequence

import numpy as np
import onnx

from sardonyx.errors import ModelError, ShapeError
from sardonyx.ir.dtypes import INT64
from sardonyx.ir.types import OptionalType, TensorType, ValueType
from sardonyx.ops.elementwise.family import Elementwise
from sardonyx.ops.operator import Operator
from sardonyx.ops.quantization.products import QuantizedConvolution
from sardonyx.ops.spatial.geometry import Sliding

Inputs = Sequence[ValueType | None]

#: By operator and position, the one rank that an input may have.
_RANKS = {
    "Reshape": {1: 1},
    "STFT": {0: 3, 3: 0},
    "TreeEnsemble": {0: 2},
    "TreeEnsembleClassifier": {0: 2},
    "TreeEnsembleRegressor": {0: 2},
}
#: The same, for inputs that onnx checks only if they are initializers or the outputs of Constant nodes.
_RANKS_OF_LITERALS = {
    "BlackmanWindow": {0: 0},
    "DFT": {1: 0, 2: 0},
    "HammingWindow": {0: 0},
    "HannWindow": {0: 0},
    "MelWeightMatrix": {0: 0, 1: 0},
    "Range": {0: 0, 1: 0, 2: 0},
    "TopK": {1: 1},
}
_VECTOR_ATTRIBUTES = {
    "ConstantOfShape": ("value",),
    "LabelEncoder": ("default_tensor",),
    "TreeEnsemble": ("leaf_weights", "membership_values", "nodes_hitrates", "nodes_modes", "nodes_splits"),
}
#: onnx checks the element types of these even without `check_type`.
ALWAYS_TYPE_CHECKED = frozenset(("FlexAttention", "QLinearConv", "QLinearMatMul", "Range", "Tile", "Unpack"))
_ARITHMETIC = {"Add": arithmetic.add, "Sub": arithmetic.sub, "Mul": arithmetic.mul}
_INT64_RANGE = range(-(2**63), 2**63)


def check_opset_versions(imports: Iterable[onnx.OperatorSetIdProto]) -> None:
    for each in imports:
        if not 0 <= each.version < 2**31:
            raise ModelError(f"opset version {each.version} of domain {each.domain!r} is out of the supported range")


def check_strictly(operator: Operator, inputs: Inputs, literals: Collection[str], *, follows_values: bool) -> None:
    """`literals` are the names of the initializers and of the outputs of Constant nodes."""
    objection = (
        _wrong_rank(operator, inputs, literals)
        or _wrong_attribute(operator)
        or _wrong_outputs(operator)
        or _wrong_input(operator, inputs)
        or _overflow(operator, inputs, follows_values)
    )
    if objection:
        raise ShapeError(f"{operator.node}: {objection}")


def _wrong_rank(operator: Operator, inputs: Inputs, literals: Collection[str]) -> str | None:
    node = operator.node
    if node.domain and node.version < 3:
        return None
    ranks = _RANKS.get(node.op_type, {})
    of_literals = _RANKS_OF_LITERALS.get(node.op_type, {})
    if node.op_type == "Range" and not all(name in literals for name in node.inputs):
        return None
    for position, (name, given) in enumerate(zip(node.inputs, inputs, strict=True)):
        rank = ranks.get(position, of_literals.get(position) if name in literals else None)
        if rank is not None and isinstance(given, TensorType) and given.shape is not None and given.rank != rank:
            return f"input {position} must have rank {rank}, but is {given}"
    return None


def _wrong_attribute(operator: Operator) -> str | None:
    node, attributes = operator.node, operator.attributes
    for name, value in node.attributes.items():
        if _window_of(operator) and value == ():
            return f"{name} must not be empty"
        if name in _VECTOR_ATTRIBUTES.get(node.op_type, ()) and np.ndim(value) != 1:
            return f"{name} must be a vector"
        if f"{name}_as_tensor" in node.attributes:
            return f"only one of {name} and {name}_as_tensor may be given"
    match node.op_type:
        case "Flatten" if node.version < 11 and attributes["axis"] < 0:
            return "before opset 11, axis must not be negative"
        case "STFT" if attributes["onesided"] not in (0, 1):
            return "onesided must be 0 or 1"
        case "CategoryMapper" if None in (attributes["cats_strings"], attributes["cats_int64s"]):
            return "cats_strings and cats_int64s are required"
    return None


def _wrong_outputs(operator: Operator) -> str | None:
    node, count = operator.node, len(operator.node.outputs)
    match node.op_type:
        case "BatchNormalization" if node.version < 14 and count not in (1, 5):
            return f"it must have 1 or 5 outputs, but has {count}"
        case "BatchNormalization" if node.version >= 14 and count != (3 if node.attributes.get("training_mode") else 1):
            return f"it must have 3 outputs in training mode and otherwise 1, but has {count}"
        case "Attention" if node.version >= 25 and operator.wants(1) != operator.wants(2):
            return "present_key and present_value must be requested together"
        case "Attention" if node.version >= 25 and operator.wants(1) and any(node.inputs[6:]):
            return "nonpad_kv_seqlen cannot be combined with present_key and present_value"
    return None


def _wrong_input(operator: Operator, inputs: Inputs) -> str | None:
    node, attributes = operator.node, operator.attributes
    match node.op_type, inputs:
        case "OneHot", [TensorType(shape=()), *_]:
            return "the indices must have rank 1 or more"
        case "OneHot", [TensorType(constant=indices), *_] if node.version < 11 and indices is not None:
            return "before opset 11, indices must not be negative" if (indices < 0).any() else None
        case "TopK", [_, TensorType(constant=count)] if count is not None and (count == 0).any():
            return "K must be positive"
        case "BlackmanWindow" | "HammingWindow" | "HannWindow", [TensorType(constant=size)] if size is not None:
            return "size must be positive" if (size == 0).any() else None
        case "STFT", [_, _, TensorType(shape=(0,)), *_]:
            return "the window must not be empty"
        case "GatherND", [_, TensorType(shape=(*_, 0))]:
            return "the last axis of the indices must not be empty"
        case "SplitToSequence", [_, TensorType(shape=(0,), constant=split)] if split is not None:
            return "split must not be empty"
        case "LinearAttention", _ if any(_has_no_features(each) for each in (*inputs[:3], *inputs[4:5])):
            return "the last axes of query, key, value and decay must not be empty"
        case "Resize", [_, _, TensorType(constant=scales), *_] if scales is not None and scales.size:
            policy = attributes.get("keep_aspect_ratio_policy", "stretch")
            return None if policy == "stretch" else f"keep_aspect_ratio_policy {policy!r} needs sizes, not scales"
        case "Gather", [TensorType(shape=(int(size),)) as data, TensorType(constant=indices)] if indices is not None:
            is_outside = data.value is not None and ((indices < -size) | (indices >= size)).any()
            return f"an index is out of range for {size} elements" if is_outside else None
        case "Loop", [_, TensorType(shape=tuple(shape)), *_]:
            declared = attributes["body"].types.get(attributes["body"].inputs[1])
            if isinstance(declared, TensorType) and declared.shape is not None and declared.rank != len(shape):
                return f"the condition has rank {len(shape)}, but the body declares {declared}"
        case "OptionalGetElement", [given] if node.version < 18 and not isinstance(given, OptionalType):
            return "before opset 18, the input must be an optional"
    return None


def _window_of(operator: Operator) -> Sliding | None:
    """The operator that holds the node's strides, pads and so on, if it has any."""
    window = operator.convolution if isinstance(operator, QuantizedConvolution) else operator
    return window if isinstance(window, Sliding) else None


def _has_no_features(given: ValueType | None) -> bool:
    return isinstance(given, TensorType) and (given.shape or ())[-1:] == (0,)


def _overflow(operator: Operator, inputs: Inputs, follows_values: bool) -> str | None:
    """onnx computes in int64, so an intermediate result can overflow where the output's sizes do not."""
    op_type = operator.node.op_type
    tensors = [each for each in inputs if isinstance(each, TensorType)]
    sizes = [[dim for dim in each.shape or () if isinstance(dim, int)] for each in tensors]
    results: Iterable[int] = ()
    if op_type == "Reshape" and tensors:
        target = tensors[-1].constant if len(tensors) > 1 else None
        results = math.prod(sizes[0]), math.prod(() if target is None else filter(None, target.ravel().tolist()))
    elif op_type in ("DepthToSpace", "SpaceToDepth"):
        results = [operator.attributes["blocksize"] ** 2]
    elif window := _window_of(operator):
        longest, stride = max((size for each in sizes for size in each), default=0), max(window.strides, default=1)
        kernel = max((*window.kernel_shape, *(size for each in sizes[1:] for size in each[2:])), default=1)
        span = longest * stride if op_type in ("ConvTranspose", "MaxUnpool") else longest + stride - 1
        results = [span + (kernel - 1) * max(window.dilations, default=1) + sum(window.pads)]
    elif follows_values and op_type in _ARITHMETIC:
        values = [each.constant for each in tensors if each.dtype == INT64 and each.constant is not None]
        if len(values) == 2 and max(each.ndim for each in values) <= 1:
            results = np.ravel(_ARITHMETIC[op_type](*(each.astype(object) for each in values))).tolist()
    return None if all(result in _INT64_RANGE for result in results) else "the arithmetic on its sizes overflows int64"


def shape_sources(operator: Operator, inputs: Inputs) -> Inputs:
    """For each leading output, the input whose shape onnx copies to it, where our own rule would broadcast."""
    node = operator.node
    if node.domain == "ai.onnx.preview.training" and node.op_type != "Gradient":
        count = len(inputs) - 2 - len(node.outputs)  # After two scalars come the tensors, their gradients and states.
        return [*inputs[2 : 2 + count], *inputs[2 + 2 * count :]]
    if node.op_type == "Gemm" and node.version == 6 and not operator.attributes["broadcast"]:
        return inputs[2:] if any(isinstance(each, TensorType) and each.shape is None for each in inputs[:2]) else ()
    is_one_sided = isinstance(operator, Elementwise) and node.version < (7 if operator.since == 7 else 8)
    return inputs[:1] if is_one_sided or node.op_type == "BatchNormalization" else ()
