"""The kernels for running totals, determinants, sliding windows and regions."""

import numpy as np
import pytest

import sardonyx as sx
from tests.cpu.plans import assert_as_reference, compiled, floats, kinds, model_of
from tests.cpu.single_nodes import assert_identical, on_both_devices
from tests.cpu.stand_ins import recorded_kernels
from tests.cpu.test_targets import FOREIGN, assert_compiles, integers, run_in_shape_of
from tests.operators.sample import Sample, fixed
from tests.support.matching import assert_same


def with_extremes(x, share=0.05):
    random = np.random.default_rng(x.shape)
    return np.where(random.random(x.shape) < share, random.choice([np.nan, np.inf, -np.inf], x.shape), x).astype(
        x.dtype
    )


@pytest.mark.parametrize(
    ("op_type", "dtype", "exclusive", "reverse"),
    [
        ("CumSum", "f", 0, 0),
        ("CumSum", "d", 1, 1),
        ("CumSum", "e", 0, 1),
        ("CumProd", "f", 1, 0),
        ("CumProd", "i", 0, 0),
    ],
)
def test_running_totals_round_as_the_reference_does(op_type, dtype, exclusive, reverse):
    for shape, axis in (((7, 300), 1), ((2, 30, 1043), 1), ((5, 3), 0), ((1,), 0)):
        x = (floats(*shape) * (9 if dtype == "i" else 1)).astype(dtype)
        x.flat[0] = -0.0
        assert_identical(*on_both_devices(op_type, x, fixed(axis), exclusive=exclusive, reverse=reverse))


def test_a_running_total_takes_a_transposed_input_as_it_lies():
    text = """(float[a, b, c] x) => (y) {
        t = Transpose<perm = [2, 0, 1]>(x)  s = CumSum(t, axis)  y = Transpose<perm = [1, 2, 0]>(s)
    }"""
    evaluator = compiled(model_of(text, axis=np.array(1)))
    for shape in ((5, 6, 7), (9, 1, 1), (1, 2, 3)):
        assert_identical(evaluator.run(None, {"x": floats(*shape)}), [floats(*shape).cumsum(0)])
    assert kinds(evaluator, {"x": floats(5, 6, 7)}) == ["running total"]


@pytest.mark.parametrize(("op_type", "shape"), [("CumSum", (5,)), ("CumSum", (3, 4, 5)), ("DFT", (3, 4, 2))])
def test_an_axis_may_be_fed(op_type, shape):
    x, rank, choices = floats(*shape), len(shape), len(shape) - (op_type == "DFT")
    model = Sample(op_type, [x, *[None] * (op_type == "DFT"), np.array(0)]).model()
    evaluator, name = compiled(model), model.graph.input[-1].name
    for axis in range(-rank - 1, rank + 1):
        feeds = {"x0": x, name: np.array(axis)}
        if -rank <= axis < rank and axis % rank < choices:
            assert_as_reference(evaluator, model, feeds)
        else:
            with pytest.raises(sx.Error, match="axis"):
                evaluator.run(None, feeds)


@pytest.mark.parametrize("axis", [0, 1])
def test_log_cum_sum_exp_of_large_and_infinite_terms(axis):
    x = with_extremes(floats(13, 21) * 300, 0.03)
    x[:2, :2] = -np.inf
    x[5:7, 5:7] = np.inf
    assert_same(*on_both_devices("LogCumSumExp", x, axis=axis, opset=29), rtol=2e-7, atol=0)


def test_determinants_of_any_order():
    evaluator = compiled(Sample("Det", [np.empty((1, 1, 1))]).model(symbolic=True))
    for order in (*range(2, 15), 37, 130):
        x = floats(3, order, order).astype("d")
        assert_same(evaluator.run(None, {"x0": x}), [np.linalg.det(x)], rtol=1e-10, atol=0)


@pytest.mark.parametrize(
    ("matrix", "expected"),
    [
        (np.diag([1e200, 1e300, 1e-250, -1e-250, 3]), -3),
        (np.diag([1e-200, 1e-300, 1e250, 1e250, 3]), 3),
        (np.diag([1e200, 1e200]), np.inf),
        (np.eye(6)[[1, 2, 3, 4, 5, 0]], -1),
        (np.ones((6, 6)), 0),
        (np.array([[0, 1], [np.nan, 1]]), np.nan),
    ],
)
def test_extreme_determinants(matrix, expected):
    (result,) = compiled(Sample("Det", [matrix]).model()).run(None, {"x0": matrix})
    np.testing.assert_allclose(result, expected, rtol=1e-14)


def random_windows(seed):
    """The sizes of an image, and a kernel and attributes that fit it."""
    random, rank = np.random.default_rng(seed), seed % 3 + 1
    kernel, strides, dilations = (random.integers(1, high, rank).tolist() for high in (4, 4, 3))
    sizes = random.integers(5, (40, 20, 8)[rank - 1], rank).tolist()
    return sizes, kernel, {"strides": strides, "dilations": dilations, "pads": random.integers(0, 4, 2 * rank).tolist()}


@pytest.mark.parametrize("seed", range(9))
def test_max_pooling_finds_the_first_maximum_and_never_the_padding(seed):
    sizes, kernel, attributes = random_windows(seed)
    x = with_extremes(floats(2, 3, *sizes).round()) + 0 if seed < 7 else floats(1, 5, *sizes).astype("bB"[seed % 2])
    attributes |= {"kernel_shape": kernel, "storage_order": seed % 2, "ceil_mode": seed // 2 % 2}
    assert_identical(*on_both_devices("MaxPool", x, outputs=2, symbolic=seed > 4, **attributes))


@pytest.mark.parametrize("seed", range(9))
def test_col2im_adds_in_the_references_order(seed):
    sizes, block, attributes = random_windows(seed)
    spans = (
        np.add(sizes, np.reshape(attributes["pads"], (2, -1)).sum(0)) - np.subtract(block, 1) * attributes["dilations"]
    )
    x = floats(2, 3 * np.prod(block), np.prod((spans - 1) // attributes["strides"] + 1))
    x = x > 1 if seed == 8 else (9 * x).astype("q") if seed == 7 else x
    assert_identical(*on_both_devices("Col2Im", x, fixed(sizes), fixed(block), symbolic=seed > 4, **attributes))


#: They lie inside the image, across its borders and outside it, and some are tiny or reversed.
REGIONS = np.random.default_rng(0).uniform(-8, 30, (40, 4)).astype("f")
REGIONS[:20, 2:] = REGIONS[:20, :2] + np.linspace(0, 20, 20)[:, None]
IMAGES = np.arange(40) % 2


@pytest.mark.parametrize("dtype", "fd")
def test_max_pooling_of_regions(dtype):
    x, regions = with_extremes(floats(2, 43, 9, 11), 0.01), np.column_stack([IMAGES, REGIONS])
    inputs = x.astype(dtype), regions.astype(dtype)
    assert_identical(*on_both_devices("MaxRoiPool", *inputs, pooled_shape=[3, 2], spatial_scale=0.5))


@pytest.mark.parametrize(
    ("mode", "ratio", "transformation"),
    [
        ("avg", 0, "half_pixel"),
        ("avg", 2, "output_half_pixel"),
        ("max", 0, "half_pixel"),
        ("max", 3, "output_half_pixel"),
    ],
)
def test_sampling_of_regions(mode, ratio, transformation):
    attributes = {"mode": mode, "sampling_ratio": ratio, "coordinate_transformation_mode": transformation}
    x = with_extremes(floats(2, 43, 9, 11), 0.002)
    results = on_both_devices(
        "RoiAlign", x, REGIONS, IMAGES, output_height=3, output_width=2, spatial_scale=0.5, **attributes
    )
    assert_same(*results)


@pytest.mark.parametrize(
    ("region", "message"),
    [([2, 0, 0, 1, 1], "batch index 2"), ([-1, 0, 0, 1, 1], "batch index -1"), ([0, 0, np.nan, 1, 1], "not finite")],
)
@pytest.mark.parametrize("op_type", ["MaxRoiPool", "RoiAlign"])
def test_a_bad_region_is_an_error(op_type, region, message):
    x, rois = floats(2, 3, 4, 4), np.array([region], "f")
    sample = Sample(op_type, [x, rois], {"pooled_shape": [2, 2]})
    if op_type == "RoiAlign":
        sample = Sample(op_type, [x, rois[:, 1:], np.array(region[:1])])
    with pytest.raises(sx.Error, match=message):
        compiled(sample.model()).run(None, sample.feeds)


WORK = {
    "totals": (
        "a = Constant<value_int = 0>()  s = CumSum(x, a)  b = Constant<value_int = 1>()  y = CumSum(s, b)",
        {"x": floats(7, 37)},
    ),
    "fft": ("y = DFT<onesided = 1>(x)", {"x": floats(19, 22, 1)}),
    "determinant": ("y = Det(x)", {"x": floats(2, 13, 13) / 2}),
    "windows": (
        """m, i = MaxPool<kernel_shape = [2]>(x)  f = Cast<to = 1>(i)  s = Add(m, f)
        size = Constant<value_ints = [41]>()  block = Constant<value_ints = [3]>()  y = Col2Im(s, size, block)""",
        {"x": floats(1, 6, 40)},
    ),
    "regions": (
        "y = RoiAlign(x, r, i)",
        {"x": floats(2, 83, 5, 5), "r": REGIONS / 4, "i": integers(np.int64, 0, 2, 40)},
    ),
}


@pytest.mark.parametrize(("body", "feeds"), WORK.values(), ids=WORK)
@pytest.mark.parametrize("target", FOREIGN.values(), ids=FOREIGN)
def test_routines_run_in_other_targets_shapes_and_compile_for_them(target, body, feeds, monkeypatch):
    kernels = recorded_kernels(monkeypatch)
    run_in_shape_of(target, body, feeds)
    routines = [kernel for kernel in kernels if ".routines." in type(kernel).__module__]
    assert routines
    for kernel in routines:
        assert_compiles(kernel, target)
