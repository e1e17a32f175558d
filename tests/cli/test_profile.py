import json

import pytest

from tests.support.command import run_command

MODEL = """<ir_version: 10, opset_import: ["" : 20]>
layer (float[batch, 24] x, float[24, 40] w) => (float[batch, 40] y) {
  product = MatMul(x, w)
  y = Softmax<axis = 0>(product)
}"""


@pytest.mark.parametrize(("device", "operations"), [("cpu", 2 * 5 * 24 * 40), ("reference", 0)])
def test_table_and_trace(tmp_path, capsys, device, operations):
    (model := tmp_path / "layer.onnxtxt").write_text(MODEL)
    trace = tmp_path / "trace.json"
    outcome = run_command(
        capsys, "profile", model, "--random", "--size", "batch=5", "--device", device, "--trace", trace
    )
    assert outcome.status == 0
    assert all(word in outcome.out for word in ("GFLOP/s", "GB/s", "MatMul", "Softmax"))
    first, second = json.loads(trace.read_text())["traceEvents"]
    assert second["ts"] == pytest.approx(first["dur"])
    assert [node.split()[0] for node in second["args"]["nodes"]] == ["Softmax"]
    assert first["args"]["operations"] == operations
