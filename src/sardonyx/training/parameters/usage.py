"""The role that a stored tensor plays, going by the operators that it reaches."""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping
from enum import IntEnum, auto

from sardonyx.ir import dtypes
from sardonyx.ir.dtypes import Array
from sardonyx.ir.graph import Graph, Node
from sardonyx.ir.types import UNKNOWN, ValueType
from sardonyx.ops.gradients import is_continuous
from sardonyx.training.parameters.contents import is_filled, is_vector
from sardonyx.training.parameters.stored import Use, first_output, producers_in, stored_tensors


class Role(IntEnum):
    """A tensor with several uses has the first of their roles."""

    #: A running mean or variance.
    STATISTIC = auto()
    #: An exponent, a bound, a quantization scale, or the ones and zeros in a spelled-out normalization.
    SETTING = auto()
    #: What a sine and a cosine are both taken of.
    FREQUENCY = auto()
    #: An operand of a matrix product, a convolution or a recurrent layer.
    MATRIX = auto()
    #: A table whose rows are looked up.
    LOOKUP = auto()
    #: The gain or the bias of a normalization operator.
    AFFINE = auto()
    #: A layer's bias, or a rectifier's slope.
    BIAS = auto()
    #: A scale or shift of the raw input, or of the last layer's result.
    STANDARDIZATION = auto()
    #: What is added to attention's scores.
    SCORE_BIAS = auto()
    #: Anything else that is added, multiplied or joined.
    OPERAND = auto()
    OTHER = auto()


_ANY, _ALL_BUT_FIRST = range(sys.maxsize), range(1, sys.maxsize)
_PRODUCTS = ("MatMul", "Gemm", "FusedMatMul", "FusedGemm")
_CONVOLUTIONS = ("Conv", "ConvTranspose", "FusedConv", "CausalConvWithState")
LAYERS = (*_PRODUCTS, *_CONVOLUTIONS)
_RECURRENT = ("RNN", "GRU", "LSTM")

#: The positions of operators' inputs that have each role.
_POSITIONS: Mapping[Role, Mapping[str, Container[int]]] = {
    Role.STATISTIC: {"BatchNormalization": (3, 4)},
    Role.SETTING: {
        **dict.fromkeys(("Pow", "Clip", "Dropout", "Pad", "Resize", "Upsample", "OneHot"), _ALL_BUT_FIRST),
        **dict.fromkeys(("QuantizeLinear", "DequantizeLinear", "RotaryEmbedding"), _ALL_BUT_FIRST),
        **dict.fromkeys(("SoftmaxCrossEntropyLoss", "NegativeLogLikelihoodLoss", "STFT"), (2,)),
        **dict.fromkeys(("Range", "QLinearMatMul", "QLinearConv"), _ANY),
        **dict.fromkeys(("MatMulNBits", "GatherBlockQuantized"), (2, 3)),
        "GroupQueryAttention": (7, 8),
    },
    Role.MATRIX: {
        **dict.fromkeys((*_PRODUCTS, "Attention"), (0, 1)),
        **dict.fromkeys((*_CONVOLUTIONS, "DeformConv"), (1,)),
        **dict.fromkeys(_RECURRENT, (1, 2)),
        "MultiHeadAttention": (0, 1, 2),
        "Einsum": _ANY,
    },
    Role.LOOKUP: {
        **dict.fromkeys(("Gather", "GatherND", "GatherElements"), (0,)),
        "EmbedLayerNormalization": (2, 3, 4),
    },
    Role.AFFINE: {
        **dict.fromkeys(("BatchNormalization", "InstanceNormalization", "GroupNormalization", "GroupNorm"), (1, 2)),
        **dict.fromkeys(("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization"), (1, 2)),
        **dict.fromkeys(("SkipLayerNormalization", "SkipSimplifiedLayerNormalization"), (2, 3)),
        "EmbedLayerNormalization": (5, 6),
    },
    Role.BIAS: {
        **dict.fromkeys((*LAYERS, "Attention"), (2,)),
        **dict.fromkeys(("PRelu", "BiasGelu", "FastGelu", "BiasAdd", "BiasSplitGelu"), (1,)),
        **dict.fromkeys(("SkipLayerNormalization", "SkipSimplifiedLayerNormalization"), (4,)),
        **dict.fromkeys(("DeformConv", "MultiHeadAttention"), (3,)),
        **dict.fromkeys(_RECURRENT, (3, 7)),
    },
    Role.OPERAND: dict.fromkeys(("Add", "Sum", "Mul", "Concat"), _ANY),
}
#: Operators that pass on each element of their first input once.
_REARRANGING = ("Cast", "CastLike", "Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze")
_ARITHMETIC = ("Add", "Sub", "Mul", "Div")
_GIVING_CODES = ("MatMulInteger", "ConvInteger", "DynamicQuantizeLinear")


def role_at(use: Use) -> Role:
    """What the operator's definition alone says about an input."""
    op_type = use.node.op_type
    return next((role for role, table in _POSITIONS.items() if use.position in table.get(op_type, ())), Role.OTHER)


def other_operand(use: Use) -> str:
    return use.node.inputs[0 if use.position else -1]


class Usage:
    """The data flow of a graph without function calls, with its subgraphs."""

    def __init__(self, graph: Graph, types: Mapping[str, ValueType]) -> None:
        self._types = types
        nodes = [node for each in graph.walk() for node in each.nodes]
        stored = {name: array for each in graph.walk() for name, array in stored_tensors(each).items()}
        self._producers = producers_in(nodes)
        self._uses: dict[str, list[Use]] = defaultdict(list)
        #: The values whose floats come from the file alone. Their shapes may follow the data.
        self._constant = set(stored)
        #: Quantized numbers that have yet to meet their scale, and scales that are computed during the run.
        self._codes = {name for name, array in stored.items() if array.itemsize == 1 and array.dtype != dtypes.BOOL}
        #: The inputs, and what is made of them by constant scales and shifts alone.
        self._raw = set(graph.inputs)
        for node in nodes:
            self._visit(node)
        self._has_layers = any(node.op_type in (*LAYERS, *_RECURRENT) for node in nodes)
        self._closing = self._closing_nodes(graph.outputs[0])

    def role(self, name: str, array: Array) -> Role:
        uses = list(self._follow(name, array))
        role = min((self._role_of(use, array) for use in uses), default=Role.OTHER)
        values = name, *(first_output(use.node.outputs) for use in uses)
        is_angle = any({"Sin", "Cos"} <= self._consumers(value) for value in values)
        return min(role, Role.FREQUENCY) if is_angle else role

    def companion_bias(self, name: str, array: Array) -> str | None:
        """The value that is added to the result of the layer whose matrix this is."""
        for use in self._follow(name, array):
            for reader in self._uses[use.node.outputs[0]] if use.node.op_type == "MatMul" else ():
                if reader.node.op_type == "Add" and other_operand(reader) in self._constant:
                    return other_operand(reader)
        return None

    def _visit(self, node: Node) -> None:
        for position, name in enumerate(node.inputs):
            self._uses[name].append(Use(node, position))
        sources = node.reads[:1] if node.op_type == "CastLike" else node.reads
        numbers = [name for name in sources if self._is_float(name) or self._is_quantized(name)]
        indices = node.inputs[1:2] if node.op_type.startswith("Gather") else ()
        if self._constant.issuperset([*(numbers or sources), *indices]) and node.op_type != "OneHot":
            self._constant.update(node.outputs)
        keeps_codes = node.op_type in (*_REARRANGING, "Gather", "Sub") and node.inputs[0] in self._codes
        if keeps_codes or node.op_type in _GIVING_CODES:
            self._codes.update(node.outputs)
        if self._variable_operand(node) in self._raw:
            self._raw.update(node.outputs)

    def _follow(self, name: str, array: Array) -> Iterator[Use]:
        """The uses of a tensor, and of what is computed from it before it meets the data."""
        waiting, seen = [name], {name}
        while waiting:
            for use in self._uses[waiting.pop()]:
                yield use
                op_type = use.node.op_type
                # What is divided by, or subtracted, is a running statistic of a spelled-out normalization.
                if (op_type, use.position) in (("Div", 1), ("Reciprocal", 0), ("Sub", 1), ("CastLike", 1)):
                    continue
                # A single number that scales a weight, or fills a tensor, does not become that weight.
                if array.size == 1 and op_type not in _REARRANGING:
                    continue
                for output in self._constant.intersection(use.node.outputs) - seen:
                    if self._is_float(output) or op_type == "QuantizeLinear":
                        seen.add(output)
                        waiting.append(output)

    def _role_of(self, use: Use, array: Array) -> Role:
        node, role = use.node, role_at(use)
        if self._is_filler(use, array) or (node.op_type in ("Mul", "Sub") and other_operand(use) in self._codes):
            return Role.SETTING
        if role == Role.STATISTIC and not is_vector(array):
            return Role.OTHER  # Weight standardization computes the statistics from a kernel.
        if role in (Role.LOOKUP, Role.OPERAND) and self._constant.issuperset(node.outputs):
            return Role.OTHER
        if role == Role.LOOKUP and array.size == 1:
            return Role.OTHER
        if node.op_type == "Add" and is_vector(array) and self._is_bias(use, array):
            return Role.BIAS
        if node.op_type in _ARITHMETIC and is_vector(array) and not is_filled(array):
            is_opening = self._has_layers and other_operand(use) in self._raw
            if is_opening or node in self._closing:
                return Role.STANDARDIZATION
        if role == Role.OPERAND and array.size == 1:
            return Role.OTHER
        if node.op_type == "Add" and "Softmax" in self._consumers(node.outputs[0], through=("Add", "Where")):
            return Role.SCORE_BIAS
        return role

    def _is_bias(self, use: Use, array: Array) -> bool:
        """Whether an Add completes a layer. Only a layer with a single unit has a single number for a bias."""
        layer = self._source(other_operand(use))
        if layer is None or layer.op_type not in LAYERS or len(layer.reads) > 2:
            return False
        if array.size > 1:
            return not self._constant.isdisjoint(layer.inputs)
        shape = getattr(self._types.get(layer.outputs[0]), "shape", None)
        has_one_unit = shape is None or len(shape) < 2 or shape[1 if layer.op_type in _CONVOLUTIONS else -1] == 1
        return bool(array.ndim) and has_one_unit

    def _is_filler(self, use: Use, array: Array) -> bool:
        """Whether these are the ones and zeros with which one normalization is written as another.

        PyTorch's group normalization is a reshape and an InstanceNormalization. Keras's layer normalization is a
        BatchNormalization with statistics that the graph computes.
        """
        node = use.node
        if node.op_type == "InstanceNormalization":
            producer = self._producers.get(node.inputs[0])
            is_borrowed = producer is not None and producer.op_type == "Reshape"
        else:
            is_borrowed = node.op_type == "BatchNormalization" and node.inputs[3] not in self._constant
        return is_borrowed and bool((array == (1 if use.position == 1 else 0)).all())

    def _closing_nodes(self, output: str) -> set[Node]:
        """The constant scales and shifts that are all that lies between the last layer and the output."""
        nodes = set()
        while (node := self._producers.get(output)) and (operand := self._variable_operand(node)):
            nodes.add(node)
            output = operand
        return nodes if node and node.op_type in LAYERS else set()

    def _variable_operand(self, node: Node) -> str | None:
        """The value that the node merely rearranges, or scales or shifts by a constant."""
        if node.op_type in _REARRANGING:
            return node.inputs[0]
        variable = [name for name in node.inputs if name not in self._constant]
        return variable[0] if node.op_type in _ARITHMETIC and len(variable) == 1 else None

    def _source(self, name: str) -> Node | None:
        """The node that computes a value, however it is rearranged afterwards."""
        while (node := self._producers.get(name)) and node.op_type in _REARRANGING:
            name = node.inputs[0]
        return node

    def _consumers(self, name: str, through: Container[str] = ("Concat",)) -> set[str]:
        """The operators that compute with a value, however it is rearranged first."""
        found, waiting, seen = set(), [name], {name}
        while waiting:
            for node, _ in self._uses[waiting.pop()]:
                found.add(node.op_type)
                if (node.op_type in _REARRANGING or node.op_type in through) and node.outputs[0] not in seen:
                    seen.add(node.outputs[0])
                    waiting.append(node.outputs[0])
        return found

    def _is_quantized(self, name: str) -> bool:
        dtype = getattr(self._types.get(name), "dtype", None)
        return dtype is not None and dtypes.is_integer(dtype) and dtype.itemsize < 4

    def _is_float(self, name: str) -> bool:
        return is_continuous(self._types.get(name, UNKNOWN))
