"""`sardonyx inspect`."""

import json

import onnx
import pytest

from tests.support.annotations import shapes
from tests.support.command import run_command
from tests.support.models import parse, residual_stack


def inspect(capsys, tmp_path, model, *arguments):
    onnx.save(model, tmp_path / "model.onnx")
    return run_command(capsys, "inspect", tmp_path / "model.onnx", *arguments)


def test_table_and_annotated_model(capsys, tmp_path):
    status, out, _ = inspect(capsys, tmp_path, residual_stack(2), "-o", tmp_path / "shaped.onnx")
    assert status == 0
    assert "product1 MatMul float32[batch, 8] 64 128*batch" in " ".join(out.split())
    for line in ("ai.onnx 20", "parameters: 144", "FLOPs: 304*batch", "unsupported operators: none"):
        assert line in out
    assert shapes(onnx.load(tmp_path / "shaped.onnx").graph)["tanh0_out"] == ["batch", 8]


def test_json_with_sizes(capsys, tmp_path):
    report = json.loads(inspect(capsys, tmp_path, residual_stack(1), "--json", "--size", "batch=10").out)
    assert report["inputs"] == [{"name": "x", "type": "float32[10, 8]", "shape": [10, 8]}]
    assert [node["flops"] for node in report["nodes"]] == [1280, 80, 80, 80]
    assert (report["flops"], report["parameters"]) == (1520, 72)


@pytest.mark.parametrize(
    ("node", "flops"),
    [
        ("Transpose(x)", 0),
        ("ReduceSum(x)", "24*n"),
        ("MaxPool <kernel_shape = [3]> (x)", "48*n"),
        ("Conv(x, x)", "48*n*n"),
        ("ReduceSumSquare(x)", "48*n"),
        ("Unique(x)", None),
    ],
)
def test_flops_are_derived_from_kinds_and_decompositions(capsys, tmp_path, node, flops):
    report = json.loads(inspect(capsys, tmp_path, parse(f"(float[n, 4, 6] x) => (y) {{ y = {node} }}"), "--json").out)
    assert report["nodes"][0]["flops"] == flops


def test_unsupported_operators_are_found_in_subgraphs_too(capsys, tmp_path):
    model = parse("""(bool c, float[n] x) => (y) {
        y = If(c) <then_branch = a () => (p) { p = my.Mystery(x) }, else_branch = b () => (q) { q = NonZero(x) }>
    }""")
    status, out, _ = inspect(capsys, tmp_path, model)
    assert status == 0
    assert "unsupported operators: my.Mystery (1)" in out
    assert "q__0 NonZero node with output 'q'" in " ".join(out.split())


def test_a_contradiction_is_one_line(capsys, tmp_path):
    status, _, err = inspect(capsys, tmp_path, parse("(float[2] x, float[3] y) => (z) { z = Add(x, y) }"))
    assert (status, err.count("\n")) == (2, 1)
    assert "3 comes from input 'y'" in err
