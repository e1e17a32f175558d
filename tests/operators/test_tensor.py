"""Tensor operators: symbolic values, random cases against ONNX Runtime, exact corners and errors."""

import itertools

import numpy as np
import pytest

import sardonyx as sx
from sardonyx.formats.load import load
from sardonyx.formats.to_proto import write_graph
from sardonyx.ir import dims
from sardonyx.ir.algebra import evaluate
from sardonyx.ir.dtypes import FLOAT32, INT64
from sardonyx.ir.types import TensorType, Unknown
from sardonyx.ops.registry import Registry
from sardonyx.transforms.inference import Inference, TypedBuilder
from tests.operators.sample import Sample, all_samples, fixed
from tests.support.matching import assert_describes, assert_same
from tests.support.oracle import onnxruntime_results

m, n = dims.symbol("m"), dims.symbol("n")
LAST = 2**63 - 1
X = np.arange(6, dtype=np.float32).reshape(2, 3)


def run(sample, device="reference"):
    return sx.Evaluator(sample.model(), device).run(None, sample.feeds)


def ints(*values):
    return np.array(values, np.int64)


@pytest.fixture
def b():
    return TypedBuilder(Inference(Registry()))


def tensor(b, *shape):
    return b.declare(TensorType(FLOAT32, shape))


def vector(b, *elements):
    return b.declare(TensorType.holding(elements))


def test_sizes_flow_through_shape_arithmetic(b):
    x = tensor(b, m, n, 384)
    shape = b.Shape(x)
    batch, _ = b.multi("Split", shape, [1, 2], outputs=2)
    length = b.Gather(shape, -2)
    assert b.Reshape(x, [batch, b.Unsqueeze(length, [0]), -1, 32]).dims == (m, n, 12, 32)
    assert b.Reshape(x, [-1, b.Slice(shape, [-1], [LAST])]).dims == (m * n, 384)
    assert b.ConstantOfShape(b.Tile(batch, [2])).dims == (m, m)
    assert b.Expand(tensor(b, 1), b.Slice(shape, [-1], [-LAST], [0], [-1])).dims == (384, n, m)
    assert b.Range(0, b.Size(x), 128).dims == (3 * m * n,)
    assert b.Range(length, length + 2, 1).tensor.elements() == (n, n + 1)
    assert b.Pad(x, [batch, 1], None, [1]).dims == (m, m + n + 1, 384)


def test_a_partly_known_shape_keeps_what_is_known(b):
    opaque = b.declare(TensorType(INT64, (1,)))
    first, second, third = b.Reshape(tensor(b, m, n), [vector(b, m), opaque, 4]).dims
    assert (first, dims.is_determined(second), third) == (m, False, 4)
    assert b.Reshape(tensor(b, 6, n), [opaque, 2]).dims == (3 * n, 2)


def test_an_entry_that_may_be_negative_is_not_taken_as_a_size(b):
    assert not dims.is_determined(b.Reshape(tensor(b, m, 6), vector(b, m, n - 1)).dims[1])
    assert not dims.is_determined(b.Slice(tensor(b, m), [0], vector(b, n - 1)).dims[0])


def test_relative_positions_keep_their_sizes(b):
    skewed = b.Reshape(tensor(b, m, (n + 1) * (2 * n - 1)), vector(b, m, n + 1, 2 * n - 1))
    assert b.Slice(skewed, vector(b, 0, n - 1), vector(b, n, LAST), [1, 2]).dims == (m, n, n)


@pytest.mark.parametrize("step", [1, 3, -1, -2, LAST, -LAST - 1])
def test_every_slice_has_the_length_that_onnx_runtime_gives(b, step):
    bounds = (-LAST - 1, -7, -2, -1, 0, 1, 3, 7, LAST - 1)
    for start, end in itertools.product(bounds, bounds):
        (length,) = b.Slice(tensor(b, n), [start], [end], [0], [step]).dims
        sample = Sample("Slice", [ints(0), *(fixed([each]) for each in (start, end, 0, step))])
        evaluator = sx.Evaluator(sample.model(symbolic=True), "reference")
        for size in (0, 1, 5):
            (result,) = evaluator.run(None, {"x0": np.arange(size)})
            assert evaluate(length, {"n": size}) == len(result)
        if abs(step) < 9:  # Its arithmetic overflows on the largest steps.
            assert_same(result, onnxruntime_results(sample.model(symbolic=True), {"x0": np.arange(5)})[0], 0, 0)


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "wrap"])
def test_random_pads(mode, device):
    generator = np.random.default_rng(7)
    for _ in range(8):
        data = generator.random((7, 9), np.float32)
        sample = Sample("Pad", [data, fixed(generator.integers(-2, 3, 4))], {"mode": mode})
        assert_same(run(sample, device)[0], onnxruntime_results(sample.model(), sample.feeds)[0], 0, 0)


DECOMPOSED = {"Gather", "Tile", "Pad", "OneHot", "DepthToSpace", "SpaceToDepth", "TensorScatter", "ReverseSequence"}


@pytest.mark.parametrize("name", [name for name, sample in all_samples().items() if sample.op_type in DECOMPOSED])
def test_decomposition_agrees_with_the_reference(b, name):
    sample = all_samples()[name]
    graph = load(sample.model()).graph
    inputs = [b.declare(graph.types[each], each) for each in graph.inputs]
    for each, array in graph.initializers.items():
        b.constant(array, name=each)
    (node,) = graph.nodes
    try:
        (output,) = Registry().bind(node).expand(b, [b.value(each) if each else None for each in node.inputs])
    except Unknown:
        assert sample.op_type in ("Gather", "Pad"), "only these have a lowering for the other cases"
        return
    (result,) = sx.Evaluator(write_graph(b.finish(inputs, [output])), "reference").run(None, sample.feeds)
    assert_same(result, run(sample)[0], 0, 0)
    assert_describes(output.type, result, {})


@pytest.mark.parametrize(
    ("sample", "expected"),
    [
        (Sample("Pad", [ints(1, 2, 3), fixed([-5, 4])]), ints(0, 0)),
        (Sample("Pad", [ints(1, 2), fixed([3, 2])], {"mode": "reflect"}), ints(2, 1, 2, 1, 2, 1, 2)),
        (Sample("Pad", [np.array(["a"], object), fixed([1, 0])]), np.array(["", "a"], object)),
        (Sample("NonZero", [np.array(3)]), np.zeros((0, 1), np.int64)),
        (Sample("NonZero", [np.array(["", "0"], object)]), np.array([[1]])),
        (Sample("Range", [np.array(each) for each in (-LAST, LAST, LAST)]), ints(-LAST, 0)),
        (Sample("CenterCropPad", [ints(1, 2, 3, 4), np.int32([1])]), ints(2)),
        (
            Sample("ScatterND", [ints(1, 2), np.zeros((2, 0), int), np.array([[1, 2], [3, 4]])], {"reduction": "add"}),
            ints(5, 8),
        ),
        (
            Sample("ScatterElements", [ints(LAST, -1), ints(0, 1), ints(LAST - 2, -2)], {"reduction": "mean"}, 29),
            ints(LAST - 1, -2),
        ),
        (
            Sample("ScatterElements", [np.array([1e308]), ints(0), np.array([1e308])], {"reduction": "mean"}, 29),
            np.array([1e308]),
        ),
    ],
)
def test_corner(sample, expected, device):
    assert_same(run(sample, device)[0], expected, 0, 0)


@pytest.mark.parametrize(
    ("sample", "message"),
    [
        (Sample("Gather", [X, ints(0, 3, -4)], {"axis": 1}), r"\[-4, 3\] are out of range: axis 1 takes -3 to 2"),
        (Sample("Gather", [X, fixed(2)]), r"\[2\] are out of range"),
        (Sample("GatherElements", [X, np.array([[2]])]), r"\[2\] are out of range"),
        (Sample("GatherElements", [X, np.zeros((1, 4), int)]), "4 indices, but the data has only 3"),
        (Sample("GatherND", [X, ints(0, 3)]), "axis 1 takes -3 to 2"),
        (Sample("GatherND", [X, ints(0, 0, 0)]), "too long"),
        (Sample("ScatterND", [X, ints(2), X[0]]), r"\[2\] are out of range"),
        (Sample("ScatterND", [X, ints(1), X]), r"updates must have shape \[3\]"),
        (Sample("ScatterND", [X, ints(1), X[0]], {"reduction": "sum"}), "reduction must be one of"),
        (Sample("TensorScatter", [X, X[:, :2], ints(0, 2)], {"axis": 1}), "must lie between 0 and"),
        (Sample("TensorScatter", [X, X[:, :2], ints(0, -1)], {"axis": 1}), "must lie between 0 and"),
        (Sample("OneHot", [ints(1), fixed(np.nan, np.float32), ints(0, 1)]), "depth must be finite"),
        (Sample("ReverseSequence", [X, ints(1, 2, 3)]), "must lie between 0 and"),
        (Sample("Compress", [X, np.array([False, False, True])], {"axis": 0}), r"\[2\] are out of range"),
        (Sample("Reshape", [X, ints(4, -1)]), "cannot hold the 6 elements"),
        (Sample("Reshape", [X, ints(-1, -1)]), "one negative entry"),
        (Sample("Reshape", [X, ints(0, -1)], {"allowzero": 1}), "could be any size"),
        (Sample("Reshape", [X, ints(2, 3, 0)]), "no axis to copy"),
        (Sample("Squeeze", [X, ints(0)]), "must have length 1, but has 2"),
        (Sample("Expand", [X, ints(4)]), "3 and 4 do not broadcast"),
        (Sample("Tile", [X, ints(2)]), "number of repeats"),
        (Sample("Concat", [X, X.T], {"axis": 0}), "axis 1 must be equal, but are 3 and 2"),
        (Sample("Split", [X, ints(1, 2)], outputs=2), "sum of the lengths"),
        (Sample("Split", [X], {"axis": 1}, opset=13, outputs=2), "2 equal parts"),
        (Sample("Slice", [X, ints(0), ints(1), ints(0), ints(0)]), "must not hold 0"),
        (Sample("Slice", [X, ints(0, 0), ints(1, 1), ints(1, -1)]), "repeat"),
        (Sample("Pad", [X, ints(0, -2, 0, -2)]), "must not be negative"),
        (Sample("Pad", [X, ints(0, -3, 0, 1)], {"mode": "edge"}), "no elements to copy"),
        (Sample("Range", [np.array(each) for each in (0, 1, 0)]), "delta must not be 0"),
        (Sample("DepthToSpace", [X.reshape(1, 6, 1, 1)], {"blocksize": 2}), "6 must be a multiple of 4"),
        (Sample("Constant", [], {"value_int": 1, "value_float": 1.0}), "exactly one attribute"),
    ],
)
def test_error(sample, message, device):
    with pytest.raises(sx.Error, match=message):
        run(sample, device)


def test_a_constant_shares_its_attribute():
    (node,) = load(all_samples()["Constant-9-0"].model()).graph.nodes
    assert np.shares_memory(Registry().bind(node).reference(), node.attributes["value"])


def test_write_indices_are_checked_whatever_is_known_of_the_cache(b):
    cache = b.declare(TensorType(FLOAT32))
    with pytest.raises(sx.Error, match="write_indices must have rank 1"):
        b.TensorScatter(cache, cache, 0)
