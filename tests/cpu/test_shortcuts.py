"""Faster ways that must not change an answer: Winograd, int8 GEMMs, reciprocals, native loops, packed weights."""

import gc
import weakref

import numpy as np
import pytest

import sardonyx as sx
from tests.cpu.plans import assert_as_reference, compiled, fallbacks, floats, kinds, model_of, optimized_plan
from tests.cpu.stand_ins import recorded_kernels
from tests.support.matching import assert_same, relative_error
from tests.support.oracle import onnxruntime_results


@pytest.mark.parametrize(
    ("node", "weights"),
    [
        ("Conv<pads = [4, 4, 4, 4]>", (3, 24, 9, 9)),
        ("Conv<dilations = [2, 3], strides = [2, 1], pads = [0, 1, 2, 5]>", (2, 24, 2, 4)),
        ("Conv<strides = [1, 2]>", (3, 24, 3, 3)),
        ("Conv<pads = [3, 3]>", (1, 24 * 3, 7)),
        ("Conv", (5, 24, 2, 1, 3)),
        ("ConvTranspose<strides = [2, 2], pads = [1, 1, 1, 1]>", (24, 3, 4, 4)),
    ],
)
def test_a_convolution_with_few_outputs(node, weights):
    outputs, inputs = weights[:2][:: -1 if "Transpose" in node else 1]
    axes = ", ".join("DHW"[: len(weights) - 2])
    text = f"g (float[N, {inputs}, {axes}] x) => (y) {{ y = {node}(x, w, b) }}"
    model = model_of(text, w=floats(*weights), b=floats(outputs))
    feeds = {"x": floats(2, inputs, *(13, 17, 11)[: len(weights) - 2])}
    evaluator = compiled(model)
    assert relative_error(evaluator.run(None, feeds)[0], onnxruntime_results(model, feeds)[0]) < 2e-6
    assert ("gemm" in kinds(evaluator, feeds)) == ("[1, 2]" not in node)


@pytest.mark.parametrize(("low", "high"), [(-64, 64), (-64, 65), (-128, 127)])
@pytest.mark.parametrize("zero", [np.uint8(7), np.arange(13, dtype=np.uint8)], ids=["one zero", "a zero per row"])
def test_an_int8_gemm_never_saturates(low, high, zero):
    generator = np.random.default_rng(0)
    w = generator.choice([low, high], (71, 19)).astype(np.int8)
    x = generator.choice([255, 254, 3], (13, 71)).astype(np.uint8)
    model = model_of(
        "g (uint8[M, 71] x) => (int32[M, 19] y) { y = MatMulInteger(x, w, zero) }", w=w, zero=np.array(zero)
    )
    assert_same(compiled(model).run(None, {"x": x}), [(x.astype(np.int32) - zero.reshape(-1, 1)) @ w])


@pytest.mark.parametrize("axis", [0, 1])
def test_normalizing_what_is_constant_gives_zero(axis):
    text = f"""g (float[64, 4096] x) => (y) <int64[1] axes = {{{axis}}}, float epsilon = {{1e-12}}> {{
      mean = ReduceMean(x, axes)  centred = Sub(x, mean)  squares = Mul(centred, centred)
      variance = ReduceMean(squares, axes)  safe = Add(variance, epsilon)  spread = Sqrt(safe)
      y = Div(centred, spread)
    }}"""
    (y,) = compiled(model_of(text)).run(None, {"x": np.full((64, 4096), 77.7, np.float32)})
    np.testing.assert_array_equal(y, 0)


def test_an_activation_keeps_only_its_input_for_the_gradient():
    text = """g (float[16, 40] x, float[40, 96] w, float[96, 40] v) => (float[16, 40] y)
        <float half = {0.5}, float one = {1}, float root = {1.4142135}> {
      h = MatMul(x, w)  u = Div(h, root)  e = Erf(u)  s = Add(e, one)  p = Mul(h, s)  a = Mul(p, half)
      y = MatMul(a, v)
    }"""
    model = sx.grad(model_of(text), "y", ["w", "v"])
    assert_as_reference(compiled(model), model, {"x": floats(16, 40), "w": floats(40, 96) / 6, "v": floats(96, 40)})
    plan = optimized_plan(model, x=(16, 40), w=(40, 96), v=(96, 40))
    assert len(next(loop for loop in plan.loop_nests() if loop.gemm).stores) == 2


def test_a_quotient_that_reaches_an_output_is_exact():
    text = """g (float[N] x) => (float[N] y, float[N] z) <float seven = {7}, float odd = {41}> {
      y = Div(x, seven)
      a = Exp(y)
      quotient = Div(x, odd)
      whole = Floor(quotient)
      b = Tanh(whole)
      z = Mul(a, b)
    }"""
    x = np.arange(1, 100, dtype=np.float32)
    y, z = compiled(model_of(text)).run(None, {"x": x})
    np.testing.assert_array_equal(y, x / 7)
    np.testing.assert_allclose(z, np.exp(x / 7) * np.tanh(x // 41), rtol=1e-5)


def test_a_scan_is_one_native_step(specializations):
    """The states swap, one is also stacked, and the weights are an input."""
    text = """g (float[B, 9] a, float[B, 9] b, float[B, T, 9] xs, float[9, 9] w)
        => (float[B, 9] c, float[B, 9] d, float[B, 9, T] olds, float[T, B, 9] news) {
      c, d, olds, news = Scan(a, b, xs) <
        num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1],
        scan_output_axes = [-1, 0], scan_output_directions = [0, 1],
        body = step (float[B, 9] p, float[B, 9] q, float[B, 9] x)
            => (float[B, 9] p2, float[B, 9] q2, float[B, 9] old, float[B, 9] new) {
          product = MatMul(p, w)
          sum = Add(product, x)
          q2 = Tanh(sum)
          p2 = Identity(q)
          old = Identity(p)
          new = Neg(q2)
        }>
    }"""
    model = model_of(text)
    evaluator = compiled(model)
    for batch, length in ((1, 1), (3, 5), (8, 2)):
        feeds = {
            "a": floats(batch, 9),
            "b": floats(batch, 9, seed=1),
            "xs": floats(batch, length, 9),
            "w": floats(9, 9),
        }
        assert_same(evaluator.run(None, feeds), onnxruntime_results(model, feeds), 1e-4, 1e-5)
    assert not fallbacks(evaluator, feeds)
    assert specializations() == 1


def test_outer_weights_are_constants_of_a_body_that_python_drives():
    text = """g (int64 trips, float[3, 40] x) => (y) {
      y = Loop(trips, "", x) <body = b (int64 i, bool go, float[n, 40] old) => (bool go, float[m, 40] new) {
        more = MatMul(old, w)  new = Concat<axis = 0>(old, more)
      }>
    }"""
    model = model_of(text, w=floats(40, 40))
    evaluator = sx.Evaluator(model)
    for trips in (1, 0, 2):
        assert_as_reference(evaluator, model, feeds := {"trips": np.array(trips), "x": floats(3, 40) / 40})
    (loop,) = fallbacks(evaluator, feeds)
    assert "w" in loop.nodes[0].attributes["body"].initializers


@pytest.mark.parametrize(
    ("node", "x", "w"),
    [
        ("MatMul(x, w)", (3, 200), (200, 203)),
        ("Gemm<transB = 1>(x, w)", (3, 200), (203, 200)),
        ("Conv<group = 2, strides = [2, 2]>(x, w)", (1, 80, 9, 8), (102, 40, 3, 3)),
    ],
)
def test_packed_weights_replace_the_originals(node, x, w):
    weights, feeds = floats(*w), {"x": floats(*x)}
    model = model_of(f"g (float{list(x)} x) => (y) {{ p = {node} y = Relu(p) }}", w=weights)
    evaluator = compiled(model)
    original = weakref.ref(evaluator._graph.initializers["w"])
    (y,) = evaluator.run(None, feeds)
    gc.collect()
    assert original() is None
    restored, p = evaluator.run(["w", "p"], feeds)
    np.testing.assert_array_equal(restored, weights)
    np.testing.assert_array_equal(np.maximum(p, 0), y)


def test_a_symbolic_length_still_counts_as_long_after_strided_layers():
    text = """g (float[1, 1, L] x) => (y) {
      k = Conv<strides = [320]>(x, w)  q = Transpose<perm = [0, 2, 1]>(k)  v = Neg(q)
      scores = MatMul(q, k)  shares = Softmax(scores)  y = MatMul(shares, v)
    }"""
    model, feeds = model_of(text, w=floats(16, 1, 400) / 20), {"x": floats(1, 1, 9000)}
    assert_as_reference(evaluator := compiled(model), model, feeds)
    assert kinds(evaluator, feeds)[-1] == "attention"


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("is_fed", [False, True])
@pytest.mark.traps
def test_an_infinite_weight_reaches_only_its_own_outputs(stride, is_fed):
    weights = {"w": floats(2, 5, 3, 3)}
    weights["w"][1, 2, 0, 0] = np.inf
    fed = ", float[2, 5, 3, 3] w" * is_fed
    text = f"(float[1, 2, 4, 4] x{fed}) => (y) {{ y = ConvTranspose<strides = [{stride}, {stride}]>(x, w) }}"
    model = model_of(text, **({} if is_fed else weights))
    feeds = {"x": floats(1, 2, 4, 4), **(weights if is_fed else {})}
    assert_same(sx.Evaluator(model).run(None, feeds), onnxruntime_results(model, feeds), 1e-5, 1e-5)


@pytest.mark.parametrize(("channels", "kernel", "stride"), [(3, 3, 1), (12, 3, 2), (50, 5, 1), (64, 7, 2)])
def test_a_depthwise_convolution_sums_several_pixels_at_once(channels, kernel, stride):
    text = f"""(float[N, {channels}, H, W] x) => (y) {{
      sums = Conv<group = {channels}, strides = [1, {stride}], pads = [1, 2, 1, 0]>(x, w, b)  y = Relu(sums)
    }}"""
    model = model_of(text, w=floats(channels, 1, kernel, kernel), b=floats(channels))
    evaluator = compiled(model)
    for width in (7, 16, 17, 18, 19, 91):
        feeds = {"x": floats(2, channels, 23, width)}
        assert_same(evaluator.run(None, feeds), onnxruntime_results(model, feeds), 1e-4, 1e-4)


@pytest.mark.parametrize("sizes", ["2, 128, 9, 7", "N, 128, H, W"])
@pytest.mark.parametrize(
    ("dilations", "pads", "gemms"),
    [([6, 6], [6, 6, 6, 6], 9), ([8, 8], [8, 8, 8, 8], 3), ([12, 4], [3, 9, 20, 0], 2), ([30, 30], [9, 9, 45, 45], 0)],
)
def test_a_dilated_convolution_skips_the_taps_in_its_padding(dilations, pads, gemms, sizes):
    text = f"(float[{sizes}] x) => (y) {{ y = Conv<dilations = {dilations}, pads = {pads}>(x, w, b) }}"
    model = model_of(text, w=floats(20, 128, 3, 3), b=floats(20))
    evaluator, feeds = compiled(model), {"x": floats(2, 128, 9, 7)}
    assert kinds(evaluator, feeds).count("gemm") == gemms
    for each in (feeds, {"x": floats(1, 128, 13, 31)})[: 1 + ("N" in sizes)]:
        assert_same(evaluator.run(None, each), onnxruntime_results(model, each), 1e-4, 1e-3)


@pytest.mark.parametrize("seed", range(8))
def test_a_planar_image_is_max_pooled_without_a_padded_copy(seed):
    random = np.random.default_rng(seed)
    strides, dilations, sizes = (random.integers(*each, 2).tolist() for each in ((1, 3), (1, 3), (40, 50)))
    pads = [1, 1, *random.integers(0, 2, 2).tolist()]
    model = model_of(f"""(float[2, 3, {sizes[0]}, {sizes[1]}] x) => (y) {{
      y = MaxPool<kernel_shape = [2, 3], strides = {strides}, dilations = {dilations}, pads = {pads}>(x)
    }}""")
    evaluator, feeds = compiled(model), {"x": floats(2, 3, *sizes) - 9}
    assert_same(evaluator.run(None, feeds), onnxruntime_results(model, feeds), 0, 0)
    assert not any(step.arena_bytes > feeds["x"].nbytes // 8 for step in evaluator.plan(feeds))


@pytest.mark.parametrize("seed", range(10))
def test_overlapping_windows_share_their_loads(seed, monkeypatch):
    random, kernels = np.random.default_rng(seed), recorded_kernels(monkeypatch)
    channels, taps, width = (int(random.integers(*each)) for each in ((8, 40), (3, 8), (20, 40)))
    stride, dilation = [(1, 1), (2, 1), (1, 2)][seed % 3]
    text = f"""(float[2, {channels}, 5, {width}] x) => (y) {{
      sums = Conv<group = {channels}, strides = [1, {stride}], dilations = [1, {dilation}], pads = [1, 2, 0, 1]>(x, w)
      y = {("Relu", "Mish")[seed % 2]}(sums)
    }}"""
    model, feeds = model_of(text, w=floats(channels, 1, 2, taps)), {"x": floats(2, channels, 5, width)}
    assert_same(compiled(model, cache=False).run(None, feeds), onnxruntime_results(model, feeds), 1e-5, 1e-5)
    assert (stride, dilation) in {each.slide for kernel in kernels for each in getattr(kernel, "operands", ())}


@pytest.mark.parametrize("sizes", ["7, 5", "H, W"])
@pytest.mark.parametrize(
    "node",
    ["AveragePool<{}>", "AveragePool<{}, count_include_pad = 1>", "MaxPool<{}, dilations = [2, 1]>", "LpPool<{}>"],
)
def test_a_window_far_larger_than_the_image_is_clipped(node, sizes):
    window = "kernel_shape = [320, 320], strides = [640, 320], pads = [1, 0, 2, 1], ceil_mode = 1"
    model = model_of(f"g (float[2, 9, {sizes}] x) => (y) {{ y = {node.format(window)}(x) }}")
    evaluator, feeds = compiled(model), {"x": floats(2, 9, 7, 5)}
    assert_as_reference(evaluator, model, feeds)
    assert max(step.arena_bytes for step in evaluator.plan(feeds)) < 20_000


@pytest.mark.parametrize("op_type", ["ReduceMax", "ReduceMean", "ReduceL2"])
@pytest.mark.parametrize(("rows", "stages"), [(2048, 2), (1500, 2), (2053, 1)])
def test_long_columns_are_reduced_in_bands(op_type, rows, stages):
    model = model_of(f"g (float[2, {rows}, 400] x) => (y) {{ y = {op_type}(x, axes) }}", axes=np.array([1]))
    feeds, evaluator = {"x": floats(2, rows, 400)}, compiled(model)
    assert_same(evaluator.run(None, feeds), onnxruntime_results(model, feeds), 1e-5, 1e-6)
    assert kinds(evaluator, feeds) == ["reduction"] * stages
