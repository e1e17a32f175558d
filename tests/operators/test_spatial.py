"""Windows, resizing and regions: random settings against ONNX Runtime, exact corner cases, and refusals."""

import ml_dtypes
import numpy as np
import pytest

import sardonyx as sx
from sardonyx.formats.load import load
from sardonyx.ops.registry import Registry
from sardonyx.transforms.inference import Inference
from tests.operators.sample import Draw, Sample, fixed
from tests.operators.samples.spatial import sample, scaled, sized, transforming
from tests.support.matching import assert_describes, assert_same
from tests.support.oracle import onnxruntime_results

SEEDS = range(25)


def ones(*shape):
    return np.ones(shape, np.float32)


def line(*values, dtype=np.float32):
    return np.array([[values]], dtype)


def run(case: Sample, device="reference"):
    return sx.Evaluator(case.model(), device).run(None, case.feeds)


def inferred(case: Sample):
    return Inference(Registry()).graph(load(case.model(symbolic=True)).graph)["y0"]


def assert_like_onnxruntime(case: Sample, device):
    expected = onnxruntime_results(case.model(), case.feeds)
    assert_same(run(case, device), expected, 1e-4, 1e-4)
    assert_describes(inferred(case), expected[0], case.sizes)


def random_window(seed, op_type):
    draw = Draw(seed)
    rank, group = (int(draw.integers(low=1, high=4)) for _ in range(2))
    kernel, strides, dilations = (draw.integers(rank, low=1, high=high) for high in (4, 4, 3))
    attributes = {
        "kernel_shape": kernel.tolist(),
        "strides": strides.tolist(),
        "dilations": dilations.tolist(),
        "pads": (draw.integers(2 * rank, low=0) % np.tile(kernel, 2)).tolist(),
    }
    x = draw.floats(2, 2 * group, *draw.integers(rank, low=5, high=9))
    if op_type == "Conv":
        return sample(op_type, x, draw.floats(3 * group, 2, *kernel), group=group, **attributes)
    if op_type == "ConvTranspose":
        attributes["output_padding"] = (draw.integers(rank, low=0) % strides).tolist()
        return sample(op_type, x, draw.floats(2 * group, 3, *kernel), group=group, **attributes)
    if op_type == "AveragePool" and seed % 4 > 1:
        attributes.update(count_include_pad=1, dilations=[1] * rank)
    return sample(op_type, x, ceil_mode=seed % 2, **attributes)


def random_resize(seed):
    draw = Draw(seed)
    choice = draw.generator.choice
    transformations = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]
    attributes = {
        "mode": ("nearest", "linear", "cubic")[seed % 3],
        "nearest_mode": str(choice(["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"])),
        **transforming(str(choice(transformations))),
    }
    x = draw.floats(1, 2, *draw.integers(2, low=4, high=12))
    if seed % 2:
        return sized(x, [1, 2, *draw.integers(2, low=1, high=20)], **attributes)
    return scaled(x, [1, 1, *choice([0.3, 0.5, 0.7, 1.5, 2, 2.6, 3], 2)], **attributes)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("op_type", ["Conv", "ConvTranspose", "MaxPool", "AveragePool", "LpPool"])
def test_random_windows(op_type, seed):
    assert_like_onnxruntime(random_window(seed, op_type), "reference")


@pytest.mark.parametrize("seed", SEEDS)
def test_random_resizing(seed):
    assert_like_onnxruntime(random_resize(seed), "reference")


CORNERS = {
    "padding never wins a tie for the index": (
        sample("MaxPool", line(-np.inf, -np.inf), kernel_shape=[2], pads=[1, 1], outputs=2),
        [line(-np.inf, -np.inf, -np.inf), line(0, 0, 1, dtype=np.int64)],
    ),
    "a maximum keeps NaN": (sample("MaxPool", line(1, np.nan, 2, 3), kernel_shape=[2]), [line(np.nan, np.nan, 3)]),
    "SAME never crops": (
        sample("Conv", line(1, 2, 3, 4, 5, 6), line(1), strides=[6], auto_pad="SAME_UPPER"),
        [line(1)],
    ),
    "a transposed SAME output is the input times the stride": (
        sample("ConvTranspose", line(1, 2), line(1), strides=[3], auto_pad="SAME_UPPER"),
        [line(1, 0, 0, 2, 0, 0)],
    ),
    "narrow floats round once": (
        sample("Conv", line(256, 1, 1, dtype=ml_dtypes.bfloat16), line(1, 1, 1, dtype=ml_dtypes.bfloat16)),
        [line(258, dtype=ml_dtypes.bfloat16)],
    ),
    "Col2Im adds large integers exactly": (
        sample("Col2Im", np.array([[[1, 2**60], [1, 3]]]), fixed([1, 3]), fixed([1, 2])),
        [np.array([[[[1, 2**60 + 1, 3]]]])],
    ),
    "an even LRN size reaches further up": (
        sample("LRN", np.array([[1, 2, 4]], np.float32), size=2, alpha=2.0, beta=1.0, bias=0.0),
        [np.array([[1 / 5, 2 / 20, 4 / 16]], np.float32)],
    ),
    "a fractional p of opset 1": (sample("LpPool", line(4, -9), kernel_shape=[2], p=0.5, opset=1), [line(25)]),
    "Upsample of opset 1": (
        sample("Upsample", line(0, 2)[None], height_scale=1.0, width_scale=2.0, mode="bilinear", opset=1),
        [line(0, 1, 2, 2)[None]],
    ),
    "nearest moves large integers": (
        sized(line(2**60 + 1, 3, dtype=np.int64), [1, 1, 3]),
        [line(2**60 + 1, 2**60 + 1, 3, dtype=np.int64)],
    ),
    "nearest moves strings": (scaled(np.array(["a", "b"], object), [2]), [np.array(list("aabb"), object)]),
    "cubic overshoot saturates": (
        scaled(line(0, 255, dtype=np.uint8), [1, 1, 2], mode="cubic"),
        [line(0, 58, 197, 255, dtype=np.uint8)],
    ),
    "an empty batch resizes": (scaled(ones(0, 3), [1, 1.5], mode="linear"), [ones(0, 4)]),
    "outside is zero, even beside an infinity": (
        sample("GridSample", line(np.inf, np.inf), line([-9], [np.inf])[0]),
        [line(0, 0)],
    ),
    "no regions": (sample("RoiAlign", ones(1, 2, 3, 3), ones(0, 4), np.zeros(0, np.int64)), [ones(0, 2, 1, 1)]),
}


@pytest.mark.parametrize(("case", "expected"), CORNERS.values(), ids=CORNERS)
def test_corner(case, expected, device):
    assert_same(run(case, device), expected)


@pytest.mark.parametrize(
    "attributes",
    [
        {"mode": "linear"},
        {"mode": "cubic"},
        {"mode": "cubic", "antialias": 1, "exclude_outside": 1},
        {"mode": "linear", "opset": 11, **transforming("tf_half_pixel_for_nn")},
        {"mode": "nearest", "nearest_mode": "ceil", "opset": 11, **transforming("tf_half_pixel_for_nn")},
    ],
)
@pytest.mark.parametrize("target", [[np.array([1, 2], np.float32)], [ones(0), np.array([3, 12])]])
def test_a_fed_scale_of_one_keeps_the_rows_apart(attributes, target, device):
    x = Draw(0).floats(3, 6)
    x[1, 2] = np.inf
    rows = [run(sample("Resize", row, ones(0), fixed([2], np.float32), **attributes))[0] for row in x]
    assert_same(run(sample("Resize", x, ones(0), *target, **attributes), device), [np.stack(rows)])


@pytest.mark.parametrize(
    ("case", "size"),
    [
        (sample("MaxPool", ones(1, 1, 9), kernel_shape=[3], strides=[2], pads=[1, 1]), "floor((x0_2 + 1)/2)"),
        (sample("Conv", ones(1, 1, 9), fixed(ones(1, 1, 4)), auto_pad="SAME_UPPER"), "x0_2"),
        (sample("ConvTranspose", ones(1, 1, 9), fixed(ones(1, 1, 4)), strides=[2], pads=[1, 1]), "2*x0_2"),
        (scaled(ones(1, 1, 9), [1, 1, 1.5]), "floor((3*x0_2)/2)"),
    ],
)
def test_symbolic_size(case, size):
    assert str(inferred(case).dims[2]) == size


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (sample("MaxPool", ones(1, 1, 4), kernel_shape=[2], strides=[0]), r"strides must be at least 1, but are \[0\]"),
        (sample("MaxPool", ones(1, 1, 4), kernel_shape=[7]), "extent 7 does not fit a padded size of 4"),
        (sample("AveragePool", ones(1, 1, 4), kernel_shape=[2], pads=[1]), "pads must have 2 entries"),
        (sample("Conv", ones(1, 4, 5), ones(2, 3, 1)), "channels.* 4 and 3"),
        (sample("Conv", ones(1, 4, 5), ones(3, 2, 1), group=2), "3 channels do not divide into 2 groups"),
        (sample("Conv", ones(1, 4, 5), ones(2, 4, 1), ones(1)), "bias.* 2 and 1"),
        (sample("Conv", ones(1, 1, 5), ones(1, 1, 1), auto_pad="SAME"), "auto_pad must be one of"),
        (sample("Col2Im", ones(1, 4, 5), fixed([3, 3]), fixed([2, 2])), "number of blocks.* 5 and 4"),
        (sample("MaxUnpool", ones(1, 1, 1), np.array([[[7]]]), kernel_shape=[2]), "7"),
        (scaled(ones(2, 3), [1, -2]), "scales must be positive"),
        (sample("Resize", ones(3)), "either scales or sizes"),
        (sample("Resize", ones(3), None, ones(1), fixed([3])), "cannot both be given"),
        (sample("Resize", ones(3), None, fixed(ones(1)), np.array([3])), "cannot both be given"),
        (sample("Resize", ones(3), None, ones(1), np.array([3])), "cannot both be given"),
        (sample("Resize", ones(3), None, -ones(1)), r"scales must be positive and finite, but are \[-1.0\]"),
        (sample("Upsample", ones(4), ones(1) / 2, opset=9), r"scales must be at least 1, but are \[0.5\]"),
        (sample("RoiAlign", ones(1, 1, 3, 3), ones(1, 4) * np.inf, np.array([0]), sampling_ratio=2), "not finite"),
        (sample("RoiAlign", ones(1, 1, 3, 3), ones(1, 4) * np.nan, np.array([0])), "not finite"),
        (sample("GridSample", ones(1, 1, 2, 2), ones(1, 2, 2, 3)), "the grid.* 2 and 3"),
        (sample("RoiAlign", ones(2, 1, 3, 3), ones(1, 4), np.array([-1])), "index -1"),
        (sample("Resize", ones(3), None, None, np.array([-2])), r"\[3\] cannot be resized to \[-2\]"),
        (sample("Resize", ones(0), None, None, np.array([2])), r"\[0\] cannot be resized to \[2\]"),
        (sample("MaxUnpool", ones(1, 1, 1), np.array([[[-1]]]), kernel_shape=[2]), "negative, but one is -1"),
        (sample("AffineGrid", ones(2, 2, 3), np.array([3, 1, 2, 2])), "axis 0 of theta.* 3 and 2"),
        (sample("AffineGrid", ones(2, 2, 3), np.array([2, 1, -2, 2])), "cannot be negative"),
        (sample("LRN", ones(3), size=3), "needs a batch and channels"),
        (
            sample("NonMaxSuppression", ones(1, 2, 4), ones(1, 1, 2), np.array([1, 2])),
            "per_class must have one element",
        ),
        (sample("MaxRoiPool", ones(1, 1, 3, 3), ones(1, 5), pooled_shape=[1, 1]), "batch index 1 is out of range"),
    ],
)
@pytest.mark.parametrize("symbolic", [False, True])
def test_refusal(case, message, symbolic, device):
    with pytest.raises(sx.Error, match=message):
        sx.Evaluator(case.model(symbolic), device).run(None, case.feeds)


@pytest.mark.parametrize(("most", "overlap"), [(3, 0.5), (150, 0.3), (1000, 0.0), (1000, 0.6)])
def test_suppression_among_more_boxes_than_are_compared_at_once(most, overlap):
    generator = np.random.default_rng(0)
    corners = generator.uniform(0, 40, (2, 700, 2))
    boxes = np.concatenate([corners, corners + generator.uniform(5, 20, corners.shape)], -1).astype(np.float32)
    limits = fixed([most]), fixed([overlap], np.float32)
    case = Sample("NonMaxSuppression", [boxes, generator.random((2, 3, 700), np.float32), *limits])
    model = case.model()
    np.testing.assert_equal(sx.Evaluator(model).run(None, case.feeds), onnxruntime_results(model, case.feeds))
