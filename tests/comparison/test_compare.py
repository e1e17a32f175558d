import importlib
import json
import sys

import numpy as np
import onnx
import pytest

import sardonyx as sx
from sardonyx.formats.load import load
from sardonyx.formats.reading import read_feeds
from sardonyx.testing import Engine, open_engine
from tests.support import hub
from tests.support.faults import backend, wrong_at, wrong_when_fused
from tests.support.models import parse, residual_stack

FEEDS = {"x": np.random.default_rng(1).standard_normal((5, 8), np.float32)}


def names(report):
    return [node.name for node in report.fault.nodes]


@pytest.mark.parametrize("engine", ["cpu", "onnxruntime", "onnx.reference"])
def test_sound_engines_agree(engine):
    report = sx.compare(residual_stack(100), FEEDS, ("reference", engine))
    assert report.agree, report
    assert len(report.values) == 400
    assert report.outputs[0].difference.relative < 1e-5


@pytest.mark.parametrize("order", [1, -1])
def test_a_fault_is_pinned_to_its_node(order):
    report = sx.compare(residual_stack(100), FEEDS, ("reference", wrong_at("tanh61"))[::order])
    assert (report.agree, names(report), report.fault.engine) == (False, ["tanh61"], "planted")
    statuses = [row.status for row in report.values]
    assert statuses[: 61 * 4 + 4] == ["agrees"] * (61 * 4 + 2) + ["fault", "inherited"]
    error = report.values[61 * 4 + 2].difference
    assert error.relative == pytest.approx(0.01, rel=0.02)
    assert error.cosine < 1e-12


def test_a_fault_behind_fusion_is_reduced_and_replays(tmp_path):
    engines = "reference", wrong_when_fused("product37", "bias37")
    report = sx.compare(residual_stack(100), FEEDS, engines)
    assert not any(row.difference.differs for row in report.values)
    assert (names(report), report.fault.engine) == (["product37", "bias37"], "planted")

    report.fault.save(tmp_path)
    onnx.checker.check_model(model := onnx.load(tmp_path / "model.onnx"), full_check=True)
    assert [each.name for each in model.graph.initializer] == ["w37", "b37"]
    assert model.graph.input[0].type.tensor_type.shape.dim[0].dim_param == "batch"
    feeds = read_feeds(load(model).graph, [str(tmp_path)])
    assert not sx.compare(model, feeds, engines).agree
    expected = onnx.numpy_helper.to_array(onnx.load_tensor(tmp_path / "test_data_set_0" / "output_0.pb"))
    np.testing.assert_array_equal(sx.Evaluator(model, "reference").run(None, feeds)[0], expected)


def test_fused_nodes_need_not_be_neighbours_in_the_file():
    model = residual_stack(20)
    spacers = [onnx.helper.make_node("Neg", [f"n{i}" if i else "x"], [f"n{i + 1}"]) for i in range(9)]
    for node in reversed(spacers):
        model.graph.node.insert(4 * 7 + 1, node)
    model.graph.output.append(onnx.ValueInfoProto(name="n9"))
    assert names(sx.compare(model, FEEDS, ("reference", wrong_when_fused("product7", "bias7")))) == [
        "product7",
        "bias7",
    ]


def test_a_fault_that_the_outputs_hide_still_counts():
    model = parse("(float[5,8] x) => (float[5,8] y) { [wrong] a = Abs(x) y = Sign(a) }")
    report = sx.compare(model, FEEDS, ("reference", wrong_at("wrong")))
    assert (report.outputs[0].status, names(report)) == ("agrees", ["wrong"])


def test_the_first_nan_is_reported():
    report = sx.compare(residual_stack(3), FEEDS, ("reference", wrong_at("bias1", np.nan)))
    assert (report.first_non_finite.node, report.first_non_finite.non_finite) == ("bias1", (0, 40))
    assert report.fault.engine == "planted"
    assert json.loads(json.dumps(report.to_json(), allow_nan=False))["fault"]["errors"][1] == "inf"


def test_a_crash_is_pinned_to_its_node():
    def crash(graph):
        for node in graph.node:
            if node.name == "bias11":
                node.op_type = "MatMul"
                node.input.reverse()

    report = sx.compare(residual_stack(20), FEEDS, (backend("crashing", crash), "reference"))
    assert (names(report), report.fault.engine) == (["bias11"], "crashing")
    assert "crashing fails" in str(report)


@pytest.mark.skipif(not onnx.__version__.startswith("1.24."), reason="the fault is known in onnx 1.24")
def test_finds_that_onnx_reference_mishandles_grouped_transposed_convolution():
    text = "(float[1,4,2] x, float[4,3,2] w, float[6] b) => (float[1,6,3] y) { y = ConvTranspose<group = 2>(x, w, b) }"
    report = sx.compare(parse(text, opset=11), engines=("reference", "onnx.reference"))
    assert (report.fault.nodes[0].op_type, report.fault.engine) == ("ConvTranspose", "onnx.reference")


@pytest.mark.parametrize("tail", ["d = Sub(a, x) y = Mul(d, big)", "d = Less(a, x) y = Cast<to = 1>(d)"])
def test_amplified_rounding_is_no_fault(tail):
    model = parse(f"(float[5,8] x) => (float[5,8] y) <float big = {{1e6}}> {{ e = Exp(x) [log] a = Log(e) {tail} }}")
    engines = "reference", wrong_at("log", 1 + 2**-23)
    report = sx.compare(model, FEEDS, engines)
    assert (report.agree, report.outputs[0].status) == (True, "rounding")
    assert not sx.compare(model, FEEDS, engines, excuse_rounding=False).agree


def test_a_shape_that_rounding_decides_excuses_only_the_shape():
    model = parse("""(float[5,8] x) => (float[N] y) <int64[1] flat = {-1}> {
        e = Exp(x) [log] a = Log(e) less = Less(a, x) keep = Reshape(less, flat)
        [first] b = Abs(x) [second] c = Neg(b) y = Compress(c, keep) }""")
    assert sx.compare(model, FEEDS, ("reference", wrong_at("log", 1 + 2**-22))).agree
    assert names(sx.compare(model, FEEDS, ("reference", wrong_when_fused("first", "second")))) == ["first", "second"]


def test_the_tail_of_gelu_is_no_fault():
    feeds = {"x": np.linspace(-6, -4, 99, dtype=np.float32)}
    report = sx.compare(parse("(float[N] x) => (float[N] y) { y = Gelu(x) }"), feeds, ("reference", "onnxruntime"))
    assert report.agree, report


def test_a_huge_mask_excuses_nothing():
    model = parse("""(float[5,8] x, float[8] mask) => (float[5,8] y) <float one = {1}, float low = {-3e38}> {
        both = Mul(mask, mask) off = Sub(one, both) bias = Mul(off, low)
        [add] scores = Add(x, bias) [softmax] y = Softmax(scores) }""")
    feeds = {**FEEDS, "mask": [1, 1, 1, 0, 0, 0, 0, 0]}
    assert names(sx.compare(model, feeds, ("reference", wrong_at("add", 1.001)))) == ["add"]

    def fuse(graph):
        if len(graph.node) == 5 and len(graph.output) == 1:
            graph.node[-1].op_type = "LogSoftmax"

    assert not sx.compare(model, feeds, ("reference", backend("fusing", fuse))).agree


def test_two_models_differ_between_the_values_that_they_share():
    before, after = residual_stack(10), residual_stack(10)
    product, bias = after.graph.node[24:26]
    bias.CopyFrom(onnx.helper.make_node("Gemm", [*product.input, "b6"], bias.output, "gemm"))
    del after.graph.node[24]
    assert sx.compare(before, FEEDS, other=after).agree
    after.graph.node[24].attribute.append(onnx.helper.make_attribute("beta", 0.5))
    report = sx.compare(before, FEEDS, other=after)
    assert (names(report), report.fault.engine) == (["gemm"], "the second model on cpu")


def test_two_models_with_other_names_and_float_types():
    before = parse("(float[5,8] x) => (float[5,8] y) { y = Tanh(x) }")
    assert sx.compare(before, FEEDS, other=parse("(float16[5,8] a) => (float16[5,8] b) { b = Tanh(a) }")).agree
    assert not sx.compare(before, FEEDS, other=parse("(float16[5,8] a) => (float16[5,8] b) { b = Erf(a) }")).agree


def test_random_nodes_subgraphs_and_containers():
    model = parse("""(float[5,8] x, bool c) => (seq(float[5,8]) y) {
        noise = RandomNormalLike(x) a = Add(x, noise)
        [branch] b = If(c) <then_branch = t () => (float[5,8] r) { r = Neg(a) },
                            else_branch = e () => (float[5,8] s) { s = Abs(a) }>
        y = SequenceConstruct(a, b) }""")
    assert sx.compare(model, engines=("reference", "onnxruntime")).agree
    assert names(sx.compare(model, engines=("reference", wrong_at("branch")))) == ["branch"]


def test_external_data_and_the_callers_values(tmp_path):
    def scribble(model):
        def run(feeds):
            results = open_engine("reference").run(model, feeds)
            feeds["x"][...] = 0
            return results

        return run

    onnx.save(residual_stack(2), tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    assert sx.compare(tmp_path / "m.onnx", FEEDS, (Engine("scribbler", scribble), "onnxruntime")).agree
    assert FEEDS["x"].all()


@pytest.mark.parametrize(
    ("text", "feeds", "message"),
    [
        ("y = Frobnicate(x)", FEEDS, "reference cannot run the model.*Frobnicate"),
        ("y = MatMul(x, x)", FEEDS, "reference fails.*MatMul"),
        ("y = Neg(x)", {}, "input 'x'.*is missing"),
        ("y = Neg(x)", {**FEEDS, "z": 1}, "no input named 'z'"),
    ],
)
def test_what_cannot_run_is_an_error(text, feeds, message):
    with pytest.raises(sx.Error, match=message):
        sx.compare(parse(f"(float[5,8] x) => (float[5,8] y) {{ {text} }}"), feeds)


@pytest.mark.hub
@pytest.mark.parametrize("engine", ["cpu", "onnxruntime"])
def test_no_false_alarm_on_minilm(engine):
    report = sx.compare(hub.minilm(), hub.minilm_feeds(2, 9), ("reference", engine))
    assert report.agree, report
    assert len(report.values) > 300


@pytest.mark.hub
@pytest.mark.torch
@pytest.mark.filterwarnings("ignore")
def test_no_false_alarm_on_resnet(tmp_path):
    torch = pytest.importorskip("torch", reason="the model is exported by PyTorch")
    transformers = pytest.importorskip("transformers", reason="the model is defined in transformers")
    hub.download("microsoft/resnet-50", "config.json")
    network = transformers.ResNetForImageClassification.from_pretrained("microsoft/resnet-50").eval()
    torch.onnx.export(network, (torch.zeros(1, 3, 224, 224),), tmp_path / "resnet.onnx", dynamo=False)
    for engine in ("cpu", "onnxruntime"):
        report = sx.compare(tmp_path / "resnet.onnx", engines=("reference", engine))
        assert report.agree, report
        assert len(report.values) > 100


def test_a_model_without_outputs_cannot_agree():
    with pytest.raises(sx.Error, match="nothing to compare"):
        sx.compare(parse("(float[1] x) => () {}"))


def test_the_drop_in_is_not_taken_for_onnx_runtime(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", importlib.import_module("sardonyx.compat.onnxruntime"))
    with pytest.raises(sx.Error, match="drop-in"):
        sx.compare(parse("(float[2] x) => (float[2] y) { y = Neg(x) }"), None, ("cpu", "onnxruntime"))
