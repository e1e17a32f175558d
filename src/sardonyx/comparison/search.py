"""`sx.compare`: from two runs of a model to the node at fault."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence, Sized
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np

from sardonyx.comparison.bisection import bisect
from sardonyx.comparison.case import Case
from sardonyx.comparison.difference import Difference, Tolerance, describe, elements, is_inexact, measure, numbers
from sardonyx.comparison.engines import EngineLike, open_engine
from sardonyx.comparison.evidence import Evidence, weigh
from sardonyx.comparison.judge import Finding, Judge, Trial
from sardonyx.comparison.preparation import GeneratedFeeds, matched_to, open_case, with_feeds
from sardonyx.comparison.randomness import without_randomness
from sardonyx.comparison.report import Fault, Report, Row
from sardonyx.errors import Error, InputError, RunError
from sardonyx.formats.load import ModelSource
from sardonyx.formats.reading import required_inputs
from sardonyx.ir import dtypes
from sardonyx.ops.operator import Operator


def compare(
    model: ModelSource,
    feeds: Mapping[str, Any] | GeneratedFeeds | None = None,
    engines: Sequence[EngineLike] = ("reference", "cpu"),
    *,
    other: ModelSource | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    excuse_rounding: bool = True,
    threads: int | None = None,
    new_ops: Iterable[type[Operator]] = (),
) -> Report:
    """Run `model` on two engines and, if they disagree, find the first node at fault.

    Args:
        feeds: the inputs; None generates them.
        engines: two of "reference", "cpu", "onnxruntime", "onnx.reference" or any `onnx.backend` backend.
        other: a second model for the second engine to run, such as `model` after an optimizer or a quantizer.
        rtol, atol: floats agree within `atol + rtol * |first engine's value|`. By default `rtol` suits the
            element type, and `atol` is `rtol` times the median magnitude of each tensor.
        excuse_rounding: let a larger difference pass if the model amplifies mere rounding that much.
        threads, new_ops: as for `Evaluator`.

    Raises:
        InputError: no fault was found, but the inputs left the outputs all NaN or empty, so agreeing means nothing.
    """
    if isinstance(engines, str) or not isinstance(engines, Sized) or len(engines) != 2:
        raise InputError(f"two engines are needed, not {engines!r}")
    if not all(each is None or (isinstance(each, Real) and 0 <= float(each) < math.inf) for each in (rtol, atol)):
        raise InputError(f"tolerances cannot be negative, infinite or NaN, but rtol is {rtol!r} and atol is {atol!r}")
    if not isinstance(feeds, Mapping | GeneratedFeeds | None):
        raise InputError(f"the feeds must be a dict by name, or None, not {type(feeds).__name__}")
    new_ops = tuple(new_ops)
    left, right = (open_engine(each, threads, new_ops) for each in engines)
    judge = Judge((left, right), Tolerance(rtol, atol, any_float=other is not None), excuse_rounding)
    first, second = open_case(model, new_ops), None if other is None else open_case(other, new_ops)
    feeds = GeneratedFeeds() if feeds is None else feeds
    if not isinstance(feeds, GeneratedFeeds):
        return _on_given_inputs(judge, with_feeds(first, feeds), second)
    if required_inputs(first.graph).keys() <= feeds.given.keys():
        return _on_given_inputs(judge, with_feeds(first, feeds.given), second)
    return _on_generated_inputs(judge, first, second, feeds)


def _on_given_inputs(judge: Judge, first: Case, second: Case | None) -> Report:
    """That two engines give one model's NaNs or empty outputs alike is a result, if the user asked for just those."""
    search = _Search(judge, first, second)
    report = search.report()
    if not report.agree:
        return report
    tested, gaps = search.evidence()
    if not tested and (second or not gaps):
        raise _nothing_to_compare("these", gaps)
    return replace(report, notes=[*report.notes, *(f"On these inputs, {gap}." for gap in gaps)])


def _on_generated_inputs(judge: Judge, first: Case, second: Case | None, feeds: GeneratedFeeds) -> Report:
    """Generated inputs stand for all inputs, so they must put every output to the test."""
    for values, note in feeds.draws(first):
        search = _Search(judge, with_feeds(first, values), second)
        report = search.report()
        if report.agree:
            tested, gaps = search.evidence()
            if gaps or not tested:
                continue
        return replace(report, notes=[*report.notes, note]) if note else report
    raise _nothing_to_compare("generated", gaps)


def _nothing_to_compare(inputs: str, gaps: Sequence[str]) -> InputError:
    if not gaps:
        return InputError("every output is a random draw or always empty, so there is nothing to compare")
    reasons = "; ".join(gaps[:3]) + f"; and so for {len(gaps) - 3} more" * (len(gaps) > 3)
    return InputError(f"{inputs} inputs leave nothing to compare: {reasons}. Give inputs that the model is meant for")


class _Search:
    def __init__(self, judge: Judge, given: Case, other: Case | None) -> None:
        self._judge = judge
        first, second, self._drawn = without_randomness(given, matched_to(given, other) if other else given)
        self._first, self._second = first, second
        self.notes: list[str] = []
        if self._drawn:
            self.notes.append(
                f"Both sides got the same draw for the random values {', '.join(map(repr, self._drawn))}."
            )
        # The untouched model comes first: exposing values can switch off the very fusion that is wrong.
        self._untouched = judge.run(first, second)
        self._exposed = self._run_exposed()
        self._values = _by_name(self._exposed) if self._exposed else ({}, {})
        left, right = self._values
        self._differences = {name: measure(left[name], right[name], judge.tolerance) for name in right if name in left}

    def report(self) -> Report:
        finding = self._in_one_model() if self._first is self._second else self._in_two_models()
        fault = self._fault(finding) if finding else None
        outputs = []
        left, right = self._untouched.results
        if not (isinstance(left, RunError) or isinstance(right, RunError)):
            for name, *pair in zip(self._second.graph.outputs, left, right, strict=True):
                outputs.append((name, pair, measure(pair[0], pair[1], self._judge.tolerance)))
        values = [(name, [side[name] for side in self._values], each) for name, each in self._differences.items()]
        return Report(self._names(), self._rows(outputs, fault), self._rows(values, fault), fault, self.notes)

    def evidence(self) -> Evidence:
        return weigh(self._untouched, self._values, self._drawn)

    def _run_exposed(self) -> Trial | None:
        first = self._first.exposed()
        try:
            return self._judge.run(first, first if self._first is self._second else self._second.exposed())
        except Error as error:
            self.notes.append(f"Intermediate values are not available: {error}.")
            return None

    def _in_one_model(self) -> Finding | None:
        """A wrong node counts even if, for these inputs, the outputs happen not to show it."""
        trusted = self._values[0] or self._values[1]
        for node in self._first.nodes:
            names = [name for name in node.outputs if name]
            is_suspect = any(self._differences.get(name, Difference()).differs for name in names)
            if is_suspect and (finding := self._judge.probe(self._first.cut([node], names, trusted))):
                return finding
        finding = self._judge.examine(self._untouched)
        if finding is None and self._exposed:
            finding = self._judge.examine(self._exposed)
        return bisect(self._judge, finding, trusted) if finding and trusted else finding

    def _in_two_models(self) -> Finding | None:
        """A rewrite may give an old name to a new value, so only the outputs decide; shared names locate."""
        if (whole := self._judge.examine(self._untouched)) is None:
            return None
        left, right = self._values
        shared = [name for name, difference in self._differences.items() if not difference.mismatch]
        converted = {name: _like(left[name], right[name]) for name in shared}
        for name in shared:
            if self._differences[name].differs:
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

    def _rows(self, measured: Iterable[tuple[str, list[Any], Difference]], fault: Fault | None) -> list[Row]:
        producers = {name: node for node in self._second.nodes for name in node.outputs}
        faulty = {name for node in fault.nodes for name in node.outputs} if fault else set()
        downstream = set(faulty)
        for node in self._second.nodes:
            if downstream.intersection(node.reads):
                downstream.update(filter(None, node.outputs))
        rows = []
        for name, (left, right), difference in measured:
            cause = "inherited" if name in downstream else "differs" if fault else "rounding"
            status = "fault" if name in faulty else cause if difference.differs else "agrees"
            label = (producers[name].name, producers[name].op_type) if name in producers else ("", "")
            rows.append(Row(name, describe(left), *label, difference, status, (_non_finite(left), _non_finite(right))))
        return rows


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
