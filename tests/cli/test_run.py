import subprocess
import sys

import numpy as np
import onnx
import pytest

from tests.support.command import run_command
from tests.support.stored_models import save_external, scaling
from tests.support.trainable import perceptron

MODEL = """<ir_version: 10, opset_import: ["" : 20]>
two (float[batch, 3] x, int64[batch] ids) => (float[3, batch] y, int64[batch] z) {
  inner = Transpose(x)
  y = Transpose<perm = [0, 1]>(inner)
  z = Transpose(ids)
}"""
X = np.array([[1, 2, np.nan], [4, 5, 6]], np.float32)


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("feeds.npz", x=X, ids=[2**60 + 1, 7])
    np.save("x.npy", X)
    path = tmp_path / "modèle un.onnxtxt"
    path.write_bytes(MODEL.replace("\n", "\r\n").encode("utf-8-sig"))
    return path


def test_summarises_and_saves(model, capsys, device):
    status, out, _ = run_command(capsys, "run", model, "-i", "feeds.npz", "--device", device, "--save", "out.npz")
    assert status == 0
    assert " ".join(out.splitlines()[1].split()) == "y float32[3, 2] 1 3.6 6 1 4 2 5 nan 6 (1 NaN)"
    assert str(2**60 + 1) in out
    np.testing.assert_array_equal(np.load("out.npz")["y"], X.T)


def test_files_and_generated_inputs_mix(model, capsys):
    assert "int64[2]" in run_command(capsys, "run", model, "-i", "x=x.npy", "--random").out


def test_sizes_chosen_outputs_and_plan(model, capsys):
    arguments = "--random", "--size", "batch=5", "--output", "inner", "--explain", "--device", "reference"
    out = run_command(capsys, "run", model, *arguments).out
    assert "3 steps" in out
    assert out.splitlines()[-1].startswith("inner   float32[3, 5]")


def test_without_inputs_the_plan_is_printed_and_nothing_runs(model, capsys, monkeypatch):
    model.write_text(MODEL.replace("Transpose(x)", "Neg(x)").replace("[0, 1]", "[1, 0]"))
    monkeypatch.setattr("sardonyx.evaluator.Evaluator.run", lambda *_, **__: pytest.fail("the model ran"))
    status, out, _ = run_command(capsys, "run", model, "--explain", "--size", "batch=777")
    assert (status, "all compiled" in out) == (0, True)
    assert "777" in out or str(777 * 3) in out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "give --input FILE or --random"),
        (["--explain", "--save", "out.npz"], "give --input FILE or --random"),
        (["-i", "x.npy"], "input 'ids' (int64[batch]) is missing"),
        (["-i", "absent.npz"], "No such file"),
        (["-i", "xs=x.npy"], "gives 'xs', which the model lacks; it has 'x'"),
        (["-i", "feeds.npz", "-i", "x=x.npy"], "given twice"),
        (["--random", "--size", "bach=2"], "'bach' is no symbolic dimension"),
        (["--random", "--size", "batch"], "--size takes"),
        (["--random", "--device", "gpu"], "unknown device 'gpu'"),
        (["--random", "--save", "out.npy"], "holds one value"),
    ],
)
def test_an_error_is_one_line(model, capsys, arguments, message):
    status, _, err = run_command(capsys, "run", model, *arguments)
    assert status == 2
    assert message in err
    assert err.count("\n") == 1


def test_names_stay_text(model, capsys):
    proto = onnx.parser.parse_model(MODEL)
    proto.graph.output[1].name = proto.graph.node[2].output[0] = "[red]\x1b[2J:smile:\n"
    onnx.save(proto, "named.onnx")
    assert r"[red]\x1b[2J:smile:\n" in run_command(capsys, "run", "named.onnx", "--random").out


def test_help_leaves_the_engine_alone():
    command = [sys.executable, "-X", "importtime", "-m", "sardonyx", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "run" in result.stdout
    assert "typer" in imported
    assert not imported & {"numpy", "onnx", "llvmlite", "sardonyx.evaluator"}


def test_a_model_that_inspect_writes_elsewhere_keeps_its_external_data(tmp_path, capsys):
    onnx.save(perceptron(), tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    (copy := tmp_path / "elsewhere" / "m.onnx").parent.mkdir()
    assert run_command(capsys, "inspect", tmp_path / "m.onnx", "-o", copy).status == 0
    first, second = (run_command(capsys, "run", path, "--random") for path in (tmp_path / "m.onnx", copy))
    assert (second.status, second.out) == (0, first.out)


@pytest.mark.parametrize(
    "arguments",
    [
        ["run", "m.pb", "--random", "--save", "m.pb"],
        ["run", "m.pb", "--random", "--save", "weights.safetensors"],
        ["inspect", "m.pb", "-o", "weights.safetensors"],
        ["profile", "m.pb", "--random", "--trace", "m.pb"],
        ["profile", "m.pb", "-i", "x=x.json", "--trace", "x.json"],
        ["compare", "m.pb", "--html", "weights.safetensors"],
        ["compare", "m.pb", "-i", "x.json", "--html", "x.json"],
    ],
)
def test_no_command_overwrites_what_it_reads(arguments, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    save_external(scaling(2), tmp_path / "m.pb", "weights.safetensors")
    (tmp_path / "x.json").write_text(str([[1] * 96]))
    before = {each: each.read_bytes() for each in tmp_path.iterdir()}
    status, _, err = run_command(capsys, *arguments)
    assert (status, arguments[-1] in err) == (2, True)
    assert before == {each: each.read_bytes() for each in tmp_path.iterdir()}


def test_saving_to_a_folder_does_not_write_through_links(model, tmp_path, capsys):
    (tmp_path / "out").mkdir()
    (blob := tmp_path / "blob").write_bytes(b"cached")
    (tmp_path / "out" / "output_1.pb").symlink_to(blob)
    assert run_command(capsys, "run", model, "-i", "feeds.npz", "--save", "out").status == 0
    assert (blob.read_bytes(), onnx.load_tensor("out/output_1.pb").name) == (b"cached", "z")
