"""A 1x1 convolution moves to the smaller side of a resampling."""

import numpy as np
import pytest

from tests.cpu.plans import assert_as_reference, compiled, floats, model_of, steps
from tests.support.matching import assert_same
from tests.support.oracle import onnxruntime_results

CONSTANTS = {
    "w": floats(12, 32, 1, 1),
    "wide": floats(12, 80, 1, 1),
    "grouped": floats(12, 16, 1, 1),
    "b": floats(12),
    "twice": np.float32([1, 1, 2, 2]),
    "odd": np.float32([1, 1, 1.5, 2.25]),
    "half": np.float32([1, 1, 0.5, 0.5]),
    "mixing": np.float32([1, 1.02, 2, 2]),
    "region": np.float32([0, 0, -0.3, 0, 1, 1, 1, 1.2]),
}
SMALL, LARGE = 2 * 6 * 8, 2 * 12 * 16
FEEDS = {"x": floats(2, 32, 6, 8), "skip": floats(2, 8, 12, 16)}
LIKE_SKIP = "front = Shape<end = 2>(x)  back = Shape<start = 2>(skip)  sizes = Concat<axis = 0>(front, back)"
CROP = 'Resize<coordinate_transformation_mode = "tf_crop_and_resize", extrapolation_value = 5.0>'
POOL = "AveragePool<kernel_shape = [2, 2], strides = [2, 2]"
#: Each with the M and K of its GEMMs.
CASES = {
    "nearest": ("r = Resize(x, , twice)  y = Conv(r, w, b)", [(SMALL, 32)]),
    "cubic": ('r = Resize<mode = "cubic", exclude_outside = 1>(x, , odd)  y = Conv(r, w, b)', [(SMALL, 32)]),
    "joined": (
        """r = Resize<mode = "linear">(x, , twice)  s = Resize(x, , twice)
        c = Concat<axis = 1>(r, skip, skip, s)  y = Conv(c, wide, b)""",
        [(SMALL, 32), (SMALL, 32), (LARGE, 16)],
    ),
    "pooled": (f"c = Conv(x, w, b)  y = {POOL}>(c)", [(SMALL // 4, 32)]),
    "shrunk": ("r = Resize(x, , half)  y = Conv(r, w)", [(SMALL // 4, 32)]),
    "channels mixed": ('r = Resize<mode = "linear">(x, , mixing)  y = Conv(r, w)', [(LARGE, 32)]),
    "cropped": (
        f"r = {CROP}(x, region, twice)  y = Conv(r, w)",
        [(LARGE, 32)],
    ),
    "strided": ("r = Resize(x, , twice)  y = Conv<strides = [1, 2]>(r, w)", [(LARGE // 2, 32)]),
    "padded": ("r = Resize(x, , twice)  y = Conv<pads = [1, 0, 0, 0]>(r, w, b)", [(LARGE + 32, 32)]),
    "grouped": ("r = Resize(x, , twice)  y = Conv<group = 2>(r, grouped)", [(LARGE, 16)]),
    "pooled with an overhang that counts": (
        f"c = Conv(x, w, b)  y = {POOL}, dilations = [2, 2], ceil_mode = 1, count_include_pad = 1>(c)",
        [(SMALL, 32)],
    ),
    "pooled with zeros": (
        f"c = Conv(x, w, b)  y = {POOL}, pads = [1, 1, 1, 1], count_include_pad = 1>(c)",
        [(SMALL, 32)],
    ),
}


def model_with(body):
    return model_of(f"g (float[N, 32, H, W] x, float[N, 8, 12, 16] skip) => (y) {{ {body} }}", **CONSTANTS)


def gemms(evaluator):
    return sorted(tuple(step.sizes[-3:-1]) for step in steps(evaluator, FEEDS) if step.kind == "gemm")


@pytest.mark.parametrize(("body", "expected"), CASES.values(), ids=CASES)
def test_where_the_convolution_runs(body, expected):
    model = model_with(body)
    evaluator = compiled(model)
    assert_as_reference(evaluator, model, FEEDS, atol=1e-4)
    assert gemms(evaluator) == expected


def test_sizes_that_name_the_channels():
    inputs = "float[2, 32, 6, 8] x, float[2, 8, 12, 16] skip"
    body = f'{LIKE_SKIP}  r = Resize<mode = "linear">(x, , , sizes)  y = Conv(r, w, b)'
    model = model_of(f"g ({inputs}) => (y) {{ {body} }}", **CONSTANTS)
    evaluator = compiled(model)
    assert_same(evaluator.run(None, FEEDS), onnxruntime_results(model, FEEDS), 1e-4, 1e-4)
    assert gemms(evaluator) == [(SMALL, 32)]


@pytest.mark.parametrize("case", ["joined", "pooled"])
def test_infinities_and_nan_land_where_they_did(case):
    model, x = model_with(CASES[case][0]), FEEDS["x"].copy()
    x[0, 3, 2, 2], x[0, 3, 2, 3], x[1, 5, 0, 0], x[1, 9, 4, 6] = np.inf, -np.inf, np.inf, np.nan
    assert_as_reference(compiled(model), model, FEEDS | {"x": x}, atol=1e-4)
