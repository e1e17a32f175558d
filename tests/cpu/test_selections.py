"""Results whose size depends on data, and the nodes after them."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import onnx
import pytest

import sardonyx as sx
from sardonyx.backends.cpu.target import host_target
from sardonyx.errors import RunError
from tests.cpu.plans import compiled, floats, kinds, model_of
from tests.cpu.stand_ins import recorded_kernels
from tests.cpu.test_targets import FOREIGN, assert_compiles
from tests.support.matching import assert_same
from tests.support.models import parse
from tests.support.oracle import onnxruntime_results

SPECIAL = np.array([0.0, -0.0, np.nan, -np.nan, np.inf, -np.inf, 1e-3, -2, 7])


def model_for(body, outputs, feeds):
    """A model whose inputs have the types and ranks of `feeds`, and any sizes."""
    model = parse(f"({', '.join(feeds)}) => ({outputs}) {{ {body} }}")
    for declared, value in zip(model.graph.input, feeds.values(), strict=True):
        code = onnx.helper.np_dtype_to_tensor_dtype(value.dtype)
        declared.type.CopyFrom(onnx.helper.make_tensor_type_proto(code, [None] * value.ndim))
    return model


def reference_results(model, feeds):
    return sx.Evaluator(model, "reference").run(None, feeds)


def check(body, outputs, runs, judge=onnxruntime_results, **options):
    model = model_for(body, outputs, runs[0])
    evaluator = compiled(model, **options)
    for feeds in runs:
        assert_same(evaluator.run(None, feeds), judge(model, feeds))
    return evaluator


@pytest.mark.parametrize("rank", range(5))
def test_nonzero(rank):
    random = np.random.default_rng(rank)
    shapes = [random.integers(1, int(5000 ** (1 / max(rank, 1))), rank) for _ in range(8)] + [[0] * rank]
    masks = [np.asarray(random.random(shape) < random.choice([0, 0.02, 0.5, 1])) for shape in shapes]
    check("y = NonZero(x)", "y", [{"x": each} for each in masks], lambda _, feeds: [np.argwhere(feeds["x"]).T])


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.float64, ml_dtypes.bfloat16])
def test_nan_is_not_zero_and_negative_zero_is(dtype):
    feeds = {"x": np.tile(SPECIAL, (11, 1)).astype(dtype)}
    check("t = Transpose(x)  y = NonZero(t)", "y", [feeds], lambda *_: [np.argwhere(np.tile(SPECIAL, (11, 1)).T).T])


def test_a_result_may_outgrow_its_first_capacity_and_owns_its_memory():
    evaluator = compiled(model_of("g (bool[m, n] x) => (y) { y = NonZero(x) }"))
    masks = [floats(700, 499) > threshold for threshold in (3, -9, 2)]
    results = [evaluator.run(None, {"x": each})[0] for each in masks]
    assert_same(results, [np.argwhere(each).T for each in masks])


@pytest.mark.parametrize("is_sorted", [0, 1])
@pytest.mark.parametrize("axis", ["", ", axis = 0", ", axis = -1"])
def test_unique(is_sorted, axis):
    random = np.random.default_rng(0)
    sizes = [((1, 1), 3), ((40, 3), 2), ((3, 40), 2), ((300, 7), 10**6), ((50, 50), 9)]
    runs = [{"x": random.integers(-most, most, shape)} for shape, most in sizes]
    check(f"a, b, c, d = Unique<sorted = {is_sorted}{axis}>(x)", "a, b, c, d", runs)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.float64, np.uint64, np.int8, np.uint8, bool])
def test_unique_orders_every_type_as_numpy_does(dtype):
    random = np.random.default_rng(0)
    values = SPECIAL if np.dtype(dtype).kind == "f" else np.array([0, 1, -1, 127, -128, 5])
    runs = [{"x": random.choice(values, size).astype(dtype)} for size in (60, 1, 0)]
    check("a, b, c, d = Unique(x)", "a, b, c, d", runs, lambda _, feeds: [*np.unique(feeds["x"], True, True, True)])


@pytest.mark.parametrize("axis", ["", "<axis = 1>", "<axis = -2>"])
def test_compress(axis):
    runs = [{"x": floats(6, 9), "c": floats(length) > limit} for length, limit in ((6, 0), (4, 9), (1, -9), (0, 0))]
    check(f"k = Compress{axis}(x, c)  y = Relu(k)", "y", runs, reference_results)


def test_a_condition_that_is_too_long_is_an_error():
    feeds = {"x": floats(2), "c": np.ones(3, bool)}
    with pytest.raises(RunError, match="2"):
        compiled(model_for("y = Compress(x, c)", "y", feeds)).run(None, feeds)


def boxes_and_scores(seed, images, classes, count):
    """Coordinates lie on a coarse grid, so that many overlaps equal a threshold, and some boxes have no area."""
    random = np.random.default_rng(seed)
    boxes = random.integers(0, 9, (images, count, 4)).astype(np.float32)
    return {"boxes": boxes, "scores": random.integers(-9, 40, (images, classes, count)).astype(np.float32) / 32}


def limits(most, iou, score):
    return {"most": np.array([most]), "iou": np.array([iou], "f"), "score": np.array([score], "f")}


SUPPRESSION = "y = NonMaxSuppression(boxes, scores, most, iou, score)"


@pytest.mark.parametrize("is_centered", [0, 1])
def test_suppression(is_centered):
    sizes = [(1, 1, 1), (2, 3, 17), (1, 20, 600), (3, 1, 64)]
    settings = [(2**63 - 1, 0.5, -9), (3, 0.25, 0.5), (40, 0, 0), (0, 0.5, 0), (-1, 0.5, 0), (9, 1, 9)]
    runs = [boxes_and_scores(seed, *size) | limits(*each) for seed, each in enumerate(settings) for size in sizes]
    check(SUPPRESSION.replace("(", f"<center_point_box = {is_centered}>("), "y", runs)


def test_suppression_of_strided_boxes_with_nans_and_of_none():
    feeds = boxes_and_scores(0, 2, 3, 90)
    for each in feeds.values():
        each.flat[:: 7 * each.ndim] = np.resize(SPECIAL, len(each.flat[:: 7 * each.ndim]))
    runs = [
        {
            name: each[:, :length].swapaxes(1, 2) if name == "boxes" else each[..., :length].swapaxes(1, 2)
            for name, each in feeds.items()
        }
        | {"most": np.array(70), "iou": np.array(0.3, "f")}
        for length in (90, 0)
    ]
    body = "b = Transpose<perm = [0, 2, 1]>(boxes)  s = Transpose<perm = [0, 2, 1]>(scores)"
    check(f"{body}  y = NonMaxSuppression(b, s, most, iou)", "y", runs, reference_results)


@pytest.mark.parametrize("iou", [-0.1, 1.5, np.nan])
def test_a_threshold_out_of_range_is_an_error(iou):
    feeds = boxes_and_scores(0, 1, 1, 5) | limits(3, iou, 0)
    with pytest.raises(RunError, match="iou_threshold must lie between 0 and 1"):
        compiled(model_for(SUPPRESSION, "y", feeds)).run(None, feeds)


@pytest.mark.parametrize("target", FOREIGN.values(), ids=FOREIGN)
def test_the_kernels_run_in_other_targets_shapes_and_compile_for_them(target, monkeypatch):
    kernels = recorded_kernels(monkeypatch)
    shaped = replace(host_target(), vector_bytes=target.vector_bytes, vector_registers=target.vector_registers)
    feeds = boxes_and_scores(0, 2, 3, 77) | limits(50, 0.5, 0.1)
    check(f"{SUPPRESSION}  z = NonZero(boxes)  u = Unique(scores)", "y, z, u", [feeds], target=shaped, cache=False)
    assert {"SuppressionTask", "NonZeroTask", "UniqueTask"} <= {type(each).__name__ for each in kernels}
    for kernel in kernels:
        assert_compiles(kernel, target)


def test_a_detectors_last_steps_are_compiled_for_any_number_of_boxes(specializations):
    body = f"""{SUPPRESSION}
        zero = Constant<value_ints = [0]>()  two = Constant<value_int = 2>()  ten = Constant<value_ints = [10]>()
        numbers = Gather<axis = 1>(y, two)  all = Squeeze(boxes, zero)  chosen = Gather(all, numbers)
        found = GatherND(scores, y)  count = Shape(found)  k = Min(count, ten)  best, order = TopK(found, k)
        best_boxes = Gather(chosen, order)  total = ReduceSum(found)
        places = Unsqueeze(numbers, one)  cleared = ScatterND(all, places, chosen)"""
    body = f"one = Constant<value_ints = [1]>() {body}"
    runs = [boxes_and_scores(0, 1, 2, 50) | limits(most, 0.5, 0) for most in (9, 12, 0, 20, 3, 4, 0)]
    evaluator = check(body, "best, best_boxes, total, cleared", runs)
    assert kinds(evaluator, runs[0]) == ["suppression", "collect", "loop", "graph break"]
    assert specializations() == 1 + 3  # More than ten boxes, fewer, and none.


@pytest.mark.parametrize(
    ("body", "sizes"),
    [
        ("y = Reshape(x, s)", [(4, 6), (-1, 2), (0, 4), (3, -1), (24, 1)]),
        (
            "a, b = Split<num_outputs = 2>(s)  y = Slice(x, a, b)",
            [(1, 3), (-2, 2**63 - 1), (4, 2), (-(2**63), -1), (9, 12)],
        ),
        ("y = Tile(x, s)", [(1, 1), (2, 3), (0, 2)]),
        ("z = ConstantOfShape(s)  y = Cos(z)", [(2, 3), (1, 1), (5, 0)]),
        ("y, z = Split<axis = 1>(x, s)", [(1, 3), (2, 2)]),
    ],
)
def test_sizes_that_come_from_data_are_measured(body, sizes):
    model = model_of(f"g (float[6, 4] x, int64[2] t) => (y) {{ s = Identity(t) {body} }}")
    evaluator = compiled(model)
    for size in sizes:
        feeds = {"x": floats(6, 4), "t": np.array(size)}
        assert_same(evaluator.run(None, feeds), onnxruntime_results(model, feeds))


def test_an_image_is_resized_and_padded_to_sizes_that_are_computed_in_floats():
    """As at the start of torchvision's detectors."""
    body = """lead = Shape<end = 2>(x)  sides = Shape<start = 2>(x)  real = Cast<to = 1>(sides)
        scaled = Mul(real, scale)  new = Cast<to = 7>(scaled)  sizes = Concat<axis = 0>(lead, new)
        big = Resize<mode = "linear">(x, "", "", sizes)
        none = Constant<value_ints = [0, 0, 0, 0, 0, 0]>()  pads = Concat<axis = 0>(none, new)  y = Pad(big, pads)"""
    cases = [((1, 3, 8, 10), 1.5), ((2, 3, 9, 7), 2), ((1, 3, 20, 10), 0.5)]
    check(body, "y", [{"x": floats(*shape), "scale": np.array(scale, "f")} for shape, scale in cases])


@pytest.mark.parametrize("size", [(5, 5), (-1, -1), (-2, 12), (2**62, 2**62)])
def test_a_measured_size_that_is_wrong_is_an_error(size):
    evaluator = sx.Evaluator(model_of("g (float[6, 4] x, int64[2] s) => (y) { y = Reshape(x, s) }"))
    evaluator.run(None, {"x": floats(6, 4), "s": np.array([3, 8])})
    with pytest.raises(sx.Error, match="Reshape"):
        evaluator.run(None, {"x": floats(6, 4), "s": np.array(size)})
