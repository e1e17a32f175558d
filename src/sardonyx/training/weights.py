"""Which constants of a model are weights. ONNX does not say, so this goes by how each one is used."""

from __future__ import annotations

import difflib
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from fnmatch import fnmatchcase

import numpy as np

from sardonyx.errors import InputError
from sardonyx.ir import dtypes
from sardonyx.ir.dtypes import Array
from sardonyx.ir.graph import Graph, Node
from sardonyx.ir.types import UNKNOWN, ValueType
from sardonyx.ops.gradients import is_continuous

_ANY = range(sys.maxsize)

#: The inputs at which operators take learned parameters.
_PARAMETERS: Mapping[str, Iterable[int]] = {
    **dict.fromkeys(("MatMul", "Gemm", "Einsum", "FusedMatMul", "FusedGemm"), _ANY),
    **dict.fromkeys(("Conv", "ConvTranspose", "FusedConv", "CausalConvWithState"), (1, 2)),
    **dict.fromkeys(("BatchNormalization", "InstanceNormalization", "GroupNormalization", "GroupNorm"), (1, 2)),
    **dict.fromkeys(("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization"), (1, 2)),
    **dict.fromkeys(("SkipLayerNormalization", "SkipSimplifiedLayerNormalization"), (2, 3, 4)),
    **dict.fromkeys(("PRelu", "BiasGelu", "FastGelu", "BiasAdd", "BiasSplitGelu"), (1,)),
    **dict.fromkeys(("RNN", "GRU", "LSTM"), (1, 2, 3, 7)),
    "DeformConv": (1, 3),
    "EmbedLayerNormalization": (2, 3, 4, 5, 6),
    "Attention": (0, 1, 2),
    "MultiHeadAttention": (0, 1, 2, 3),
}
#: Here a constant may be a parameter (a table, a bias, a gain, a class token) or not (an epsilon, a mask).
_AMBIGUOUS: Mapping[str, Iterable[int]] = {
    **dict.fromkeys(("Add", "Sum", "Mul", "Concat"), _ANY),
    **dict.fromkeys(("Gather", "GatherND", "GatherElements"), (0,)),
}
#: The inputs that are settings. A constant that serves as one is left alone, whatever else it does.
_SETTINGS: Mapping[str, Iterable[int]] = {
    **dict.fromkeys(("Pow", "Clip", "Dropout", "Pad", "Resize", "Upsample", "OneHot"), range(1, 4)),
    **dict.fromkeys(("QuantizeLinear", "DequantizeLinear", "RotaryEmbedding"), range(1, 4)),
    "BatchNormalization": (3, 4),
    "Range": _ANY,
}
_REARRANGING = ("Cast", "Concat", "Identity", "Reshape", "Transpose", "Unsqueeze")


def stored_tensors(graph: Graph) -> dict[str, Array]:
    """The tensors that the file holds, in initializers and in Constant nodes."""
    arrays = dict(graph.initializers)
    for node in graph.nodes:
        if (node.domain, node.op_type) == ("", "Constant") and "value" in node.attributes:
            arrays[node.outputs[0]] = node.attributes["value"]
    return arrays


def stored_constants(graph: Graph) -> dict[str, Array]:
    """The stored tensors that gradient descent could change."""
    arrays = stored_tensors(graph).items()
    return {name: array for name, array in arrays if dtypes.is_float(array.dtype) and array.itemsize > 1}


def choose(
    graph: Graph, types: Mapping[str, ValueType], stored: Mapping[str, Array], patterns: Iterable[str] | None
) -> list[str]:
    """The names to train. A pattern picks among the real weights; a full name can pick any stored constant."""
    uses = _Uses(graph, types, stored)
    real = [name for name, array in stored.items() if uses.is_weight(name, array)]
    if patterns is None and not real:
        raise InputError("the model has no floating-point weights that the output depends on; name some in `trainable`")
    chosen = set(real) if patterns is None else set()
    for pattern in () if patterns is None else _listed(patterns):
        matches = [pattern] if pattern in stored else [name for name in real if fnmatchcase(name, pattern)]
        if not matches:
            nearest = difflib.get_close_matches(pattern, real, 3, 0)
            raise InputError(f"trainable {pattern!r} matches no weight; the nearest are {nearest}")
        if matches[0] not in graph.defined:
            raise InputError(f"the output does not depend on {pattern!r}, so it cannot be trained")
        chosen.update(matches)
    if not chosen:
        raise InputError("`trainable` is empty, so there is nothing to train")
    return [name for name in stored if name in chosen]


def _listed(patterns: Iterable[str]) -> list[str]:
    listed = list(patterns) if isinstance(patterns, Iterable) and not isinstance(patterns, str | bytes) else [patterns]
    for pattern in listed:
        if not isinstance(pattern, str):
            raise InputError(f"trainable must be names or glob patterns, not {pattern!r:.80}")
    return list(map(str, listed))


class _Uses:
    def __init__(self, graph: Graph, types: Mapping[str, ValueType], stored: Mapping[str, Array]) -> None:
        self._types = types
        self._readers: dict[str, list[tuple[Node, int]]] = defaultdict(list)
        self._producers: dict[str, Node] = {}
        #: The values whose floats come from the file alone. Their shapes may follow the data.
        self._fixed = {*stored, *(name for each in graph.walk() for name in each.initializers)}
        for node in (node for each in graph.walk() for node in each.nodes):
            for position, name in enumerate(node.inputs):
                self._readers[name].append((node, position))
            self._producers.update(dict.fromkeys(node.outputs, node))
            sources = node.reads[:1] if node.op_type == "CastLike" else node.reads
            floats = [name for name in sources if self._is_float(name)]
            is_lookup = node.op_type.startswith("Gather") and node.inputs[1] not in self._fixed
            if self._fixed.issuperset(floats or sources) and not is_lookup:
                self._fixed.update(node.outputs)

    def is_weight(self, name: str, array: Array) -> bool:
        uses = list(self._follow(name))
        if any(position in _SETTINGS.get(node.op_type, ()) for node, position in uses):
            return False
        if any({"Sin", "Cos"} <= self._consumers(node) for node, _ in uses):
            return False  # The frequencies of a position encoding.
        for node, position in uses:
            if position in _PARAMETERS.get(node.op_type, ()) and not self._is_filler(array, node, position):
                return True
            if position in _AMBIGUOUS.get(node.op_type, ()) and not self._fixed.issuperset(node.outputs):
                if array.size > 1 and not _is_mask(array) and not _is_sinusoidal(array):
                    return True
                if array.ndim and node.op_type == "Add" and self._has_one_unit(node.inputs[1 - position]):
                    return True
        return False

    def _follow(self, name: str) -> Iterator[tuple[Node, int]]:
        """The uses of a constant, and of what is computed from it before it meets the data."""
        waiting, seen = [name], {name}
        while waiting:
            for node, position in self._readers[waiting.pop()]:
                yield node, position
                # A divisor that is worked out from constants is a running variance, not a gain.
                if (node.op_type, position) in (("Div", 1), ("Reciprocal", 0), ("CastLike", 1)):
                    continue
                for output in self._fixed.intersection(node.outputs) - seen:
                    if self._is_float(output) or node.op_type == "QuantizeLinear":
                        seen.add(output)
                        waiting.append(output)

    def _consumers(self, node: Node) -> set[str]:
        """The operators that compute with the node's result, however it is rearranged first."""
        found, waiting, seen = set(), [node], {node}
        while waiting:
            for reader, _ in self._readers[waiting.pop().outputs[0]]:
                found.add(reader.op_type)
                if reader.op_type in _REARRANGING and reader not in seen:
                    seen.add(reader)
                    waiting.append(reader)
        return found

    def _is_filler(self, array: Array, node: Node, position: int) -> bool:
        """Exporters write group normalization as a reshape and an InstanceNormalization with ones and zeros."""
        producer = self._producers.get(node.inputs[0])
        is_grouped = node.op_type == "InstanceNormalization" and producer is not None and producer.op_type == "Reshape"
        return is_grouped and bool(np.all(array == (1 if position == 1 else 0)))

    def _is_float(self, name: str) -> bool:
        return is_continuous(self._types.get(name, UNKNOWN))

    def _has_one_unit(self, name: str) -> bool:
        """Whether the value comes from a layer with a single output, whose bias is a single number."""
        producer = self._producers.get(name)
        if producer is None or producer.op_type not in ("MatMul", "Gemm", "Conv", "ConvTranspose"):
            return False
        shape = getattr(self._types.get(name), "shape", None)
        return shape is None or len(shape) < 2 or shape[1 if "Conv" in producer.op_type else -1] == 1


def _is_sinusoidal(array: Array) -> bool:
    """Whether the rows are the sines or cosines of positions 0, 1, ... at frequencies that begin with 1."""
    rows = array.reshape(-1, array.shape[-1])[:2].astype(np.float64)
    if len(rows) < 2 or not np.isin(rows[0], (0, 1)).all():
        return False
    return bool(abs(rows[1, 0] - (np.cos(1) if rows[0, 0] else np.sin(1))) < 2e-3)


def _is_mask(array: Array) -> bool:
    """Whether the array blocks with huge negative numbers, or selects with zeros and ones."""
    array = dtypes.widen(array)
    least, most = array.min(), array.max()
    return bool(not least > -1e4 or ((least, most) == (0, 1) and np.isin(array, (0, 1)).all()))
