"""Two sides agree only where something was compared."""

import numpy as np
import onnx
import pytest

import sardonyx as sx
from tests.support.command import run_command
from tests.support.faults import wrong_at
from tests.support.models import parse

ENGINES = "reference", "reference"
NEGATIVE = {"x": -np.ones((2, 80), np.float32)}
ALWAYS_NAN = "a = Abs(x) n = Neg(a) l = Log(n)"


def pair(body, outputs="y", inputs="float[n, 80] x"):
    """Two models that differ in the operator that stands for OP."""
    return [parse(f"({inputs}) => ({outputs}) {{ {body.replace('OP', op)} }}") for op in ("Tanh", "Neg")]


@pytest.mark.parametrize(
    ("body", "outputs"),
    [
        ("l = Log(x) a = LpNormalization(l) y = OP(a)", "y"),
        ("l = Acosh(x) a = LpNormalization(l) y = OP(a)", "y"),
        ("l = Sqrt(x) a = LpNormalization(l) y = OP(a) z = Abs(x)", "z, y"),
        ("l = Log(x) a = LpNormalization(l) b = OP(a) y = ArgMax<axis = 1>(b)", "y"),
        ("l = Log(x) a = LpNormalization(l) b = OP(a) y = SequenceConstruct(b)", "y"),
    ],
)
def test_other_inputs_are_drawn_where_normal_ones_give_nan(body, outputs):
    first, second = pair(body, outputs)
    assert not sx.compare(first, None, ENGINES, other=second).agree
    report = sx.compare(first, None, ENGINES, other=first)
    assert report.agree
    assert "floats were drawn from" in str(report)


@pytest.mark.parametrize(
    ("body", "outputs", "inputs", "reason"),
    [
        (f"{ALWAYS_NAN} y = OP(l)", "y", "float[n, 80] x", "'y' comes from 'l', which is all NaN"),
        (f"{ALWAYS_NAN} y = OP(l) z = Abs(x)", "z, y", "float[n, 80] x", "'y' comes from 'l'"),
        (f"{ALWAYS_NAN} b = OP(l) y = Greater(b, b)", "y", "float[n, 80] x", "'y' comes from 'l'"),
        ("a = OP(x) b = Abs(a) z = Sub(x, x) y = Div(b, z)", "y", "float[n, 80] x", "'y' is all NaN or infinite"),
        ("y = OP(x)", "y", "float[past, 80] x", "'y' is empty"),
        ("a = OP(x) keep = Less(x, x) y = Compress(a, keep)", "y", "float[80] x", "'y' is empty"),
        ("y = OP(x)", "float[0] y", "float[0] x", "always empty"),
    ],
)
def test_generated_inputs_that_show_nothing_give_no_verdict(body, outputs, inputs, reason):
    first, second = pair(body, outputs, inputs)
    for other in (second, None):
        with pytest.raises(sx.Error, match=reason):
            sx.compare(first, None, ENGINES, other=other, excuse_rounding=False)


def test_nan_does_not_hide_a_wrong_engine():
    model = parse("(float[n, 80] x) => (y) { l = Log(x) a = LpNormalization(l) [wrong] y = Neg(a) }")
    assert sx.compare(model, None, ("reference", wrong_at("wrong"))).fault.nodes[0].name == "wrong"


def test_given_inputs():
    first, second = pair("l = Log(x) y = OP(l)")
    with pytest.raises(sx.Error, match="these inputs leave nothing to compare"):
        sx.compare(first, NEGATIVE, ENGINES, other=second)
    report = sx.compare(first, NEGATIVE, ("reference", "onnxruntime"))
    assert report.agree
    assert "On these inputs, 'y' comes from 'l', which is all NaN." in report.notes


def test_an_output_that_is_always_empty_does_not_stop_the_others():
    model = parse("(float[8] x, float[0] e) => (y, float[0] z) { y = Neg(x) z = Neg(e) }")
    assert sx.compare(model, None, ENGINES).agree


def test_two_models_whose_shapes_differ_never_agree():
    model = "(float[80] x) => (y) { e = Exp(x) a = Log(e) keep = Less(a, x) b = Compress(x, keep) y = %s }"
    with pytest.raises(sx.Error, match="on one side and"):
        sx.compare(parse(model % "Abs(b)"), None, ENGINES, other=parse(model % "Neg(x)"))


@pytest.mark.parametrize("name", ["rtol", "atol"])
def test_an_infinite_tolerance_is_refused(name):
    first, second = pair("y = OP(x)")
    with pytest.raises(sx.Error, match="infinite"):
        sx.compare(first, None, ENGINES, other=second, **{name: np.inf})


class TestRandomNodes:
    DROPOUT = (
        "[wrong] a = OP(x) r = Constant<value_float = 0.5>() t = Constant<value = bool {1}>() y = Dropout(a, r, t)"
    )

    def test_a_draw_does_not_hide_what_leads_to_it(self):
        first, second = pair(self.DROPOUT)
        assert sx.compare(first, None, ("reference", "onnxruntime"), other=first).agree
        assert not sx.compare(first, None, ENGINES, other=second).agree
        assert sx.compare(first, None, ("reference", wrong_at("wrong"))).fault.nodes[0].name == "wrong"

    @pytest.mark.parametrize(
        ("node", "agree"),
        [("RandomNormalLike<mean = 0.0>", True), ("RandomNormalLike<mean = 9.0>", False), ("RandomUniformLike", False)],
    )
    def test_only_equal_distributions_share_a_draw(self, node, agree):
        first, second = (
            parse(f"(float[80] x) => (y) {{ n = {each}(x) y = Add(x, n) }}") for each in ("RandomNormalLike", node)
        )
        assert sx.compare(first, None, ENGINES, other=second).agree == agree

    def test_a_draw_alone_gives_no_verdict(self):
        with pytest.raises(sx.Error, match="random draw"):
            sx.compare(parse("() => (y) { y = RandomNormal<shape = [8]>() }"))


def test_the_command_draws_again_or_exits_with_2(tmp_path, capsys):
    paths = tmp_path / "a.onnx", tmp_path / "b.onnx"
    for body, status in (("l = Log(x) a = LpNormalization(l) y = OP(a)", 1), (f"{ALWAYS_NAN} y = OP(l)", 2)):
        for model, path in zip(pair(body), paths, strict=True):
            onnx.save(model, path)
        assert run_command(capsys, "compare", *paths, "--engines", "reference", "--size", "n=3").status == status
