"""Other spellings of block-quantized weights become MatMulNBits and GatherBlockQuantized of bytes, which stay packed.

Those are a DequantizeLinear that feeds a float MatMul or Gemm, and a table of 4-bit elements. Scales for the whole
tensor or for an axis are repeated for each block.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import ml_dtypes
import numpy as np

from sardonyx.ir.constants import Constant, Initializers, Origin
from sardonyx.ir.dtypes import FLOAT16, FLOAT32, Array, DType
from sardonyx.ir.graph import Graph, Node
from sardonyx.ir.narrow import BFLOAT16, UINT8
from sardonyx.ir.opsets import NEWEST
from sardonyx.ops.registry import Registry, built_in
from sardonyx.ops.statistics.graphs import DOMAIN
from sardonyx.transforms.patterns.matching import GraphIndex

_CONTRIB = "com.microsoft"
#: Fewer weights without blocks of their own are faster as floats, and save little memory.
_MIN_WEIGHTS = 1 << 16
_CODES = (ml_dtypes.int2, ml_dtypes.uint2, ml_dtypes.int4, ml_dtypes.uint4, np.int8, np.uint8)
_RANGES = {np.dtype(each): ml_dtypes.iinfo(each) for each in _CODES}  # type: ignore[no-untyped-call]


def pack_block_quantized_weights(graph: Graph, registry: Registry) -> Graph:
    if not any(node.op_type in ("DequantizeLinear", "GatherBlockQuantized") for node in graph.nodes):
        return graph
    packer = _Packer(graph, registry)
    nodes = [new for node in graph.nodes for new in packer.rewritten(node) or [node]]
    return replace(graph, nodes=nodes, initializers=packer.initializers)


class _Matrix(NamedTuple):
    """The names of the packed codes, the scales and the zero points, and the attributes of MatMulNBits."""

    inputs: list[str]
    attributes: dict[str, int]


class _Packer:
    def __init__(self, graph: Graph, registry: Registry) -> None:
        self._graph, self._index = graph, GraphIndex(graph, registry)
        self._taken = {name for each in graph.walk() for name in (*each.defined, *each.captures)}
        self.initializers = Initializers.of(graph.initializers)

    def rewritten(self, node: Node) -> list[Node] | None:
        if node.op_type in ("MatMul", "Gemm") and self._index.is_standard(node):
            return self._product(node)
        if self._index.registry.find(node) is built_in(_CONTRIB, "GatherBlockQuantized"):
            return self._lookup(node)
        return None

    def _product(self, node: Node) -> list[Node] | None:
        x, weights, *bias = node.inputs
        given, source = node.attributes, self._index.producers.get(weights)
        if given.get("transA") or (given.get("alpha", 1), given.get("beta", 1)) != (1, 1):
            return None
        summed_axis = int(bool(given.get("transB")))
        if source and self._is(source, "Transpose") and tuple(source.attributes.get("perm", (1, 0))) == (1, 0):
            source, summed_axis = self._index.producers.get(source.inputs[0]), 1 - summed_axis
        if not (source and self._is(source, "DequantizeLinear")) or source.attributes.get("output_dtype"):
            return None
        constants = [self._constant(name) for name in source.inputs if name]
        axis, size = source.attributes.get("axis", 1), source.attributes.get("block_size", 0)
        if not size:
            (constants, size), axis = _in_blocks(constants, axis, summed_axis), summed_axis
        if not (matrix := self._matrix(source.inputs[0], constants, axis, size)):
            return None
        domain, op_type = (_CONTRIB, "MatMulNBits") if axis % 2 == summed_axis else (DOMAIN, "MatMulNBitsTransposed")
        outputs = (self._name(node.outputs[0]),) if any(bias) else node.outputs
        product = Node(
            op_type, (x, *matrix.inputs), outputs, matrix.attributes, domain=domain, version=1, name=node.name
        )
        addition = Node("Add", (*outputs, *bias), node.outputs, version=NEWEST[""], name=node.name)
        return [product, addition] if any(bias) else [product]

    def _lookup(self, node: Node) -> list[Node] | None:
        (data, indices, *parameters), given = node.inputs, node.attributes
        codes, size = self._constant(data), given.get("block_size", 128)
        if not codes or codes.dtype.name not in ("int4", "uint4") or given.get("bits", 4) != 4:
            return None
        if given.get("gather_axis", 0) not in (0, -2) or given.get("quantize_axis", 1) not in (1, -1):
            return None
        if (
            not (matrix := self._matrix(data, [self._constant(name) for name in (data, *parameters) if name], 1, size))
            or codes.shape[1] % size
        ):
            return None
        return [replace(node, inputs=(matrix.inputs[0], indices, *matrix.inputs[1:]))]

    def _matrix(self, name: str, constants: Sequence[Constant | None], axis: int, size: int) -> _Matrix | None:
        """Packs constant codes, scales and optional zero points whose blocks lie along `axis`, if they are valid."""
        if len(constants) < 2 or not all(constants) or size < 16 or size.bit_count() != 1 or not -2 <= axis < 2:
            return None
        codes, scales, *zeros = filter(None, constants)
        if len(codes.shape) != 2 or codes.dtype not in _RANGES or scales.dtype not in (FLOAT32, FLOAT16, BFLOAT16):
            return None
        order, limits = (0, 1) if axis % 2 else (1, 0), _RANGES[codes.dtype]
        n, k = (codes.shape[each] for each in order)
        per_block = n, -(-k // size)
        if not codes.size or any(each.shape != tuple(per_block[at] for at in order) for each in (scales, *zeros)):
            return None
        if not zeros and not limits.min:  # Without zero points, MatMulNBits would subtract the middle code.
            zeros = [Constant.of(np.zeros(scales.shape, codes.dtype))]
        if zeros and zeros[0].dtype != codes.dtype:
            return None
        if limits.min and zeros and not zeros[0].evaluate().astype(np.int8).any():
            zeros = []
        arrange = partial(np.transpose, axes=order)
        arranged = Constant.derived(("transpose", order), arrange, [scales], scales.dtype, per_block)
        arranged.origin = Origin(scales, arrange)
        parts = [_packed(codes, order, size), arranged, *(_packed(each, order, 8 // limits.bits) for each in zeros)]
        inputs = [self._name(name) for _ in parts]
        self.initializers.constants.update(zip(inputs, parts, strict=True))
        return _Matrix(inputs, {"K": k, "N": n, "bits": limits.bits, "block_size": size})

    def _is(self, node: Node, op_type: str) -> bool:
        return node.op_type == op_type and self._index.is_standard(node)

    def _constant(self, name: str) -> Constant | None:
        return None if name in self._graph.inputs else self.initializers.constants.get(name)

    def _name(self, name: str) -> str:
        while name in self._taken:
            name += "'"
        self._taken.add(name)
        return name


def _in_blocks(given: Sequence[Constant | None], axis: int, summed_axis: int) -> tuple[list[Constant | None], int]:
    """Codes, with scales and zero points for each block of the sum in place of each output, and the size of a block."""
    if len(given) < 2 or not all(given):
        return [], 0
    codes, *parameters = filter(None, given)
    if len(codes.shape) != 2 or codes.size < _MIN_WEIGHTS:
        return [], 0
    k, n = codes.shape[summed_axis], codes.shape[1 - summed_axis]
    is_by_output = -2 <= axis < 2 and axis % 2 != summed_axis
    if not all(each.shape in ((), (1,)) or (is_by_output and each.shape == (n,)) for each in parameters):
        return [], 0
    size = min(max(k & -k, 64), 256)
    shape = (n, -(-k // size)) if summed_axis else (-(-k // size), n)

    def repeat(numbers: Array) -> Array:
        return np.broadcast_to(numbers.reshape((-1, 1) if summed_axis else (1, -1)), shape)

    repeated = (Constant.derived(("repeat", summed_axis), repeat, [each], each.dtype, shape) for each in parameters)
    return [codes, *repeated], size


def _packed(codes: Constant, order: tuple[int, int], multiple: int) -> Constant:
    """The codes made unsigned, with their axes in `order`, their rows padded to a multiple, and several in a byte."""
    limits, (rows, length) = _RANGES[codes.dtype], (codes.shape[each] for each in order)
    padding, per_byte = -length % multiple, 8 // limits.bits

    def pack(elements: Array) -> Array:
        unsigned = elements.astype(np.int8 if limits.min else UINT8).view(UINT8) + np.uint8(-limits.min)
        padded = np.pad(unsigned.transpose(order), ((0, 0), (0, padding)))
        return sum((padded[:, at::per_byte] << at * limits.bits for at in range(1, per_byte)), padded[:, ::per_byte])

    result = Constant.derived(("pack codes", order), pack, [codes], UINT8, (rows, (length + padding) // per_byte))
    result.origin = Origin(codes, partial(_unpacked, codes.dtype, order, length))
    return result


def _unpacked(dtype: DType, order: tuple[int, int], length: int, packed: Array) -> Array:
    limits = _RANGES[dtype]
    unsigned = packed[:, :, None] >> np.arange(0, 8, limits.bits, dtype=UINT8) & np.uint8(2**limits.bits - 1)
    codes = unsigned.reshape(len(packed), -1)[:, :length].astype(np.int16) + limits.min
    return np.ascontiguousarray(codes.transpose(order).astype(dtype))
