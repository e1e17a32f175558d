"""Where the engine is more lenient than the letter of the standard, to which onnx's inference keeps.

The engine runs what real runtimes run, and its own rules must cover those runs. Only the stand-in refuses them.
"""

from __future__ import annotations

from collections.abc import Sequence

from sardonyx.errors import ShapeError
from sardonyx.ir.types import OptionalType, TensorType, ValueType
from sardonyx.ops.elementwise.family import Elementwise
from sardonyx.ops.operator import Operator

#: By operator, the position of an input and the one rank that it may have.
_RANKS = {
    "Reshape": (1, 1),
    "STFT": (0, 3),
    "TreeEnsemble": (0, 2),
    "TreeEnsembleClassifier": (0, 2),
    "TreeEnsembleRegressor": (0, 2),
}


def check_by_the_letter(operator: Operator, inputs: Sequence[ValueType | None]) -> None:
    if objection := _objection(operator, inputs):
        raise ShapeError(f"{operator.node}: {objection}")


def _objection(operator: Operator, inputs: Sequence[ValueType | None]) -> str | None:
    node, attributes = operator.node, operator.attributes
    if node.op_type in _RANKS and (node.domain == "" or node.version >= 3):
        position, rank = _RANKS[node.op_type]
        for given in inputs[position : position + 1]:
            if isinstance(given, TensorType) and given.shape is not None and given.rank != rank:
                return f"input {position} must have rank {rank}, but is {given}"
    match node.op_type, inputs:
        case "Flatten", _ if node.version < 11 and attributes["axis"] < 0:
            return "before opset 11, axis must not be negative"
        case "OneHot", [TensorType(constant=indices), *_] if node.version < 11 and indices is not None:
            return "before opset 11, indices must not be negative" if (indices < 0).any() else None
        case "TopK", [_, TensorType(constant=count)] if count is not None and (count == 0).any():
            return "K must be positive"
        case "OptionalGetElement", [given] if node.version < 18 and not isinstance(given, OptionalType):
            return "before opset 18, the input must be an optional"
        case "STFT", _ if attributes["onesided"] not in (0, 1):
            return "onesided must be 0 or 1"
        case "CategoryMapper", _ if attributes["cats_strings"] is None:
            return "cats_strings and cats_int64s are required"
    return None


def shape_sources(operator: Operator, inputs: Sequence[ValueType | None]) -> Sequence[ValueType | None]:
    """For the first outputs, the inputs whose shapes they are said to have, where the engine would broadcast."""
    node = operator.node
    if node.domain == "ai.onnx.preview.training" and node.op_type != "Gradient":
        count = len(inputs) - 2 - len(node.outputs)  # After two scalars come the tensors, their gradients and states.
        return [*inputs[2 : 2 + count], *inputs[2 + 2 * count :]]
    if node.op_type == "Gemm" and node.version == 6 and not operator.attributes["broadcast"]:
        return inputs[2:] if any(isinstance(each, TensorType) and each.shape is None for each in inputs[:2]) else ()
    is_one_sided = isinstance(operator, Elementwise) and node.version < (7 if operator.since == 7 else 8)
    return inputs[:1] if is_one_sided or node.op_type == "BatchNormalization" else ()
