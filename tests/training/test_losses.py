"""Logits, the axis of the classes, and losses that the model computes itself."""

import numpy as np
import pytest
from scipy.special import expit, log_softmax

import sardonyx as sx
from sardonyx.optim import SGD
from tests.support.trainable import assert_same_weights, examples, text_model

X, LABELS = examples(12)
CONSTANTS = {"last": np.array([-1]), "one": np.float32(1), "tiny": np.float32(1e-7), "rows": np.array([-1, 1, 3])}
SOFTMAXES = [
    "y = Softmax(z)",
    "y = LogSoftmax(z)",
    "p = Softmax(z) y = Identity(p)",
    "p = Softmax(z) c = Clip(p, tiny, one) y = Log(c)",
    "p = Softmax(z) c = Add(tiny, p) y = Log(c)",
    "l = LogSoftmax(z) y = Exp(l)",
    "p = Softmax(z) y = Reshape(p, rows)",
    "t = Transpose(z) p = Softmax<axis = 0>(t) y = Transpose(p)",
    "e = Exp(z) s = ReduceSum(e, last) y = Div(e, s)",
    "m = ReduceMax(z, last) d = Sub(z, m) e = Exp(d) s = ReduceSum(e, last) r = Reciprocal(s) y = Mul(r, e)",
    "e = Exp(z) s = ReduceSum<keepdims = 0>(e, last) u = Unsqueeze(s, last) y = Div(e, u)",
    "s = ReduceLogSumExp(z, last) l = Sub(z, s) y = Exp(l)",
    "e = Exp(z) s = ReduceSum(e, last) g = Log(s) l = Sub(z, g) y = Exp(l)",
    "p = Softmax(z) u = Unsqueeze(p, last) y = ReduceMean<keepdims = 0>(u, last)",
]
SIGMOIDS = [
    "y = Sigmoid(z)",
    "p = Sigmoid(z) y = Flatten(p)",
    "m = Neg(z) e = Exp(m) s = Add(one, e) y = Div(one, s)",
    "m = Neg(z) e = Exp(m) s = Add(e, one) r = Reciprocal(s) y = Mul(r, one)",
    "e = Exp(z) s = Add(e, one) y = Div(e, s)",
]


def ending_in(nodes, classes=3):
    return text_model(f"(float[n, 5] x) => (float[] y) {{ z = MatMul(x, w) {nodes} }}", w=(5, classes), **CONSTANTS)


@pytest.mark.parametrize(
    ("nodes", "loss"),
    [*((each, "cross_entropy") for each in SOFTMAXES), *((each, "bce_with_logits") for each in SIGMOIDS)],
)
def test_a_closing_activation_is_not_applied_twice(nodes, loss):
    target = LABELS if loss == "cross_entropy" else np.float32(X[:, :3] > 0)
    models = ending_in(nodes), ending_in("y = Identity(z)")
    trainer, expected = (sx.Trainer(model, loss, SGD(0.5), device="reference") for model in models)
    for _ in range(2):
        assert trainer.step(X, target) == pytest.approx(expected.step(X, target), rel=1e-5)
    assert_same_weights(trainer.weights, expected.weights, 1e-5)
    assert trainer.evaluate(X, target).accuracy == expected.evaluate(X, target).accuracy


def test_two_classes_from_one_sigmoid(device):
    model = ending_in("p = Sigmoid(z) q = Sub(one, p) y = Concat<axis = 1>(q, p)", classes=1)
    trainer = sx.Trainer(model, device=device)
    p = expit(X @ trainer.weights["w"])[:, 0]
    np.testing.assert_allclose(trainer.predict(X)[:, 1], p, 1e-5)
    assert trainer.step(X, LABELS % 2) == pytest.approx(-np.log(np.where(LABELS % 2, p, 1 - p)).mean(), rel=1e-5)


@pytest.mark.parametrize(
    ("nodes", "classes", "loss", "target", "message"),
    [
        ("y = Identity(z)", 1, "cross_entropy", LABELS * 0, "one number for each example"),
        ("y = Sigmoid(z)", 1, "cross_entropy", X[:, :1], "one number for each example"),
        ("y = Squeeze(z, last)", 1, "cross_entropy", np.eye(12)[0], "one number for each example"),
        ("y = Softmax(z)", 3, "bce_with_logits", X[:, :3], "ends in a softmax"),
    ],
)
def test_a_loss_that_cannot_fit_the_output(nodes, classes, loss, target, message):
    with pytest.raises(sx.Error, match=message):
        sx.Trainer(ending_in(nodes, classes), loss, device="reference").step(X, target)


CONVOLUTION = "c = Conv(x, k) z = Relu(c)"
OPAQUE = 'z = Einsum<equation = "nchw,dcij->ndhw">(x, k)'


def on_images(nodes, size, last="Identity"):
    text = f"(float[n, 2, {size}, {size}] x) => (float[] y) {{ {nodes} y = {last}(z) }}"
    return text_model(text, k=(3, 2, 1, 1), w=(size, 3))


@pytest.mark.parametrize("one_hot", [False, True])
@pytest.mark.parametrize(
    ("nodes", "size", "last", "given", "axis"),
    [
        (CONVOLUTION, 4, "Identity", None, 1),
        (CONVOLUTION, 3, "Identity", None, 1),
        (CONVOLUTION, 1, "Identity", None, 1),
        (CONVOLUTION, 3, "Identity", -1, 3),
        ("c = Conv(x, k) z = Transpose<perm = [0, 2, 3, 1]>(c)", 3, "Identity", None, 3),
        ("c = Conv(x, k) z = MatMul(c, w)", 3, "Identity", None, 3),
        (OPAQUE, 4, "Identity", None, 1),
        (OPAQUE, 3, "Identity", 1, 1),
        (OPAQUE, 3, "LogSoftmax<axis = 1>", None, 1),
    ],
)
def test_the_class_axis(nodes, size, last, given, axis, one_hot, device):
    generator = np.random.default_rng(0)
    x, labels = generator.normal(size=(4, 2, size, size)).astype(np.float32), generator.integers(0, 3, (4, size, size))
    hot = np.moveaxis(np.eye(3, dtype=np.float32)[labels], -1, axis)
    trainer = sx.Trainer(on_images(nodes, size, last), class_axis=given, device=device)
    scores = trainer.predict(x)
    result = trainer.evaluate(x, hot if one_hot else labels)
    assert result.loss == pytest.approx(-(log_softmax(scores, axis) * hot).sum(axis).mean(), rel=1e-5)
    assert result.accuracy == (None if one_hot else np.mean(scores.argmax(axis) == labels))


@pytest.mark.parametrize("target", [LABELS, np.eye(3, dtype=np.float32)[LABELS]], ids=["labels", "one-hot"])
def test_axes_of_length_one_may_be_left_out_of_the_target(target):
    trainer, x = sx.Trainer(on_images(CONVOLUTION, 1), device="reference"), X[:, :2, None, None]
    expected = -log_softmax(trainer.predict(x)[..., 0, 0], 1)[np.arange(12), LABELS].mean()
    assert trainer.step(x, target) == pytest.approx(expected, rel=1e-5)


def test_an_ambiguous_class_axis_is_refused():
    with pytest.raises(sx.Error, match="say which with class_axis=1 or class_axis=-1"):
        sx.Trainer(on_images(OPAQUE, 3)).step(np.ones((4, 2, 3, 3), np.float32), np.zeros((4, 3, 3), np.int64))


MASKED = """e = SoftmaxCrossEntropyLoss<ignore_index = -100, reduction = "none">(z, labels)
    counted = Greater(labels, ignored) mask = Cast<to = 1>(counted)"""
OWN_LOSSES = [
    "loss = SoftmaxCrossEntropyLoss<ignore_index = -100>(z, labels)",
    "p = LogSoftmax(z) m = NegativeLogLikelihoodLoss<ignore_index = -100>(p, labels, classes) loss = Div(m, two)",
    f"{MASKED} s = ReduceSum<keepdims = 0>(e) c = ReduceSum<keepdims = 0>(mask) loss = Div(s, c)",
    f"{MASKED} s = ReduceMean<keepdims = 0>(e) c = ReduceMean<keepdims = 0>(mask) loss = Div(s, c)",
    f"{MASKED} kept = Compress(e, counted) loss = ReduceMean<keepdims = 0>(kept)",
    "m = SoftmaxCrossEntropyLoss<ignore_index = -100>(z, labels) r = ReduceL2<keepdims = 0>(w) loss = Add(r, m)",
]
PADDED = np.where([0, 0, 0, 1, 0, 0, 1, 1, 1, 1, 1, 1], LABELS, -100)


@pytest.mark.parametrize("nodes", OWN_LOSSES)
def test_accumulating_the_models_own_token_mean_equals_one_large_batch(nodes, device):
    text = f"(float[n, 5] x, int64[n] labels) => (float loss) {{ z = MatMul(x, w) {nodes} }}"
    model = text_model(text, w=(5, 3), classes=np.float32([1, 2, 5]), two=np.float32(2), ignored=np.array(-100))
    whole, parts = (sx.Trainer(model, None, SGD(0.5), device=device, accumulate=count) for count in (1, 3))
    feeds = {"x": X, "labels": PADDED}
    assert whole.step(feeds) == pytest.approx(sx.Evaluator(model).run(None, feeds)[0], rel=1e-5)
    for rows in (slice(2), slice(2, 7), slice(7, 12)):  # The first has no token that counts.
        parts.step({"x": X[rows], "labels": PADDED[rows]})
    assert_same_weights(parts.weights, whole.weights, 1e-5)


def test_accumulating_a_functions_masked_mean_equals_one_large_batch():
    def loss(y, mask):
        return y.builder.ReduceSum(y * y * mask) / y.builder.ReduceSum(mask)

    mask = np.float32(X[:, :3] > 0.3)
    model = ending_in("y = Identity(z)")
    whole, parts = (sx.Trainer(model, loss, SGD(0.5), device="reference", accumulate=count) for count in (1, 2))
    whole.step(X, mask)
    for rows in (slice(4), slice(4, 12)):
        parts.step(X[rows], mask[rows])
    assert_same_weights(parts.weights, whole.weights, 1e-5)
