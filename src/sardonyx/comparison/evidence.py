"""Which outputs a run really put to the test. Any two models agree where both give only NaN, or nothing."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from sardonyx.comparison.case import Case, element_reads
from sardonyx.comparison.difference import describe, elements, is_inexact, numbers
from sardonyx.comparison.judge import Trial
from sardonyx.errors import RunError
from sardonyx.ir.types import TensorType


class Evidence(NamedTuple):
    #: How many outputs were put to the test.
    tested: int
    #: For each output that other inputs might put to the test, why these did not.
    gaps: list[str]


def weigh(trial: Trial, values: tuple[Mapping[str, Any], Mapping[str, Any]], drawn: Collection[str]) -> Evidence:
    """`values` are the intermediate values of each side. A `drawn` output was handed to both, and shows nothing."""
    (first, second), (left, right) = trial.cases, trial.results
    assert not isinstance(left, RunError) and not isinstance(right, RunError)
    lost = _lost_to_nan(first, values[0]), _lost_to_nan(second, values[1])
    tested, gaps = 0, []
    for our, name, expected, actual in zip(first.graph.outputs, second.graph.outputs, left, right, strict=True):
        if name in drawn or _is_always_empty(second, name, actual):
            continue
        if first is not second and describe(expected, any_float=True) != describe(actual, any_float=True):
            gaps.append(f"{name!r} is {describe(expected)} on one side and {describe(actual)} on the other")
        elif not (elements(expected).size or elements(actual).size):
            gaps.append(f"{name!r} is empty")
        elif our in lost[0] and lost[1].get(name, name) != name:
            gaps.append(f"{name!r} comes from {lost[1][name]!r}, which is all NaN")
        elif _has_no_finite(expected) or _has_no_finite(actual):
            gaps.append(f"{name!r} is all NaN or infinite")
        else:
            tested += 1
    return Evidence(tested, gaps)


def _lost_to_nan(case: Case, values: Mapping[str, Any]) -> dict[str, str]:
    """The values that the feeds reach only through a tensor of NaNs, each with the first such tensor.

    They need not be NaN themselves: an ArgMax or a comparison turns NaN into an ordinary value.
    """
    reached, lost = set(case.feeds), dict[str, str]()
    for node in case.nodes:
        reads = element_reads(node)
        cause = next((lost[name] for name in reads if name in lost), None)
        for name in node.outputs:
            flat = elements(values.get(name))
            if _has_no_finite(flat) and np.isnan(numbers(flat)).all():
                lost[name] = cause or name
            elif reached.intersection(reads):
                reached.add(name)
            elif cause:
                lost[name] = cause
    return lost


def _has_no_finite(value: Any) -> bool:
    flat = elements(value)
    if not (flat.size and is_inexact(flat.dtype)):
        return False
    return not (np.isfinite(numbers(flat[:1])).any() or np.isfinite(numbers(flat)).any())  # The first mostly tells.


def _is_always_empty(case: Case, name: str, value: Any) -> bool:
    declared = case.graph.types.get(name)
    return not elements(value).size and (
        value is None or (isinstance(declared, TensorType) and 0 in (declared.shape or ()))
    )
