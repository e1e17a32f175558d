"""QDQ layers on the integer kernels: sums are exact, and requantized values are within one step."""

import gc
import itertools
import re
import weakref

import numpy as np
import pytest

import sardonyx as sx
from sardonyx.backends.cpu import jit
from sardonyx.backends.cpu.codegen.gemm_blocks import MacroKernel
from sardonyx.backends.cpu.codegen.loops import LoopKernel
from sardonyx.transforms.quantization.layers import MAX_K
from tests.cpu.plans import compiled, kinds, model_of, optimized_plan
from tests.cpu.stand_ins import PROCESSORS, assembly, imitate, recorded_kernels
from tests.support.oracle import onnxruntime_results


def codes(random, dtype, shape, spread=None):
    """Mostly the extremes of the type, or with `spread`, small numbers around its middle and a few extremes."""
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    extremes = random.choice([low, high], shape)
    if spread:
        ordinary = (low + 128) + random.integers(-spread, spread + 1, shape)
        return np.where(random.random(shape) < 0.004, extremes, ordinary).astype(dtype)
    return np.where(random.random(shape) < 0.6, extremes, random.integers(low, high + 1, shape)).astype(dtype)


def exact_convolution(x, w, group, strides, dilations, pads):
    x = np.pad(x, [(0, 0), (0, 0), *zip(pads[:2], pads[2:], strict=True)])
    spans = [(taps - 1) * dilation + 1 for taps, dilation in zip(w.shape[2:], dilations, strict=True)]
    windows = np.lib.stride_tricks.sliding_window_view(x, spans, (2, 3))
    windows = windows[:, :, :: strides[0], :: strides[1], :: dilations[0], :: dilations[1]]
    pairs = zip(np.split(windows, group, 1), np.split(w, group), strict=True)
    return np.concatenate([np.einsum("nchwij,ocij->nohw", *pair) for pair in pairs], 1)


class Layer:
    """A random QDQ group. Its scales are powers of two, so its float result is the exact sum, rounded once."""

    def __init__(self, seed, kind):
        self.random = random = np.random.default_rng([seed, len(kind)])
        self.x_type, w_type = random.choice(["uint8", "int8"]), random.choice(["uint8", "int8", "int8"])
        channels, outputs = int(random.choice([3, 8, 21, 64])), int(random.choice([1, 5, 32, 70]))
        if kind in ("MatMul", "Gemm"):
            axis = int(kind == "MatMul" or random.integers(2))
            self.shape = ("N", channels * 3) if kind == "Gemm" else (2, "N", channels * 3)
            w_shape = (channels * 3, outputs) if axis else (outputs, channels * 3)
            node = "MatMul(a, b)" if kind == "MatMul" else f"Gemm<transB = {1 - axis}>(a, b, c)"
            self.exact = lambda x, w: x @ (w if axis else w.T)
        else:
            group, channels, outputs = {
                "dense": (1, channels, outputs),
                "grouped": (3, channels // 2 + 1, 3 * min(outputs, 9)),
                "depthwise": (channels, 1, channels * int(random.choice([1, 1, 2]))),
            }[kind]
            axis, self.shape = 0, ("N", group * channels, "H", 9)
            w_shape = (outputs, channels, *random.integers(1, 4, 2))
            window = {"strides": (1, 3, 2), "dilations": (1, 3, 2), "pads": (0, 3, 4)}
            attributes = {"group": group} | {name: random.integers(*each).tolist() for name, each in window.items()}
            node = f"Conv<{', '.join(f'{name} = {each}' for name, each in attributes.items())}>(a, b, c)"
            self.exact = lambda x, w: exact_convolution(x, w, **attributes)
        per_channel = (outputs,) * int(random.integers(2))
        middle = np.full(per_channel, 128 * (w_type == "uint8"), w_type)
        self.w = codes(random, w_type, w_shape, random.choice([0, 12, 40]))
        self.w_zero = codes(random, w_type, per_channel) if random.random() < 0.3 else middle
        self.x_zero = codes(random, self.x_type, ())
        self.w_scale = np.exp2(-random.integers(6, 9, per_channel)).astype("f")
        self.bias = random.integers(-9999, 9999, outputs, np.int32) * (kind != "MatMul")
        self.axis, self.channel_axis = axis, -1 if kind == "MatMul" else 1
        x_zero = ", x_zero" * bool(self.x_zero)
        self.text = f"""g ({self.x_type}[{", ".join(map(str, self.shape))}] x) => (OUTPUT) {{
            a = DequantizeLinear(x, x_scale{x_zero})
            b = DequantizeLinear<axis = {axis}>(w, w_scale, w_zero)
            c = DequantizeLinear<axis = 0>(bias, bias_scale)
            real = {node}
            y = QuantizeLinear(real, y_scale, x_zero)
        }}"""

    def model(self, output):
        weights = {name: np.asarray(getattr(self, name)) for name in ("w", "w_zero", "w_scale", "x_zero", "bias")}
        y_scale = np.float32(0.037 * np.sqrt(self.w.size / self.bias.size))
        scales = {"x_scale": np.float32(1 / 32), "bias_scale": np.asarray(self.w_scale / 32), "y_scale": y_scale}
        return model_of(self.text.replace("OUTPUT", output), **weights, **scales)

    def feeds(self, **sizes):
        return {"x": codes(self.random, self.x_type, [sizes.get(each, each) for each in self.shape])}

    def real(self, x):
        w = (self.w.swapaxes(self.axis, -1).astype(int) - self.w_zero).swapaxes(self.axis, -1)
        sums = self.exact(x.astype(int) - self.x_zero, w).swapaxes(self.channel_axis, -1)
        assert np.abs(sums).max() < 2**24 - 9999
        return ((sums + self.bias) * self.w_scale / 32).swapaxes(self.channel_axis, -1).astype("f")


def assert_within_a_step(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    steps = np.abs(actual.astype(int) - expected)
    assert steps.max() <= 1
    assert steps.mean() < 0.02


KINDS = "dense", "grouped", "depthwise", "MatMul", "Gemm"


@pytest.mark.parametrize(("kind", "seed"), list(itertools.product(KINDS, range(6))))
def test_random_layers(kind, seed):
    layer = Layer(seed, kind)
    model = layer.model("y" if seed % 2 else "y, real")
    evaluator = compiled(model)
    for sizes in ({"N": 2, "H": 5}, {"N": 7, "H": 12}):
        feeds = layer.feeds(**sizes)
        y, *real = evaluator.run(None, feeds)
        assert_within_a_step(y, onnxruntime_results(model, feeds)[0])
        for each in real:
            np.testing.assert_array_equal(each, layer.real(feeds["x"]))
    assert "gemm" not in kinds(evaluator, feeds)
    assert kind == "depthwise" or "integer gemm" in kinds(evaluator, feeds)


@pytest.mark.parametrize("name", PROCESSORS)
def test_other_processors_are_exact_and_get_their_instruction(name, monkeypatch):
    target, instruction = PROCESSORS[name]
    kernels = recorded_kernels(monkeypatch)
    with monkeypatch.context() as patch:
        imitation = imitate(target, patch)
        for kind in ("dense", "depthwise", "MatMul"):
            layer = Layer(list(PROCESSORS).index(name), kind)
            feeds = layer.feeds(N=3, H=6)
            (real,) = compiled(layer.model("real"), 1, target=imitation, cache=False).run(None, feeds)
            np.testing.assert_array_equal(real, layer.real(feeds["x"]))
    assert all(jit.compile_kernel(kernel, target) for kernel in kernels if isinstance(kernel, LoopKernel))
    gemm = next(kernel for kernel in kernels if isinstance(kernel, MacroKernel))
    assert re.search(instruction, assembly(gemm, target))


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_a_few_large_weights_do_not_saturate(dtype):
    random, zero = np.random.default_rng(0), 128 * (dtype == "uint8")
    w = random.integers(-64, 65, (70, 32, 3, 3))
    w[3, :2, 0, 0], w[69, 30:, 2, 1], w[5, 6:8, 1, 2], w[6, 8:10, 1, 1] = 127, -128, (65, 64), (-64, -65)
    stored = (w + zero).astype(dtype)
    text = "g (uint8[2, 32, H, W] x) => (y) { y = ConvInteger<pads = [1, 1, 1, 1]>(x, w, x_zero, zero) }"
    evaluator = compiled(model_of(text, w=stored, x_zero=np.uint8(7), zero=np.array(zero, dtype)))
    for size in (4, 9):
        x = random.choice(np.uint8([255, 255, 255, 3]), (2, 32, size, size + 1))
        expected = exact_convolution(x.astype(int) - 7, w, 1, (1, 1), (1, 1), (1, 1, 1, 1))
        np.testing.assert_array_equal(evaluator.run(None, {"x": x})[0], expected)
    np.testing.assert_array_equal(evaluator.run(["w"], {})[0], stored)


def matmul(w, output="y"):
    text = f"""g (uint8[N, {len(w)}] x) => ({output}) {{
        a = DequantizeLinear(x, one)  b = DequantizeLinear(w, one, zero)  y = MatMul(a, b) }}"""
    return model_of(text, w=w, one=np.float32(1), zero=np.int8(127))


@pytest.mark.parametrize("k", [MAX_K, MAX_K + 1])
def test_a_sum_that_could_overflow_stays_in_floats(k):
    evaluator, feeds = compiled(matmul(np.full((k, 4), -128, np.int8))), {"x": np.full((2, k), 255, np.uint8)}
    np.testing.assert_allclose(evaluator.run(None, feeds)[0], -255 * 255 * k, rtol=1e-5)
    assert ("integer gemm" in kinds(evaluator, feeds)) == (k == MAX_K)


@pytest.mark.parametrize("low", [-128, 0], ids=["the zero point is left over", "the zero point is subtracted"])
def test_packed_weights_replace_their_originals(low):
    w = np.random.default_rng(0).integers(low, 128, (301, 70), np.int8)
    evaluator = compiled(matmul(w), cache=False)
    original = weakref.ref(evaluator._graph.initializers["w"])
    evaluator.run(None, {"x": np.ones((3, 301), np.uint8)})
    gc.collect()
    assert original() is None
    np.testing.assert_array_equal(evaluator.run(["w"], {})[0], w)


BLOCK = """g (float[1, 8, 6, 6] x) => (OUTPUT) {
    q0 = QuantizeLinear(x, s0, z0)  d0 = DequantizeLinear(q0, s0, z0)
    b = DequantizeLinear(w, ws)
    c1 = Conv<pads = [1, 1, 1, 1]>(d0, b)  q1 = QuantizeLinear(c1, s1, z1)  d1 = DequantizeLinear(q1, s1, z1)
    g = Sigmoid(d1)  qg = QuantizeLinear(g, sg, zg)  dg = DequantizeLinear(qg, sg, zg)
    m = Mul(d1, dg)  q2 = QuantizeLinear(m, s0, z1)  d2 = DequantizeLinear(q2, s0, z1)
    c3 = Conv<pads = [1, 1, 1, 1]>(d2, b)  r = Relu(c3)  q3 = QuantizeLinear(r, s1, zg)
    d3 = DequantizeLinear(q3, s1, zg)
    sum = Add(d3, d0)  q4 = QuantizeLinear(sum, s2, z0)  d4 = DequantizeLinear(q4, s2, z0)
    p = MaxPool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(d4)
    q5 = QuantizeLinear(p, s2, z0)  d5 = DequantizeLinear(q5, s2, z0)
    both = Concat<axis = 1>(d5, d2)  q6 = QuantizeLinear(both, s1, z1)  d6 = DequantizeLinear(q6, s1, z1)
    large = Resize(d6, "", twice)  q7 = QuantizeLinear(large, s1, z1)
}"""


def block(dtype, output):
    random, shift = np.random.default_rng(0), 128 * (dtype == "uint8")
    scales = {"s0": 0.0213, "s1": 0.0371, "s2": 0.0457, "sg": 1 / 255, "ws": 0.0013}
    zeros = {name: np.array(value + shift, dtype) for name, value in {"z0": 3, "z1": -21, "zg": -128}.items()}
    w, twice = random.integers(-127, 128, (8, 8, 3, 3), np.int8), np.array([1, 1, 2, 2], "f")
    scales = {name: np.float32(value) for name, value in scales.items()}
    return model_of(BLOCK.replace("OUTPUT", output), w=w, twice=twice, **scales, **zeros)


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
@pytest.mark.parametrize("output", ["q7", "q1, qg, q2, q3, q4, q5, q6, q7", "c1, g, r, sum, p, both, large, q7"])
def test_a_block_of_every_kind_of_layer(dtype, output):
    """No value of this input is so near a tie that a code differs, which later layers would amplify."""
    model, feeds = block(dtype, output), {"x": np.random.default_rng(1).standard_normal((1, 8, 6, 6), "f")}
    for actual, expected in zip(compiled(model).run(None, feeds), onnxruntime_results(model, feeds), strict=True):
        assert actual.dtype == expected.dtype
        np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize("name", ["host", "AVX-512 VNNI", "ARM dotprod"])
@pytest.mark.parametrize("length", [5, 256 + 23])
def test_an_activation_function_is_a_table(name, length, monkeypatch):
    text = f"""g (float[{length}] x) => (y) {{
        q = QuantizeLinear(x, s, z)  d = DequantizeLinear(q, s, z)
        t = Tanh(d)  m = Mul(t, d)  y = QuantizeLinear(m, s) }}"""
    model = model_of(text, s=np.float32(0.0217), z=np.int8(-9))
    feeds = {"x": np.linspace(-2.7, 3.1, length, dtype="f")}
    kernels = recorded_kernels(monkeypatch)
    with monkeypatch.context() as patch:
        options = {} if name == "host" else {"target": imitate(PROCESSORS[name][0], patch), "cache": False}
        np.testing.assert_equal(compiled(model, 1, **options).run(None, feeds), onnxruntime_results(model, feeds))
    assert name == "host" or all(jit.compile_kernel(kernel, PROCESSORS[name][0]) for kernel in kernels)
    (loop,) = optimized_plan(model, x=(length,)).steps
    assert {each.operation for each in loop.expressions()}.isdisjoint(("tanh", "index"))


#: As exporters spell them out. The quantizer rounds after each node, and also rounds the constants.
FORMULAS = {
    "GELU": ["Div(v0, root)", "Erf(v1)", "Add(v2, one)", "Mul(v0, v3)", "Mul(v4, half)"],
    "hard swish": ["Add(v0, one)", "Relu(v1)", "Mul(v0, v2)", "Mul(v3, half)"],
}


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
@pytest.mark.parametrize("formula", FORMULAS)
def test_a_formula_with_quantized_constants_is_one_table(formula, dtype):
    random, lines = np.random.default_rng(0), []
    weights = {"c_root": np.float32(2**0.5), "c_one": np.float32(1), "c_half": np.float32(0.5)}
    values = {name: f"Identity(c_{name})" for name in ("root", "one", "half")}
    values |= {f"v{index}": each for index, each in enumerate(["Identity(x)", *FORMULAS[formula]])}
    for name, value in values.items():
        weights[f"s_{name}"] = np.float32(random.uniform(0.02, 0.04))
        weights[f"z_{name}"] = np.array(np.iinfo(dtype).min + random.integers(90, 150), dtype)
        lines.append(f"f_{name} = {value}  q_{name} = QuantizeLinear(f_{name}, s_{name}, z_{name})")
        lines.append(f"{name} = DequantizeLinear(q_{name}, s_{name}, z_{name})")
    model = model_of(f"g (float[2000] x) => (q_{name}) {{ {'  '.join(lines)} }}", **weights)
    feeds = {"x": np.linspace(-6, 6, 2000, dtype="f")}
    np.testing.assert_equal(compiled(model).run(None, feeds), onnxruntime_results(model, feeds))
    (loop,) = optimized_plan(model, x=(2000,)).steps
    assert "multiply" not in {each.operation for each in loop.expressions()}


def test_no_float_is_stored_between_layers():
    plan = optimized_plan(block("int8", "q7"), x=(1, 8, 6, 6))
    assert {buffer.dtype.kind for loop in plan.loop_nests() for buffer in loop.writes()} <= {"i", "u"}
    assert max(buffer.dtype.itemsize for loop in plan.loop_nests() for buffer in loop.writes()) <= 2


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
@pytest.mark.parametrize("zero", [0, 1, 127])
def test_a_lone_quantization_is_exact(dtype, zero):
    text = "g (float[N] x) => (q, y) { q = QuantizeLinear(x, s, z)  y = DequantizeLinear(q, s, z) }"
    model = model_of(text, s=np.float32(0.1), z=np.array(zero, dtype))
    special = [np.nan, np.inf, -np.inf, 3e38, -3e38, -0.0, -1e-9]
    feeds = {"x": np.concatenate([special, np.arange(-600, 600) * np.float32(0.05)], dtype="f")}
    for actual, expected in zip(
        compiled(model).run(None, feeds), sx.Evaluator(model, "reference").run(None, feeds), strict=True
    ):
        assert actual.tobytes() == expected.tobytes()
