import json

import pytest

from sardonyx.backends.protocol import StepReport
from sardonyx.evaluator import Evaluator
from sardonyx.ir.graph import Node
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
    assert all(word in outcome.out for word in ("GFLOP/s", "GB/s", "MatMul 'product'", "Softmax 'y'"))
    first, second = json.loads(trace.read_text())["traceEvents"]
    assert second["ts"] == pytest.approx(first["dur"])
    assert [node.split()[0] for node in second["args"]["nodes"]] == ["Softmax"]
    assert first["args"]["operations"] == operations


def test_nodes_are_named_and_totalled_by_operator(tmp_path, capsys, monkeypatch):
    def step(microseconds, *nodes):
        fused = [Node(op_type, (), (f"{name}_out",), name=name) for op_type, name in map(str.split, nodes)]
        return StepReport("cpu", "loop", (), fused, seconds=microseconds / 1e6)

    steps = [
        step(10, "Conv stem"),
        step(50, "Conv stem", "Relu [red]act"),
        step(20, "Add sum", "Mul gain"),
        step(20, "Add bias"),
    ]
    monkeypatch.setattr(Evaluator, "profile", lambda *_: steps)
    (model := tmp_path / "layer.onnxtxt").write_text(MODEL)
    by_step, by_operator, total = run_command(capsys, "profile", model, "--random").out.split("\n\n")
    assert by_step.splitlines()[2].endswith("Conv 'stem', Relu '[red]act'")
    assert [line.split() for line in by_operator.splitlines()[1:]] == [
        ["Conv", "1", "60.0", "60.0%"],
        ["Add", "2", "30.0", "30.0%"],
        ["Mul", "1", "10.0", "10.0%"],
        ["Relu", "1", "0.0", "0.0%"],
    ]
    assert total == "4 steps in 0.100 ms\n"
