"""Each check passes what is right, and fails a wrong kernel, gradient or shape rule."""

import subprocess
import sys

import numpy as np
import onnxruntime.backend
import pytest
from hypothesis import given, settings
from onnx import helper

import sardonyx as sx
from sardonyx.testing import (
    assert_device_checks,
    assert_gradient_checks,
    assert_reference_checks,
    open_engine,
    strategies,
)

X = np.random.default_rng(0).uniform(-2, 2, (3, 19)).astype(np.float32)
CUBE = helper.make_node("Cube", ["x"], ["y"], domain="test")
quick = settings(max_examples=10, deadline=None, derandomize=True, database=None)


class Cube(sx.Operator):
    domain = "test"

    def reference(self, x):
        return x**3

    def infer(self, x):
        return x.plain()

    def gradient(self, b, back, x):
        return back.grad * 3 * x * x


def cube(**rules):
    return [type("Cube", (Cube,), rules)]


def last_is_off(x, by):
    factors = np.ones(x.shape, x.dtype)
    factors.flat[-1] = by
    return factors


def test_sound_rules_pass(device):
    assert_device_checks(["reference", "cpu"], CUBE, [X], [0], new_ops=[Cube])
    assert_reference_checks(device, CUBE, [X], lambda x: [x.astype(np.float64) ** 3], new_ops=[Cube])
    assert_gradient_checks(device, CUBE, [X], 0, [0], new_ops=[Cube])


def test_a_wrong_kernel_is_named_with_its_worst_element():
    wrong = cube(reference=lambda self, x: x**3 * last_is_off(x, 2))
    x = np.full((2, 3), 2, np.float32)
    details = r"output 'y': 1 of 6 elements differ; the worst is at \[1, 2\]: 16.0, expected 8.0"
    with pytest.raises(AssertionError, match=f"Cube on reference, {details}"):
        assert_reference_checks("reference", CUBE, [x], lambda x: x**3, new_ops=wrong)
    with pytest.raises(AssertionError, match=f"Cube on cpu against reference, {details}"):
        assert_device_checks(["reference", open_engine("cpu", new_ops=wrong)], CUBE, [x], [0], new_ops=[Cube])


@pytest.mark.parametrize(
    "kernel",
    [lambda x: x**3 * last_is_off(x, np.nan), lambda x: (x**3)[None], lambda x: x.astype(np.float64) ** 3],
    ids=["nan", "shape", "type"],
)
def test_no_tolerance_excuses(kernel):
    wrong = cube(reference=lambda self, x: kernel(x), infer=sx.Operator.infer)
    with pytest.raises(AssertionError):
        assert_reference_checks("reference", CUBE, [X], lambda x: x**3, 1e9, new_ops=wrong)


def test_large_integers_are_compared_exactly():
    with pytest.raises(AssertionError, match=str(2**60 + 1)):
        assert_reference_checks(
            "reference", helper.make_node("Abs", ["x"], ["y"]), [np.array([2**60])], lambda x: x + 1
        )


@pytest.mark.parametrize(
    "rule",
    [
        lambda self, x: x.with_shape(x.dims[::-1]),
        lambda self, x: x.with_dtype(np.dtype(np.float64)),
        lambda self, x: x.plain() if isinstance(x.dims[0], int) else x.with_shape([x.dims[0] + 1, 19]),
    ],
    ids=["shape", "type", "only when symbolic"],
)
def test_a_wrong_shape_rule_fails(rule):
    with pytest.raises(AssertionError, match="the shape rule infers"):
        assert_reference_checks("reference", CUBE, [X], lambda x: x**3, new_ops=cube(infer=rule))
    engines = [open_engine(name, new_ops=[Cube]) for name in ("reference", "cpu")]
    with pytest.raises(AssertionError, match="the shape rule infers"):
        assert_device_checks(engines, CUBE, [X], [0], new_ops=cube(infer=rule))


@pytest.mark.parametrize(
    ("rule", "x", "message"),
    [
        (lambda b, g, x: g * 3 * x * x * last_is_off(X, 1.1), X, r"1 of 57 elements differ; the worst is at \[2, 18\]"),
        (lambda b, g, x: 3 * x * x, X, "57 elements differ"),
        (lambda b, g, x: g * 0, X / 100, "57 elements differ"),
    ],
    ids=["one element", "ignores the incoming gradient", "small but not zero"],
)
def test_a_wrong_gradient_fails(rule, x, message):
    wrong = cube(gradient=lambda self, b, back, x: rule(b, back.grad, x))
    with pytest.raises(AssertionError, match=f"Cube on reference, gradient of 'y' for input 'x': .*{message}"):
        assert_gradient_checks("reference", CUBE, [x], 0, [0], new_ops=wrong)


def test_an_input_that_decides_a_shape_has_no_slope():
    with pytest.raises(sx.Error, match="changes an output's shape"):
        assert_gradient_checks("reference", helper.make_node("Range", ["a", "b", "c"], ["y"]), [1.0, 5.0, 2.0], 0, [0])


def test_a_kink_within_the_step_is_no_failure():
    assert_gradient_checks("reference", helper.make_node("Relu", ["x"], ["y"]), [X / 50], "x", ["y"])


@pytest.mark.parametrize(
    "engine", ["onnxruntime", "onnx.reference", onnxruntime.backend, "onnxruntime.backend"], ids=str
)
def test_other_engines(engine):
    op = helper.make_node("Softmax", ["x"], ["y"], axis=0)
    assert_device_checks(["reference", engine], op, [X], [0], threshold=1e-5)
    assert_reference_checks(engine, op, [X], lambda x: [np.exp(x) / np.exp(x).sum(0)])
    assert_gradient_checks(engine, op, [X], 0, [0])


def test_an_engine_without_float64_is_differenced_in_float32():
    op = helper.make_node("Conv", ["x", "w"], ["y"])
    assert_gradient_checks("onnxruntime", op, [X[None], X[None, :, :4]], "w", [0])


def test_absent_inputs_and_old_opsets():
    clip = helper.make_node("Clip", ["x", "", "high"], ["y"])
    assert_reference_checks("reference", clip, [X, None, np.float32(1)], lambda x, _, high: np.minimum(x, high))
    assert_reference_checks("reference", clip, [X, np.float32(1)], np.minimum)
    old = helper.make_node("Clip", ["x"], ["y"], max=1.0)
    assert_reference_checks("reference", old, [X], lambda x: np.minimum(x, 1), opset=6)
    assert_gradient_checks("reference", old, [X], 0, [0], opset=6)


@pytest.mark.parametrize(
    ("devices", "outputs", "pinned", "message"),
    [
        (["cpu"], [0], None, "two different devices"),
        (["cpu", "cpu"], [0], None, "two different devices"),
        (["cpu", "gpu"], [0], None, "unknown engine 'gpu'"),
        (["reference", "cpu"], [], None, "no output of Cube is left to check"),
        (["reference", "cpu"], [1], None, "has no output 1"),
        (["reference", "cpu"], [0], {"iter": "host"}, "has no input 'iter'"),
    ],
)
def test_a_check_that_could_not_fail_is_refused(devices, outputs, pinned, message):
    with pytest.raises(sx.Error, match=message):
        assert_device_checks(devices, CUBE, [X], outputs, pinned, new_ops=[Cube])


@quick
@given(
    strategies.broadcastable_tensors(2, strategies.dtypes("float", "narrow", "signed", "unsigned")),
    strategies.devices(),
)
def test_strategies_for_broadcasting(inputs, device_name):
    assert_reference_checks(device_name, helper.make_node("Max", ["a", "b"], ["y"]), inputs, np.maximum)


@quick
@given(strategies.tensors(3, strategies.dtypes()), strategies.tensor(shape=(2, 0)), strategies.device_lists())
def test_strategies_for_one_shape(inputs, empty, devices):
    assert len({(each.dtype, each.shape) for each in inputs}) == 1
    assert (empty.dtype, empty.shape) == (np.float32, (2, 0))
    assert_device_checks(devices, helper.make_node("Concat", ["a", "b", "c"], ["y"], axis=0), inputs, [0])


def test_only_the_strategies_need_hypothesis():
    script = """
import sys
sys.modules["hypothesis"] = sys.modules["onnxruntime"] = None
import sardonyx.testing
print("onnx.reference" in sys.modules)
import sardonyx.testing.strategies
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stdout == "False\n"
    assert "pip install 'sardonyx[testing]'" in result.stderr


@pytest.mark.parametrize("wrap", [lambda items: items, lambda items: [items], lambda items: (items,)])
def test_a_reference_may_give_a_sequence(wrap):
    node = helper.make_node("SequenceConstruct", ["a", "b"], ["y"])
    assert_reference_checks("reference", node, [X, -X], lambda a, b: wrap([a, b]))
    with pytest.raises(AssertionError, match="elements differ"):
        assert_reference_checks("reference", node, [X, -X], lambda a, b: wrap([b, a]))
