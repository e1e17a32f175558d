"""Norms, means and poolings of data at the ends of a type's range.

Each operator here is homogeneous: scaling its input by a power of two scales its result and its gradient by known
powers of two. So the right answer for extreme data follows from that for ordinary data, which other tests judge.
"""

import math
from typing import NamedTuple

import numpy as np
import onnx
import pytest

import sardonyx as sx
from tests.support.models import parse

SHAPE = (2, 4, 6, 7)
TYPES = {"float16": np.float16, "float": np.float32, "double": np.float64}
RTOL = {"float16": 4e-3, "float": 2e-5, "double": 1e-12}


class Case(NamedTuple):
    #: Its result scales with this power of the input's scale.
    degree: int
    text: str
    #: The result may be this many binades larger than the input.
    headroom: int = 0


CASES = {
    "ReduceL2": Case(1, "y = ReduceL2(x, last)", 2),
    "ReduceL2 of columns": Case(1, "y = ReduceL2 <keepdims = 0> (x, second)", 1),
    "ReduceMean": Case(1, "y = ReduceMean(x, last)"),
    "ReduceMean of all": Case(1, "y = ReduceMean <keepdims = 0> (x)"),
    "Mean": Case(1, "y = Mean(x, x, x)"),
    "GlobalAveragePool": Case(1, "y = GlobalAveragePool(x)"),
    "GlobalLpPool": Case(1, "y = GlobalLpPool(x)", 3),
    "GlobalLpPool 9": Case(1, "y = GlobalLpPool <p = 9> (x)", 1),
    "AveragePool": Case(1, "y = AveragePool <kernel_shape = [3, 2], pads = [1, 1, 1, 0]> (x)"),
    "AveragePool, long": Case(1, "y = AveragePool <kernel_shape = [5, 5], pads = [2, 2, 2, 2]> (x)"),
    "AveragePool, whole": Case(1, "y = AveragePool <kernel_shape = [6, 7], strides = [6, 7]> (x)"),
    "LpPool": Case(1, "y = LpPool <kernel_shape = [2, 3], strides = [2, 2], ceil_mode = 1> (x)", 2),
    "LpPool 3, long": Case(1, 'y = LpPool <p = 3, kernel_shape = [5, 6], auto_pad = "SAME_UPPER"> (x)', 2),
    "LpNormalization 1": Case(0, "y = LpNormalization <p = 1> (x)"),
    "LpNormalization 2": Case(0, "y = LpNormalization <axis = 1> (x)"),
    "LRN": Case(0, "y = LRN <size = 3, alpha = 2.0, beta = 0.5, bias = 0.0> (x)"),
    "MeanVarianceNormalization": Case(0, "y = MeanVarianceNormalization <epsilon = 0.0> (x)"),
    "LayerNormalization": Case(0, "y = LayerNormalization <epsilon = 0.0> (x, row)"),
    "RMSNormalization": Case(0, "y = RMSNormalization <epsilon = 0.0> (x, row)"),
    "InstanceNormalization": Case(0, "y = InstanceNormalization <epsilon = 0.0> (x, channel, channel)"),
    "GroupNormalization": Case(0, "y = GroupNormalization <epsilon = 0.0, num_groups = 2> (x, channel, channel)"),
    "BatchNormalization": Case(
        0, "y, a, b = BatchNormalization <epsilon = 0.0, training_mode = 1> (x, channel, channel, channel, channel)"
    ),
}


def model_of(text, element):
    model = parse(f"({element}{list(SHAPE)} x) => ({element}[] y) {{ {text} }}", 29)
    constants = {"last": np.array([-1]), "second": np.array([1])}
    constants |= {"row": np.ones(SHAPE[-1], TYPES[element]), "channel": np.ones(SHAPE[1], TYPES[element])}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in constants.items())
    return model


def with_gradient(text, element):
    """The result and the gradient of a weighted sum of it. A plain sum of a standardized row has none."""
    weights = "n = Size(y) o = Constant <value_int = 1> () z = Sub(o, o) r = Range(z, n, o) f = Cast <to = 1> (r)"
    weighted = "c = Cos(f) s = Shape(y) w = Reshape(c, s) v = CastLike(w, y) total = Mul(y, v)"
    return sx.grad(model_of(f"{text} {weights} {weighted}", element), "total", ["x"])


def ordinary(element):
    """Magnitudes from 1 to 2. Most are positive, so both their sums and their deviations from the mean exceed 2."""
    generator = np.random.default_rng(0)
    signs = np.where(generator.random(SHAPE) < 0.25, -1, 1)
    return (generator.integers(64, 128, SHAPE) / 64 * signs).astype(TYPES[element])


def assert_close(actual, expected, element):
    np.testing.assert_allclose(actual, expected, RTOL[element], RTOL[element] * np.abs(expected).max())


@pytest.mark.parametrize("element", TYPES)
@pytest.mark.parametrize("name", CASES)
def test_results_and_gradients_scale_with_the_input(name, element, device):
    case, x, limits = CASES[name], ordinary(element), np.finfo(TYPES[element])
    expected = sx.Evaluator(with_gradient(case.text, "double"), "reference").run(None, {"x": x.astype(np.float64)})
    evaluator = sx.Evaluator(with_gradient(case.text, element), device, fallback=False)
    largest = limits.maxexp - 1 - case.headroom
    for exponent in (largest, limits.maxexp * 3 // 5, 0, limits.minexp * 3 // 5, limits.minexp + 7):
        y, gradient = (each.astype(np.float64) for each in evaluator.run(None, {"x": np.ldexp(x, exponent)}))
        assert_close(np.ldexp(y, -exponent * case.degree), expected[0], element)
        if case.degree or exponent != largest:  # Otherwise it is subnormal.
            assert_close(np.ldexp(gradient, exponent * (1 - case.degree)), expected[1], element)


@pytest.mark.parametrize("element", ["float", "double"])
@pytest.mark.parametrize("name", [name for name, case in CASES.items() if "epsilon" in case.text])
def test_the_default_epsilon_is_negligible_beside_huge_data_and_dominates_tiny_data(name, element, device):
    text = CASES[name].text
    x, limits = ordinary(element), np.finfo(TYPES[element])
    (expected,) = sx.Evaluator(model_of(text, "double"), "reference").run(None, {"x": x.astype(np.float64)})
    evaluator = sx.Evaluator(
        model_of(text.replace("epsilon = 0.0", "epsilon = 0.00001"), element), device, fallback=False
    )
    assert_close(evaluator.run(None, {"x": np.ldexp(x, limits.maxexp - 1)})[0], expected, element)
    shift = float("channel" in text)
    assert np.abs(evaluator.run(None, {"x": np.ldexp(x, limits.minexp)})[0] - shift).max() < 1e-25
    if name != "RMSNormalization":
        constant = np.full(SHAPE, 2.0 ** (limits.maxexp - 1), x.dtype)
        np.testing.assert_array_equal(evaluator.run(None, {"x": constant})[0], shift)


@pytest.mark.parametrize("element", TYPES)
@pytest.mark.parametrize("name", [name for name in CASES if CASES[name].degree and not CASES[name].headroom])
def test_a_mean_of_equal_numbers_is_that_number(name, element, device):
    evaluator, limits = (
        sx.Evaluator(model_of(CASES[name].text, element), device, fallback=False),
        np.finfo(TYPES[element]),
    )
    for value in (limits.smallest_subnormal, 1.5 * 2.0 ** (limits.maxexp - 1), -np.inf, np.nan):
        x = np.full(SHAPE, value, TYPES[element])
        np.testing.assert_array_equal(evaluator.run(None, {"x": x})[0], x.flat[0])


@pytest.mark.parametrize("element", ["float", "double"])
def test_each_row_has_a_norm_of_its_own_magnitude(element, device):
    limits = np.finfo(TYPES[element])
    rows = [[limits.max / 2] * 2, [3, 4], [0, 0], [limits.smallest_subnormal, 0], [np.inf, 1], [np.nan, 1]]
    model = parse(f"({element}[n, m] x) => (y) <int64[1] last = {{-1}}> {{ y = ReduceL2 <keepdims = 0> (x, last) }}")
    x = np.array(rows, TYPES[element])
    (y,) = sx.Evaluator(model, device, fallback=False).run(None, {"x": x})
    np.testing.assert_allclose(y, [math.hypot(*row) for row in x.tolist()], RTOL[element])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("y = ReduceLogSum(x)", math.log(12e38)),
        ("y = NegativeLogLikelihoodLoss(x, labels)", -3e38),
        ('y = ai.onnx.ml.Normalizer <norm = "L1"> (x)', 0.5),
        ('y = ai.onnx.ml.Normalizer <norm = "L2"> (x)', 0.5**0.5),
    ],
)
def test_other_sums_that_overflow(text, expected, device):
    model = parse(f"(float[2, 2] x) => (y) <int64[2] labels = {{0, 1}}> {{ {text} }}")
    (y,) = sx.Evaluator(model, device, fallback=False).run(None, {"x": np.full((2, 2), 3e38, np.float32)})
    np.testing.assert_allclose(y, expected, 1e-6)
