"""Expands the QOperator form of quantization, so that `integers` has only the standard's basic operators to match."""

from __future__ import annotations

from collections.abc import Sequence

from sardonyx.ir.builder import Value
from sardonyx.ir.graph import Graph
from sardonyx.ops.operator import Operator
from sardonyx.ops.quantization.products import QLinearConv, QLinearMatMul
from sardonyx.ops.quantization.qoperator import QOperator
from sardonyx.ops.registry import Registry, built_in
from sardonyx.transforms.rewriter import Rewriter

_EXPANDED = QOperator, QLinearConv, QLinearMatMul


def expand_qoperators(graph: Graph, registry: Registry) -> Graph:
    """A node whose decomposition needs the shape of an activation stays, and is expanded when it is lowered."""
    kinds = {(node.domain, node.op_type) for node in graph.nodes}
    if not any(issubclass(built_in(*kind) or Operator, _EXPANDED) for kind in kinds):
        return graph
    return _Expander(graph, registry).run()


class _Expander(Rewriter):
    def rewrite(self, operator: Operator, *inputs: Value | None) -> Sequence[Value | None] | None:
        if not isinstance(operator, _EXPANDED):
            return None
        # The decompositions check the shapes of the scales, which must therefore be known.
        scales = (each for each in inputs[1:] if each is not None and each.dtype.kind == "f")
        return operator.expand(self, inputs) if all(each.tensor.shape is not None for each in scales) else None
