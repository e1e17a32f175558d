"""Makes a graph in the QDQ form compute on its integers.

    Conv(DQ(x), DQ(w), bias)    ConvInteger(x, w) * scale + bias, and likewise for MatMul and Gemm
    MaxPool(DQ(x))              DQ(MaxPool(x)), and likewise for all operators that only move elements
    Q(Concat(a, b))             Concat(Q(a), Q(b))
    Q(y) of any of those        Q(y / scale), with the division folded into the constants that y is computed from
    Q(Sigmoid(DQ(x)))           a lookup in a table, and likewise for any costly chain of nodes on one tensor of bytes
    int8 activations            uint8, which x86's dot products take

Every value of the graph is still defined, with its meaning. Those that nothing reads any more are removed later. Only
the folded division can change a code, and by one step at most.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from sardonyx.ir.builder import Value
from sardonyx.ir.dtypes import FLOAT32, INT32, Array
from sardonyx.ir.graph import Graph, Node
from sardonyx.ir.narrow import INT8, UINT8
from sardonyx.ir.types import Unknown, normalize_axis
from sardonyx.ops.operator import Operator
from sardonyx.ops.quantization.linear import as_scalar, is_single
from sardonyx.ops.registry import Registry
from sardonyx.transforms.patterns.identities import remove_identities
from sardonyx.transforms.quantization.layers import Quantized, ScaledSums, integer_layer
from sardonyx.transforms.quantization.tables import Table, dequantize, is_known_scalar, quantize, tabulate
from sardonyx.transforms.rewriter import Rewriter

_MOVING = frozenset(
    (
        *("DepthToSpace", "Expand", "Flatten", "Gather", "Identity", "Reshape", "Slice", "SpaceToDepth", "Split"),
        *("Squeeze", "Tile", "Transpose", "Unsqueeze"),
    )
)
#: An activation's scale must lie between this and its reciprocal, so that no product of scales leaves float32's range.
_MAX_SCALE = 2.0**40
#: A term of a sum is scaled by itself only up to this factor. Beyond it, its rounding error could reach a step.
_MAX_RESCALING = 2.0**10


def compute_in_integers(graph: Graph, registry: Registry) -> Graph:
    if not any(node.op_type in ("QuantizeLinear", "DequantizeLinear") for node in graph.nodes):
        return graph
    return remove_identities(_IntegerRewriter(graph, registry).run(), registry)


class _IntegerRewriter(Rewriter):
    def __init__(self, graph: Graph, registry: Registry) -> None:
        super().__init__(graph, registry)
        self._uses = Counter((*graph.outputs, *(name for node in graph.nodes for name in node.reads)))
        #: For int8 tensors, the uint8 ones that hold their codes plus 128.
        self._unsigned: dict[str, Value] = {}
        #: What float32 tensors are made of.
        self._quantized: dict[str, Quantized] = {}
        self._sums: dict[str, ScaledSums] = {}
        #: For tensors of floats or bytes that are element-wise functions of other bytes.
        self._tables: dict[str, Table] = {}
        #: The nodes of the values that are computed from dequantized activations.
        self._in_groups: dict[str, Node] = {}

    def rewrite(self, operator: Operator, *inputs: Any) -> Sequence[Value | None] | None:
        node = operator.node
        if node.domain or operator.is_outdated or not node.inputs:
            return None
        if node.op_type == "QuantizeLinear":
            return self._quantize(operator, *inputs)
        if node.op_type == "DequantizeLinear":
            return self._dequantize(operator, *inputs)
        if node.op_type in ("ConvInteger", "MatMulInteger"):
            return self._integer_node(operator, *inputs)
        if any(name in self._in_groups for name in node.inputs):
            self._in_groups.update(dict.fromkeys(filter(None, node.outputs), node))
        if node.op_type in ("Conv", "MatMul", "Gemm"):
            return self._layer(operator, *inputs)
        if table := tabulate(operator, inputs, self._tables):
            self._tables[node.outputs[0]] = table
        return self._move(operator, *inputs) if _only_moves(operator) else None

    def _dequantize(self, operator: Any, x: Value, scale: Value, zero: Value | None = None) -> list[Value] | None:
        name, dtype = operator.node.outputs[0], (x if zero is None else zero).dtype
        if dtype.name in ("int4", "uint4", "int2", "uint2") and x.name in self.fixed and not operator.block_size:
            # Integer layers take such weights as bytes. For all other readers they stay as they are.
            self._dequantize(operator, self.cast(x, INT8), scale, None if zero is None else self.cast(zero, INT8))
            return [self.op("DequantizeLinear", x, scale, zero, **operator.attributes)]
        if dtype not in (INT8, UINT8) or not scale.dtype == self.value(name).dtype == FLOAT32:
            return None
        zero = self.constant(0, dtype) if zero is None else zero
        zero = as_scalar(self, zero) if is_single(zero.tensor) else zero
        if all(map(is_known_scalar, (x, scale, zero))):
            return [self._folded(name, dequantize(np.array(_number(x)), _scale_of(scale), _number(zero)))]
        if is_single(scale.tensor) and not zero.rank:
            codes, zero = self._preferably_unsigned(x, zero)
            quantized = Quantized(codes, self.constant(_scale_of(scale), FLOAT32), zero)
        elif x.name in self.fixed and scale.rank == 1 and not operator.block_size and not is_single(scale.tensor):
            quantized = Quantized(x, scale, zero, operator.data_axis(x.rank))
        else:
            return None
        if x.name not in self.fixed:
            self._in_groups[name] = operator.node
        return [self._dequantized(name, quantized)]

    def _dequantized(self, name: str, quantized: Quantized) -> Value:
        codes, scale, zero, axis = quantized
        result = self.DequantizeLinear(codes, scale, zero, axis=axis)
        self._quantized[name] = quantized
        if axis is None and zero.dtype == UINT8 and zero.constant is not None and codes.name not in self.fixed:
            table = self._tables.get(codes.name) or Table.identity(codes)
            self._tables[name] = table.dequantized(_number(scale), _number(zero))
        return result

    def _folded(self, name: str, scalar: Array) -> Value:
        """A quantizer also quantizes the constants of a formula, such as GELU's. Tables need their values."""
        result = self.constant(scalar)
        self.types[name] = result.tensor
        return result

    def _preferably_unsigned(self, codes: Value, zero: Value) -> tuple[Value, Value]:
        if codes.name not in self._unsigned or zero.constant is None:
            return codes, zero
        return self._unsigned[codes.name], self.constant(zero.constant.astype(INT32) + 128, UINT8)

    def _signed(self, name: str, unsigned: Value) -> Value:
        result = self.cast(self.cast(unsigned, INT32) - 128, INT8)
        self._unsigned[name] = unsigned
        return result

    def _integer_node(self, operator: Operator, x: Value, w: Value, *zeros: Value | None) -> list[Value] | None:
        if x.name not in self._unsigned:
            return None
        x, zero = self._preferably_unsigned(x, self.constant(0, INT8) if not zeros or zeros[0] is None else zeros[0])
        return [self.op(operator.op_type, x, w, zero, *zeros[1:], **operator.attributes)]

    def _layer(self, operator: Operator, x: Value, w: Value, bias: Value | None = None) -> list[Value] | None:
        if x.name not in self._quantized or w.name not in self._quantized or w.name not in self.fixed:
            return None
        if (sums := integer_layer(self, operator, self._quantized[x.name], self._quantized[w.name], bias)) is None:
            return None
        result = sums.times(self, 1)
        self._sums[operator.node.outputs[0]] = sums
        return [result]

    def _move(self, operator: Operator, x: Value, *others: Value | None) -> list[Value] | None:
        names = operator.node.outputs

        def moved(codes: Value) -> zip[tuple[str, Value]]:
            results = self.multi(operator.op_type, codes, *others, outputs=len(names), **operator.attributes)
            return zip(names, results, strict=True)

        if x.name in self._unsigned:
            return [self._signed(name, codes) for name, codes in moved(self._unsigned[x.name])]
        if (source := self._quantized.get(x.name)) is None:
            return None
        if source.axis is None:
            return [self._dequantized(name, source._replace(codes=codes)) for name, codes in moved(source.codes)]
        if operator.op_type != "Transpose":
            return None
        perm = [normalize_axis(axis, x.rank) for axis in operator.attributes.get("perm") or range(x.rank)[::-1]]
        return [self._dequantized(names[0], source.transposed(self, perm))]

    def _quantize(self, operator: Any, y: Value, scale: Value, zero: Value | None = None) -> list[Value] | None:
        name = operator.node.outputs[0]
        dtype = self.value(name).dtype
        if dtype not in (INT8, UINT8) or operator.precision or y.dtype != FLOAT32:
            return None
        shift = 128 * (dtype == INT8)
        zero_point = shift + (0 if zero is None else _number(zero))
        if is_known_scalar(y):
            code = quantize(np.array(_number(y), FLOAT32), _scale_of(scale), zero_point)
            return [self._folded(name, np.array(int(code) - shift, dtype))]
        if y.name in self.fixed:
            return None
        codes = self._codes(y, _scale_of(scale), self.constant(zero_point, UINT8))
        if codes.name in self._tables and dtype == UINT8:
            self._tables[name] = self._tables[codes.name]
        return [self._signed(name, codes) if dtype == INT8 else codes]

    def _codes(self, y: Value, scale: float, zero: Value) -> Value:
        """QuantizeLinear of `y` to uint8."""
        if (node := self._in_groups.get(y.name)) is None:
            return self.QuantizeLinear(y, scale, zero)
        if source := self._per_tensor(y.name):
            is_same = (_number(source.scale), source.zero.dtype) == (scale, UINT8)
            if is_same and source.zero.constant is not None and _number(source.zero) == _number(zero):
                return source.codes
        if table := self._tables.get(y.name):
            table = table.quantized(scale, _number(zero))
            codes = table.looked_up(self) if table.is_costly else self._computed_codes(y, node, scale, zero)
            self._tables[codes.name] = table
            return codes
        return self._computed_codes(y, node, scale, zero)

    def _computed_codes(self, y: Value, node: Node, scale: float, zero: Value) -> Value:
        if node.op_type == "Concat" and self._uses[y.name] == 1:
            parts = [self.value(name) for name in node.inputs]
            if all(self._per_tensor(part.name) for part in parts):
                return self.Concat(*(self._codes(part, scale, zero) for part in parts), **node.attributes)
        return self.QuantizeLinear(self._times(y, node, 1 / scale), 1.0, zero)

    def _times(self, y: Value, node: Node, factor: float) -> Value:
        """y * factor, with as few multiplications at run time as possible. `node` computes y."""
        if source := self._per_tensor(y.name):
            return source.centred(self) * (_number(source.scale) * factor)
        if self._uses[y.name] > 1:
            return y * factor
        if y.name in self._sums:
            return self._sums[y.name].times(self, factor)
        operands = [each for name in node.inputs if (each := self._per_tensor(name))]
        if node.op_type in ("Add", "Mul") and len(operands) == 2:
            first, second = (_number(each.scale) * factor for each in operands)
            a, b = (each.centred(self) for each in operands)
            if max(first, second) <= _MAX_RESCALING:
                return a * first + b * second if node.op_type == "Add" else a * b * (first * second / factor)
        return y * factor

    def _per_tensor(self, name: str) -> Quantized | None:
        source = self._quantized.get(name)
        return source if source and source.axis is None else None


def _number(parameter: Value) -> float:
    if (array := parameter.constant) is None or array.size != 1:
        raise Unknown("a scale or a zero point that is not one constant")
    return float(array.item())


def _scale_of(scale: Value) -> float:
    if scale.dtype != FLOAT32 or not 1 / _MAX_SCALE <= (number := _number(scale)) <= _MAX_SCALE:
        raise Unknown("an unusual scale")
    return number


def _only_moves(operator: Operator) -> bool:
    """Whether each element of the result is one of the first input, chosen in a way that a positive scale keeps."""
    attributes = operator.attributes
    if operator.op_type == "Resize":
        crops = attributes["coordinate_transformation_mode"] == "tf_crop_and_resize"
        return attributes["mode"] == "nearest" and not crops
    if operator.op_type == "MaxPool":  # A window that lies wholly in the padding has no element to choose.
        is_dense = set(attributes.get("dilations") or ()) <= {1}
        fits = bool(np.all(np.reshape(attributes.get("pads") or (0, 0), (2, -1)) < attributes["kernel_shape"]))
        return len(operator.node.outputs) == 1 and is_dense and fits
    return operator.op_type in _MOVING
