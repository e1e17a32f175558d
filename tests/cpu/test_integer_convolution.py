"""ConvInteger on the integer GEMM kernels. It is exact."""

import numpy as np
import pytest

from sardonyx.compiler.options import Tuning
from tests.cpu.plans import compiled, kinds, model_of
from tests.cpu.stand_ins import PROCESSORS, imitate
from tests.support.oracle import onnxruntime_results


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
@pytest.mark.parametrize("largest", [63, 127], ids=["in bytes", "in int16"])
@pytest.mark.parametrize(
    ("attributes", "channels", "kernel"),
    [
        ("pads = [3, 3, 2, 2], strides = [2, 2]", 3, (20, 3, 7, 7)),
        ("pads = [1, 0, 2, 1], dilations = [2, 1], group = 2", 24, (10, 12, 3, 2)),
        ("group = 1", 70, (33, 70, 1, 1)),
        ("pads = [2, 2]", 130, (17, 130, 9)),
    ],
)
def test_padding_stands_for_the_zero_point(dtype, largest, attributes, channels, kernel):
    random, axes = np.random.default_rng(0), ", ".join("HW"[: len(kernel) - 2])
    w = random.choice([-largest, largest, 5], kernel).astype(np.int8)
    text = f"g ({{0}}[N, {channels}, {axes}] x, {{0}} zero) => (y) {{{{ y = ConvInteger<{attributes}>(x, w, zero) }}}}"
    evaluator = compiled(model_of(text.format(dtype), w=w))
    unsigned = model_of(
        text.format("uint8").replace("zero) }", "zero, middle) }"), w=w.view(np.uint8) ^ 128, middle=np.uint8(128)
    )
    for batch, zero in ((1, 0), (2, 200)):
        x = random.choice([255, 254, 0], (batch, channels, *(13, 11)[: len(kernel) - 2])).astype(np.uint8)
        feeds = {"x": x, "zero": np.array(zero, np.uint8)}
        (expected,) = onnxruntime_results(unsigned, feeds)
        if dtype == "int8":
            feeds = {name: np.asarray(value ^ 128).view(np.int8) for name, value in feeds.items()}
        np.testing.assert_array_equal(evaluator.run(None, feeds)[0], expected)
    assert "integer gemm" in kinds(evaluator, feeds)


def test_broadcast_channels():
    text = "g (uint8[1, 1, 5, 5] x) => (y) { many = Expand(x, shape)  y = ConvInteger(many, w) }"
    model = model_of(text, shape=np.array([1, 8, 5, 5]), w=np.arange(64, dtype=np.uint8).reshape(8, 8, 1, 1))
    feeds = {"x": np.arange(25, dtype=np.uint8).reshape(1, 1, 5, 5)}
    np.testing.assert_equal(compiled(model).run(None, feeds), onnxruntime_results(model, feeds))


@pytest.mark.parametrize("processor", ["host", "AVX-512"])
@pytest.mark.parametrize(("channels", "side", "outputs"), [(4, 3, 5), (20, 1, 33), (700, 2, 100)])
def test_sums_at_the_edge_of_int16_are_exact(processor, channels, side, outputs, monkeypatch):
    """Four neighbouring weights add up to about 128 in many ways, and all activations are 255."""
    random, shape = np.random.default_rng(channels), (outputs, side, side, channels)
    edges = [[64, 64], [65, 64], [127, 127], [32, 32, 0, 0, 32, 32], [32, 32, 0, 0, 32, 33], [127, -127, 0, 0, 2, -2]]
    w = random.integers(-1, 2, np.prod(shape))
    for start in random.choice(len(w) // 2 - 4, len(w) // 300 + 9) * 2:
        edge = np.multiply(edges[random.integers(len(edges))], random.choice([-1, 1]))
        w[start : start + len(edge)] = edge
    w = w.reshape(shape).transpose(0, 3, 1, 2).astype(np.int8)
    x = np.full((1, channels, 6, 5), 255, np.uint8)
    x[:, :, 5] = random.integers(0, 256, (1, channels, 5))
    model = model_of(f"g (uint8{list(x.shape)} x) => (y) {{ y = ConvInteger(x, w) }}", w=w)
    target = {"target": imitate(PROCESSORS[processor][0], monkeypatch)} if processor in PROCESSORS else {}
    (y,) = compiled(model, tuning=Tuning(max_saturating_share=1), cache=False, **target).run(None, {"x": x})
    windows = np.lib.stride_tricks.sliding_window_view(x[0].astype(np.int64), (side, side), (1, 2))
    np.testing.assert_array_equal(y[0], np.einsum("chwij,ocij->ohw", windows, w))
