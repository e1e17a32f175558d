"""Comparing a float model with its quantized form. Every layer differs, so the fault is the one that matters most."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from functools import cached_property
from typing import TypeVar

from sardonyx.comparison.difference import measure
from sardonyx.comparison.encodings import is_quantized, with_shared_integers
from sardonyx.comparison.judge import Finding, Trial
from sardonyx.comparison.layers import QuantizedLayer, main_node
from sardonyx.comparison.locator import Locator, Statuses
from sardonyx.comparison.matching import ValuePair, float_values, match_values, quantized_values
from sardonyx.comparison.ranking import Ranker, Side, float_nodes
from sardonyx.comparison.report import Fault, Report, Row
from sardonyx.errors import Error, RunError

T = TypeVar("T")


class QuantizationLocator(Locator):
    """For two models of which exactly one is quantized. Either may come first."""

    def report(self) -> Report:
        if any(isinstance(each, RunError) for each in self._untouched.results):
            return super().report()
        original, quantized = self._ordered(*map(Side, (self._first, self._second), self._judge.engines))
        try:
            quantized = quantized._replace(case=with_shared_integers(quantized.case))
            expected, actual = float_values(*original), quantized_values(*quantized)
            pairs = match_values(original.case, expected, quantized.case, actual)
            ranker = Ranker(original, quantized, pairs)
            layers = ranker.rank()
        except Error as error:
            self._notes.append(f"The layers cannot be ranked: {error}.")
            return super().report()
        if unranked := ranker.unranked():
            more = f" and {len(unranked) - 1} more" * (len(unranked) > 1)
            self._notes.append(f"Not ranked, since no value after it could be matched: {unranked[0]}{more}.")
        self._values = self._ordered(expected, actual)

        # Quantization explains a difference, so there is no need to ask whether rounding could.
        finding = replace(self._judge, excuse_rounding=False).examine(self._untouched)
        if finding is None:
            fault, faulty = None, None
        elif layers:
            fault, faulty = self._layer_fault(ranker, layers[0]), layers[0].values
        else:
            fault, faulty = self._fault(finding), ()
        statuses = Statuses(original.case, faulty)
        names = {pair.name for pair in pairs}
        outputs = [_labelled(row, statuses, names) for row in self._output_rows(statuses)]
        values = [_labelled(self._pair_row(pair, statuses), statuses, names) for pair in pairs]
        return Report(self._names(), outputs, values, fault, self._notes, layers)

    def _ordered(self, left: T, right: T) -> tuple[T, T]:
        """From first and second to float and quantized, or back."""
        return (right, left) if self._is_first_quantized else (left, right)

    @cached_property
    def _is_first_quantized(self) -> bool:
        return any(map(is_quantized, self._first.nodes))

    def _layer_fault(self, ranker: Ranker, layer: QuantizedLayer) -> Fault:
        isolated = ranker.trial(layer)
        trial = Trial(self._ordered(*isolated.cases), self._ordered(*isolated.results))
        (left, right), expected = trial.results, isolated.results[0]
        assert isinstance(left, list) and isinstance(right, list) and isinstance(expected, list)
        finding = Finding(trial, layer.values[0], measure(left[0], right[0], self._judge.tolerance))
        return Fault(layer.quantized_nodes, self._ordered(*self._names())[1], None, finding, expected)

    def _pair_row(self, pair: ValuePair, statuses: Statuses) -> Row:
        left, right = self._ordered(pair.expected, pair.actual)
        row = self._row(pair.name, left, right, measure(left, right, self._judge.tolerance), statuses)
        return replace(row, counterpart=pair.counterpart)


def _labelled(row: Row, statuses: Statuses, matched: Collection[str]) -> Row:
    """The row of a Conv and its Relu names the Conv."""
    node = main_node(float_nodes(statuses.case, [row.name], matched)) if row.name in matched else None
    return replace(row, node=node.name, op_type=node.op_type) if node else row
