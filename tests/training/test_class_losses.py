"""Class weights, label smoothing, CTC, and accuracy."""

import itertools

import numpy as np
import pytest
from scipy.special import log_softmax

import sardonyx as sx
from sardonyx.optim import SGD
from tests.support.trainable import assert_same_weights, examples, initializers, perceptron, text_model

X, LABELS = examples(12)
FRAMES = np.random.default_rng(0).normal(size=(4, 4, 5)).astype(np.float32)
TRANSCRIPTS = np.array([[1, 2, 1], [2, 2, -100], [-100, -100, -100], [1, -100, -100]])


def transcriber(perm=(0, 1, 2)):
    nodes = f"z = MatMul(x, w) y = Transpose<perm = {list(perm)}>(z)"
    return text_model(f"(float[n, t, 5] x) => (float[] y) {{ {nodes} }}", w=(5, 3))


def collapsed(path, blank):
    return [each for each, _ in itertools.groupby(path) if each != blank]


@pytest.mark.parametrize("perm", [(0, 1, 2), (1, 0, 2), (0, 2, 1)])
def test_ctc_sums_over_all_alignments(perm, device):
    logarithms, frames = log_softmax(FRAMES @ initializers(transcriber())["w"], -1), [4, 3, 2, 4]
    losses, right = [], 0
    for rows, length, padded in zip(logarithms, frames, TRANSCRIPTS, strict=True):
        labels = list(padded[padded >= 0])
        paths = (path for path in itertools.product(range(3), repeat=length) if collapsed(path, 0) == labels)
        losses.append(-np.logaddexp.reduce([rows[range(length), path].sum() for path in paths]) / max(len(labels), 1))
        right += collapsed(rows[:length].argmax(1), 0) == labels
    trainer = sx.Trainer(transcriber(perm), "ctc", device=device, fallback=False)
    result = trainer.evaluate({"x": FRAMES, "output_lengths": frames}, TRANSCRIPTS)
    assert (result.loss, result.accuracy) == pytest.approx((np.mean(losses), right / 4), rel=1e-5)


def test_ctc_learns_to_spell():
    frames = np.eye(5, dtype=np.float32)[[[1, 0, 2, 1], [2, 0, 0, 2], [0, 0, 0, 0], [0, 1, 1, 0]]]
    trainer = sx.Trainer(transcriber(), "ctc", sx.optim.Adam(0.2), fallback=False)
    trainer.fit(frames, TRANSCRIPTS, epochs=30)
    assert trainer.evaluate(frames, TRANSCRIPTS).accuracy == 1


@pytest.mark.parametrize(
    ("labels", "feeds", "message"),
    [
        ([[1, 1, 1]], {}, "has 4 frames, but its labels need 5"),
        ([[1, 2]], {"output_lengths": [1]}, "has 1 frames, but its labels need 2"),
        ([[1, 2]], {"output_lengths": [5]}, "5 frames, but the output has 4"),
        ([[1, 0]], {}, "other than the blank"),
        ([[1, 3]], {}, "label 3, but the output has 3 classes"),
        ([1], {}, "shape .examples, labels."),
    ],
)
def test_ctc_names_a_bad_example(labels, feeds, message):
    trainer = sx.Trainer(transcriber(), "ctc", device="reference")
    with pytest.raises(sx.Error, match=message):
        trainer.step({"x": FRAMES[:1], **feeds}, labels)
    assert_same_weights(trainer.weights, initializers(transcriber()))


@pytest.mark.torch
@pytest.mark.parametrize("blank", [0, 2])
def test_ctc_follows_pytorch(blank, device):
    torch = pytest.importorskip("torch", reason="the torch extra is not installed")
    trainer = sx.Trainer(transcriber(), "ctc", SGD(0.3), blank=blank, device=device, fallback=False)
    w = torch.tensor(initializers(transcriber())["w"], requires_grad=True)
    optimizer, generator = torch.optim.SGD([w], 0.3), np.random.default_rng(blank)
    for _ in range(5):
        x = generator.normal(size=(3, generator.integers(20, 30), 5)).astype(np.float32)
        frames, counts = generator.integers(12, 20, 3), generator.integers(0, 7, 3)
        labels = (generator.integers(1, 3, (3, 6)) + blank) % 3
        logarithms = (torch.tensor(x) @ w).log_softmax(-1).transpose(0, 1)
        loss = torch.nn.functional.ctc_loss(logarithms, *map(torch.tensor, (labels, frames, counts)), blank=blank)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        padded = np.where(np.arange(6) < counts[:, None], labels, -100)
        assert trainer.step({"x": x, "output_lengths": frames}, padded) == pytest.approx(loss.item(), rel=1e-4)
    assert_same_weights(trainer.weights, {"w": w.detach().numpy()}, 1e-4)


@pytest.mark.torch
@pytest.mark.parametrize(
    "target", [np.where(np.arange(12) % 5, LABELS, -100), np.float32(np.exp(log_softmax(X[:, :3], 1)))]
)
@pytest.mark.parametrize(("weights", "smoothing"), [([1, 4, 0.5], 0), (None, 0.2), ([0, 4, 0.5], 0.1)])
def test_weights_and_smoothing_follow_pytorch(target, weights, smoothing):
    torch = pytest.importorskip("torch", reason="the torch extra is not installed")
    model = text_model("(float[n, 5] x) => (float[n, 3] y) { y = MatMul(x, w) }", w=(5, 3))
    trainer = sx.Trainer(model, optimizer=SGD(1), class_weights=weights, label_smoothing=smoothing)
    w = torch.tensor(initializers(model)["w"], requires_grad=True)
    loss = torch.nn.functional.cross_entropy(
        torch.tensor(X) @ w, torch.tensor(target), weights and torch.tensor(weights), label_smoothing=smoothing
    )
    loss.backward()
    assert trainer.step(X, target) == pytest.approx(loss.item(), rel=1e-5)
    assert_same_weights(trainer.weights, {"w": (w - w.grad).detach().numpy()}, 1e-5)


def test_a_class_weight_is_a_number_of_copies():
    weighted = sx.Trainer(perceptron(), optimizer=SGD(1), class_weights=[1, 3, 0], accumulate=3, device="reference")
    copied = sx.Trainer(perceptron(), optimizer=SGD(1), device="reference")
    rows = np.repeat(np.arange(12), np.array([1, 3, 0])[LABELS])
    assert weighted.fit(X, LABELS, batch_size=4).loss == pytest.approx([copied.step(X[rows], LABELS[rows])], rel=1e-5)
    assert_same_weights(weighted.weights, copied.weights, 1e-5)


def focal(output, target):
    b = output.builder
    losses = b.SoftmaxCrossEntropyLoss(output, target, reduction="none")
    return losses * (1 - b.Exp(-losses))


@pytest.mark.parametrize("options", [{}, {"class_weights": [9, 1, 0]}, {"loss": focal}])
def test_accuracy_counts_each_label_once(options):
    trainer = sx.Trainer(perceptron(), device="reference", **options)
    is_right = trainer.predict(X).argmax(1) == LABELS
    result = trainer.evaluate(X, LABELS, batch_size=5)
    assert 0 < result.accuracy == is_right.mean() < 1
    assert result.by_class == {each: (is_right[each == LABELS].sum(), (each == LABELS).sum()) for each in range(3)}


def test_counts_are_no_labels():
    trainer = sx.Trainer(perceptron(), lambda y, n: y.builder.Exp(y) - y * y.builder.CastLike(n, y), device="reference")
    assert trainer.evaluate(X, np.ones((12, 3), np.int64)).accuracy is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"class_weights": [1, 2]}, "2 class_weights, but 3 classes"),
        ({"class_weights": [1, -2, 1]}, "not negative"),
        ({"class_weights": [0, 0, 0]}, "class weight of 0"),
        ({"label_smoothing": 2}, "between 0 and 1"),
        ({"loss": "mse", "label_smoothing": 0.1}, "label_smoothing applies only to the loss cross_entropy"),
        ({"blank": 1}, "blank applies only to the loss ctc"),
        ({"loss": "ctc"}, "ctc takes integer labels"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(sx.Error, match=message):
        sx.Trainer(perceptron(), device="reference", **options).step(X, LABELS)
