"""The gradients of each sample: against central differences, on both devices, and in ONNX Runtime."""

from dataclasses import replace

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import sardonyx as sx
from sardonyx.formats.load import load
from sardonyx.ir import dtypes
from sardonyx.ops.registry import Registry
from tests.operators.sample import Fixed, all_samples
from tests.support.gradients import assert_matches_differences, gradient_values
from tests.support.matching import assert_same
from tests.support.oracle import onnxruntime_results


def is_real(value):
    return isinstance(value, np.ndarray) and dtypes.is_float(value.dtype) and value.dtype.itemsize > 1


def variables(sample):
    return [name for name, array in sample.feeds.items() if is_real(array)]


SAMPLES = {name: sample for name, sample in all_samples().items() if variables(sample)}
pytestmark = pytest.mark.parametrize("sample", SAMPLES.values(), ids=SAMPLES)


def operator_of(sample):
    return Registry().bind(load(sample.model()).graph.nodes[0])


def real_outputs(sample):
    results = sx.Evaluator(sample.model(), "reference").run(None, sample.feeds)
    return {f"y{index}": result for index, result in enumerate(results) if is_real(result)}


def weighted(sample, outputs, symbolic=False):
    """The sample's model with the output "total": a sum of `outputs`, each element with a random weight."""
    model = sample.model(symbolic)
    generator = np.random.default_rng(1)
    for name, value in outputs.items():
        weights = np.asarray(generator.uniform(-1, 1, value.shape)).astype(value.dtype)
        model.graph.initializer.append(numpy_helper.from_array(weights, f"{name}_weights"))
        model.graph.node.append(helper.make_node("Mul", [name, f"{name}_weights"], [f"{name}_weighted"]))
        model.graph.node.append(helper.make_node("ReduceSum", [f"{name}_weighted"], [f"{name}_sum"], keepdims=0))
    model.graph.node.append(helper.make_node("Sum", [f"{name}_sum" for name in outputs], ["total"]))
    del model.graph.output[:]
    model.graph.output.append(onnx.ValueInfoProto(name="total"))
    return model


def like_the_first(outputs):
    dtype = next(iter(outputs.values())).dtype
    return {name: value for name, value in outputs.items() if value.dtype == dtype}


def in_float64(sample):
    """The sample with float64 wherever the operator takes it."""
    schema = operator_of(sample).schema

    def widen(index, each):
        if isinstance(each, Fixed):
            return Fixed(widen(index, each.array))
        allowed = schema is None or "tensor(double)" in schema.inputs[min(index, len(schema.inputs) - 1)].allowed
        return each.astype(np.float64) if is_real(each) and allowed else each

    wide = replace(sample, inputs=[widen(index, each) for index, each in enumerate(sample.inputs)])
    try:
        real_outputs(wide)
    except sx.Error:  # An attribute, such as a subgraph, fixes the element type.
        return sample
    return wide


def skip_unless_differentiable(sample):
    if sample.no_gradient:
        pytest.skip(sample.no_gradient)
    outputs, operator = real_outputs(sample), operator_of(sample)
    if not outputs:
        pytest.skip("no output is a floating-point tensor")
    if operator.is_random:
        pytest.skip("the result is random")
    if not (operator.has("gradient") or operator.can_expand):
        with pytest.raises(sx.Error, match=f"no gradient through {sample.op_type}"):
            sx.grad(sample.model(), next(iter(outputs)), variables(sample))
        pytest.skip("the operator has no gradient, and says so")


@pytest.mark.parametrize("symbolic", [False, True], ids=["static", "symbolic"])
def test_differences(sample, symbolic):
    skip_unless_differentiable(sample)
    sample = in_float64(sample)
    outputs, names = real_outputs(sample), variables(sample)
    if any(value.dtype.itemsize < 4 for value in (*outputs.values(), *(sample.feeds[name] for name in names))):
        pytest.skip("16-bit floats are too coarse for finite differences")
    choices = [like_the_first(outputs)]
    if len(outputs) > 1:  # A rule must also cope with outputs into which nothing flows.
        choices.append(dict([outputs.popitem()]))
    for chosen in choices:
        model = weighted(sample, chosen, symbolic)
        gradients = gradient_values(model, "total", names, sample.feeds)
        assert_matches_differences(model, "total", sample.feeds, dict(zip(names, gradients, strict=True)))


@pytest.mark.parametrize("symbolic", [False, True], ids=["static", "symbolic"])
def test_engines_agree(sample, symbolic):
    skip_unless_differentiable(sample)
    outputs = like_the_first(real_outputs(sample))
    if any(value.dtype != np.float32 for value in (*outputs.values(), *map(sample.feeds.get, variables(sample)))):
        pytest.skip("engines are compared in float32")
    model = sx.grad(weighted(sample, outputs, symbolic), "total", variables(sample))
    onnx.checker.check_model(model)
    expected = sx.Evaluator(model, "reference").run(None, sample.feeds)[1:]
    tolerance = 1e-4 * max(1, *(np.abs(each).max(initial=0) for each in expected))
    assert_same(sx.Evaluator(model, "cpu").run(None, sample.feeds)[1:], expected, 1e-4, tolerance)
    if sample.expected is None:  # Otherwise ONNX Runtime is no judge even of the forward pass.
        assert_same(onnxruntime_results(model, sample.feeds)[1:], expected, 1e-4, tolerance)
