"""Recurrent layers where ONNX Runtime has no kernel, their decomposition, and their errors."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import sardonyx as sx
from sardonyx.backends.reference.interpreter import ReferenceDevice
from sardonyx.formats.load import load
from sardonyx.ops.registry import Registry
from sardonyx.transforms.inference import Inference, TypedBuilder
from tests.operators.samples.recurrent import SAMPLES, layer
from tests.support.matching import assert_same
from tests.support.oracle import onnxruntime_results


def run(sample, device="reference"):
    return sx.Evaluator(sample.model(), device).run(None, sample.feeds)


def run_decomposed(sample):
    """The node as the Scan that gradients and compiling devices see, with symbolic sizes."""
    graph, registry = load(sample.model(symbolic=True)).graph, Registry()
    b = TypedBuilder(Inference(registry))
    inputs = {name: b.declare(graph.types[name], name) for name in graph.inputs}
    values = inputs | {name: b.constant(array) for name, array in graph.initializers.items()}
    (node,) = graph.nodes
    outputs = registry.bind(node).expand(b, [values.get(name) for name in node.inputs])
    return ReferenceDevice(registry).compile(b.finish(inputs.values(), outputs)).run(list(sample.feeds.values()))


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda sample: sample.op_type)
def test_decomposition(sample):
    assert_same(run_decomposed(sample), onnxruntime_results(sample.model(), sample.feeds), 2e-5, 2e-5)


@settings(max_examples=12, derandomize=True, deadline=None)
@given(
    st.sampled_from(["RNN", "GRU", "LSTM"]),
    st.sampled_from(["forward", "reverse", "bidirectional"]),
    st.none() | st.lists(st.integers(1, 5), min_size=3, max_size=3),
)
def test_batch_first_is_a_transposition(op_type, direction, lengths):
    sample = layer(op_type, "BhcP" if op_type == "LSTM" else "Bh", lengths, direction=direction)
    outputs, *finals = onnxruntime_results(sample.model(), sample.feeds)
    expected = [outputs.transpose(2, 0, 1, 3), *(each.swapaxes(0, 1) for each in finals)]
    inputs = [each.swapaxes(0, 1) if index in (0, 5, 6) else each for index, each in enumerate(sample.inputs)]
    swapped = replace(sample, inputs=inputs, attributes={**sample.attributes, "layout": 1})
    assert_same(run(swapped), expected, 2e-5, 2e-5)
    assert_same(run_decomposed(swapped), expected, 2e-5, 2e-5)


@pytest.mark.parametrize(("op_type", "opset"), [("RNN", 1), ("GRU", 1), ("GRU", 3), ("LSTM", 1)])
def test_first_versions(op_type, opset, device):
    sample = layer(op_type, "Bh", direction="reverse")
    old = replace(sample, opset=opset, attributes={**sample.attributes, "output_sequence": 1})
    assert_same(run(old, device), onnxruntime_results(sample.model(), sample.feeds), 2e-5, 2e-5)


@pytest.mark.parametrize("dtype", [np.float16, np.float64])
def test_other_floats(dtype, device):
    sample = layer("LSTM", "BhcP")
    inputs = [each if each is None else each.astype(dtype) for each in sample.inputs]
    rounded = replace(sample, inputs=[each if each is None else each.astype(np.float32) for each in inputs])
    expected = [each.astype(dtype) for each in onnxruntime_results(rounded.model(), rounded.feeds)]
    assert_same(run(replace(sample, inputs=inputs), device), expected, 1e-3, 1e-5)


def test_no_steps_leave_the_initial_state(device):
    sample = layer("GRU", "Bh", direction="bidirectional")
    empty = replace(sample, inputs=[sample.inputs[0][:0], *sample.inputs[1:]])
    expected = [np.zeros((0, 2, 3, 7), np.float32), sample.inputs[5]]
    assert_same(run(empty, device), expected)
    assert_same(run_decomposed(empty), expected)


@pytest.mark.parametrize("lengths", [[5, 6, 1], [5, -1, 1]])
def test_lengths_out_of_range(lengths):
    sample = layer("LSTM", "B", lengths)
    with pytest.raises(sx.Error, match="between 0 and 5"):
        run(sample)
    with pytest.raises(sx.Error):
        run_decomposed(sample)


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"direction": "sideways"}, "sideways"),
        ({"activations": ["Sigmoid", "Swish"]}, "unknown activation 'Swish'"),
        ({"activations": ["Sigmoid"]}, "takes 2 activations"),
        ({"hidden_size": 6}, "7 and 6"),
        ({"clip": -1.0}, "clip must be positive"),
    ],
)
def test_bad_attributes(attributes, message, device):
    with pytest.raises(sx.Error, match=message):
        run(layer("GRU", **attributes), device)
