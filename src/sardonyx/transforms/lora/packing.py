"""Keeps a frozen int8 matrix packed where floats are multiplied by it, as they are in the backward pass.

A scale for the whole matrix, or for each row or column, is a special case of a scale for each block. Spelled that
way, the product becomes MatMulNBits or its transpose, which decodes the weights as it goes.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from sardonyx.ir import dtypes
from sardonyx.ir.constants import Constant, Initializers
from sardonyx.ir.dtypes import Array
from sardonyx.ir.graph import Graph, Node
from sardonyx.ir.opsets import NEWEST
from sardonyx.ops.registry import Registry
from sardonyx.transforms.pruning import prune
from sardonyx.transforms.quantization.blocks import pack_block_quantized_weights
from sardonyx.transforms.scopes import Scope, rewrite_scopes

_BLOCK = 64


class _Matrix(NamedTuple):
    """(codes - zero point) * scale. The last two have one element, or one for each place along `axis`."""

    codes: str
    scale: Constant
    zero_point: Constant | None
    axis: int
    is_transposed: bool = False


def keep_int8_weights_packed(graph: Graph, registry: Registry) -> Graph:
    nodes = [node for each in graph.walk() for node in each.nodes]
    if not any(node.op_type in ("DequantizeLinear", "DynamicQuantizeLinear") for node in nodes):
        return graph
    constants = {
        name: each for inner in graph.walk() for name, each in Initializers.of(inner.initializers).constants.items()
    }
    finder = _Finder({name: node for node in nodes for name in node.outputs}, constants)

    def rewrite(_: Scope, each: Graph) -> Graph:
        initializers = Initializers.of(each.initializers)
        rewritten = [new for node in each.nodes for new in _in_blocks(node, finder, initializers) or [node]]
        if len(rewritten) == len(each.nodes):
            return each
        packed = pack_block_quantized_weights(replace(each, nodes=rewritten, initializers=initializers), registry)
        return prune(packed, each.inputs, each.outputs)

    return rewrite_scopes(graph, rewrite)


def _in_blocks(node: Node, finder: _Finder, initializers: Initializers) -> list[Node] | None:
    """The product with a blockwise DequantizeLinear of its own, whose inputs are added to `initializers`."""
    if node.op_type not in ("MatMul", "Gemm") or finder.is_dequantized(node.inputs[0]):
        return None  # If both sides are quantized, the product is one of integers.
    if (matrix := finder.matrix(node.inputs[1])) is None:
        return None
    codes, axis = finder.constants[matrix.codes], matrix.axis
    shape = tuple(size if at == axis else -(-size // _BLOCK) for at, size in enumerate(codes.shape))
    spread = partial(_spread, axis, shape)
    parameters = filter(None, (matrix.scale, matrix.zero_point))
    given = [codes, *(Constant.derived(("spread", axis), spread, [each], each.dtype, shape) for each in parameters)]
    *inputs, floats, flipped = (f"{node.outputs[0]}/packed_{serial}" for serial in range(len(given) + 2))
    initializers.constants.update(zip(inputs, given, strict=True))
    nodes = [
        Node("DequantizeLinear", tuple(inputs), (floats,), {"axis": 1 - axis, "block_size": _BLOCK}, "", NEWEST[""])
    ]
    if matrix.is_transposed:
        nodes.append(Node("Transpose", (floats,), (flipped,), version=NEWEST[""]))
    return [*nodes, replace(node, inputs=(node.inputs[0], nodes[-1].outputs[0], *node.inputs[2:]))]


def _spread(axis: int, shape: tuple[int, ...], parameter: Array) -> Array:
    return np.broadcast_to(np.expand_dims(parameter.ravel(), 1 - axis), shape).copy()


class _Finder(NamedTuple):
    producers: dict[str, Node]
    constants: dict[str, Constant]

    def is_dequantized(self, name: str) -> bool:
        return name in self.producers and self.producers[name].op_type == "DequantizeLinear"

    def matrix(self, name: str) -> _Matrix | None:
        """What the value is made of, if it is a DequantizeLinear of a weight, or the weight minus its zero point."""
        if (node := self.producers.get(name)) is None or node.domain:
            return None
        match node.op_type:
            case "Identity":
                return self.matrix(node.inputs[0])
            case "Transpose" if tuple(node.attributes.get("perm", (1, 0))) == (1, 0):
                inner = self.matrix(node.inputs[0])
                return inner and inner._replace(is_transposed=not inner.is_transposed)
            case "DequantizeLinear" if not (node.attributes.get("block_size") or node.attributes.get("output_dtype")):
                codes, scale, zero_point = (*node.inputs, "")[:3]
                if not all(each in self.constants for each in node.reads):
                    return None
                axis = node.attributes.get("axis", 1) % 2
                return self._checked(_Matrix(codes, self.constants[scale], self.constants.get(zero_point), axis))
            case "Cast" if node.attributes["to"] == dtypes.to_code(dtypes.FLOAT32):
                return self._checked(_Matrix(node.inputs[0], Constant.of(np.ones((), np.float32)), None, 1))
            case "Sub" if (cast := self.producers.get(node.inputs[0])) and cast.op_type == "Cast":
                inner, zero = self.matrix(node.inputs[0]), self._stored(node.inputs[1])
                return self._checked(inner._replace(zero_point=zero)) if inner and zero else None
        return None

    def _stored(self, name: str) -> Constant | None:
        """The constant that the value is, apart from its element type and, if it has one element, its shape."""
        if (node := self.producers.get(name)) is None:
            return self.constants.get(name)
        found = self._stored(node.inputs[0]) if node.op_type in ("Cast", "Identity", "Reshape", "Squeeze") else None
        return found if found and (node.op_type in ("Cast", "Identity") or found.size == 1) else None

    def _checked(self, matrix: _Matrix) -> _Matrix | None:
        codes, zero = self.constants.get(matrix.codes), matrix.zero_point
        if codes is None or len(codes.shape) != 2 or not dtypes.is_integer(codes.dtype) or codes.dtype.itemsize > 1:
            return None
        fits = all(each.shape in ((), (1,), (codes.shape[matrix.axis],)) for each in (matrix.scale, zero) if each)
        return matrix if fits and (zero is None or zero.dtype == codes.dtype) else None
