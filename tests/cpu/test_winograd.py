"""Winograd's method: where it is chosen, and that it is as local as a direct convolution."""

import numpy as np
import pytest

from sardonyx.backends.cpu.codegen.loops import LoopKernel
from sardonyx.compiler.options import Tuning
from tests.cpu.plans import compiled, floats, model_of, steps
from tests.cpu.stand_ins import recorded_kernels
from tests.random_graphs.thresholds import AS_LARGE
from tests.support.matching import assert_same, relative_error
from tests.support.oracle import onnxruntime_results


def layer(channels, node="Conv<pads = [1, 1, 1, 1]>", *, is_trained=False, outputs=None, scale=1.0):
    """The model, and the weights if they are to be fed."""
    outputs = outputs or channels
    weights = {"w": floats(outputs, channels, 3, 3) / (3 * channels**0.5) * np.float32(scale), "b": floats(outputs)}
    inputs = f", float[{outputs}, {channels}, 3, 3] w, float[{outputs}] b" * is_trained
    text = f"g (float[N, {channels}, H, W] x{inputs}) => (y) {{ y = {node}(x, w, b) }}"
    return (model_of(text), weights) if is_trained else (model_of(text, **weights), {})


def points(evaluator, feeds):
    """For each GEMM, its batch: 16 or 36 for Winograd's method, and 1 for a direct convolution."""
    return [step.sizes[0] if len(step.sizes) == 4 else 1 for step in steps(evaluator, feeds) if step.kind == "gemm"]


@pytest.mark.parametrize("op_type", ["Conv", "ConvTranspose"])
@pytest.mark.parametrize("is_trained", [False, True])
@pytest.mark.parametrize(("shape", "expected"), [((2, 72, 37, 31), 36), ((1, 200, 9, 13), 16)])
def test_it_is_chosen_and_accurate(op_type, is_trained, shape, expected):
    model, weights = layer(shape[1], f"{op_type}<pads = [1, 0, 2, 1]>", is_trained=is_trained)
    evaluator = compiled(model)
    for size in ((3, shape[1], 4, 5), shape):
        feeds = {"x": floats(*size), **weights}
        assert relative_error(evaluator.run(None, feeds)[0], onnxruntime_results(model, feeds)[0]) < 5e-6
    if expected == 36 or not is_trained:
        assert set(points(evaluator, feeds)) == {expected}


@pytest.mark.parametrize("shape", [(1, 40, 150, 170), (9, 40, 50, 45)], ids=["by rows", "by images"])
def test_a_large_input_goes_in_bands(shape):
    model, _ = layer(40, outputs=72)
    evaluator = compiled(model)
    for size in (shape, (5, 40, 23, 9), (1, 40, 2, 3)):
        feeds = {"x": floats(*size)}
        assert relative_error(evaluator.run(None, feeds)[0], onnxruntime_results(model, feeds)[0]) < 5e-6
    assert points(evaluator, {"x": shape}).count(36) > 2


def test_a_huge_input_gets_more_bands_to_stay_in_cache():
    model, _ = layer(32)
    counts = [len(points(compiled(model, cache=False), {"x": (1, 32, side, side)})) for side in (128, 1024)]
    assert counts[0] <= Tuning().cheap_bands < counts[1] <= Tuning().max_bands


@pytest.mark.parametrize("groups", [1, 64], ids=["Winograd", "depthwise"])
@pytest.mark.parametrize(("side", "is_prefetched"), [(14, False), (100, True)])
def test_only_an_image_beyond_the_cache_is_prefetched(groups, side, is_prefetched, monkeypatch):
    text = f"g (float[1, 64, {side}, {side}] x) => (y) {{ y = Conv<group = {groups}, pads = [1, 1, 1, 1]>(x, w) }}"
    model, feeds = model_of(text, w=floats(64, 64 // groups, 3, 3)), {"x": floats(1, 64, side, side)}
    kernels = recorded_kernels(monkeypatch)
    assert relative_error(compiled(model, cache=False).run(None, feeds)[0], onnxruntime_results(model, feeds)[0]) < 5e-6
    operands = [operand for kernel in kernels if isinstance(kernel, LoopKernel) for operand in kernel.operands]
    assert any(operand.prefetch == "rows" for operand in operands) == is_prefetched


def test_the_first_input_does_not_fix_the_algorithm():
    model, _ = layer(128)
    small, large = {"x": (1, 128, 2, 2)}, {"x": (1, 128, 56, 56)}
    first, second = compiled(model, cache=False), compiled(model, cache=False)
    assert (points(first, small), points(first, large)) == ([1], [36])
    assert (points(second, large), points(second, small)) == ([36], [1])


@pytest.mark.parametrize("value", [-9999, 1e7, 1e20, 3e38, np.inf, -np.inf, np.nan])
@pytest.mark.parametrize("is_trained", [False, True])
def test_an_outlier_reaches_only_its_own_windows(value, is_trained):
    model, weights = layer(64, is_trained=is_trained)
    evaluator, clean = compiled(model), floats(2, 64, 31, 30)
    (expected,) = onnxruntime_results(model, {"x": clean, **weights})
    assert points(evaluator, {"x": clean, **weights}) == [36]
    for channel, row, column in ((5, 0, 0), (63, 10, 13), (0, 30, 29), (slice(None), 11, 12), (7, 4, 28)):
        x, near = clean.copy(), np.zeros(expected.shape, bool)
        x[1, channel, row, column] = value
        near[1, :, max(row - 1, 0) : row + 2, max(column - 1, 0) : column + 2] = True
        (y,), (exact,) = evaluator.run(None, {"x": x, **weights}), onnxruntime_results(model, {"x": x, **weights})
        np.testing.assert_allclose(y[~near], expected[~near], atol=1e-4)
        if not (isinstance(channel, slice) and value == 3e38):  # That sum overflows or not, depending on its order.
            np.testing.assert_allclose(y[near], exact[near], atol=1e-5 * abs(value) if np.isfinite(value) else 0)


@pytest.mark.parametrize("seed", range(12))
def test_outliers_with_any_padding_and_dilation(seed):
    random = np.random.default_rng(seed)
    pads, dilations = random.integers(0, 4, 4).tolist(), random.integers(1, 4, 2).tolist()
    op_type = "Conv" if seed % 3 else "ConvTranspose"
    model, weights = layer(7, f"{op_type}<pads = {pads}, dilations = {dilations}>", is_trained=seed % 4 == 0)
    evaluator, clean = compiled(model, **AS_LARGE), floats(2, 7, *random.integers(20, 40, 2))
    x = np.where(
        random.random(clean.shape) < 0.001, random.choice(np.float32([1e9, np.nan, np.inf]), clean.shape), clean
    )
    (expected,), (exact,) = (onnxruntime_results(model, {"x": each, **weights}) for each in (clean, x))
    (y,), untouched = evaluator.run(None, {"x": x, **weights}), exact == expected
    assert "winograd repair" in [step.kind for step in evaluator.plan({"x": x, **weights})]
    np.testing.assert_allclose(y[untouched], expected[untouched], atol=1e-4)
    np.testing.assert_allclose(y, exact, atol=1e4)


def test_a_channel_of_large_numbers_does_not_hide_an_outlier_in_another():
    scale = np.ones((64, 1, 1), np.float32)
    scale[0] = 1e-7
    model, _ = layer(64, scale=scale)
    x = floats(1, 64, 32, 32) / scale
    (expected,) = onnxruntime_results(model, {"x": x})
    x[0, 9, 10, 10] = 1e7
    np.testing.assert_allclose(compiled(model).run(None, {"x": x})[0][..., 12:, :], expected[..., 12:, :], atol=1e-4)
    np.testing.assert_allclose(compiled(model).run(None, {"x": x})[0][..., :9, :], expected[..., :9, :], atol=1e-4)


def test_a_weight_that_is_not_finite_gets_a_direct_convolution():
    weights, feeds = floats(64, 64, 3, 3), {"x": floats(1, 64, 28, 28)}
    weights[3, 4, 0, 2] = np.inf
    model = model_of("g (float[1, 64, 28, 28] x) => (y) { y = Conv(x, w) }", w=weights)
    assert_same(compiled(model).run(None, feeds), onnxruntime_results(model, feeds), 1e-4, 1e-4)
