"""The inline functions against NumPy's in float64, over every binade."""

import math

import numpy as np
import onnx
import pytest

import sardonyx as sx
from sardonyx import scalar
from sardonyx.ir.primitives import Map
from tests.cpu.plans import compiled
from tests.support.models import parse

TRUTH = {
    **{name: getattr(np, name) for name in ("exp", "expm1", "log", "log1p", "tanh", "sin", "cos")},
    "erf": np.vectorize(math.erf),
}
FLOAT32 = np.finfo(np.float32)


def computed(name, x):
    class Neg(sx.Operator):
        """It has no reference, so only a kernel can give the result."""

        def infer(self, x):
            return x.plain()

        def lower(self, x):
            return Map.of(getattr(scalar, name), x)

    return sx.Evaluator(parse("(float[n] x) => (float[n] y) { y = Neg(x) }"), new_ops=[Neg], fallback=False).run(
        None, {"x": x}
    )[0]


def true(name, x):
    with np.errstate(all="ignore"):
        return TRUTH[name](x.astype(np.float64))


@pytest.fixture(params=["host", "baseline"], autouse=True)
def with_and_without_fused_multiply_add(request, monkeypatch):
    monkeypatch.setenv("SARDONYX_CPU_TARGET", request.param)


@pytest.mark.parametrize("name", TRUTH)
def test_error_bound(name):
    binades = np.arange(0, 0x7F800000, 16381, dtype=np.uint32).view(np.float32)
    dense = np.concatenate([np.linspace(0, end, 60_001, dtype=np.float32) for end in (2, 10, 105)])
    near_zeros = (np.arange(700_000) * (np.pi / 2)).astype(np.float32)
    x = np.concatenate([binades, -binades, dense, -dense, near_zeros[: None if name in ("sin", "cos") else 0]])
    actual, expected = computed(name, x), true(name, x)
    expected = np.where(abs(expected) > FLOAT32.max, np.copysign(np.inf, expected), expected)
    np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=float(FLOAT32.smallest_subnormal))


def test_softmax_keeps_the_error_bound_down_to_subnormal_numbers():
    """Beside a 0, the exponential of anything below -20 is its own share."""
    x = np.stack([np.zeros(100_001), np.linspace(-110, -20, 100_001)], 1).astype(np.float32)
    x[0, 1] = -np.inf
    (y,) = compiled(onnx.helper.make_node("Softmax", ["x"], ["y"])).run(None, {"x": x})
    np.testing.assert_allclose(y, true("exp", x), rtol=1e-6, atol=float(FLOAT32.smallest_subnormal))


def test_sigmoid_keeps_the_error_bound_for_all_normal_results():
    x = np.append(np.linspace(-110, 110, 200_001), [np.nan, np.inf, -np.inf, 3e38, -3e38]).astype(np.float32)
    (y,) = compiled(onnx.helper.make_node("Sigmoid", ["x"], ["y"])).run(None, {"x": x})
    np.testing.assert_allclose(y, 1 / (1 + true("exp", -x)), rtol=1e-6, atol=float(FLOAT32.smallest_normal))
    assert y[-4:].tolist() == [1, 0, 1, 0]


@pytest.mark.parametrize("name", TRUTH)
def test_special_values_are_exact(name):
    edge = {"log": [1, -1], "log1p": [-1, -2], "sin": [], "cos": []}.get(name, [FLOAT32.max, -FLOAT32.max])
    x = np.array([np.nan, np.inf, -np.inf, 0.0, -0.0, *edge], np.float32)
    actual, expected = computed(name, x), true(name, x)
    np.testing.assert_array_equal(actual, expected)
    numbers = ~np.isnan(expected)
    np.testing.assert_array_equal(np.signbit(actual[numbers]), np.signbit(expected[numbers]))


@pytest.mark.parametrize(("op_type", "start"), [("Erf", 3.5), ("Tanh", 8.8)])
def test_one_is_reached_just_where_the_true_value_rounds_to_it(device, op_type, start):
    """A model that divides by Gelu's tail sees the difference between a tiny number and zero."""
    x = np.linspace(start, start + 1, 1001, dtype=np.float32)
    (y,) = sx.Evaluator(onnx.helper.make_node(op_type, ["x"], ["y"]), device, fallback=False).run(None, {"x": -x})
    np.testing.assert_array_equal(
        y == -1, np.array([getattr(math, op_type.lower())(each) for each in x], np.float32) == 1
    )


@pytest.mark.parametrize("op_type", ["Exp", "Expm1", "Tanh", "Sin", "Cos"])
def test_error_bound_in_float64(op_type):
    sizes = np.concatenate([np.geomspace(5e-324, 1e308, 20_001), *(np.linspace(0, end, 20_001) for end in (2, 750))])
    sizes = np.append(sizes, np.arange(0, 700_000, 7) * (np.pi / 2))
    x = np.concatenate([sizes, -sizes, [np.nan, np.inf, -np.inf]])
    (y,) = compiled(onnx.helper.make_node(op_type, ["x"], ["y"])).run(None, {"x": x})
    np.testing.assert_allclose(y, expected := true(op_type.lower(), x), rtol=1e-15, atol=5e-324)
    np.testing.assert_array_equal(np.signbit(y[:-3]), np.signbit(expected[:-3]))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", ["sin", "cos", "tan"])
def test_inverse_circular_functions(name, dtype):
    sizes = np.concatenate(
        [np.geomspace(1e-30, 1e30, 5001), np.linspace(0, 1, 20_001), 1 - np.geomspace(1e-17, 1, 999)]
    )
    x = np.concatenate([sizes, -sizes, [np.nan, np.inf, -np.inf]]).astype(dtype)
    (y,) = compiled(onnx.helper.make_node(f"A{name}", ["x"], ["y"])).run(None, {"x": x})
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(y, getattr(np, f"arc{name}")(x.astype(np.float64)), rtol=4 * np.finfo(dtype).eps)
