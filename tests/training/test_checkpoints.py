"""What a checkpoint fits, the files of earlier versions, and steps that Ctrl-C interrupts."""

import itertools
import os
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import safetensors.numpy

import sardonyx as sx
from sardonyx.optim import SGD
from sardonyx.training import learner
from tests.support.oracle import onnxruntime_results
from tests.support.trainable import assert_same_weights, blurred_model, examples, initializers, perceptron

X, LABELS = examples(50)
IDS = np.arange(20).reshape(4, 5) % 7
#: Release 0.1.0 wrote these, with accumulate=2, after three batches: the last still waits in the accumulators.
#: The first is of `perceptron()` on `X`; the others are of `blurred_model()` on `IDS`, with AdamW(lr=0.05).
FIXTURES = Path(__file__).parent / "fixtures"
PERCEPTRON = FIXTURES / "version1.safetensors"


def with_tensors(model, arrays):
    for tensor in model.graph.initializer:
        if tensor.name in arrays:
            tensor.CopyFrom(onnx.numpy_helper.from_array(arrays[tensor.name], tensor.name))
    return model


def test_a_version_1_checkpoint_opens():
    loaded, fresh = (sx.Trainer(perceptron(), accumulate=2) for _ in range(2))
    loaded.load_checkpoint(PERCEPTRON)
    for trainer in (loaded, *[fresh] * 4):
        trainer.step(X, LABELS)
    assert_same_weights(loaded.weights, fresh.weights, 1e-6)


def test_a_version_2_checkpoint_opens():
    loaded, fresh = (sx.Trainer(perceptron(), accumulate=2, trainable="*2") for _ in range(2))
    loaded.load_checkpoint(FIXTURES / "version2.safetensors")
    for trainer in (loaded, *[fresh] * 4):
        trainer.step(X, LABELS)
    assert_same_weights(loaded.weights, fresh.weights, 1e-6)


@pytest.mark.parametrize(("name", "trainable"), [("all", None), ("some", ["emb*", "gain"])])
def test_version_1_gives_the_same_model_where_the_trained_set_has_changed(name, trainable, device, tmp_path):
    def start():
        return sx.Trainer(
            blurred_model(), optimizer=sx.optim.AdamW(0.05), trainable=trainable, device=device, accumulate=2
        )

    def exported(trainer):
        trainer.export(tmp_path / "m.onnx")
        return onnx.load(tmp_path / "m.onnx")

    path = FIXTURES / f"version1-blurred-{name}.safetensors"
    held = {key[8:]: array for key, array in safetensors.numpy.load_file(path).items() if key.startswith("weights/")}
    reached = with_tensors(blurred_model(), held)
    expected = onnxruntime_results(reached, {"ids": IDS})[0]
    trainer = start()
    trainer.fit(IDS, IDS)  # Loading must also undo this, in the weights that the checkpoint lacks.
    trainer.load_checkpoint(path)
    assert trainer.steps == 1
    np.testing.assert_allclose(trainer.predict(IDS), expected, 1e-4, 1e-5)
    np.testing.assert_allclose(onnxruntime_results(exported(trainer), {"ids": IDS})[0], expected, 1e-5, 1e-6)

    trainer.step(IDS, IDS)
    trainer.save_checkpoint(tmp_path / "new")
    resumed = start()
    resumed.load_checkpoint(tmp_path / "new")
    for each in (trainer, resumed) * 2:
        each.step(IDS, IDS)
    result = initializers(exported(resumed))
    assert_same_weights(result, initializers(exported(trainer)))
    np.testing.assert_array_equal(result["alibi"], initializers(reached)["alibi"])
    assert not np.array_equal(result["gain"], result["second_gain"])

    fresh = start()
    fresh.save_checkpoint(tmp_path / "fresh")
    resumed.load_checkpoint(tmp_path / "fresh")
    assert_same_weights(initializers(exported(resumed)), initializers(exported(fresh)))


def test_unfit_checkpoints_are_refused(tmp_path):
    (tmp_path / "short").write_bytes(PERCEPTRON.read_bytes()[:-9])
    safetensors.numpy.save_file({}, tmp_path / "new", {"format": "sardonyx-checkpoint", "format_version": "4"})
    sx.Trainer(perceptron(), trainable="w*").save_checkpoint(tmp_path / "part")
    for trainer, path, message in [
        (sx.Trainer(perceptron(hidden=8)), PERCEPTRON, r"'weights/w1' is F32\[5, 7\], but this model's is F32\[5, 8\]"),
        (sx.Trainer(perceptron(), trainable="w*"), PERCEPTRON, "b1', which this trainer lacks"),
        (sx.Trainer(blurred_model()), FIXTURES / "version1-blurred-some.safetensors", "it lacks 'weights/head'"),
        (sx.Trainer(perceptron(), optimizer=SGD()), PERCEPTRON, "state of AdamW"),
        (sx.Trainer(perceptron()), PERCEPTRON, "between two updates.*accumulate > 1"),
        (sx.Trainer(perceptron()), tmp_path / "part", "it lacks 'weights/b1'"),
        (sx.Trainer(perceptron()), tmp_path / "short", "cannot load"),
        (sx.Trainer(perceptron()), tmp_path / "new", "format version 4"),
    ]:
        before = trainer.weights
        with pytest.raises(sx.Error, match=message):
            trainer.load_checkpoint(path)
        assert_same_weights(trainer.weights, before)


def test_a_checkpoint_fits_only_its_base_model(tmp_path):
    trainer = sx.Trainer(perceptron(), trainable="*2", device="reference")
    trainer.step(X, LABELS)
    trainer.save_checkpoint(path := tmp_path / "c")
    trainer.export(tmp_path / "m.onnx", external_data=True)
    for same in (tmp_path / "m.onnx", perceptron(batch=8)):
        resumed = sx.Trainer(same, trainable="*2")
        resumed.load_checkpoint(path)
        assert_same_weights(resumed.weights, trainer.weights)
    changed = initializers(perceptron())["w1"].copy()
    changed[3, 3] = np.nextafter(changed[3, 3], np.float32(9))
    other = sx.Trainer(with_tensors(perceptron(), {"w1": changed}), trainable="*2")
    with pytest.raises(sx.Error, match="different base model"):
        other.load_checkpoint(path)
    assert other.steps == 0


def test_a_checkpoint_follows_the_umask(tmp_path):
    previous = os.umask(0o027)
    try:
        sx.Trainer(perceptron()).save_checkpoint(tmp_path / "c")
    finally:
        os.umask(previous)
    assert [path.stat().st_mode & 0o777 for path in tmp_path.iterdir()] == [0o640]


def interrupted(call, count):
    """Raise KeyboardInterrupt in place of the `count`-th line or return in the learner. False if there are fewer."""
    events = itertools.count()

    def trace(frame, event, _):
        if frame.f_code.co_filename != learner.__file__:
            return None
        if event in ("line", "return") and next(events) == count:
            raise KeyboardInterrupt
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(previous)
    return False


@pytest.mark.parametrize(("accumulate", "earlier"), [(1, 1), (2, 2), (2, 3)])
def test_an_interrupted_step_has_happened_or_has_not(accumulate, earlier, device, tmp_path):
    def state():
        trainer.save_checkpoint(tmp_path / "now")
        with safetensors.safe_open(tmp_path / "now", "numpy") as file:
            return file.metadata(), {key: file.get_tensor(key).tobytes() for key in sorted(file.keys())}

    trainer = sx.Trainer(perceptron(), device=device, accumulate=accumulate)
    for _ in range(earlier):
        trainer.step(X, LABELS)
    trainer.save_checkpoint(tmp_path / "start")
    before, _, after = state(), trainer.step(X, LABELS), state()
    outcomes = set()
    for count in itertools.count():
        trainer.load_checkpoint(tmp_path / "start")
        if not interrupted(lambda: trainer.step(X, LABELS), count):
            break
        outcomes.add([before, after].index(state()))
    assert outcomes == {0, 1}
