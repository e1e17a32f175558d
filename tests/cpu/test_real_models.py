"""Public models against ONNX Runtime."""

import warnings

import numpy as np
import onnx
import pytest

import sardonyx as sx
from tests.cpu.plans import compiled, fallbacks, floats
from tests.support import hub
from tests.support.matching import relative_error
from tests.support.oracle import onnxruntime_session

pytestmark = pytest.mark.hub


def checked(path, device, runs):
    evaluator, oracle = sx.Evaluator(path, device), onnxruntime_session(path)
    for feeds in runs:
        for actual, expected in zip(evaluator.run(None, feeds), oracle.run(None, feeds), strict=True):
            assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
            assert relative_error(actual, expected) < 1e-4
    return evaluator


def test_minilm_with_padded_masks(device):
    checked(hub.minilm(), device, [hub.minilm_feeds(*sizes) for sizes in ((3, 21), (1, 7), (2, 70))])


def test_minilm_is_compiled_whole_and_once(specializations):
    evaluator = compiled(hub.minilm())
    assert not fallbacks(evaluator, hub.minilm_feeds(1, 1))
    count = specializations()
    for sizes in ((1, 16), (5, 33)):
        assert not fallbacks(evaluator, hub.minilm_feeds(*sizes))
    assert specializations() == count


def test_quantized_minilm(device):
    """One activation that rounds the other way moves the result by percents, in any engine.

    So each stretch between two quantizations starts from ONNX Runtime's bytes, and is held to the usual bound.
    """
    model, feeds = onnx.load(hub.minilm("model_quantized")), hub.minilm_feeds(3, 21)
    quantizers = [node for node in model.graph.node if node.op_type == "DynamicQuantizeLinear"]
    ends = [model.graph.output[0].name, *(node.input[0] for node in quantizers)]
    starts = [name for node in quantizers for name in node.output]
    evaluator = sx.Evaluator(model, device)
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in (*ends[1:], *starts))
    expected = dict(zip((*ends, *starts), onnxruntime_session(model).run(None, feeds), strict=True))

    results = evaluator.run(ends, feeds | {name: expected[name] for name in starts})
    for name, result in zip(ends, results, strict=True):
        assert relative_error(result, expected[name]) < 1e-4, name
    results = evaluator.run(starts, {name: expected[name] for name in ends[1:]})
    for name, result in zip(starts, results, strict=True):
        np.testing.assert_array_equal(result, expected[name], name)


def test_piper(device):
    checked(hub.piper(), device, [hub.piper_feeds(length) for length in (11, 4, 17)])


EXPORTED = {
    "microsoft/resnet-50": ("AutoModelForImageClassification", {}, floats(1, 3, 224, 224)),
    "distilbert/distilgpt2": (
        "AutoModelForCausalLM",
        {"use_cache": False},
        np.random.default_rng(0).integers(0, 50257, (1, 64)),
    ),
}


@pytest.fixture(scope="module", params=EXPORTED)
def exported(request, tmp_path_factory):
    torch, transformers = (pytest.importorskip(name) for name in ("torch", "transformers"))
    family, options, example = EXPORTED[request.param]
    hub.download(request.param, "config.json")

    class Logits(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = getattr(transformers, family).from_pretrained(request.param)

        def forward(self, x):
            return self.model(x, **options).logits

    path = tmp_path_factory.mktemp("exported") / "model.onnx"
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(Logits().eval(), (torch.from_numpy(example),), path, input_names=["x"], verbose=False)
    return str(path), {"x": example}


@pytest.mark.torch
def test_an_exported_model_matches_and_is_compiled_whole(exported):
    path, feeds = exported
    checked(path, "reference", [feeds])
    assert not fallbacks(checked(path, "cpu", [feeds]), feeds)
