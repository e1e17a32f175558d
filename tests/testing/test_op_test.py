import unittest

import numpy as np
import pytest

import sardonyx as sx
from sardonyx.testing import OpTest, open_engine

X = np.random.default_rng(0).uniform(-2, 2, (3, 5)).astype(np.float32)


class Scale(sx.Operator):
    domain = "test"
    input_names, output_names = ("X",), ("Out",)
    factor = 2.0

    def reference(self, x):
        return x * self.factor

    def infer(self, x):
        return x.plain()

    def gradient(self, b, back, x):
        return back.grad * self.factor


def described(**fields):
    """An `OpTest` as its `setUp` would leave it."""
    usual = {"op_type": "SCALE", "new_ops": [Scale], "inputs": {"X": X}, "outputs": {"Out": 2 * X}}
    test = OpTest()
    vars(test).update(usual | fields)
    return test


def scale(**rules):
    return [type("Scale", (Scale,), rules)]


class TestLeakyRelu(OpTest):
    devices = ("reference", "cpu", "onnxruntime", "onnx.reference")

    def setUp(self):
        self.op_type = "leaky_relu"
        self.inputs, self.attrs, self.outputs = {"X": X}, {"alpha": 2}, {"Y": np.where(X < 0, 2 * X, X)}

    def test_output(self):
        self.check_output()

    def test_grad(self):
        self.check_grad(["X"], "Y")


class TestVariadicSplit(OpTest):
    def setUp(self):
        self.op_type = "split"
        self.inputs, self.attrs = {"input": X, "split": np.array([2, 3])}, {"axis": 1}
        self.outputs = {"outputs": [("left", X[:, :2]), ("right", X[:, 2:])]}

    def test_output(self):
        self.check_output()

    def test_grad(self):
        self.check_grad(["input"], ["left", "right"], no_grad_set={"split"})
        self.check_grad(["input"], "right")


def test_custom_operators_and_optional_inputs():
    described().check_output()
    described(attrs={"factor": 3.0}).check_grad(["X"], "Out")
    described(
        op_type="clip", inputs={"input": X, "max": np.float32(0)}, outputs={"output": X.clip(None, 0)}
    ).check_output()


def test_runs_under_unittest():
    result = unittest.TestResult()
    unittest.defaultTestLoader.loadTestsFromTestCase(TestVariadicSplit).run(result)
    assert (result.testsRun, result.wasSuccessful()) == (2, True)


def test_wrong_rules_fail():
    wrong_kernel = open_engine("cpu", new_ops=scale(factor=2.001))
    with pytest.raises(AssertionError, match=r"Scale on cpu, output 'Out': 15 of 15 elements differ"):
        described(devices=["reference", wrong_kernel]).check_output()
    with pytest.raises(AssertionError, match="the shape rule infers"):
        described(new_ops=scale(infer=lambda self, x: x.with_shape([15]))).check_output()
    with pytest.raises(AssertionError, match="gradient of 'Out' for input 'X'"):
        described(new_ops=scale(gradient=lambda self, b, back, x: back.grad * 2.05)).check_grad(["X"], "Out")


def test_user_defined_gradients_are_those_of_the_mean():
    described().check_grad(["X"], "Out", user_defined_grads=[np.full(X.shape, 2 / 15)])
    with pytest.raises(AssertionError):
        described().check_grad(["X"], "Out", user_defined_grads=[np.full(X.shape, 2 / 14)])


def test_tolerances():
    half = X.astype(np.float16)
    described(inputs={"X": half}, outputs={"Out": np.nextafter(2 * half, np.float16(9))}).check_output()
    with pytest.raises(AssertionError):
        described(inputs={"X": half}, outputs={"Out": half * 2.02}).check_output()
    with_nan = described(inputs={"X": X * np.nan}, outputs={"Out": X * np.nan})
    with_nan.check_output(equal_nan=True)
    with pytest.raises(AssertionError):
        with_nan.check_output()


def test_no_check_set():
    fields = {"op_type": "TopK", "inputs": {"X": X, "K": np.array([1])}}
    test = described(**fields, outputs={"Values": X.max(1, keepdims=True), "Indices": np.full((3, 1), 9)})
    test.check_output(no_check_set=["Indices"])
    with pytest.raises(AssertionError, match="'Indices'"):
        test.check_output()
    with pytest.raises(sx.Error, match="left to check"):
        test.check_output(no_check_set=["Values", "Indices"])


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"op_type": "softmaxx"}, "did you mean 'Softmax'"),
        ({"inputs": {"Z": X}}, "Scale has no input 'Z'; it has X"),
        ({"outputs": {}}, "setUp must set self.outputs"),
        ({"op_type": "add", "inputs": {"A": X}, "outputs": {"C": X}}, r"has the inputs \['A', 'B'\]"),
    ],
)
def test_mistakes_in_a_test(fields, message):
    with pytest.raises(sx.Error, match=message):
        described(**fields).check_output()
