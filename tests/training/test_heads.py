"""`sx.with_new_head`, judged by ONNX Runtime on the original model's features."""

import json
import warnings

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import sardonyx as sx
from tests.support.labelled_data import picture_classifier, text_encoder
from tests.support.trainable import examples, initializers, perceptron, text_model


def judged(model, feeds, name=None):
    model = onnx.ModelProto.FromString(model.SerializeToString())
    if name:
        model.graph.output.insert(0, onnx.ValueInfoProto(name=name))
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return ort.InferenceSession(model.SerializeToString(), options).run(None, feeds)[0]


def assert_head_on(features, model, feeds):
    onnx.checker.check_model(model, full_check=True)
    weights = initializers(model)
    expected = features @ weights["new_head.weight"].T + weights["new_head.bias"]
    np.testing.assert_allclose(judged(model, feeds), expected, atol=1e-5)


def normal(*shape):
    return np.random.default_rng(1).standard_normal(shape, np.float32)


@pytest.mark.parametrize("size", [1, 2])
def test_the_last_layer_is_replaced_and_the_batch_is_opened(size):
    original, x = picture_classifier(size), normal(4, 3, 8, 8)
    before = original.SerializeToString()
    model = sx.with_new_head(original, ["cat", "dog"])
    features = np.concatenate([judged(original, {"x": part}, "f") for part in np.split(x, 4 // size)])
    assert_head_on(features, model, {"x": x})
    assert not {"fc", "bias", "flat"} & initializers(model).keys()
    assert [each.name for each in model.graph.output] == ["y"]
    assert json.loads(sx.Evaluator(model).metadata["sardonyx.classes"]) == ["cat", "dog"]
    assert original.SerializeToString() == before


@pytest.mark.parametrize(
    ("nodes", "shapes"),
    [
        ("m = MatMul(f, w) y = Add(b, m)", {"w": (6, 4), "b": (4,)}),
        ("t = Transpose(w) m = MatMul(f, t) y = Identity(m)", {"w": (4, 6)}),
        ("u = Unsqueeze(f, axes) c = Conv(u, w) y = Flatten(c)", {"w": (4, 6, 1, 1), "axes": np.array([2, 3])}),
        ("m = MatMul(f, w) y = Sigmoid(m)", {"w": (6, 4)}),
        ("y = Identity(f)", {}),
    ],
)
def test_a_last_layer_in_any_spelling(nodes, shapes):
    original = text_model(f"(float[n, 6] x) => (float[n, ?] y) {{ f = Tanh(x) {nodes} }}", **shapes)
    assert_head_on(np.tanh(x := normal(3, 6)), sx.with_new_head(original, 2), {"x": x})


def test_the_two_heads_of_a_distilled_network_are_replaced():
    nodes = "f = Tanh(x) g = Neg(x) a = MatMul(f, v) b = MatMul(g, w) s = Add(a, b) y = Div(s, two)"
    original = text_model(f"(float[n, 6] x) => (float[n, 4] y) {{ {nodes} }}", v=(6, 4), w=(6, 4), two=np.float32([2]))
    assert_head_on(np.tanh(x := normal(3, 6)), sx.with_new_head(original, 2), {"x": x})


@pytest.mark.parametrize("width", [1000, 12])
def test_squeezenets_rectified_scores_are_replaced_but_rectified_features_stay(width):
    nodes = "c = Conv(x, w) r = Relu(c) p = GlobalAveragePool(r) y = Flatten(p)"
    original = text_model(f"(float[n, 5, 2, 2] x) => (float[n, {width}] y) {{ {nodes} }}", w=(width, 5, 1, 1))
    feeds = {"x": normal(3, 5, 2, 2)}
    features = feeds["x"].mean((2, 3)) if width == 1000 else judged(original, feeds)
    assert_head_on(features, sx.with_new_head(original, 2), feeds)


def test_a_language_model_with_a_cache_is_refused():
    text = "(int64[n, t] input_ids, float[n, p, 4] past) => (float[n, t, 4] y) { y = Gather(w, input_ids) }"
    with pytest.raises(sx.Error, match="takes a cache of past tokens"):
        sx.with_new_head(text_model(text, w=(5, 4)), 2)


def test_a_closing_softmax_stays_and_other_outputs_go():
    text = """(float[n, 6] x) => (int64[n, 1] label, float[n, 4] p)
        { m = MatMul(x, w) p = Softmax(m) label = ArgMax<axis = 1>(p) }"""
    model = sx.with_new_head(text_model(text, w=(6, 4)), 3)
    assert [node.op_type for node in model.graph.node] == ["Gemm", "Softmax"]
    assert [each.name for each in model.graph.output] == ["p"]


@pytest.mark.parametrize("opset", [11, 13, 21])
def test_an_encoder_is_pooled_by_its_mask(opset):
    original, mask = text_encoder(opset), np.array([[1, 1, 1, 1], [1, 1, 0, 0]])
    feeds = {"input_ids": np.arange(8).reshape(2, 4), "attention_mask": mask, "token_type_ids": 0 * mask}
    states = judged(original, feeds)
    model = sx.with_new_head(original, 3)
    assert_head_on(np.stack([states[0].mean(0), states[1, :2].mean(0)]), model, feeds)
    assert np.isfinite(judged(model, feeds | {"attention_mask": 0 * mask})).all()


@pytest.mark.parametrize(("last", "axes"), [("Identity(r)", (2, 3)), ("Transpose<perm = [0, 2, 3, 1]>(r)", (1, 2))])
def test_a_feature_map_is_pooled_over_its_positions(last, axes):
    text = f"(float[n, 3, 7, 7] x) => (float[n, 5, 5, 5] y) {{ c = Conv(x, w) r = Relu(c) y = {last} }}"
    original, feeds = text_model(text, w=(5, 3, 3, 3)), {"x": normal(2, 3, 7, 7)}
    assert_head_on(judged(original, feeds).mean(axes), sx.with_new_head(original, 2), feeds)


def test_a_class_token_and_merged_axes_follow_the_batch():
    nodes = """c = Concat<axis = 1>(token, x)  t = Transpose<perm = [1, 0, 2]>(c)  rows = Reshape(t, merged)
        m = MatMul(rows, w)  heads = Reshape(m, split)  s = Softmax<axis = 0>(heads)  back = Reshape(s, whole)
        y = Transpose<perm = [1, 0, 2]>(back)"""
    shapes = {"merged": np.array([4, 6]), "split": np.array([4, 2, 3]), "whole": np.array([4, 1, 6])}
    original = text_model(
        f"(float[1, 3, 6] x) => (float[1, 4, 6] y) {{ {nodes} }}", token=(1, 1, 6), w=(6, 6), **shapes
    )
    x = normal(5, 3, 6)
    features = np.concatenate([judged(original, {"x": each[None]}, "y").mean(1) for each in x])
    model = sx.with_new_head(original, 2, output="y")
    assert_head_on(features, model, {"x": x})


def test_a_batch_stays_fixed_if_its_examples_would_mix():
    nodes = "m = ReduceMean(x) c = Sub(x, m) y = MatMul(c, w)"
    model = sx.with_new_head(text_model(f"(float[1, 5] x) => (float[1, 3] y) {{ {nodes} }}", w=(5, 3)), 3)
    assert sx.Evaluator(model).inputs[0].shape == (1, 5)
    assert len(sx.Trainer(model, device="reference").fit(*examples(4)).loss) == 1


def test_a_second_head_replaces_the_first_and_its_names():
    model = sx.with_new_head(sx.with_new_head(perceptron(), ["a", "b"]), 4)
    assert {name: each.shape for name, each in initializers(model).items() if "head" in name} == {
        "new_head.weight": (4, 7),
        "new_head.bias": (4,),
    }
    assert json.loads(sx.Evaluator(model).metadata["sardonyx.classes"]) == []
    rates = sx.Trainer(model).learning_rates
    assert rates["new_head.weight"] == rates["new_head.bias"] > rates["w1"]


@pytest.mark.parametrize("classes", [0, True, 2.5, "ab", [], ["a", "a"], {"a", "b"}])
def test_bad_classes(classes):
    with pytest.raises(sx.Error, match="classes must"):
        sx.with_new_head(perceptron(), classes)


@pytest.mark.torch
@pytest.mark.parametrize("dynamo", [False, True])
def test_a_transformer_that_pytorch_exported_for_one_example(dynamo, tmp_path):
    torch = pytest.importorskip("torch", reason="the torch extra is not installed")

    class Network(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.token = torch.nn.Parameter(torch.randn(1, 1, 8))
            self.layer = torch.nn.TransformerEncoderLayer(8, 2, 16, 0, batch_first=True)
            self.head = torch.nn.Linear(8, 5)

        def features(self, x):
            return self.layer(torch.cat([self.token.expand(x.shape[0], -1, -1), x], 1))[:, 0]

        def forward(self, x):
            return self.head(self.features(x))

    torch.manual_seed(0)
    network, x = Network().eval(), normal(4, 6, 8)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(network, (torch.zeros(1, 6, 8),), tmp_path / "m.onnx", input_names=["x"], dynamo=dynamo)
    model = sx.with_new_head(tmp_path / "m.onnx", 3)
    assert_head_on(network.features(torch.from_numpy(x)).detach().numpy(), model, {"x": x})
    trainer = sx.Trainer(model, threads=1)
    assert sum(each.size for each in trainer.weights.values()) == sum(map(torch.numel, network.parameters())) - 2 * 9
    assert trainer.step(x, np.arange(4) % 3) > trainer.step(x, np.arange(4) % 3)
