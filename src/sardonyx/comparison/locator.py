"""From two runs of a model to the node at fault."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from sardonyx.comparison.bisection import bisect
from sardonyx.comparison.case import Case
from sardonyx.comparison.difference import Difference, describe, elements, is_inexact, measure, numbers
from sardonyx.comparison.evidence import Evidence, weigh
from sardonyx.comparison.judge import Finding, Judge, Trial
from sardonyx.comparison.report import Fault, Report, Row
from sardonyx.errors import Error, RunError
from sardonyx.ir import dtypes


class Locator:
    """Compares two cases, which are one and the same where only the engines differ."""

    def __init__(self, judge: Judge, first: Case, second: Case, drawn: Sequence[str]) -> None:
        """`drawn` names the random values that both sides share."""
        self._judge, self._first, self._second, self._drawn = judge, first, second, drawn
        self._notes: list[str] = []
        if drawn:
            self._notes.append(f"Both sides got the same draw for the random values {', '.join(map(repr, drawn))}.")
        # The untouched model comes first: exposing values can switch off the very fusion that is wrong.
        self._untouched = judge.run(first, second)
        #: The intermediate values of each side, once `report` has run.
        self._values: tuple[Mapping[str, Any], Mapping[str, Any]] = {}, {}

    def report(self) -> Report:
        if exposed := self._run_exposed():
            self._values = _by_name(exposed)
        left, right = self._values
        differences = {name: measure(left[name], right[name], self._judge.tolerance) for name in right if name in left}
        is_one_model = self._first is self._second
        finding = self._in_one_model(differences, exposed) if is_one_model else self._in_two_models(differences)
        fault = self._fault(finding) if finding else None
        statuses = Statuses(self._second, [name for node in fault.nodes for name in node.outputs] if fault else None)
        values = [self._row(name, left[name], right[name], each, statuses) for name, each in differences.items()]
        return Report(self._names(), self._output_rows(statuses), values, fault, self._notes)

    def evidence(self) -> Evidence:
        return weigh(self._untouched, self._values, self._drawn)

    def _run_exposed(self) -> Trial | None:
        first = self._first.exposed()
        try:
            return self._judge.run(first, first if self._first is self._second else self._second.exposed())
        except Error as error:
            self._notes.append(f"Intermediate values are not available: {error}.")
            return None

    def _in_one_model(self, differences: Mapping[str, Difference], exposed: Trial | None) -> Finding | None:
        """A wrong node counts even if, for these inputs, the outputs happen not to show it."""
        trusted = self._values[0] or self._values[1]
        for node in self._first.nodes:
            names = [name for name in node.outputs if name]
            is_suspect = any(differences.get(name, Difference()).differs for name in names)
            if is_suspect and (finding := self._judge.probe(self._first.cut([node], names, trusted))):
                return finding
        finding = self._judge.examine(self._untouched)
        if finding is None and exposed:
            finding = self._judge.examine(exposed)
        return bisect(self._judge, finding, trusted) if finding and trusted else finding

    def _in_two_models(self, differences: Mapping[str, Difference]) -> Finding | None:
        """A rewrite may give an old name to a new value, so only the outputs decide; shared names locate."""
        if (whole := self._judge.examine(self._untouched)) is None:
            return None
        left, right = self._values
        shared = [name for name, difference in differences.items() if not difference.mismatch]
        converted = {name: _like(left[name], right[name]) for name in shared}
        for name in shared:
            if differences[name].differs:
                parts = self._first.region([name], left, shared), self._second.region([name], converted, shared)
                if finding := self._judge.probe(*parts):
                    return finding
        return whole

    def _fault(self, finding: Finding) -> Fault:
        wrong, errors = self._judge.blame(finding)
        expected = finding.trial.results[wrong == 0]
        assert not isinstance(expected, RunError)
        engine = None if wrong is None else self._names()[wrong]
        return Fault(finding.trial.cases[1].nodes, engine, errors, finding, expected)

    def _names(self) -> tuple[str, str]:
        left, right = (engine.name for engine in self._judge.engines)
        if self._first is not self._second:
            return f"the first model on {left}", f"the second model on {right}"
        return (left, right) if left != right else (f"the first {left}", f"the second {right}")

    def _output_rows(self, statuses: Statuses) -> list[Row]:
        left, right = self._untouched.results
        if isinstance(left, RunError) or isinstance(right, RunError):
            return []
        return [
            self._row(name, expected, actual, measure(expected, actual, self._judge.tolerance), statuses)
            for name, expected, actual in zip(statuses.case.graph.outputs, left, right, strict=True)
        ]

    def _row(self, name: str, left: Any, right: Any, difference: Difference, statuses: Statuses) -> Row:
        node = statuses.case.producers.get(name)
        label = (node.name, node.op_type) if node else ("", "")
        non_finite = _non_finite(left), _non_finite(right)
        return Row(name, describe(left), *label, difference, statuses.of(name, difference), non_finite)


class Statuses:
    """Where the values of a case lie in relation to the `faulty` ones, which are None if there is no fault."""

    def __init__(self, case: Case, faulty: Iterable[str] | None) -> None:
        self.case = case
        self._elsewhere = "rounding" if faulty is None else "differs"
        self._faulty = set(faulty or ())
        self._downstream = set(self._faulty)
        for node in case.nodes:
            if self._downstream.intersection(node.reads):
                self._downstream.update(filter(None, node.outputs))

    def of(self, name: str, difference: Difference) -> str:
        if name in self._faulty:
            return "fault"
        if not difference.differs:
            return "agrees"
        return "inherited" if name in self._downstream else self._elsewhere


def _by_name(trial: Trial) -> tuple[dict[str, Any], dict[str, Any]]:
    """The outputs on each side; none for an engine that failed."""
    left, right = (
        {} if isinstance(results, RunError) else dict(zip(case.graph.outputs, results, strict=True))
        for case, results in zip(trial.cases, trial.results, strict=True)
    )
    return left, right


def _like(value: Any, model: Any) -> Any:
    return value.astype(model.dtype) if isinstance(value, np.ndarray) and dtypes.is_float(value.dtype) else value


def _non_finite(value: Any) -> int:
    flat = elements(value)
    return int(np.count_nonzero(~np.isfinite(numbers(flat)))) if is_inexact(flat.dtype) else 0
