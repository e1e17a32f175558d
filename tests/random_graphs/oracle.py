"""Whether a result is wrong: further from the reference's than rounding can explain."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from sardonyx.comparison.difference import Tolerance, measure
from sardonyx.comparison.judge import Finding, Judge
from sardonyx.comparison.referee import Slack
from sardonyx.errors import RunError
from tests.random_graphs.draft import HALF
from tests.random_graphs.treatments import InFloat64, Rounding, treated

#: A fifth of `compare`'s default for float32. What is ill-conditioned is excused by simulated rounding instead.
TOLERANCE = Tolerance(2e-5)
#: One unit in the last place.
FLOAT16_TOLERANCE = Tolerance(2**-10)
ROUNDING_TRIALS = 8


@dataclass(frozen=True)
class GraphJudge(Judge):
    """The first engine is the reference."""

    tolerance: Tolerance = TOLERANCE
    #: If the feeds hold outliers: the reference's values without them, by name.
    ordinary: Mapping = field(default_factory=dict)

    def examine(self, trial):
        if any(isinstance(each, RunError) for each in trial.results):
            return Finding(trial)
        case, (expected, actual) = trial.cases[0], trial.results
        suspects = [index for index, each in enumerate(actual) if not _is_close(expected[index], each)]
        for slacks in _slacks(case, expected):
            differences = {i: self._measure(case.graph.outputs[i], expected[i], actual[i], slacks[i]) for i in suspects}
            if not (suspects := [index for index, difference in differences.items() if difference.differs]):
                return None
        return Finding(trial, case.graph.outputs[suspects[0]], differences[suspects[0]])

    def _measure(self, name, expected, actual, slack):
        """The tolerance grows with the median magnitude, which an outlier can raise.

        So the elements that the outlier leaves as they were are also held to the tolerance that they had without it.
        """
        tolerance = FLOAT16_TOLERANCE if expected.dtype == HALF else self.tolerance
        difference = measure(expected, actual, tolerance, slack.margins)
        if difference.differs or (ordinary := self.ordinary.get(name)) is None:
            return difference
        return measure(ordinary, np.where(expected == ordinary, actual, ordinary), tolerance, slack.margins)


def _is_close(expected, actual):
    """A quick and stricter test, which most outputs pass."""
    if (expected.dtype, expected.shape) != (actual.dtype, actual.shape):
        return False
    with np.errstate(all="ignore"):
        is_near = expected.dtype.kind == "f" and np.abs(actual / expected - 1) < TOLERANCE.rtol / 2
    return bool(np.all((expected == actual) | is_near))


def _slacks(case, expected):
    """Ever wider margins: none, then by the reference's own distance from float64, then by simulated rounding."""
    slacks = [Slack(np.zeros(each.size)) for each in expected]
    yield slacks
    roundings = (Rounding(seed, sign) for seed in range(ROUNDING_TRIALS) for sign in (1, -1))
    for treatment in (InFloat64(), *roundings):
        for slack, plain, other in zip(slacks, expected, treated(case, treatment)(case.feeds), strict=True):
            with np.errstate(over="ignore"):
                slack.widen(plain, other.astype(plain.dtype))
        yield slacks
