"""What an evaluator tells about its model."""

from dataclasses import astuple

import numpy as np
import onnx

import sardonyx as sx


def test_inputs_outputs_and_metadata():
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 21], metadata_props: ["labels": "a,b"]>
        g (float[n, ?, 3] x, seq(int64[2]) s, float[1] w) => (y, float[rows, ?, 7] stale) <float[1] w = {2}>
        { y = Transpose(x)  stale = Mul(x, w) }""")
    evaluator = sx.Evaluator(model, "reference")
    assert [astuple(each) for each in (*evaluator.inputs, *evaluator.outputs)] == [
        ("x", "tensor(float)", np.float32, ("n", None, 3)),
        ("s", "seq(tensor(int64))", None, None),
        ("y", "tensor(float)", np.float32, (3, None, "n")),
        ("stale", "tensor(float)", np.float32, ("rows", None, 3)),
    ]
    assert evaluator.metadata == {"labels": "a,b"}


def test_a_lone_node_declares_nothing():
    evaluator = sx.Evaluator(onnx.helper.make_node("Neg", ["x"], ["y"]), "reference")
    described = [astuple(each) for each in (*evaluator.inputs, *evaluator.outputs)]
    assert (described, evaluator.metadata) == ([("x", None, None, None), ("y", None, None, None)], {})
