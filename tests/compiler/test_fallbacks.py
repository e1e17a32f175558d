"""What is not compiled says so and why, and a bug is never taken for that."""

import logging

import numpy as np
import pytest

import sardonyx as sx
from sardonyx.errors import RunError, UnsupportedError
from tests.cpu.plans import compiled, floats, model_of

RANGE = model_of("""g (float[n] x) => (y) <float zero = {0}, float one = {1}> {
    a = Neg(x)  end = ReduceL1<keepdims = 0>(a)  [steps] b = Range(zero, end, one)  y = Abs(b) }""")
FEEDS = {"x": floats(5)}


def test_a_fallback_is_logged_with_its_reason(caplog):
    caplog.set_level(logging.INFO, "sardonyx")
    sx.Evaluator(RANGE).run(None, FEEDS)
    (record,) = caplog.records
    assert "Range node 'steps'" in record.message and "depends on data" in record.message


def test_it_can_be_refused():
    evaluator = sx.Evaluator(RANGE, fallback=False)
    for _ in range(2):
        with pytest.raises(UnsupportedError, match=r"fallback=False.*Range node 'steps'.*depends on data"):
            evaluator.run(None, FEEDS)
    assert [step.kind for step in evaluator.plan(FEEDS)] == ["reduction", "fallback", "graph break"]
    np.testing.assert_array_equal(evaluator.run(["a"], FEEDS)[0], -FEEDS["x"])


@pytest.mark.traps
def test_so_can_a_whole_graph_that_the_reference_takes_over():
    model = model_of("g (float[1, 64, 28, 28] x, float[64, 64, 3, 3] w) => (y) { y = Conv(x, w) }")
    feeds = {"x": np.ones((1, 64, 28, 28), np.float32), "w": np.full((64, 64, 3, 3), np.inf, np.float32)}
    assert (sx.Evaluator(model).run(None, feeds)[0] == np.inf).all()
    with pytest.raises(UnsupportedError, match="weight not finite"):
        compiled(model).run(None, feeds)


def test_bad_data_is_still_an_error_of_the_run():
    with pytest.raises(RunError, match=r"Gather.*7"):
        compiled(model_of("g (float[n] x, int64 i) => (y) { y = Gather(x, i) }")).run(None, {**FEEDS, "i": 7})


@pytest.mark.parametrize("rule", ["infer", "lower", "decompose"])
@pytest.mark.parametrize("error", [ValueError, OverflowError, KeyError])
def test_a_bug_in_a_rule_is_not_a_fallback(rule, error):
    def broken(self, *inputs):
        raise error("a bug")

    rules = {"reference": lambda self, x: -x, "infer": lambda self, x: x, rule: broken}
    evaluator = sx.Evaluator(
        model_of("g (float[n] x) => (y) { y = Neg(x) }"), new_ops=[type("Neg", (sx.Operator,), rules)]
    )
    with pytest.raises(error, match="a bug"):
        evaluator.run(None, FEEDS)


def test_a_plan_needs_only_shapes_and_runs_nothing():
    class Neg(sx.Operator):
        def reference(self, x):
            pytest.fail("it ran")

        def infer(self, x):
            return x

    model = model_of("g (float[n, 300] x, float[300, 8] w) => (y) { a = Neg(x)  y = MatMul(a, w) }")
    evaluator, huge = sx.Evaluator(model, new_ops=[Neg]), (10**9, 300)
    for x in (huge, sx.TensorType(np.dtype("float32"), huge), np.broadcast_to(np.float32(0), huge)):
        assert [(step.kind, step.sizes) for step in evaluator.plan({"x": x})] == [
            ("fallback", ()),
            ("gemm", (*huge, 8)),
        ]
        assert "1 run on the reference" in evaluator.explain({"x": x})
    with pytest.raises(sx.Error, match=r"'x' must be float32\[n, 300\]"):
        evaluator.explain({"x": (4, 5)})
    with pytest.raises(sx.Error, match=r"'x'.*missing"):
        evaluator.explain()
