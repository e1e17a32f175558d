import numpy as np
import onnx
import pytest

import sardonyx as sx

MODEL = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["" : 20]>
pick (float[3] x, int64[1] index) => (float[1] y) <float[1] two = {2}> {
  doubled = Mul(x, two)
  y = Gather(doubled, index)
}""")
X = np.array([1, 2, 4], np.float32)


def test_nodes_and_values_are_printed(device, capsys):
    (y,) = sx.Evaluator(MODEL, device, verbose=2).run(None, {"x": X, "index": [2]})
    assert y.tolist() == [8]
    assert capsys.readouterr().out.splitlines()[2:] == [
        "'doubled' = Mul('x', 'two')",
        "  'doubled': float32[3] [2., 4., 8.]",
        "'y' = Gather('doubled', 'index')",
        "  'y': float32[1] [8.]",
    ]


def test_the_last_line_is_the_node_that_failed(device, capsys):
    with pytest.raises(sx.Error, match="out of range"):
        sx.Evaluator(MODEL, device, verbose=1).run(None, {"x": X, "index": [3]})
    assert capsys.readouterr().out.splitlines() == ["'doubled' = Mul('x', 'two')", "'y' = Gather('doubled', 'index')"]
