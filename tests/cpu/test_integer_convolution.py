"""ConvInteger on the integer GEMM kernels. It is exact."""

import numpy as np
import pytest

from tests.cpu.plans import compiled, kinds, model_of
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
