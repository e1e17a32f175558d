"""The benchmark of single operators: what it covers, what it refuses to time, and what it reports."""

import numpy as np
import onnx
import pytest

from benchmarks.engines import JUDGE, OURS
from benchmarks.measuring import WrongResult
from benchmarks.operator_cases import FAMILIES, LEFT_OUT
from benchmarks.results import Row
from benchmarks.suites.operators import check, summary


def test_each_operator_has_a_case_or_a_reason():
    timed = {case.op_type for cases in FAMILIES.values() for case in cases}
    standard = {schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain}
    assert standard - timed == standard & set(" ".join(LEFT_OUT.values()).split())


@pytest.mark.parametrize(
    ("right", "wrong"),
    [([0.0, 0.0], [0, 1e-9]), ([1.0, 1.0], [1, np.nan]), ([10**9, 1], [10**9, 2]), ([True], [False]), ([1], [1.0])],
)
def test_a_wrong_result_is_refused(right, wrong):
    check([np.array(right)], [np.array(right)])
    with pytest.raises(WrongResult):
        check([np.array(wrong)], [np.array(right)])


def test_a_summary_names_the_losses_and_the_failures():
    rows = [Row(name, {OURS: 1.0, JUDGE: time}) for name, time in {"A": 8.0, "B": 0.5, "C": 0.25, "D": 1.0}.items()]
    row = summary("family", rows)
    assert (row.ratio, row.notes["lowest"]) == (pytest.approx(1), "C 0.25x, B 0.50x")
    assert summary("family", [*rows, Row("E", {OURS: "its values differ"})]).failed
