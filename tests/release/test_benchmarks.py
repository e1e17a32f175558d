"""The benchmark's own rules: what it refuses to time, and what it reports."""

from xml.etree import ElementTree

import numpy as np
import pytest

from benchmarks import operations, page, results
from benchmarks.measuring import WrongResult, check
from benchmarks.results import Row, Table
from benchmarks.suites import SUITES
from tests.support.models import parse


@pytest.mark.parametrize("wrong", [[1, 1.001], [1, np.nan], [1]], ids=["values", "NaN", "shape"])
def test_a_wrong_result_is_refused(wrong):
    assert check([np.ones(2)], [np.ones(2)], 1e-4) == 0
    with pytest.raises(WrongResult):
        check([np.array(wrong)], [np.ones(2)], 1e-4)


def test_operations_are_counted_for_the_fed_sizes():
    model = parse("product (float[m, 5] a, float[5, 7] b) => (float[m, 7] y) { y = MatMul(a, b) }")
    assert operations.count(model, {"a": np.ones((3, 5), "f"), "b": np.ones((5, 7), "f")}) == 2 * 3 * 5 * 7


def test_results_accumulate_and_the_page_shows_losses(tmp_path):
    record, manual = tmp_path / "results.json", tmp_path / "page.md"
    for row in (
        Row("ahead", {"ours": 9.0, "peer": 2.0}),
        Row("behind", {"ours": 4.0, "peer": 3.0, "faster peer": 1.0}),
        Row("ahead", {"ours": 1.0, "peer": 2.0, "faster peer": "RuntimeError"}),
        Row("broken", {"ours": "WrongResult", "peer": 2.0}),
    ):
        results.record(record, "core", Table("Core", "command", "hardware", "versions", [row]))
    manual.write_text(f"before\n{page.START}\nstale\n{page.END}\nafter\n")
    page.rewrite(results.read(record), manual)

    text = manual.read_text(encoding="utf-8")
    assert text.startswith("before\n") and text.endswith("\nafter\n") and "stale" not in text
    assert all(part in text for part in ("2.00x", "0.25x (loss)", "WrongResult", "hardware"))
    labels = [each.text for each in ElementTree.parse(tmp_path / "page.svg").findall("{*}text")]
    assert labels[-6:] == ["ahead", "2.00x", "behind", "0.25x", "broken", "no result"]


def test_every_recorded_suite_has_a_place_on_the_page_even_without_its_peer():
    assert {name.split()[0] for name in results.read(results.FILE)} <= SUITES.keys()
