"""Shrinking a failing model without disturbing the fusion that may cause the failure."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from sardonyx.comparison.case import Case
from sardonyx.comparison.judge import Finding, Judge
from sardonyx.ir.graph import Node
from sardonyx.ir.order import needed_nodes


def bisect(judge: Judge, finding: Finding, values: Mapping[str, Any]) -> Finding:
    """The same disagreement in a part of the model from which no node can be dropped.

    `values` are one engine's results for the whole model. They stand in for the nodes that are dropped.
    """
    search = _Search(judge, finding, values)
    search.shorten(from_start=False)
    search.keep_what_the_failure_needs()
    search.shorten(from_start=True)
    search.thin_out()
    search.keep_what_the_failure_needs()
    return search.finding


class _Search:
    """`nodes` always fail, as `finding` shows."""

    def __init__(self, judge: Judge, finding: Finding, values: Mapping[str, Any]) -> None:
        self._judge = judge
        self._case: Case = finding.trial.cases[0]
        self._values = values
        self.nodes: Sequence[Node] = self._case.nodes
        self.finding = finding

    def shorten(self, from_start: bool) -> None:
        """Find by halving how many nodes can go from one end."""
        nodes, passing, failing = self.nodes, 0, len(self.nodes)
        while failing - passing > 1:
            count = (passing + failing) // 2
            if self._still_fails(nodes[-count:] if from_start else nodes[:count]):
                failing = count
            else:
                passing = count

    def thin_out(self) -> None:
        """Drop runs of nodes from the middle, shorter and shorter ones."""
        length = len(self.nodes) // 2
        while length:
            before = len(self.nodes)
            for start in reversed(range(0, before, length)):
                self._still_fails([*self.nodes[:start], *self.nodes[start + length :]])
            length = 1 if length == 1 and len(self.nodes) < before else length // 2

    def keep_what_the_failure_needs(self) -> None:
        output = self.finding.output
        if output and len(self.finding.trial.cases[0].graph.outputs) > 1:
            self._still_fails(needed_nodes(self.nodes, [output]), [output])

    def _still_fails(self, nodes: Sequence[Node], outputs: Sequence[str] | None = None) -> bool:
        """A part's outputs are only what the rest of the model reads: any other would keep nodes from fusing."""
        if outputs is None:
            inside = set(nodes)
            wanted = {name for node in self._case.nodes if node not in inside for name in node.reads}
            wanted.update(self._case.graph.outputs)
            outputs = [name for node in nodes for name in node.outputs if name in wanted]
        if outputs and (finding := self._judge.probe(self._case.cut(nodes, outputs, self._values))):
            self.nodes, self.finding = nodes, finding
            return True
        return False
