"""Computing only the last position's logits.

A node that treats each position by itself needs only the last row of its inputs to give the last row of its output.
So the slice moves up from the logits through such nodes, usually as far as the last layer's attention.
"""

from __future__ import annotations

from dataclasses import replace

from sardonyx.generation.editing import Editor
from sardonyx.ir.dims import UNREACHABLE
from sardonyx.ir.graph import Graph, Node

# fmt: off
#: All inputs of these broadcast against each other.
_ELEMENTWISE = frozenset({
    "Add", "BiasGelu", "Cast", "Clip", "Div", "Erf", "FastGelu", "Gelu", "Identity", "Mul", "Neg", "Pow", "QuickGelu",
    "Reciprocal", "Relu", "Sigmoid", "Softplus", "Sqrt", "Sub", "Swish", "Tanh",
})
# fmt: on
_SKIP_NORMS = frozenset({"SkipLayerNormalization", "SkipSimplifiedLayerNormalization"})
_NORMS = frozenset({"LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization"})
_ATTENTIONS = frozenset({"GroupQueryAttention", "MultiHeadAttention"})


def keep_last_position(graph: Graph, tokens: str, logits: str) -> Graph:
    """`graph`, in which `logits` may lack all rows but the last along axis -2."""
    b = Editor(graph)
    ranks = _Ranks(b, tokens)
    # A node is narrowed if all that reads it wants only the last row. Nothing is then computed twice.
    narrowed: dict[Node, list[str]] = {}
    others = set(graph.outputs) - {logits}
    for node in reversed(graph.nodes):
        inputs = ranks.inputs_with_rows(node)
        wanted_whole = any(
            name in others or any(name not in narrowed.get(reader, ()) for reader in b.readers[name])
            for name in node.outputs
            if name
        )
        if inputs and not wanted_whole:
            narrowed[node] = inputs

    last_rows: dict[str, str] = {}
    for node in graph.nodes:
        if node in narrowed:
            for name in narrowed[node]:
                if name not in last_rows:
                    last_rows[name] = b.Slice(b.value(name), [-1], [UNREACHABLE], [-2]).name
            last_rows.update((name, name) for name in node.outputs)
            node = replace(node, inputs=tuple(last_rows[x] if x in narrowed[node] else x for x in node.inputs))
        b.add(node)
    return b.edited()


class _Ranks:
    """Which values are known to have an axis -2, and which are constants of known rank."""

    def __init__(self, b: Editor, tokens: str) -> None:
        self._b = b
        self._constants = {name: len(constant.shape) for name, constant in b.initializers.constants.items()}
        self._with_rows: set[str] = set()
        for node in b.graph.nodes:
            if node.domain not in ("", "com.microsoft"):
                continue
            first = node.inputs[0] if node.inputs else ""
            if node.op_type == "Constant" and (array := b.small_constant(node.outputs[0])) is not None:
                self._constants[node.outputs[0]] = array.ndim
            elif node.op_type in ("Cast", "DequantizeLinear", "Identity", "Transpose") and first in self._constants:
                self._constants[node.outputs[0]] = self._constants[first]
            elif self._gives_rows(node, tokens):
                self._with_rows.update(node.outputs if node.op_type in _SKIP_NORMS else node.outputs[:1])

    def inputs_with_rows(self, node: Node) -> list[str]:
        """The inputs to slice, if `node` treats each row by itself."""
        inputs = [name for name in self._broadcast_inputs(node) if name and self._constants.get(name, 2) > 1]
        others = [name for name in node.inputs if name and name not in inputs]
        is_known = self._with_rows.issuperset(inputs) and all(name in self._constants for name in others)
        return inputs if is_known else []

    def _gives_rows(self, node: Node, tokens: str) -> bool:
        if node.op_type in ("Gather", "GatherBlockQuantized"):
            indices = self._b.source(node.inputs[1], ("Identity", "Cast"))
            return indices == tokens or self._is_reshaped_to_matrix(indices)
        if node.op_type in _ATTENTIONS or self._is_reshaped_to_matrix(node.outputs[0]):
            return True
        return not self._with_rows.isdisjoint(self._broadcast_inputs(node))

    def _is_reshaped_to_matrix(self, name: str) -> bool:
        """Whether `name` is a Reshape to a shape that is joined from two or more single sizes."""
        reshape = self._b.made_by(name, "Reshape")
        concat = reshape and self._b.made_by(reshape.inputs[1], "Concat")
        parts = concat.inputs if concat else ()
        return sum(bool(self._b.made_by(part, "Unsqueeze")) or self._b.integer(part) is not None for part in parts) > 1

    def _broadcast_inputs(self, node: Node) -> tuple[str, ...]:
        """The inputs whose rows line up with those of the outputs, if each output row depends on no others."""
        kind, inputs = node.op_type, node.inputs
        if node.domain not in ("", "com.microsoft") or (not node.domain and node.version < 7 and kind not in _NORMS):
            return ()  # Before opset 7, broadcasting could align other axes.
        if kind in _ELEMENTWISE or kind in _SKIP_NORMS or (kind in _NORMS and node.attributes.get("axis", -1) == -1):
            return inputs
        if kind == "MatMulNBits" or (kind == "MatMul" and self._constants.get(inputs[1]) == 2):
            return inputs[:1]
        if kind == "ReduceMean" and node.attributes.get("keepdims", 1):
            axes = (self._b.integer(inputs[1]),) if len(inputs) > 1 else node.attributes.get("axes")
            return inputs[:1] if axes == (-1,) else ()
        return ()
