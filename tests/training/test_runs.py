"""Whole runs: epochs, checkpoints, export, the command, MPI and the examples."""

import errno
import os
import runpy
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest

import sardonyx as sx
from tests.support import hub
from tests.support.command import run_command
from tests.support.oracle import onnxruntime_results
from tests.support.trainable import assert_same_weights, examples, initializers, perceptron, text_model

X, LABELS = examples(50)
EXAMPLES = Path(__file__).parents[2] / "examples"


def test_fit_on_arrays_and_on_batches(device):
    arrays, batches = (sx.Trainer(perceptron(), optimizer=sx.optim.Adam(0.05), device=device) for _ in range(2))
    history = arrays.fit(X, LABELS, epochs=8, batch_size=16, shuffle=False, validation=(X, LABELS))
    batches.fit([({"x": X[at : at + 16]}, LABELS[at : at + 16]) for at in range(0, 50, 16)], epochs=8)
    assert arrays.steps == 8 * arrays.steps_per_epoch(X, LABELS, batch_size=16) == 32
    assert_same_weights(arrays.weights, batches.weights)
    assert history.loss[-1] < history.loss[0] / 2
    assert history.validation_accuracy[-1] == np.mean(arrays.predict(X).argmax(1) == LABELS) > 0.8
    with pytest.raises(sx.Error, match="lasts for one epoch"):
        batches.fit(iter([(X, LABELS)]), epochs=2)


def test_unfit_validation_data_is_refused_before_training():
    trainer = sx.Trainer(perceptron())
    with pytest.raises(sx.Error, match=r"has shape \[32, 4\]"):
        trainer.fit(X, LABELS, validation=(X[:, :4], LABELS))
    assert trainer.steps == 0


def test_a_fixed_batch_size_says_how_to_proceed():
    trainer = sx.Trainer(perceptron(batch=4))
    for attempt in (trainer.fit, trainer.step):
        with pytest.raises(sx.Error, match=r"fixed batch size.*batch_size=4 and drop_last"):
            attempt(X, LABELS)
    trainer.fit(X, LABELS, drop_last=True)
    assert trainer.steps == 12


@pytest.fixture
def interruptible():
    """A shell's background job starts with SIGINT ignored."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


@pytest.mark.usefixtures("interruptible")
@pytest.mark.parametrize("accumulate", [1, 3])
def test_an_interrupted_run_resumes_bit_for_bit(device, accumulate, tmp_path):
    def start(interrupt_at=None):
        def schedule(step):
            if step == interrupt_at and not sent:
                sent.append(signal.raise_signal(signal.SIGINT))
            return 0.1 / (1 + step)

        sent, model = [], perceptron(middle="Dropout(r)")
        return sx.Trainer(model, optimizer=sx.optim.AdamW(schedule), device=device, accumulate=accumulate, dropout=True)

    unbroken, broken, resumed = start(), start(interrupt_at=4), start()
    expected = unbroken.fit(X, LABELS, epochs=3, batch_size=8)
    with pytest.raises(KeyboardInterrupt):
        broken.fit(X, LABELS, epochs=3, batch_size=8, checkpoint=tmp_path / "c")
    resumed.load_checkpoint(tmp_path / "c")
    assert resumed.steps == 5
    with pytest.raises(sx.Error, match="is under way"):
        resumed.fit(X, LABELS, batch_size=9)
    assert resumed.fit(X, LABELS, epochs=3 - resumed.epoch, batch_size=8) == expected
    assert_same_weights(resumed.weights, unbroken.weights)


@pytest.mark.parametrize("method", ["save_checkpoint", "export"])
def test_a_full_disk_leaves_the_previous_file(method, tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    (path := tmp_path / "file").write_bytes(b"previous")
    trainer = sx.Trainer(perceptron())
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(sx.Error, match="No space left"):
        getattr(trainer, method)(path)
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], b"previous")


@pytest.mark.parametrize("method", ["save_checkpoint", "export"])
def test_only_a_file_is_replaced_and_it_keeps_its_permissions(method, tmp_path):
    write = getattr(sx.Trainer(perceptron()), method)
    (path := tmp_path / "file").touch(0o640)
    write(path)
    assert path.stat().st_mode & 0o777 == 0o640
    os.mkfifo(pipe := tmp_path / "pipe")
    with pytest.raises(sx.Error, match="a device or a pipe"):
        write(pipe)
    assert pipe.is_fifo()


@pytest.mark.parametrize("external", [False, True])
def test_export_keeps_the_model(external, tmp_path):
    nodes = "gain = Constant<value = float[3] {1, 2, 3}>() h = MatMul(x, frozen) g = MatMul(h, w) y = Mul(g, gain)"
    model = text_model(f"(float[n, 5] x) => (float[n, 3] y) {{ {nodes} }}", opset=9, frozen=(5, 99), w=(99, 3))
    model.metadata_props.add(key="author", value="someone")
    original = model.SerializeToString()
    trainer, path = sx.Trainer(model, trainable=["w", "gain"]), tmp_path / "m.onnx"
    trainer.export(path, external)
    assert initializers(onnx.load(path)).keys() == {"frozen", "w"}
    assert_same_weights(initializers(onnx.load(path)), initializers(model))
    trainer.step(X, LABELS)
    trainer.export(path, external)
    result = onnx.load(path)
    assert len(list(tmp_path.iterdir())) == 1 + external
    assert model.SerializeToString() == original
    assert (result.opset_import, result.metadata_props) == (model.opset_import, model.metadata_props)
    assert result.graph.node[1:] == model.graph.node[1:]
    np.testing.assert_allclose(onnxruntime_results(str(path), {"x": X})[0], trainer.predict(X), 1e-4, 1e-5)
    assert_same_weights(sx.Trainer(path, trainable=["w", "gain"]).weights, trainer.weights)


@pytest.fixture
def files(tmp_path):
    onnx.save(perceptron(), tmp_path / "m.onnx")
    np.savez(tmp_path / "data.npz", x=X, labels=LABELS)
    return ["train", str(tmp_path / "m.onnx"), str(tmp_path / "data.npz"), "-o", str(tmp_path / "out.onnx")]


def test_the_command_trains_and_resumes(files, tmp_path, capsys):
    assert run_command(capsys, *files, "--epochs", 2, "--validation", files[2]).status == 0
    resumed = run_command(capsys, *files, "--epochs", 3, "--validation", files[2], "--resume")
    assert resumed.status == 0
    assert resumed.err.startswith("epoch 3/3  loss")
    trainer = sx.Trainer(perceptron())
    trainer.fit(X, LABELS, epochs=3)
    assert_same_weights(initializers(onnx.load(tmp_path / "out.onnx")), trainer.weights)
    lines = ElementTree.parse(tmp_path / "out.loss.svg").findall("{*}polyline")
    assert [len(line.get("points").split()) for line in lines] == [3, 3]
    assert "[5, 7]" in run_command(capsys, *files, "--list", "--trainable", "w*").out
    assert "no targets named 'y'" in run_command(capsys, *files, "--target", "y").err


def test_the_command_keeps_an_earlier_run(files, tmp_path, capsys):
    assert run_command(capsys, *files, "--epochs", 2).status == 0
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    again = run_command(capsys, *files)
    assert again.status == 2
    assert "holds an earlier run: add --resume" in again.err
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize("option", ["--save", "--checkpoint"])
def test_the_command_does_not_overwrite_its_data(option, files, capsys):
    assert f"{option} would overwrite DATA" in run_command(capsys, *files, option, files[2]).err


def two_ranks(program, *arguments):
    pytest.importorskip("mpi4py", reason="the mpi extra is not installed")
    mpiexec = shutil.which("mpiexec", path=Path(sys.executable).parent) or pytest.skip("mpich is not installed")
    command = [mpiexec, "-n", "2", sys.executable, "-c", program, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, stdin=subprocess.DEVNULL)


@pytest.mark.parametrize("batch", [8, 10], ids=["one rank idles at the end", "uneven shares"])
def test_two_ranks_equal_the_doubled_batch(batch, files, tmp_path):
    count = 50 if batch == 8 else 35
    np.savez(files[2], x=X[:count], labels=LABELS[:count])
    options = ["--distributed", "--epochs", "3", "--batch-size", str(batch), "--optimizer", "sgd", "--lr", "0.3"]
    result = two_ranks("from sardonyx.cli import main; main()", *files, *options)
    assert result.returncode == 0, result.stderr
    trainer = sx.Trainer(perceptron(), optimizer=sx.optim.SGD(0.3))
    trainer.fit(X[:count], LABELS[:count], epochs=3, batch_size=2 * batch)
    assert_same_weights(initializers(onnx.load(tmp_path / "out.onnx")), trainer.weights, 1e-5)


def test_a_failing_rank_ends_the_job(files):
    program = """import sys; from mpi4py import MPI; from sardonyx.cli import main
main(sys.argv[1:] + ["--target", "absent"] * MPI.COMM_WORLD.rank)"""
    assert two_ranks(program, *files, "--distributed").returncode == 2


def test_the_digits_example(tmp_path):
    assert runpy.run_path(EXAMPLES / "digits.py")["main"](tmp_path) == 0


@pytest.mark.hub
def test_the_minilm_example(tmp_path):
    hub.minilm()
    assert runpy.run_path(EXAMPLES / "finetune_minilm.py")["main"](str(tmp_path / "m.onnx")) == 0


def test_fit_keeps_another_runs_checkpoint(tmp_path):
    path = tmp_path / "run.safetensors"
    sx.Trainer(perceptron()).fit(X, LABELS, epochs=3, checkpoint=path, progress=False)
    earlier, trainer = path.read_bytes(), sx.Trainer(perceptron())
    with pytest.warns(UserWarning, match="run.1.safetensors"):
        trainer.fit(X, LABELS, epochs=2, checkpoint=path, progress=False)
    (resumed := sx.Trainer(perceptron())).load_checkpoint(path)
    resumed.fit(X, LABELS, checkpoint=path, progress=False)
    assert {each.name for each in tmp_path.iterdir()} == {"run.safetensors", "run.1.safetensors"}
    assert (tmp_path / "run.1.safetensors").read_bytes() == earlier
