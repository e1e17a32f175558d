import numpy as np
import onnx.backend.base
import pytest
from onnx import helper

import sardonyx as sx
from sardonyx.compat import backend
from tests.compat.models import CHAIN, X, parse
from tests.support.matching import assert_same
from tests.support.oracle import onnxruntime_results


@pytest.mark.parametrize("inputs", [[X], X, {"x": X}], ids=["list", "array", "dict"])
def test_prepared_model(inputs, device):
    prepared = backend.prepare(CHAIN, engine=device)
    assert isinstance(prepared, onnx.backend.base.BackendRep)
    outputs = prepared.run(inputs)
    assert_same(outputs, onnxruntime_results(CHAIN, {"x": X}))
    assert outputs["y"] is outputs.y is outputs[0]


def test_inputs_with_initializers_may_be_given():
    model = parse("g (float[2, 3] x, float[1] w) => (float[2, 3] y) <float[1] w = {2}> { y = Mul(x, w) }")
    assert_same(backend.run_model(model, [X]), [X * 2])
    assert_same(backend.run_model(model, [X, np.array([3], np.float32)]), [X * 3])
    with pytest.raises(sx.Error, match="3 inputs"):
        backend.run_model(model, [X, X, X])


def test_run_node():
    assert_same(backend.run_node(helper.make_node("Mul", ["x", "x"], ["y"]), [X, X]), [X * X])
    old_clip = helper.make_node("Clip", ["x"], ["y"], min=0.0)
    assert_same(backend.Backend.run_node(old_clip, [X], opset_version=6), [X.clip(0)])


def test_what_is_supported():
    assert [backend.supports_device(name) for name in ("CPU", "CPU:0", "CUDA")] == [True, True, False]
    assert backend.is_compatible(CHAIN)
    assert not backend.is_compatible(parse("g (x) => (y) { y = local.Nothing(x) }"))
    with pytest.raises(sx.Error, match="CUDA"):
        backend.prepare(CHAIN, "CUDA")


def test_new_operators_count_as_supported():
    class Nothing(sx.Operator):
        domain = "local"

        def reference(self, x):
            return x

    assert backend.is_compatible(parse("g (x) => (y) { y = local.Nothing(x) }"), new_ops=[Nothing])
