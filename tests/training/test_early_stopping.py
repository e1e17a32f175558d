"""The best epoch, callbacks, and beginning a run from another's weights."""

from types import SimpleNamespace

import numpy as np
import pytest

import sardonyx as sx
from tests.support.trainable import assert_same_weights, blurred_model, examples, perceptron

X, LABELS = examples(24)
HELD_OUT = examples(40, seed=1)
#: Half of these are wrong, so the validation loss falls at first and then rises.
NOISY = np.where(np.arange(24) % 2, LABELS, (LABELS + 1) % 3)


def start(**options):
    return sx.Trainer(perceptron(hidden=16), optimizer=sx.optim.Adam(0.03), device="reference", **options)


@pytest.mark.parametrize("keep_best", [True, "accuracy"])
def test_fit_ends_with_the_best_epoch(keep_best):
    trainer, seen = start(), []
    history = trainer.fit(
        X,
        NOISY,
        epochs=30,
        validation=HELD_OUT,
        keep_best=keep_best,
        callbacks=[lambda each: seen.append(each.weights)],
    )
    accuracies = history.validation_accuracy if keep_best == "accuracy" else np.zeros(30)
    best = np.lexsort((history.validation_loss, np.negative(accuracies)))[0]
    assert 1 < trainer.best_epoch == best + 1 < 30
    assert_same_weights(trainer.weights, seen[best])

    trainer.fit(X, (LABELS + 1) % 3, validation=(X, (LABELS + 1) % 3), keep_best=True)
    assert trainer.best_epoch == 31  # Other data is not compared with the first fit's best.


@pytest.mark.parametrize("pause", [-1, 1, 3])
def test_patience_survives_a_checkpoint(pause, tmp_path):
    options = {"validation": HELD_OUT, "patience": 3}
    whole = start()
    whole.fit(X, NOISY, epochs=30, **options)
    assert whole.epoch == whole.best_epoch + 3 < 30
    start().fit(X, NOISY, epochs=whole.best_epoch + pause, checkpoint=tmp_path / "c", **options)
    resumed = start()
    resumed.load_checkpoint(tmp_path / "c")
    assert resumed.fit(X, NOISY, epochs=30 - resumed.epoch, **options) == whole.history
    assert resumed.best_epoch == whole.best_epoch
    assert_same_weights(resumed.weights, whole.weights)


def test_callbacks_see_each_update_and_can_stop():
    events = []

    def on_step(trainer, loss):
        events.append(trainer.steps)
        assert loss > 0
        if trainer.steps == 3:
            trainer.stop()

    watcher = SimpleNamespace(on_step=on_step, on_epoch=lambda trainer: events.append(f"epoch {trainer.epoch}"))
    stopped, whole = start(accumulate=2), start(accumulate=2)
    stopped.fit(X, LABELS, epochs=5, batch_size=8, callbacks=[watcher])
    assert events == [1, 2, "epoch 1", 3]
    stopped.fit(X, LABELS, epochs=5, batch_size=8, callbacks=sx.Trainer.stop)
    assert stopped.history == whole.fit(X, LABELS, epochs=2, batch_size=8)
    assert_same_weights(stopped.weights, whole.weights)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"patience": 2}, "need validation data"),
        ({"keep_best": "f1", "validation": HELD_OUT}, "keep_best must be"),
        ({"patience": 0, "validation": HELD_OUT}, "patience must be"),
        ({"callbacks": [3]}, "a callback is a function"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(sx.Error, match=message):
        start().fit(X, LABELS, **options)


def test_a_full_run_begins_from_a_head(tmp_path):
    head = start(trainable="*2")
    head.fit(X, NOISY, epochs=30, validation=HELD_OUT, keep_best=True, checkpoint=tmp_path / "c")
    head.export(tmp_path / "m.onnx")
    full, expected = (
        sx.Trainer(each, optimizer=sx.optim.SGD(0.1)) for each in (perceptron(hidden=16), tmp_path / "m.onnx")
    )
    with pytest.raises(sx.Error, match="use load_weights"):
        start().load_checkpoint(tmp_path / "c")
    full.load_weights(tmp_path / "c")
    assert full.step(X, LABELS) == expected.step(X, LABELS)
    assert_same_weights(full.weights, expected.weights)
    assert full.steps == 1

    with pytest.raises(sx.Error, match="different base model"):
        full.load_weights(tmp_path / "c")
    with pytest.raises(sx.Error, match="'b2', which this trainer does not train"):
        start(trainable="w*").load_weights(tmp_path / "c")


def test_a_head_fits_a_body_with_tied_weights(tmp_path):
    ids = np.arange(20).reshape(4, 5) % 7
    part, full = (sx.Trainer(blurred_model(), trainable=each, device="reference") for each in ("w", None))
    part.fit(ids, ids, checkpoint=tmp_path / "c")
    full.load_weights(tmp_path / "c")
    np.testing.assert_allclose(full.predict(ids), part.predict(ids), 1e-6, 1e-6)
