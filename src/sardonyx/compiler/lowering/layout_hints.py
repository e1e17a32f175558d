"""Lowering walks forwards, and picks each layout from what it has seen. This looks ahead for it."""

from __future__ import annotations

from sardonyx.ir.constants import Initializers
from sardonyx.ir.graph import Graph
from sardonyx.ir.types import SMALL

#: These do not pass a wish for C order on to their input: they reorder its axes, or drop one.
_OPAQUE = frozenset(("ArgMax", "ArgMin", "Transpose"))


def leaving_in_c_order(graph: Graph) -> set[str]:
    """The outputs, and the values that only lead to one through nodes with a single operand, such as a Softmax."""
    leaving, needed_otherwise = set(graph.outputs), set[str]()
    constants = Initializers.of(graph.initializers).constants
    for node in reversed(graph.nodes):
        operands = {name for name in node.reads if name not in constants or constants[name].size > SMALL}
        is_last = not leaving.isdisjoint(node.outputs) and needed_otherwise.isdisjoint(node.outputs)
        passes_on = is_last and len(operands) == 1 and node.op_type not in _OPAQUE
        (leaving if passes_on else needed_otherwise).update(operands)
    return leaving - needed_otherwise | set(graph.outputs)
