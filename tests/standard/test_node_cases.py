"""Every node case of the standard, on both devices and under inference."""

import re

import numpy as np
import onnx
import pytest

import sardonyx as sx
from sardonyx.formats.from_proto import read_type
from sardonyx.formats.load import load
from sardonyx.ir import dims
from sardonyx.ir.types import OptionalType, SequenceType, TensorType, type_of
from sardonyx.ops.registry import Registry
from sardonyx.transforms.inference import Inference
from tests.support.matching import assert_describes, assert_same
from tests.support.node_cases import node_cases

EXCEPTIONS = {
    r"bernoulli.*": "the expected values are one draw of NumPy's generator; the distribution is tested instead",
    r"logsoftmax_small_log_probability.*_expanded(_ver18)?": "the standard's own expansion loses the precision",
}
NAMES = sorted(node_cases())


@pytest.mark.parametrize("name", NAMES)
def test_result(name, device):
    for pattern, reason in EXCEPTIONS.items():
        if re.fullmatch(pattern, name):
            pytest.skip(reason)
    case = node_cases()[name]
    results = sx.Evaluator(case.serialized, device).run(None, case.feeds)
    for result, expected in zip(results, case.expected, strict=True):
        # As in onnx's own runner: bfloat16 has too few digits for the cases' stated tolerance.
        is_bfloat16 = isinstance(expected, np.ndarray) and expected.dtype.name == "bfloat16"
        assert_same(result, expected, max(case.rtol, 2**-6) if is_bfloat16 else case.rtol, case.atol)


@pytest.mark.parametrize("inputs", ["static", "symbolic", "constant"])
@pytest.mark.parametrize("name", NAMES)
def test_inference(name, inputs):
    """Inferred types agree with the real outputs, and say at least as much as onnx's."""
    case = node_cases()[name]
    proto, sizes = case.model, {}
    for output in proto.graph.output:
        output.ClearField("type")
    for declared in list(proto.graph.input):
        value = case.feeds[declared.name]
        if inputs == "symbolic":
            for axis, dim in enumerate(declared.type.tensor_type.shape.dim):
                dim.dim_param = f"{declared.name}_{axis}"
                sizes[dim.dim_param] = value.shape[axis]
        elif inputs == "constant" and declared.type.HasField("tensor_type") and type_of(value).value is not None:
            proto.graph.initializer.append(onnx.numpy_helper.from_array(value, declared.name))
            proto.graph.input.remove(declared)

    model = load(proto)
    types = Inference(Registry(model.functions), trusts_bodies=True).graph(model.graph)
    theirs = onnx.shape_inference.infer_shapes(proto, data_prop=True).graph
    declared = {info.name: info.type for info in (*theirs.output, *theirs.value_info)}
    for output, expected in zip(model.graph.outputs, case.expected, strict=True):
        assert_describes(types[output], expected, sizes)
        assert_as_precise(types[output], read_type(declared[output], "onnx"), expected)


def assert_as_precise(ours, theirs, value):
    if isinstance(theirs, OptionalType):
        assert_as_precise(ours.content, theirs.content, value)
    elif isinstance(theirs, SequenceType):
        assert_as_precise(ours.item, theirs.item, value[0] if value else None)
    elif isinstance(theirs, TensorType):
        assert theirs.dtype is None or ours.dtype is not None
        if theirs.shape is None or (value is not None and value.ndim != theirs.rank):
            return
        assert ours.shape is not None, f"onnx infers {theirs}"
        for axis, (our, their) in enumerate(zip(ours.shape, theirs.shape, strict=True)):
            if isinstance(their, int):
                assert our == their or (value is not None and value.shape[axis] != their), f"{ours}, {theirs}"
            elif "unk__" not in str(their):
                assert dims.is_determined(our), f"{ours}, but onnx infers {theirs}"
