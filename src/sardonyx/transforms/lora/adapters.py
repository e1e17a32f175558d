"""Adapters as branches beside their layers, and as changes to those layers' weights."""

from __future__ import annotations

import itertools
import math
import zlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from sardonyx.ir import dtypes
from sardonyx.ir.dtypes import INT64, Array
from sardonyx.ir.graph import Graph, Node
from sardonyx.ir.opsets import NEWEST
from sardonyx.transforms.lora.layers import Layer
from sardonyx.transforms.scopes import Scope, rewrite_scopes


class Adapter(NamedTuple):
    """Its tensors have PEFT's names and layouts: A is [rank, inputs, *kernel], and B is [outputs, rank, 1, ...]."""

    module: str
    #: The layer's outputs that it adds to.
    outputs: range

    @property
    def a(self) -> str:
        return f"{self.module}.lora_A.weight"

    @property
    def b(self) -> str:
        return f"{self.module}.lora_B.weight"

    def initial(self, layer: Layer, rank: int, seed: int) -> dict[str, Array]:
        """As in PEFT, A is uniform within 1 / sqrt(inputs). B is zero, so the model's results do not change yet."""
        generator = np.random.default_rng([seed, zlib.crc32(self.module.encode())])
        bound = 1 / math.sqrt(math.prod(layer.shape[1:]))
        return {
            self.a: generator.uniform(-bound, bound, (rank, *layer.shape[1:])).astype(layer.dtype),
            self.b: np.zeros(_shape_of_b(layer, len(self.outputs), rank), layer.dtype),
        }


#: Layers with their adapters. A fused projection may have several, and the calls of one module share theirs.
Adapted: TypeAlias = Mapping[Layer, Sequence[Adapter]]


def merged(
    weight: Array, layer: Layer, adapters: Iterable[Adapter], values: Mapping[str, Array], scale: float
) -> Array:
    """The layer's stored `weight`, plus scale * B @ A."""
    result = weight.astype(dtypes.working(weight.dtype))
    view = result.T if layer.is_transposed else result
    for adapter in adapters:
        a, b = (values[name].reshape(len(values[name]), -1) for name in (adapter.a, adapter.b))
        view[adapter.outputs.start : adapter.outputs.stop] += (scale * b @ a).reshape(-1, *layer.shape[1:])
    return result.astype(weight.dtype, copy=False)


class Branch(NamedTuple):
    #: The new name of the layer's own result.
    frozen_output: str
    #: The nodes that follow the layer. The last gives the layer's former output.
    nodes: list[Node]


@dataclass
class Branches:
    """The rewrite `y = layer(x)` to `y = layer(x) + (x @ A.T) @ (scale * B).T`, as data that export can repeat.

    The adapters of one layer are joined, so that the input is read once. The new nodes mean the same in every opset
    from 7 on.
    """

    #: By the scope and the name of a layer's output.
    by_output: dict[tuple[Scope, str], Branch]
    #: The names of the adapters' tensors, and the other tensors that the nodes read.
    adapters: list[str]
    constants: dict[str, Array]

    def applied_to(self, graph: Graph) -> Graph:
        """The adapters' tensors are left for the caller to define."""

        def rewrite(scope: Scope, each: Graph) -> Graph:
            nodes: list[Node] = []
            for node in each.nodes:
                branch = self.by_output.get((scope, node.outputs[0]))
                nodes += [replace(node, outputs=(branch.frozen_output,)), *branch.nodes] if branch else [node]
            return replace(each, nodes=nodes, initializers={**each.initializers, **({} if scope else self.constants)})

        return rewrite_scopes(graph, rewrite)


def branches_for(adapted: Adapted, rank: int, scale: float, taken: Collection[str]) -> Branches:
    """No new value gets a name from `taken`."""
    tensors = dict.fromkeys(name for adapters in adapted.values() for each in adapters for name in (each.a, each.b))
    branches, names = Branches({}, list(tensors), {}), set(taken)
    for layer, adapters in adapted.items():
        writer = _Writer(layer, branches.constants, names)
        branches.by_output[layer.scope, layer.output] = writer.branch(adapters, rank, scale)
    return branches


class _Writer:
    def __init__(self, layer: Layer, constants: dict[str, Array], taken: set[str]) -> None:
        self._layer, self._constants, self._taken = layer, constants, taken
        self._nodes: list[Node] = []

    def branch(self, adapters: Sequence[Adapter], rank: int, scale: float) -> Branch:
        layer = self._layer
        factor = scale * (layer.product.attributes.get("alpha", 1) if layer.product.op_type == "Gemm" else 1)
        a = self._joined([each.a for each in adapters], axis=0)
        b = self._joined([self._padded(each, rank) for each in adapters], axis=1)
        b = self._op("Mul", b, self._constant(np.array(factor, layer.dtype)))
        if layer.is_convolution:
            groups = layer.product.attributes.get("group", 1)
            if groups > 1:  # All groups share A, so that the change to the weight is still B @ A.
                a = self._op("Tile", a, self._constant(np.array([groups] + [1] * (len(layer.shape) - 1), INT64)))
            # With the kernels' sizes stated, both sides of the Add have one shape even where the inputs' are unknown.
            kernel = layer.shape[2:]
            narrow = self._op("Conv", layer.input, a, **{**layer.product.attributes, "kernel_shape": kernel})
            change = self._op("Conv", narrow, b, group=groups, kernel_shape=(1,) * len(kernel))
        else:
            a, b = (self._op("Transpose", each, perm=(1, 0)) for each in (a, b))
            change = self._op("MatMul", self._op("MatMul", layer.input, a), b)
        frozen = self._name("frozen")
        self._nodes.append(Node("Add", (frozen, change), (layer.output,), version=NEWEST[""]))
        return Branch(frozen, self._nodes)

    def _padded(self, adapter: Adapter, rank: int) -> str:
        """B, with rows of zeros for the outputs that are not the adapter's."""
        layer = self._layer
        before, after = (
            [self._constant(np.zeros(_shape_of_b(layer, count, rank), layer.dtype))] if count else []
            for count in (adapter.outputs.start, layer.shape[0] - adapter.outputs.stop)
        )
        return self._joined([*before, adapter.b, *after], axis=0)

    def _joined(self, parts: Sequence[str], axis: int) -> str:
        return parts[0] if len(parts) == 1 else self._op("Concat", *parts, axis=axis)

    def _op(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        self._nodes.append(Node(op_type, inputs, (name := self._name(op_type),), attributes, version=NEWEST[""]))
        return name

    def _constant(self, array: Array) -> str:
        self._constants[name := self._name("constant")] = array
        return name

    def _name(self, hint: str) -> str:
        names = (f"{self._layer.output}/lora/{hint}_{serial}" for serial in itertools.count())
        self._taken.add(name := next(each for each in names if each not in self._taken))
        return name


def _shape_of_b(layer: Layer, outputs: int, rank: int) -> tuple[int, ...]:
    return outputs, rank, *[1] * (len(layer.shape) - 2)
