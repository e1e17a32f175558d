"""A float model against what ONNX Runtime's quantizers write from it."""

import json

import numpy as np
import onnx
import pytest
from onnxruntime.quantization import QuantType

import sardonyx as sx
from sardonyx.formats.load import load
from sardonyx.formats.reading import read_feeds
from sardonyx.testing import Engine, open_engine
from tests.comparison.quantized_models import (
    Network,
    convolutional,
    dense,
    dynamic,
    four_bit,
    images,
    preprocessed,
    renamed,
    static,
    tokens,
)
from tests.support import hub
from tests.support.models import parse

FORMS = "QDQ", "QOperator"
LAYERS = {
    "x": "input",
    "conv0": "Conv+Relu",
    "conv1": "Conv+Clip",
    "conv2": "Conv+Relu",
    "conv3": "Conv",
    "sum": "Add+Relu",
    "conv4": "Conv+Relu",
    "head": "Gemm",
}


def compare(model, quantized, feeds, **options):
    return sx.compare(model, feeds, ("reference", "onnxruntime"), other=quantized, **options)


def impacts(report):
    return {layer.name: layer.impact for layer in report.layers}


def assert_blames(report, name):
    worst, runner_up, *_ = report.layers
    assert worst.name == name, impacts(report)
    assert worst.impact > 3 * runner_up.impact, impacts(report)
    assert [row.node for row in report.values if row.status == "fault"] == [name]
    assert f"node {name!r}" in report.summary()[1]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("normalized", [False, True])
def test_merged_nodes_make_one_layer(form, normalized):
    model = convolutional(normalized=normalized)
    report = compare(model, static(preprocessed(model), form, images()), images())
    expected = {
        name: each.replace("Conv", "Conv+BatchNormalization") if normalized else each for name, each in LAYERS.items()
    }
    assert {layer.name: layer.operators for layer in report.layers} == expected
    # A Conv's result against its Relu's would be off by about 100%.
    assert max(row.difference.relative for row in report.values) < 0.06
    assert max(layer.error for layer in report.layers) < 0.03
    assert report.notes == []


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    "options",
    [
        {"per_channel": True},
        {"activation_type": QuantType.QUInt8, "weight_type": QuantType.QUInt8},
        {"extra_options": {"ActivationSymmetric": True}},
        {"extra_options": {"QDQKeepRemovableActivations": True, "AddQDQPairToWeight": True}},
        {"extra_options": {"DedicatedQDQPair": True}},
        {"nodes_to_exclude": ["conv2", "sum"]},
        {"op_types_to_quantize": ["Conv"]},
    ],
    ids=str,
)
def test_the_quantizers_options(form, options):
    model = convolutional("conv4", normalized=True)  # Not folded: BatchNormalization is a layer of its own.
    report = compare(model, static(model, form, images(), **options), images())
    assert_blames(report, "conv4")
    assert report.layers[1].impact < 0.04
    assert max(row.difference.relative for row in report.values if row.status == "differs") < 0.1
    assert report.notes == []


@pytest.mark.parametrize("form", [*FORMS, "dynamic"])
@pytest.mark.parametrize("culprit", ["conv0", "conv2", "head"])
def test_an_outlier_weight_in_a_convolutional_network(form, culprit):
    model = convolutional(culprit, normalized=True)
    folded = preprocessed(model)
    report = compare(model, dynamic(folded) if form == "dynamic" else static(folded, form, images()), images())
    assert_blames(report, culprit)
    assert (report.layers[0].range_error or 0) < report.layers[0].error / 5


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("high", [0.3, 600, 1e5], ids=["clips", "coarse", "all zero"])
@pytest.mark.parametrize(("culprit", "activation"), [("conv0", "relu0"), ("conv1", "clip1"), ("conv4", "relu4")])
def test_a_badly_calibrated_range(form, high, culprit, activation):
    """The MaxPool after conv1 and the Flatten after conv4 share the range, and must not share the blame."""
    model, ranges = convolutional(), dict.fromkeys((f"{culprit}_out", f"{activation}_out"), (0, high))
    report = compare(model, static(model, form, images(), ranges), images())
    assert report.layers[0].name == culprit
    assert report.layers[0].range_error == pytest.approx(report.layers[0].error, rel=0.05)
    assert impacts(report).keys() <= LAYERS.keys()


@pytest.mark.parametrize(
    "quantize",
    [dynamic, four_bit, lambda model: four_bit(model, form="QDQ"), lambda model: static(model, "QOperator", tokens())],
    ids=["dynamic", "4 bits", "4 bits in QDQ", "QOperator"],
)
@pytest.mark.parametrize("culprit", ["dense0", "dense3", "dense4"])
def test_an_outlier_weight_in_a_dense_network(quantize, culprit):
    model = dense(culprit)
    assert compare(model, quantize(model), tokens()).layers[0].name == culprit


@pytest.mark.parametrize(("quantize", "count"), [(dynamic, 6), (four_bit, 4)])
def test_an_impact_is_what_quantizing_only_that_layer_does(quantize, count):
    model, runtime = dense(), open_engine("onnxruntime")
    report = compare(model, quantize(model), tokens())
    assert len(report.layers) == count
    (expected,) = runtime.run(model, tokens())
    for layer in report.layers:
        if quantize is dynamic and layer.name == "dense0":
            continue  # It reads the embedding's integers as they are. Quantized alone, it would round its input.
        # The dynamic quantizer first splits the Gemm, and goes by the name of its MatMul.
        (actual,) = runtime.run(quantize(model, [layer.name, f"{layer.name}_MatMul"]), tokens())
        assert layer.impact == pytest.approx(np.linalg.norm(actual - expected) / np.linalg.norm(expected), rel=0.01)


def test_a_layers_impact_does_not_depend_on_the_errors_before_it():
    sound, broken = (
        impacts(compare(each, static(each, "QDQ", images()), images())) for each in map(convolutional, (None, "conv0"))
    )
    assert broken.pop("conv0") > 10 * sound.pop("conv0")
    assert broken == pytest.approx(sound, rel=0.02)


def test_a_large_error_that_the_model_damps_ranks_low():
    model = convolutional("conv3")
    faint = onnx.helper.make_node("Mul", ["conv3_out", "gain"], ["faint"], "damp")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(1e-3), "gain"))
    position = [node.name for node in model.graph.node].index("sum")
    model.graph.node[position].input[1] = "faint"
    model.graph.node.insert(position, faint)
    report = compare(model, dynamic(model), images())
    assert max(report.layers, key=lambda layer: layer.error).name == "conv3"
    assert {layer.name for layer in report.layers[-2:]} == {"conv2", "conv3"}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("form", [*FORMS, "dynamic"])
def test_values_are_matched_whatever_their_names(form, seed):
    folded = preprocessed(model := convolutional("conv2", normalized=True))
    quantized = dynamic(folded) if form == "dynamic" else static(folded, form, images())
    expected, actual = (impacts(compare(model, each, images(seed))) for each in (quantized, renamed(quantized, seed)))
    assert actual == pytest.approx(expected)


def test_either_model_may_come_first():
    model = convolutional("conv2")
    quantized = static(model, "QDQ", images())
    report = sx.compare(quantized, images(), ("onnxruntime", "reference"), other=model)
    assert impacts(report) == impacts(compare(model, quantized, images()))
    assert report.fault.engine == "the first model on onnxruntime"


@pytest.mark.parametrize("form", FORMS)
def test_compiled_code_ranks_alike_and_is_not_compiled_for_each_layer(form):
    model, loaded = convolutional("conv2"), []
    quantized = static(model, form, images(), activation_type=QuantType.QUInt8, weight_type=QuantType.QUInt8)

    def load_compiled(proto):
        loaded.append(evaluator := sx.Evaluator(proto, fallback=False))
        return lambda feeds: evaluator.run(None, feeds)

    report = sx.compare(model, images(), [Engine("compiled", load_compiled)] * 2, other=quantized)
    assert impacts(report) == pytest.approx(impacts(compare(model, quantized, images())), rel=0.05)
    assert len(loaded) == 7


def test_a_change_that_is_not_quantization_is_ranked_too():
    model = dense()
    quantized = dynamic(model)
    next(node for node in quantized.graph.node if node.name == "act2").op_type = "Sin"
    assert_blames(compare(model, quantized, tokens()), "act2")


def test_an_embedding_of_positions_is_a_layer():
    model = parse("""(float[n, 32] x) => (float[n, 32] y) <int64 zero = {0}, int64 one = {1}> {
        shape = Shape(x) n = Gather(shape, zero) positions = Range(zero, n, one)
        [lookup] p = Gather(embed_0, positions) [add] y = Add(x, p) }""")
    model.graph.initializer.append(dense().graph.initializer[0])
    assert list(impacts(compare(model, dynamic(model), None))) == ["lookup"]


@pytest.mark.parametrize("form", FORMS)
def test_an_attention_mask_that_ruins_a_range(form):
    model = parse("""(float[8, 8] x, float[8] mask) => (float[8, 8] y) {
        [score] s = MatMul(x, x) [masking] m = Add(s, mask) [softmax] p = Softmax(m) [mix] y = MatMul(p, x) }""")
    feeds = {"x": images()["x"][0, 1], "mask": np.array([0] * 6 + [-3e38] * 2, np.float32)}
    report = compare(model, static(model, form, feeds), feeds)
    assert_blames(report, "masking")
    assert report.layers[0].range_error == 1  # Every score becomes 0.


def test_the_outputs_of_one_node_make_one_layer():
    net = Network(None)
    y = net.add("LSTM", "lstm", "x", net.weight("w", 64, 8)[None], net.weight("r", 64, 16)[None], hidden_size=16)
    net.nodes[0].output.append("last")
    model = net.model(("x", onnx.TensorProto.FLOAT, [5, 2, 8]), [(y, None), ("last", None)])
    report = compare(model, dynamic(model), None)
    (layer,) = report.layers
    assert layer.impacts == pytest.approx({row.name: row.difference.relative for row in report.outputs}, rel=1e-3)


@pytest.mark.parametrize(("activations", "weights"), [("QUInt16", "QInt16"), ("QUInt8", "QInt4")])
def test_other_widths(activations, weights):
    model = convolutional("conv2")
    quantized = static(model, "QDQ", images(), activation_type=QuantType[activations], weight_type=QuantType[weights])
    report = compare(model, quantized, images())
    assert (report.layers[0].name, impacts(report).keys()) == ("conv2", LAYERS.keys())


def test_each_output_has_an_impact_and_labels_count_changes():
    model = convolutional("conv4")
    model.graph.node.append(onnx.helper.make_node("ArgMax", ["relu4_out"], ["labels"], axis=1))
    model.graph.output.append(onnx.helper.make_tensor_value_info("labels", onnx.TensorProto.INT64, None))
    quantized = dynamic(model, ["conv4"])
    report = compare(model, quantized, images())
    (layer,), (scores, labels) = report.layers, (row.difference for row in report.outputs)
    assert labels.bad > 0
    assert layer.impacts == pytest.approx({"head_out": scores.relative, "labels": labels.bad / labels.size}, rel=1e-3)


def test_what_cannot_be_ranked_is_named():
    model = parse("(float[8, 8] x) => (int64[1, 8] y) { y = ArgMax(x) }")
    quantized = parse(
        "(float[8, 8] x) => (int64[1, 8] y) { [coarse] q, s, z = DynamicQuantizeLinear(x) y = ArgMax(q) }"
    )
    report = sx.compare(model, None, ("reference", "reference"), other=quantized)
    assert report.layers == []
    assert "DynamicQuantizeLinear node 'coarse'" in report.notes[0]


def test_layers_are_ranked_within_the_tolerance_too():
    report = compare(dense(), dynamic(dense()), tokens(), rtol=0.2)
    assert (report.agree, len(report.layers)) == (True, 6)
    document = json.loads(json.dumps(report.to_json(), allow_nan=False))
    assert {each["name"]: each["impact"] for each in document["layers"]} == impacts(report)


@pytest.mark.parametrize("form", FORMS)
def test_the_worst_layer_is_saved_as_a_model_that_replays(form, tmp_path):
    model = convolutional("conv2")
    report = compare(model, static(model, form, images()), images())
    assert any(node.name.startswith("conv2") for node in report.fault.nodes)
    report.fault.save(tmp_path)
    expected = onnx.numpy_helper.to_array(onnx.load_tensor(tmp_path / "test_data_set_0" / "output_0.pb"))
    for folder, error in ((tmp_path / "first", 0), (tmp_path, report.layers[0].error)):
        onnx.checker.check_model(part := onnx.load(folder / "model.onnx"), full_check=True)
        (actual,) = open_engine("onnxruntime").run(part, read_feeds(load(part).graph, [str(folder)]))
        assert np.linalg.norm(actual - expected) / np.linalg.norm(expected) == pytest.approx(error, rel=0.1, abs=1e-5)


@pytest.mark.hub
def test_minilm():
    report = sx.compare(hub.minilm(), hub.minilm_feeds(2, 9), ("cpu", "cpu"), other=hub.minilm("model_quantized"))
    assert sorted(layer.operators for layer in report.layers) == ["Gather"] * 3 + ["MatMul"] * 36
    # Small errors are independent, so they add up in squares.
    total = np.linalg.norm([layer.impact for layer in report.layers])
    assert total == pytest.approx(report.outputs[0].difference.relative, rel=0.3)
