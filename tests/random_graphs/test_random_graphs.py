"""A short run, and proof that each of the checks can fail."""

import os
from collections import Counter

import numpy as np
import onnx
import pytest

import sardonyx as sx
from sardonyx.backends.cpu.binding import Binding, Trap
from sardonyx.comparison.case import Case
from sardonyx.comparison.engines import open_engine
from sardonyx.comparison.judge import Trial
from sardonyx.ops.elementwise import arithmetic
from sardonyx.runtime.artifact_cache import ArtifactCache
from tests.random_graphs.draft import walk
from tests.random_graphs.isolation import outcomes
from tests.random_graphs.misbehavior import misbehave
from tests.random_graphs.oracle import GraphJudge
from tests.random_graphs.trial import FULLY_COMPILED, Outcome, check, model_of
from tests.support.models import parse


def test_cpu_agrees_with_the_reference(tmp_path):
    results = list(outcomes(range(200), tmp_path))
    findings = [f"seed {each.seed}: {each.finding}" for each in results if each.finding]
    assert not findings, "\n".join(findings)
    kinds = Counter(kind for each in results for kind in each.kinds)
    assert kinds[FULLY_COMPILED] > 150
    expected = {
        *("Scan bodies", "Loop bodies", "If bodies", "nested bodies", "local functions", "float16", "outliers"),
        *("gradients confirmed by finite differences", "loaded from the cache", "thresholds lowered"),
    }
    assert {kind for kind in expected if kinds[kind] < 5} == set()


def test_graphs_are_valid_and_repeatable():
    for seed in range(200):
        model, *_ = model_of(seed)
        onnx.checker.check_model(model, full_check=True)
        assert model == model_of(seed)[0]


@pytest.mark.skipif(os.name != "posix", reason="only there does an exit status name a signal")
def test_the_run_goes_on_after_a_death_a_hang_and_an_exception(tmp_path, monkeypatch):
    monkeypatch.delenv("SARDONYX_VERIFY")
    died, hung, raised, passed = outcomes(range(4), tmp_path, misbehave, seconds=3)
    assert died == Outcome(0, finding="the process died with SIGTERM")
    assert hung == Outcome(1, finding="no result after 3 seconds")
    assert "ValueError: a bug" in raised.finding
    assert passed == Outcome(3, {"1"})


def findings(engine, seeds):
    return filter(None, (check(seed, engine).finding for seed in seeds))


@pytest.mark.parametrize("op_type", ["Mul", "Scan"])
def test_a_slightly_wrong_kernel_is_found_and_reduced_to_one_node(op_type):
    class Mul(sx.Operator):
        def reference(self, a, b):
            return a * b * 1.001 if a.dtype == np.float32 else a * b

    def is_suitable(seed):
        model, _, variables = model_of(seed)
        return not variables and any(
            node.op_type == op_type and any(each.op_type == "Mul" for each in walk([node])) for node in model.graph.node
        )

    reports = findings(open_engine("reference", new_ops=[Mul]), filter(is_suitable, range(200)))
    reduced = (onnx.parser.parse_model(each[each.index("<") :]) for each in reports)
    assert any([node.op_type for node in model.graph.node] == [op_type] for model in reduced)


def test_a_slightly_wrong_gradient_rule_is_found(monkeypatch):
    monkeypatch.setattr(arithmetic.Sub, "gradient", lambda self, b, back, *_: (back.grad, back.grad * -1.001))
    assert any("along a random direction" in each for each in findings("reference", range(0, 500, 5)))


@pytest.mark.traps
def test_an_unexplained_trap_is_found(monkeypatch):
    monkeypatch.setattr(Binding, "run", lambda *_: Trap("for no reason"))
    assert check(1).finding.startswith("the whole graph ran on NumPy: for no reason")


def test_an_artifact_that_is_not_loaded_is_found(monkeypatch):
    monkeypatch.setattr(ArtifactCache, "find", lambda *_: None)
    assert check(7).finding.startswith("a second evaluator did not load from the cache")


def trial_of(model, feeds, error):
    case, (expected,) = Case(model, feeds), sx.Evaluator(model, "reference").run(None, feeds)
    return Trial((case, case), ([expected], [expected + np.float32(error)]))


def test_an_outlier_hides_no_error_in_elements_that_it_does_not_reach():
    model = parse("g (float[9] x) => (float[9] y) { axis = Constant<value_int = 0>() y = CumSum(x, axis) }")
    x = np.linspace(1, 2, 9, dtype=np.float32)
    trial = trial_of(model, {"x": np.where(np.arange(9) == 2, np.float32(1e7), x)}, 0.01)
    assert GraphJudge(()).examine(trial) is None
    assert GraphJudge((), ordinary={"y": x.cumsum()}).examine(trial).difference.bad == 2


def test_winograds_rounding_does_not_excuse_the_spread_of_an_outlier():
    model = parse("g (float[1, 1, 8, 8] x, float[1, 1, 3, 3] w) => (float[1, 1, 6, 6] y) { y = Conv(x, w) }")
    x, beside = np.ones((1, 1, 8, 8), np.float32), np.zeros((6, 6))
    x[0, 0, 0, 0], beside[1, 1] = 1e7, 1e-4
    trial = trial_of(model, {"x": x, "w": np.full((1, 1, 3, 3), 1 / 9, np.float32)}, beside)
    assert GraphJudge(()).examine(trial).difference.index == (0, 0, 1, 1)


@pytest.mark.parametrize(("offset", "is_excused"), [(1, False), (1e5, True)])
def test_rounding_inside_a_body_excuses_only_what_it_can_cause(offset, is_excused):
    model = parse(f"""g (float[2, 9] x) => (float[2, 9] y) {{
        y = Scan<num_scan_inputs = 1, body = b (float[9] row) => (float[9] same) {{
            k = Constant<value_float = {offset:.1f}>() moved = Add(row, k) same = Sub(moved, k) }}>(x) }}""")
    trial = trial_of(model, {"x": np.linspace(0.1, 0.9, 18, dtype=np.float32).reshape(2, 9)}, 0.01)
    assert (GraphJudge(()).examine(trial) is None) == is_excused
