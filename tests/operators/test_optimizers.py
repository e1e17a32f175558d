"""Optimizer operators: one fused map each, function bodies for other runtimes, and errors."""

from dataclasses import replace

import numpy as np
import onnx
import pytest

import sardonyx as sx
from sardonyx.formats.load import load
from sardonyx.ir.types import type_of
from sardonyx.ops.registry import Registry
from sardonyx.transforms.optimizer_bodies import with_optimizer_bodies
from tests.operators.samples.optimizers import SAMPLES, adadelta, caffe2_adam
from tests.support.matching import assert_same
from tests.support.oracle import onnxruntime_results


@pytest.mark.parametrize("opset", [15, 28])
@pytest.mark.parametrize("sample", [each for each in SAMPLES if each.domain == "sardonyx.training"])
def test_onnxruntime_runs_the_function_bodies(sample, opset):
    original = replace(sample, opset=opset).model()
    model = with_optimizer_bodies(original)
    assert not original.functions
    assert with_optimizer_bodies(model) == model
    onnx.checker.check_function(model.functions[0])
    assert_same(onnxruntime_results(model, sample.feeds), sample.expected, 2e-5, 1e-6)
    assert_same(sx.Evaluator(model, "reference").run(None, sample.feeds), sample.expected, 2e-5, 1e-6)


@pytest.mark.parametrize("sample", [each for each in SAMPLES if each.outputs <= 4 and each.inputs[2].ndim])
def test_one_tensor_is_one_map(sample):
    kind = Registry().bind(load(sample.model()).graph.nodes[0]).lower(*map(type_of, sample.inputs))
    assert [result.dtype for result in kind.results] == [np.float32] * sample.outputs


def with_input(sample, index, array):
    return replace(sample, inputs=[*sample.inputs[:index], array, *sample.inputs[index + 1 :]])


@pytest.mark.parametrize(
    ("sample", "message"),
    [
        (with_input(caffe2_adam((3,), 3), 4, np.ones(3, np.float32)), "one element"),
        (with_input(caffe2_adam((3,), 3), 3, np.ones(1, np.float32)), "grad must be equal"),
        (with_input(caffe2_adam((3,), 3), 5, np.ones(1, np.float32)), "'iter' cannot be float32"),
        (with_input(SAMPLES[0], 0, np.ones(19, np.float32)), "one element"),
        (replace(adadelta(), attributes={"decay": 0.5}), "decay"),
        (replace(SAMPLES[0], outputs=2), "3 outputs for each tensor"),
    ],
)
def test_bad_nodes_are_named(sample, message, device):
    with pytest.raises(sx.Error, match=message):
        sx.Evaluator(sample.model(), device).run(None, sample.feeds)
