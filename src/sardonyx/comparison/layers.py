"""A layer of a quantized model: the nodes of both models between one matched value and the next."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from sardonyx.ir.graph import Node

_PRODUCT = re.compile("Conv|MatMul|Gemm|Einsum|Attention|LSTM|GRU|RNN")


def is_product(node: Node) -> bool:
    """Whether the node multiplies matrices or convolves, and so outweighs whatever is fused with it."""
    return bool(_PRODUCT.search(node.op_type))


def name_of(node: Node) -> str:
    """A node without a name goes by its first output."""
    return node.name or next(filter(None, node.outputs), "")


def main_node(nodes: Sequence[Node]) -> Node | None:
    return next(filter(is_product, nodes), nodes[0] if nodes else None)


def percent(error: float | None) -> str:
    """To three digits, without an exponent where the eye can count the zeros. Nothing for None."""
    if error is None:
        return ""
    if not math.isfinite(error):
        return "inf"
    return f"{error:,.0%}" if 1 <= error < 1e6 else f"{error * 100:.3g}%"


@dataclass(frozen=True)
class QuantizedLayer:
    """What quantizing one layer costs, while the rest of the model stays float. All errors are relative."""

    #: In the float model. There are none where the layer is the quantization of an input.
    nodes: Sequence[Node]
    #: What the quantizer made of them.
    quantized_nodes: Sequence[Node]
    #: The layer's results, by their names in the float model.
    values: Sequence[str]
    #: How far each of the model's outputs moves. For one that is not float, the share of its elements that change.
    impacts: Mapping[str, float]
    #: How far the layer's results move.
    error: float
    #: How far they would move if they were exact and then rounded to their calibrated range. None if they have none.
    range_error: float | None

    @property
    def name(self) -> str:
        """That of the main node, or of the input."""
        return name_of(node) if (node := main_node(self.nodes)) else self.values[0]

    @property
    def operators(self) -> str:
        """Such as "Conv+Relu"."""
        return "+".join(dict.fromkeys(node.op_type for node in self.nodes)) or "input"

    @property
    def output(self) -> str:
        """The output that moves most."""
        return max(self.impacts, key=self.impacts.__getitem__)

    @property
    def impact(self) -> float:
        return self.impacts[self.output]

    def __str__(self) -> str:
        return str(main_node(self.nodes) or f"input {self.name!r}")
