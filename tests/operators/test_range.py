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
from sardonyx.compiler.options import Options, Tuning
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
    "LpPool, long": Case(1, "y = LpPool <kernel_shape = [5, 4], pads = [2, 1, 2, 2]> (x)", 3),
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
@pytest.mark.parametrize("name", [name for name in CASES if "LpPool" in name])
def test_results_without_gradients_scale_with_the_input(name, element):
    """A gradient's graph has decompositions in place of some operators. Alone, they compile to other kernels."""
    case, x, limits = CASES[name], ordinary(element), np.finfo(TYPES[element])
    (expected,) = sx.Evaluator(model_of(case.text, "double"), "reference").run(None, {"x": x.astype(np.float64)})
    evaluator = sx.Evaluator(model_of(case.text, element), fallback=False)
    for exponent in (limits.maxexp - 1 - case.headroom, 0, limits.minexp + 7):
        (y,) = evaluator.run(None, {"x": np.ldexp(x, exponent)})
        assert_close(np.ldexp(y.astype(np.float64), -exponent * case.degree), expected, element)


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


STATISTICS = """
    mean = ReduceMean(x, axes)  norm = ReduceL2(x, axes)
    standard = MeanVarianceNormalization <axes = {axes}, epsilon = 0.0009765625> (x)
    layer = LayerNormalization <axis = {first}, epsilon = 0.0009765625> (x, one)
    rms = RMSNormalization <axis = {first}, epsilon = 0.0009765625> (x, one)
"""


def with_mixed_magnitudes(generator, shape, axes, dtype):
    """Ordinary numbers, and for each result an exponent to scale them by. Some results have only zeros."""
    limits, results = np.finfo(dtype), [1 if axis in axes else size for axis, size in enumerate(shape)]
    choices = [limits.maxexp - 1, limits.maxexp * 3 // 5, 0, 0, limits.minexp * 3 // 5, limits.minexp + 7]
    x = generator.integers(64, 128, shape) / 64 * generator.choice([-1, 1, 1, 1], shape)
    return x * (generator.random(results) < 0.9), generator.choice(choices, results)


@pytest.mark.parametrize("seed", range(24))
def test_every_shape_of_kernel_keeps_each_result_in_range(seed):
    """Along rows and down columns, with and without remainders, in one stage and in two, and with symbolic sizes."""
    generator, element = np.random.default_rng(seed), "double" if seed % 4 == 3 else "float"
    dtype, shape = TYPES[element], generator.choice([1, 2, 5, 8, 19, 32, 64, 75], 3).tolist()
    axes = [(2,), (1,), (1, 2), (0, 2), (0, 1), (0, 1, 2)][seed % 6]
    names = ["mean", "norm", "standard", *(["layer", "rms"] if axes == tuple(range(axes[0], 3)) else [])]
    declared = shape if generator.random() < 0.6 else "[a, b, c]"
    constants = f"int64[{len(axes)}] axes = {set(axes)}, {element} one = {{1}}"
    body = STATISTICS.format(axes=list(axes), first=axes[0])
    model = parse(f"({element}{declared} x) => ({', '.join(names)}) <{constants}> {{ {body} }}", 29)
    tuning = Tuning(large_reduction=64, max_column_rows=4, staged_row=2) if generator.random() < 0.5 else Tuning()
    evaluator = sx.Evaluator(model, fallback=False, options=Options(tuning=tuning))
    for _ in range(4):
        x, exponent = with_mixed_magnitudes(generator, shape, axes, dtype)
        deviation = x - x.mean(axes, keepdims=True)
        variance, square = (np.square(each).mean(axes, keepdims=True) for each in (deviation, x))
        with np.errstate(over="ignore", invalid="ignore"):
            root = np.ldexp(2.0**-5, -exponent)  # Of the epsilon, in the units of `x`.
            expected = {
                "mean": x.mean(axes, keepdims=True),
                "norm": np.ldexp(np.linalg.vector_norm(x, axis=axes, keepdims=True), exponent).astype(dtype),
                "standard": deviation / (np.sqrt(variance) + root / 32),
                "layer": deviation / np.hypot(np.sqrt(variance), root),
                "rms": x / np.hypot(np.sqrt(square), root),
            }
        actual = dict(zip(names, evaluator.run(None, {"x": np.ldexp(x, exponent).astype(dtype)}), strict=True))
        actual["mean"] = np.ldexp(actual["mean"].astype(np.float64), -exponent)
        for name, value in actual.items():
            np.testing.assert_allclose(value, expected[name], RTOL[element], RTOL[element] * (name != "norm"), name)


def test_a_normalization_in_the_epilogue_of_a_gemm():
    model = parse(
        "(float[9, 8] x, float[8, 24] w) => (y) <float one = {1}> { h = MatMul(x, w)  y = LayerNormalization(h, one) }"
    )
    generator, evaluator = np.random.default_rng(0), sx.Evaluator(model, fallback=False)
    feeds = {"x": generator.standard_normal((9, 8), np.float32), "w": generator.standard_normal((8, 24), np.float32)}
    feeds["x"][::2] *= 1e36
    h = feeds["x"].astype(np.float64) @ feeds["w"]
    assert [step.kind for step in evaluator.plan(feeds) if step.kind != "pack"] == ["gemm"]
    expected = (h - h.mean(1, keepdims=True)) / np.sqrt(h.var(1, keepdims=True) + 1e-5)
    assert_close(evaluator.run(None, feeds)[0], expected, "float")


@pytest.mark.parametrize("name", ["RMSNormalization", "LayerNormalization"])
def test_the_largest_number(name, device):
    text, x = CASES[name].text.replace("<epsilon = 0.0>", ""), np.sign(ordinary("float"))
    (expected,) = sx.Evaluator(model_of(text, "float"), "reference").run(None, {"x": x * 1e6})
    for model in (model_of(text, "float"), with_gradient(text, "float")):
        y = sx.Evaluator(model, device, fallback=False).run(None, {"x": x * np.finfo(np.float32).max})[0]
        assert_close(y, expected, "float")


def test_batch_normalization_with_a_huge_running_mean(device):
    parameters = (
        "float[2] scale = {10, 0.25}, float[2] bias = {1, 0}, float[2] mean = {1e38, -3e38}, float[2] variance = {1, 1}"
    )
    node = "y = BatchNormalization <epsilon = 0.0> (x, scale, bias, mean, variance)"
    evaluator = sx.Evaluator(parse(f"(float[2, 2] x) => (y) <{parameters}> {{ {node} }}"), device, fallback=False)
    (y,) = evaluator.run(None, {"x": np.float32([[1e38, 3e38], [1.25e38, 0]])})
    np.testing.assert_allclose(y, [[1, 1.5e38], [2.5e38, 0.75e38]], 1e-6)


def test_float64_is_rounded_once_to_float16():
    halves = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float64)
    ties = (halves + np.append(halves[1:], 65536)) / 2
    x = np.concatenate(
        [halves, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), [1e-300, 1e300, np.inf, np.nan]]
    )
    model = parse(
        "(double[n] x) => (y, z) <float16 like = {0}> { y = Cast <to = 10> (x)  n = Neg(x)  z = CastLike(n, like) }"
    )
    with np.errstate(over="ignore"):
        expected = [x.astype(np.float16), (-x).astype(np.float16)]
    np.testing.assert_equal(sx.Evaluator(model, fallback=False).run(None, {"x": x}), expected)
