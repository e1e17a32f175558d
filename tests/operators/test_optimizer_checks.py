"""The optimizer operators, through the test kit, as Caffe2 and Paddle test theirs."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import helper

from sardonyx.testing import OpTest, assert_device_checks, assert_reference_checks, strategies

fractions = st.floats(0.01, 0.99).map(np.float32).map(float)


@pytest.mark.parametrize("outputs", [3, 4])
@settings(max_examples=15, deadline=None, derandomize=True, database=None)
@given(strategies.tensors(4), st.integers(0, 10_000), fractions, fractions, fractions, fractions)
def test_caffe2_adam(outputs, tensors, iteration, lr, beta1, beta2, epsilon):
    def adam(param, moment_1, moment_2, grad, lr, iteration):
        t = iteration[0] + 1
        moment_1 = beta1 * moment_1 + (1 - beta1) * grad
        moment_2 = beta2 * moment_2 + (1 - beta2) * grad**2
        step = np.sqrt(1 - beta2**t) / (1 - beta1**t) * moment_1 / (np.sqrt(moment_2) + epsilon)
        return (param + lr[0] * step, moment_1, moment_2, step)[:outputs]

    op = helper.make_node(
        "Caffe2Adam",
        ["param", "mom1", "mom2", "grad", "lr", "iter"],
        ["output_param", "output_mom1", "output_mom2", "output_grad"][:outputs],
        domain="sardonyx.training",
        beta1=beta1,
        beta2=beta2,
        epsilon=epsilon,
    )
    param, moment_1, moment_2, grad = tensors
    inputs = [param, moment_1, np.abs(moment_2), grad, np.array([lr], np.float32), np.array([iteration])]
    assert_reference_checks("reference", op, inputs, adam)
    assert_device_checks(["reference", "cpu"], op, inputs, range(outputs), {"iter": "host"}, threshold=1e-3)


class TestAdadelta(OpTest):
    attrs = {"rho": 0.8, "epsilon": 1e-3}  # noqa: RUF012

    def setUp(self):
        generator = np.random.default_rng(0)
        param, grad = generator.uniform(-1, 1, (2, 102, 105)).astype(np.float32)
        squared_grad, squared_update = generator.random((2, 102, 105), np.float32)
        rho, epsilon = self.attrs.get("rho", 0.95), self.attrs.get("epsilon", 1e-6)
        new_squared_grad = rho * squared_grad + (1 - rho) * grad**2
        update = -grad * np.sqrt((squared_update + epsilon) / (new_squared_grad + epsilon))

        self.op_type = "adadelta"
        self.inputs = {"Param": param, "Grad": grad, "AvgSquaredGrad": squared_grad, "AvgSquaredUpdate": squared_update}
        self.outputs = {
            "ParamOut": param + update,
            "AvgSquaredGradOut": new_squared_grad,
            "AvgSquaredUpdateOut": rho * squared_update + (1 - rho) * update**2,
        }

    def test_output(self):
        self.check_output()


class TestAdadeltaWithDefaults(TestAdadelta):
    attrs = OpTest.attrs


class TestAdam(OpTest):
    shapes = ((5, 19),)

    def setUp(self):
        self.op_type = "adam"
        self.attrs = {"alpha": 0.9, "beta": 0.75, "epsilon": 0.01, "norm_coefficient": 0.1, "norm_coefficient_post": 0}
        self.inputs = {"R": np.float32(0.1), "T": np.int64(3), "X": [], "G": [], "V": [], "H": []}
        self.outputs = {"X_new": [], "V_new": [], "H_new": []}
        for index, shape in enumerate(self.shapes):
            x, gradient, v, h = np.random.default_rng(index).random((4, *shape), np.float32)
            g = gradient + 0.1 * x
            new_v, new_h = 0.9 * v + 0.1 * g, 0.75 * h + 0.25 * g * g
            new_x = x - 0.1 * np.sqrt(1 - 0.75**3) / (1 - 0.9**3) * new_v / (np.sqrt(new_h) + 0.01)
            for role, value in zip("XGVH", (x, gradient, v, h), strict=True):
                self.inputs[role].append((f"{role}{index}", value))
            for role, value in zip(self.outputs, (new_x, new_v, new_h), strict=True):
                self.outputs[role].append((f"{role}{index}", value))

    def test_output(self):
        self.check_output()


class TestAdamWithTwoTensors(TestAdam):
    shapes = ((5, 19), (37,))
