"""Reductions, products, softmaxes, normalizations and losses: corner cases, errors and decompositions."""

import numpy as np
import onnx
import pytest

import sardonyx as sx
from sardonyx.formats.load import load
from sardonyx.ir import algebra
from sardonyx.ir.types import type_of
from sardonyx.ops.registry import Registry, built_ins, early_forms
from sardonyx.transforms.inference import Inference
from tests.operators.sample import Draw, Sample, all_samples, fixed
from tests.support.matching import assert_same
from tests.support.models import parse
from tests.support.oracle import onnxruntime_results

draw = Draw(43)
INF, NAN, BIG = np.inf, np.nan, 2**62 + 1
FAMILIES = tuple(f"sardonyx.ops.{name}." for name in ("reduction", "linear", "network"))


def floats(data):
    return np.array(data, np.float32)


def zeros(*shapes):
    return [np.zeros(shape, np.float32) for shape in shapes]


def run(sample, device="reference"):
    """The device "decomposed" is the reference, made to do without the operator's own NumPy rule."""
    if device != "decomposed":
        return sx.Evaluator(sample.model(), device).run(None, sample.feeds)
    definition = built_ins()["", sample.op_type]
    if definition.decompose is sx.Operator.decompose:
        return run(sample)

    class Decomposed(definition):
        op_type = sample.op_type

        def has(self, rule):
            return super().has(rule) and not (rule == "reference" and self.node.outputs[0] == "y0")

    return sx.Evaluator(sample.model(), "reference", new_ops=[Decomposed]).run(None, sample.feeds)


def operator_of(sample):
    return Registry().bind(load(sample.model()).graph.nodes[0])


def input_types(sample):
    return [type_of(getattr(each, "array", each)) for each in sample.inputs]


OWN = {
    name: sample
    for name, sample in all_samples().items()
    if built_ins()[sample.domain, sample.op_type].__module__.startswith(FAMILIES)
}
PRODUCTS = {
    name: sample
    for name, sample in OWN.items()
    if sample.op_type in ("MatMul", "Einsum") and operator_of(sample).lower(*input_types(sample))
}
#: Without the early forms of standard operators, which have no NumPy rule to compare a decomposition with. Running
#: totals decompose only over an axis that is fed, which the node cases do.
DECOMPOSING = {
    name: sample
    for name, sample in OWN.items()
    if type(operator := operator_of(sample)) not in early_forms().values()
    if operator.has("decompose") and name not in PRODUCTS and sample.op_type not in ("CumSum", "CumProd")
}


@pytest.mark.parametrize("sample", DECOMPOSING.values(), ids=DECOMPOSING)
def test_decomposition_agrees(sample):
    expected = run(sample)
    tolerance = 2e-3 if expected[0].dtype == np.float16 else 2e-5
    assert_same(run(sample, "decomposed"), expected, tolerance, tolerance)


@pytest.mark.parametrize("sample", PRODUCTS.values(), ids=PRODUCTS)
def test_contraction_describes_the_product(sample):
    kind = operator_of(sample).lower(*input_types(sample))
    labels = list(dict.fromkeys((*kind.left, *kind.right)))
    left, right, result = ([labels.index(label) for label in term] for term in (kind.left, kind.right, kind.result))
    first, second = (getattr(each, "array", each) for each in sample.inputs)
    assert_same([np.asarray(np.einsum(first, left, second, right, result))], run(sample), 2e-5, 2e-5)


CORNERS = {
    "integer mean truncates": (Sample("ReduceMean", [np.array([[-3, -4], [3, 4]]), fixed([1])]), np.array([[-3], [3]])),
    "integer mean of large values": (Sample("ReduceMean", [np.full(4, 2**31 - 1, np.int32)]), np.int32([2**31 - 1])),
    "int64 sum is exact": (Sample("ReduceSum", [np.array([BIG, 2])]), np.array([BIG + 2])),
    "int64 product is exact": (Sample("MatMul", [np.array([BIG, 1]), np.array([1, 2])]), np.array(BIG + 2)),
    "int64 Gemm is exact": (
        Sample("Gemm", [np.array([[BIG]]), np.array([[1]]), np.array([1])], {"beta": 2.0}),
        np.array([[BIG + 2]]),
    ),
    "integer Gemm with a fraction": (
        Sample("Gemm", [np.int32([[-5]]), np.int32([[1]])], {"alpha": 0.5}),
        np.int32([[-2]]),
    ),
    "zero beta ignores C": (Sample("Gemm", [*zeros((1, 1), (1, 1)), floats([NAN])], {"beta": 0.0}), floats([[0]])),
    "half sum does not stall": (
        Sample("ReduceMean", [np.full((5000, 2), 60, np.float16), fixed([0])]),
        np.float16([[60, 60]]),
    ),
    "maximum of nothing": (Sample("ReduceMax", [np.zeros(0, np.int8)]), np.int8([-128])),
    "minimum of nothing": (Sample("ReduceMin", zeros(0)), floats([INF])),
    "maximum keeps NaN": (Sample("ReduceMax", [floats([1, NAN, 2])]), floats([NAN])),
    "log-sum-exp of infinities": (
        Sample("ReduceLogSumExp", [floats([[-INF, -INF], [INF, 1], [1000, -INF]]), fixed([1])], {"keepdims": 0}),
        floats([-INF, INF, 1000]),
    ),
    "no axes still squares": (Sample("ReduceSumSquare", [floats([-3])], {"noop_with_empty_axes": 1}), floats([9])),
    "NaN wins ArgMin": (Sample("ArgMin", [floats([1, NAN, 0, NAN])]), np.array([1])),
    "ArgMax of close int64": (Sample("ArgMax", [np.array([BIG - 1, BIG, BIG - 1])]), np.array([1])),
    "masked softmax": (Sample("Softmax", [floats([-INF, 1000, 1000])]), floats([0, 0.5, 0.5])),
    "masked log-softmax": (
        Sample("LogSoftmax", [floats([-INF, 5, 5])]),
        np.log(floats([1, 0.5, 0.5])) - floats([INF, 0, 0]),
    ),
    "nearly certain class": (Sample("LogSoftmax", [floats([0, -20])]), floats([-np.exp(-20), -20])),
    "large mean": (
        Sample("LayerNormalization", [floats([1e6 - 1, 1e6 + 1]), floats([1, 1])], {"epsilon": 0.0}),
        floats([-1, 1]),
    ),
    "row of zeros": (Sample("LpNormalization", [floats([[0, 0], [3, 4]])]), floats([[0, 0], [0.6, 0.8]])),
    "old groups": (
        Sample(
            "GroupNormalization",
            [floats([[1, 3, 8, 4]]), floats([2, 3]), floats([10, 20])],
            {"num_groups": 2, "epsilon": 0.0},
            opset=18,
        ),
        floats([[8, 12, 23, 17]]),
    ),
    "is_test": (
        Sample(
            "BatchNormalization",
            [floats([[3], [5]]), *floats([[2], [1], [1], [4]])],
            {"is_test": 1, "epsilon": 0.0},
            opset=6,
        ),
        floats([[3], [5]]),
    ),
    "ignored sample is infinite": (
        Sample("NegativeLogLikelihoodLoss", [floats([[-INF, 0], [-1, -2]]), np.array([9, 1])], {"ignore_index": 9}),
        floats(2),
    ),
    "infinity off the diagonal": (Sample("Einsum", [floats([[1, INF], [NAN, 2]])], {"equation": "ii"}), floats(3)),
    "capitals sort first": (Sample("Einsum", [floats([[1, 2]])], {"equation": "aB"}), floats([[1], [2]])),
}


@pytest.mark.parametrize("device", ["reference", "decomposed", "cpu"])
@pytest.mark.parametrize(("sample", "expected"), CORNERS.values(), ids=CORNERS)
def test_corner(sample, expected, device):
    assert_same(run(sample, device), [expected], 1e-5, 0)


def test_old_batch_normalization_trains_when_it_has_more_outputs():
    inputs = [floats([[1], [5]]), *floats([[2], [1], [7], [8]])]
    results = run(Sample("BatchNormalization", inputs, {"epsilon": 0.0, "momentum": 0.5}, opset=9, outputs=5))
    assert_same(results, [floats([[-1], [3]]), *floats([[5], [6], [3], [4]])])


INVALID = {
    "axis 2 is out of range": Sample("ReduceSum", [*zeros((2, 3)), fixed([2])]),
    "axis -3 is out of range": Sample("Softmax", zeros((2, 3)), {"axis": -3}, opset=11),
    "axis 0 is empty": Sample("ArgMax", zeros((0, 3))),
    "K is 4": Sample("TopK", [*zeros(3), fixed([4])], outputs=2),
    "K must be at least 1 for an axis of 3": Sample("TopK", [*zeros(3), np.array([0])], outputs=2),
    "K must be at least 0, but is -1": Sample("TopK", [*zeros(3), np.array([-1])], outputs=2),
    "axis must have one element": Sample("CumSum", [*zeros((2, 3)), fixed([0, 1])]),
    "are 3 and 4": Sample("MatMul", zeros((2, 3), (4, 5))),
    "no scalars": Sample("MatMul", zeros((), 3)),
    "A must have rank 2": Sample("Gemm", zeros((1, 2, 3), (3, 5))),
    "C must broadcast to": Sample("Gemm", zeros((1, 3), (3, 5), (2, 5))),
    "are 2 and 3": Sample("Det", zeros((2, 3))),
    "2 terms for 1 inputs": Sample("Einsum", zeros(3), {"equation": "i,i"}),
    "no input has it": Sample("Einsum", zeros(3), {"equation": "i->j"}),
    "does not fit rank 1": Sample("Einsum", zeros(3), {"equation": "ij"}),
    "group index -1": Sample("GroupedMatMul", [*zeros((1, 2), (3, 2, 4)), np.array([[-1]])], opset=29),
    "axis 0 of scale": Sample("InstanceNormalization", zeros((2, 3, 5), 1, 3)),
    "axis 0 of variance": Sample("BatchNormalization", zeros((2, 3), 3, 3, 3, 1)),
    "do not divide": Sample("GroupNormalization", zeros((2, 3, 5), 3, 3), {"num_groups": 2}),
    "p must be": Sample("LpNormalization", zeros(3), {"p": 3}),
    "out of range for 3|is out of range": Sample("SoftmaxCrossEntropyLoss", [*zeros((2, 3)), np.array([0, -1])]),
}


@pytest.mark.parametrize(("message", "sample"), INVALID.items(), ids=INVALID)
def test_invalid(message, sample, device):
    with pytest.raises(sx.Error, match=message):
        run(sample, device)


@pytest.mark.parametrize(("length", "special"), [(60, 1), (700, 1), (700, 0.02)])
def test_top_k_is_a_stable_sort(length, special):
    values = floats([-INF, -1, -0.0, 0, 1, INF, NAN])
    for count in range(1, 30, 3):
        x = values[draw.integers(3, length, low=0, high=len(values))]
        x = np.where(draw.integers(3, length, low=0, high=100) < 100 * special, x, draw.floats(3, length))
        for largest in (0, 1):
            sign = -1 if largest else 1
            expected = [
                sorted(
                    range(length),
                    key=lambda at, row=row: (sign * int(np.isnan(row[at])), sign * np.nan_to_num(row[at])),
                )
                for row in x
            ]
            _, indices = run(Sample("TopK", [x, fixed([count])], {"largest": largest}, outputs=2))
            assert indices.tolist() == [row[:count] for row in expected]


@pytest.mark.parametrize("seed", range(25))
def test_random_einsum(seed):
    random = np.random.default_rng(seed)
    lengths = dict(zip("abcde", (2, 3, 4, 5, 6), strict=True))
    terms = ["".join(random.choice(list(lengths), random.integers(1, 4))) for _ in range(random.choice([1, 3, 4]))]
    used = sorted(set("".join(terms)))
    equation = f"{','.join(terms)}->{''.join(random.permutation(used)[: random.integers(len(used) + 1)])}"
    operands = [random.uniform(-1, 1, [lengths[label] for label in term]) for term in terms]
    sample = Sample("Einsum", operands, {"equation": equation})
    assert_same(run(sample, "decomposed"), [np.asarray(np.einsum(equation, *operands))], 1e-10, 1e-12)


@pytest.mark.parametrize(
    ("op_type", "expected"), [("ReduceProd", 30), ("ReduceSum", 10), ("ReduceMax", 5), ("ReduceMin", 2)]
)
def test_sizes_flow_through_reductions(op_type, expected):
    model = parse(f"(float[a, 3, b] x) => (y) {{ s = Shape(x)  n = {op_type}(s)  y = ConstantOfShape(n) }}")
    (size,) = Inference(Registry()).graph(load(model).graph)["y"].shape
    assert algebra.evaluate(size, {"a": 2, "b": 5}) == expected


def test_shared_weight_gets_one_flat_product():
    model = parse("(float[batch, length, 7] x, float[7, 5] w) => (float[batch, length, 5] y) { y = MatMul(x, w) }")
    derived = sx.grad(model, "y", ["w"])
    graph = load(derived).graph
    types = Inference(Registry()).graph(graph)
    backward = [node for node in graph.nodes if node.op_type in ("MatMul", "ReduceSum") and "y" not in node.outputs]
    assert [(node.op_type, types[node.outputs[0]].shape) for node in backward] == [("MatMul", (7, 5))]
    onnx.checker.check_model(derived)
    x = draw.floats(2, 3, 7)
    (result,) = onnxruntime_results(derived, {"x": x, "w": draw.floats(7, 5)}, ["w_grad"])
    assert_same(result, np.tile(x.sum((0, 1))[:, None], 5))


def test_batch_normalization_of_doubles_computes_in_doubles(device):
    x, parameter = np.array([[1.1]]), floats([1.3])
    (result,) = run(Sample("BatchNormalization", [x, *[parameter] * 4], {"epsilon": 0.0}), device)
    wide = parameter.astype(np.float64)
    assert_same(result, (x - wide) / np.sqrt(wide) * wide + wide, 1e-14, 0)


@pytest.mark.parametrize(("exclusive", "reverse"), [(0, 0), (0, 1), (1, 0), (1, 1)])
@pytest.mark.parametrize("length", [1, 5])
def test_running_sums_of_long_slices(exclusive, reverse, length):
    sample = Sample("CumSum", [draw.floats(2, length, 300), fixed(1)], {"exclusive": exclusive, "reverse": reverse})
    assert_same(run(sample), onnxruntime_results(sample.model(), sample.feeds), 1e-6, 1e-6)
