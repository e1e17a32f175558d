"""Finding the linear layers and convolutions of a graph, however their weights are stored."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from sardonyx.ir import dtypes
from sardonyx.ir.dtypes import Array, DType
from sardonyx.ir.graph import Graph, Node
from sardonyx.transforms.scopes import Scope, scopes

_REARRANGING = ("Identity", "Cast", "Transpose")
_QUANTIZING = ("QuantizeLinear", "DequantizeLinear")


@dataclass(frozen=True, eq=False)
class Layer:
    scope: Scope
    #: The node that multiplies by the weight.
    product: Node
    #: The layer's floating-point input and output, and their element type.
    input: str
    output: str
    dtype: DType
    #: The stored tensor, and whether it is [inputs, outputs].
    weight: str
    is_transposed: bool
    #: The weight's shape in PyTorch: [outputs, inputs], or [outputs, inputs of a group, *kernel].
    shape: tuple[int, ...]
    #: Whether the stored tensor holds the weight's own floating-point numbers.
    is_float: bool
    #: For a fused projection, the widths of the queries, the keys and the values.
    qkv: tuple[int, ...] = ()

    @property
    def is_convolution(self) -> bool:
        return len(self.shape) > 2


class _Source(NamedTuple):
    """Where a product's second operand comes from, and that operand's own type and shape."""

    name: str
    is_transposed: bool
    is_float: bool
    dtype: DType
    shape: tuple[int, ...]


def find_layers(graph: Graph, stored: Mapping[str, Array]) -> list[Layer]:
    """`stored` holds the tensors of the graph and of its subgraphs."""
    finders: dict[Scope, _Finder] = {}
    for scope, each in scopes(graph):
        finders[scope] = _Finder(each, scope, stored, finders.get(scope[:-2]))
    return [layer for finder in finders.values() for layer in finder.layers()]


def final_readers(graph: Graph, names: set[str]) -> dict[str, list[Node]]:
    """For each of these stored tensors, the nodes that compute with it, past those that only rearrange it."""
    origins, readers = {name: name for name in names}, defaultdict(list)
    for node in (node for each in graph.walk() for node in each.nodes):
        if node.op_type in _REARRANGING and node.inputs[0] in origins:
            origins[node.outputs[0]] = origins[node.inputs[0]]
            continue
        for name in filter(origins.__contains__, node.inputs):
            readers[origins[name]].append(node)
    return readers


class _Finder:
    def __init__(self, graph: Graph, scope: Scope, stored: Mapping[str, Array], outer: _Finder | None) -> None:
        self._graph, self._scope, self._stored = graph, scope, stored
        own = {name: node for node in graph.nodes for name in node.outputs}
        self._producers: dict[str, Node] = outer._producers | own if outer else own
        self._readers: dict[str, list[Node]] = defaultdict(list)
        for node in graph.nodes:
            for name in node.reads:
                self._readers[name].append(node)

    def layers(self) -> Iterator[Layer]:
        for node in self._graph.nodes:
            if (layer := self._layer(node)) and self._source(layer.input) is None and 0 not in layer.shape:
                yield layer if layer.is_convolution else replace(layer, qkv=self._qkv(layer))

    def _layer(self, node: Node) -> Layer | None:
        if len(node.inputs) < 2 or (source := self._source(node.inputs[1])) is None:
            return None
        attributes = node.attributes
        layer = Layer(
            *(self._scope, node, node.inputs[0], node.outputs[0], source.dtype),
            *(source.name, source.is_transposed, source.shape, source.is_float),
        )
        flipped = replace(layer, is_transposed=not layer.is_transposed, shape=layer.shape[::-1])
        match node.op_type, len(source.shape):
            case "MatMul", 2:
                found = flipped
            case "Gemm", 2 if not attributes.get("transA"):
                found = layer if attributes.get("transB") else flipped
            case "Conv", _:
                found = layer
            case "MatMulNBits" | "MatMulBnb4", _ if scales := self._source(node.inputs[2]):
                shape = (attributes["N"], attributes["K"])[:: 1 if attributes.get("transB", 1) else -1]
                found = replace(layer, dtype=scales.dtype, shape=shape)
            case "DynamicQuantizeMatMul", 2:
                found = replace(flipped, dtype=dtypes.FLOAT32)
            case "MatMulInteger" | "MatMulIntegerToFloat", 2:
                return self._dynamically_quantized(flipped)
            case "ConvInteger", _:
                return self._dynamically_quantized(layer)
            case _:
                return None
        return found if dtypes.is_float(found.dtype) else None

    def _dynamically_quantized(self, layer: Layer) -> Layer | None:
        """DynamicQuantizeLinear, the integer product, and the Cast and Mul that scale its sums."""
        quantizer, output = self._producers.get(layer.input), layer.output
        if quantizer is None or quantizer.op_type != "DynamicQuantizeLinear":
            return None
        for op_type in () if layer.product.op_type.endswith("ToFloat") else ("Cast", "Mul"):
            if (reader := self._only_reader(output)) is None or reader.op_type != op_type:
                return None
            output = reader.outputs[0]
        return replace(layer, input=quantizer.inputs[0], output=output, dtype=dtypes.FLOAT32)

    def _source(self, name: str) -> _Source | None:
        if (array := self._stored.get(name)) is not None:
            return _Source(name, False, dtypes.is_float(array.dtype) and array.itemsize > 1, array.dtype, array.shape)
        node = self._producers.get(name)
        if node is None or node.op_type not in (*_REARRANGING, *_QUANTIZING):
            return None
        if (source := self._source(node.inputs[0])) is None or node.op_type == "Identity":
            return source
        if node.op_type == "Cast":
            return source._replace(dtype=dtypes.from_code(node.attributes["to"]))
        if node.op_type in _QUANTIZING:
            scale = self._source(node.inputs[1])
            return scale and source._replace(is_float=False, dtype=scale.dtype)
        if len(source.shape) != 2 or tuple(node.attributes.get("perm", (1, 0))) != (1, 0):
            return None
        return source._replace(is_transposed=not source.is_transposed, shape=source.shape[::-1])

    def _qkv(self, layer: Layer) -> tuple[int, ...]:
        """The widths of the three parts, if attention or a Split takes the output apart, perhaps after a bias."""
        reader, width = self._only_reader(layer.output), layer.shape[0]
        if reader and reader.op_type == "Add":
            reader = self._only_reader(reader.outputs[0])
        if reader and reader.op_type == "GroupQueryAttention" and not reader.inputs[1]:
            heads = [reader.attributes[name] for name in ("num_heads", "kv_num_heads", "kv_num_heads")]
            return tuple(width // sum(heads) * count for count in heads)
        if reader and reader.op_type == "Split" and len(reader.outputs) == 3 and reader.inputs[-1] in self._stored:
            widths = tuple(self._stored[reader.inputs[-1]].tolist())
            return widths if sum(widths) == width else ()
        return ()

    def _only_reader(self, name: str) -> Node | None:
        return self._readers[name][0] if len(self._readers[name]) == 1 else None
