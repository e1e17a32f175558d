"""Whether two engines truly disagree on a case, and which of them is wrong."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from sardonyx.comparison import referee
from sardonyx.comparison.case import Case
from sardonyx.comparison.difference import Difference, Tolerance, elements, measure
from sardonyx.comparison.engines import Engine
from sardonyx.errors import Error, RunError

#: An engine is blamed only if it is this many times further from the float64 result than the other.
_CLEARLY = 10


@dataclass(frozen=True)
class Trial:
    """One case for each engine, mostly the same one, and what came of it: the outputs, or the failure."""

    cases: tuple[Case, Case]
    results: tuple[list[Any] | RunError, list[Any] | RunError]


@dataclass(frozen=True)
class Finding:
    """A disagreement that rounding does not explain: in the value `output`, or because one engine fails."""

    trial: Trial
    output: str = ""
    difference: Difference | None = None

    def __str__(self) -> str:
        failure = next((each for each in self.trial.results if isinstance(each, RunError)), None)
        return str(failure or f"{self.output!r}: {self.difference}")


@dataclass(frozen=True)
class Judge:
    engines: tuple[Engine, Engine]
    tolerance: Tolerance
    #: Whether a difference beyond the tolerance is let pass if the model amplifies rounding that much.
    excuse_rounding: bool = True

    def run(self, first: Case, second: Case | None = None) -> Trial:
        """Raises if an engine declines its model, or if both fail."""
        cases = first, second or first
        left, right = (_attempt(engine, case) for engine, case in zip(self.engines, cases, strict=True))
        if isinstance(left, RunError) and isinstance(right, RunError):
            raise left
        return Trial(cases, (left, right))

    def examine(self, trial: Trial) -> Finding | None:
        left, right = trial.results
        if isinstance(left, RunError) or isinstance(right, RunError):
            return Finding(trial)
        measured = enumerate(measure(*pair, self.tolerance) for pair in zip(left, right, strict=True))
        found = {index: difference for index, difference in measured if difference.differs}
        if found and self.excuse_rounding:
            for slacks in referee.rounding_slack(trial.cases[0]):
                found = {
                    index: difference
                    for index, difference in found.items()
                    if not self._is_excused(left[index], right[index], slacks[index])
                }
                if not found:
                    break
        if not found:
            return None
        first = min(found)
        return Finding(trial, trial.cases[1].graph.outputs[first], found[first])

    def probe(self, first: Case, second: Case | None = None) -> Finding | None:
        """For a part of a model: one that cannot be run shows nothing."""
        try:
            return self.examine(self.run(first, second))
        except Error:
            return None

    def blame(self, finding: Finding) -> tuple[int | None, tuple[float, float] | None]:
        """Which engine is wrong, if that can be told, and the largest error of each against the float64 run."""
        case = finding.trial.cases[0]
        left, right = finding.trial.results
        if isinstance(left, RunError) or isinstance(right, RunError):
            return int(isinstance(right, RunError)), None
        if (exact := referee.in_float64(case)) is None:
            return None, None
        index = finding.trial.cases[1].graph.outputs.index(finding.output)
        first, second = (self._error(exact[index], results[index]) for results in (left, right))
        wrong = 0 if first > _CLEARLY * second else 1 if second > _CLEARLY * first else None
        return wrong, (first, second)

    def _is_excused(self, left: Any, right: Any, slack: referee.Slack) -> bool:
        if elements(left).size == elements(right).size == slack.margins.size:
            return not measure(left, right, self.tolerance, slack.margins).differs
        return slack.changes_shape

    def _error(self, exact: Any, result: Any) -> float:
        """Infinite if the two differ in more than finite numbers."""
        finite_only = replace(self.tolerance, rtol=0, atol=float("inf"), any_float=True)
        difference = measure(exact, result, finite_only)
        are_integers = isinstance(difference.expected, int)
        return float("inf") if difference.differs and not are_integers else difference.absolute


def _attempt(engine: Engine, case: Case) -> list[Any] | RunError:
    try:
        return engine.run(case.source, case.feeds)
    except RunError as error:
        return error
