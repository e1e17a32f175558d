"""The operators of quantized, optimized and old models: they compile, keep to their form, and refuse bad input."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.utils import murmurhash3_32

import sardonyx as sx
from sardonyx.errors import UnsupportedError
from sardonyx.formats.load import load
from sardonyx.ops.quantization.qoperator import QOperator
from sardonyx.ops.registry import Registry, built_ins
from sardonyx.transforms.inference import Inference, TypedBuilder
from tests.operators.sample import Draw, fixed
from tests.operators.samples import optimized, qoperator
from tests.operators.samples.contrib import contrib
from tests.operators.samples.optimized import bnb4, lookup, lstm, octets, retired, scales, weights
from tests.operators.samples.qoperator import OUT, grid, tensor
from tests.support.matching import assert_same
from tests.support.models import parse
from tests.support.oracle import onnxruntime_results

draw = Draw(15)


def run(sample, device, **options):
    return sx.Evaluator(sample.model(), device, **options).run(None, sample.feeds)


def changed(sample, inputs=(), **attributes):
    given = [dict(inputs).get(index, each) for index, each in enumerate(sample.inputs)]
    return replace(sample, inputs=given, attributes={**sample.attributes, **attributes})


def is_compiled(sample):
    """MurmurHash3 is for strings, and a slice whose bounds are fed has no shape before the run."""
    return sample.op_type != "MurmurHash3" and not (sample.op_type == "DynamicSlice" and len(sample.feeds) > 1)


def name(sample):
    return getattr(sample, "op_type", None)


@pytest.mark.parametrize("sample", [*filter(is_compiled, (*qoperator.SAMPLES, *optimized.SAMPLES))], ids=name)
def test_nothing_runs_on_numpy(sample):
    expected = sample.expected or onnxruntime_results(sample.model(), sample.feeds)
    assert_same(run(sample, "cpu", fallback=False), expected, 2e-5, 2e-5)


def test_every_qoperator_has_a_sample():
    defined = {op_type for (domain, op_type), each in built_ins().items() if domain and issubclass(each, QOperator)}
    assert defined == set(map(name, qoperator.SAMPLES))


@pytest.mark.parametrize(
    "sample", [each for each in qoperator.SAMPLES if each.op_type.startswith(("QLinear", "QGemm"))], ids=name
)
def test_a_qoperator_decomposes_into_one_qdq_group(sample):
    graph, inference = load(sample.model()).graph, Inference(Registry())
    b, (node,) = TypedBuilder(inference, inference.graph(graph)), graph.nodes
    inference.registry.bind(node).expand(b, [b.value(each) if each else None for each in node.inputs])
    assert not any(each.domain for each in b.nodes)
    real = {each.outputs[0] for each in b.nodes if each.op_type == "DequantizeLinear"}
    (middle,) = (each for each in b.nodes if real & set(each.inputs))
    assert set(middle.inputs) - real <= {"x0"} if sample.op_type == "QLinearWhere" else set(middle.inputs) == real
    readers = [each.op_type for each in b.nodes if middle.outputs[0] in each.inputs]
    assert readers == ([] if sample.op_type == "QGemm" and len(sample.inputs) < 8 else ["QuantizeLinear"])


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.integers(1, 4), st.integers(1, 4), st.integers(0, 3), st.integers(0, 3), st.integers(4, 9), st.booleans())
def test_windows_of_a_quantized_average(size, stride, before, after, width, counts_padding):
    window = {"kernel_shape": [size], "strides": [stride], "pads": [before % size, after % size], "ceil_mode": 1}
    x = Draw(width).integers(1, 2, width, low=0, high=256, dtype=np.uint8), *grid(0.0313417, 101)
    sample = contrib("QLinearAveragePool", *x, *OUT, count_include_pad=counts_padding, **window)
    assert_same(run(sample, "reference"), onnxruntime_results(sample.model(), sample.feeds))


def test_quantized_lstm_with_only_its_final_state(device):
    sample = lstm(2, [5, 2, 3], full=True, direction="bidirectional")
    model = sample.model()
    model.graph.node[0].output[0] = ""
    del model.graph.output[0]
    assert_same(
        sx.Evaluator(model, device).run(None, sample.feeds), onnxruntime_results(model, sample.feeds), atol=1e-5
    )


def test_bnb4_without_the_transposition(device):
    """ONNX Runtime has this form only for training. The identity reads the matrix out of the usual form."""
    sample, x = changed(bnb4(19, 7, 1), {0: np.eye(19, dtype=np.float32)}), draw.floats(3, 7)
    (matrix,) = onnxruntime_results(sample.model(), sample.feeds)
    assert_same(run(changed(sample, {0: x}, transB=0), device), [x @ matrix.T], atol=1e-5)


def test_distances_of_nearby_points_do_not_cancel(device):
    points = np.float32([[1000, 2000], [1000, 2000.125]])
    assert_same(run(contrib("CDist", points, points, metric="euclidean"), device), [np.float32([[0, 1], [1, 0]]) / 8])


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.lists(st.text(max_size=9), min_size=1, max_size=5), st.integers(0, 2**31 - 1))
def test_hashes_are_scikit_learns(words, seed):
    (hashes,) = run(contrib("MurmurHash3", np.array(words, object), seed=seed, positive=0), "reference")
    assert hashes.tolist() == [murmurhash3_32(word, seed) for word in words]


def test_early_layer_normalization_takes_the_type_of_its_scale(device):
    x, scale = draw.floats(3, 19, dtype=np.float16), draw.floats(19)
    single = retired("LayerNormalization", x.astype(np.float32), scale, opset=14)
    assert_same(run(changed(single, {0: x}), device), onnxruntime_results(single.model(), single.feeds), atol=1e-5)


@pytest.mark.parametrize(
    ("sample", "message"),
    [
        (contrib("QLinearSigmoid", draw.floats(3), *OUT, *OUT), "must hold int8 or uint8"),
        (contrib("QLinearSigmoid", octets(3), scales(), fixed(0, np.int8), *OUT), "its zero point holds int8"),
        (contrib("QLinearSigmoid", octets(2, 3), scales(3), None, *OUT), "a scale must be a scalar"),
        (contrib("QLinearConcat", *OUT, *tensor(3), *tensor(3)[:2], axis=0), "'X_zero_point' is required"),
        (contrib("QLinearSoftmax", *tensor(3), *OUT), "'opset' is required"),
        (contrib("QLinearAveragePool", *tensor(1, 2, 5), *OUT), "'kernel_shape' is required"),
        (contrib("QGemm", *tensor(3, 4), *tensor(4, 5), None, OUT[0]), "y_scale and y_zero_point"),
        (contrib("DynamicQuantizeMatMul", draw.floats(3, 4), weights(4, 5), scales(4)), "b_scale must broadcast"),
        (contrib("DynamicQuantizeMatMul", draw.floats(3, 4), draw.floats(4, 5), scales()), "int8 or uint8"),
        (changed(lstm(), {8: scales(1, 19)}), "W_scale"),
        (lstm(lengths=[7, 1, 1]), "7"),
        (lookup(octets(5, 24), (5, 2)), "scales"),
        (lookup(octets(5, 24), (5, 3), bits=3), "numbers of 3 bits"),
        (lookup(octets(32, 5), (2, 5), quantize_axis=0), "along its last axis"),
        (changed(bnb4(32, 5, 0), N=6), "the size of B"),
        (changed(bnb4(32, 5, 0), quant_type=2), "quant_type must be one of"),
        (contrib("CDist", draw.floats(2, 3), draw.floats(2, 1)), "1 and 3"),
        (contrib("CDist", draw.floats(2, 3), draw.floats(2, 3), metric="cosine"), "metric must be one of"),
        (retired("ImageScaler", bias=[1.0, 2.0]), "2 and 3"),
        (retired("Crop", border=[0, 3, 0, 3]), "does not fit"),
        (retired("Crop", border=[5, 0, 0, 0], scale=[3, 3]), "does not fit"),
    ],
    ids=name,
)
def test_bad_input(sample, message, device):
    with pytest.raises(sx.Error, match=message):
        run(sample, device)


def test_a_refusal_lists_all_that_is_missing(device):
    model = parse(
        """(float[2] x, bool flag) => (y) {
            a = other.First(x)  b = other.First(a)  c = Gelu(b)  d = local.f(c)
            e = com.microsoft.Gelu <approximate = "tanh"> (d)  f = com.microsoft.nchwc.ReorderInput(e)
            y = If(flag) <then_branch = yes () => (p) { p = Second(f) }, else_branch = no () => (q) { q = Neg(f) }>
        }
        <domain: "local", opset_import: ["" : 17]> f (x) => (y) { y = Third(x) }""",
        17,
    )
    for domain in ("other", "com.microsoft", "com.microsoft.nchwc"):
        model.opset_import.add(domain=domain, version=1)
    with pytest.raises(UnsupportedError, match="6 operators") as raised:
        sx.Evaluator(model, device)
    for part in ("'First'", "'Second'", "'Third'", "does not exist yet", "'approximate'", "ORT_ENABLE_EXTENDED"):
        assert str(raised.value).count(part) == 1
