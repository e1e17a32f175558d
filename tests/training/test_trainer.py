"""Single steps: losses, the choice of weights, modes, and what goes wrong."""

import numpy as np
import onnx
import pytest

import sardonyx as sx
from sardonyx.optim import SGD, Adam, CosineDecay, LinearDecay, StepDecay
from tests.support.trainable import assert_same_weights, examples, initializers, perceptron, text_model

X, LABELS = examples(12)


def test_a_step_by_hand_with_a_tied_weight(device):
    model = text_model("(float[n, 1] x) => (float[n, 1] y) { h = MatMul(x, w) y = MatMul(h, w) }", w=np.float32([[2]]))
    trainer = sx.Trainer(model, "mse", SGD(0.01), device=device)
    assert trainer.step([[1.0]], [1.0]) == 9
    assert trainer.weights["w"].item() == pytest.approx(2 - 0.01 * 24)
    trainer.optimizer.lr = 0
    trainer.step([[1.0]], [1.0])
    assert trainer.predict([[1.0]]).item() == pytest.approx(1.76**2)


def test_every_way_to_give_a_loss(device):
    squares = "e = Sub(y, t) s = Mul(e, e) loss = ReduceMean<keepdims = 0>(s)"
    graph = text_model(f"(float[n, 3] y, float[n, 3] t) => (float loss) {{ {squares} }}")
    target = X[:, :3]
    trainers = [sx.Trainer(perceptron(), loss, device=device) for loss in ("mse", lambda y, t: (y - t) ** 2, graph)]
    losses = [trainer.step(X, target) for trainer in trainers]
    whole = onnx.compose.merge_models(perceptron(), graph, [("y", "y")])
    trainers.append(sx.Trainer(whole, "loss", device=device))
    assert [*losses, trainers[-1].step({"x": X, "t": target})] == pytest.approx([losses[0]] * 4)
    for trainer in trainers:
        assert_same_weights(trainer.weights, trainers[0].weights, 1e-6)


def test_accumulation_equals_one_large_batch(device):
    labels = np.where(np.arange(12) % 5, LABELS, -100)
    whole, parts = (sx.Trainer(perceptron(), optimizer=SGD(0.5), device=device, accumulate=n) for n in (1, 3))
    for _ in range(2):
        whole.step(X, labels)
        for rows in (slice(1), slice(1, 8), slice(8, 12)):
            parts.step(X[rows], labels[rows])
    assert parts.steps == 2
    assert_same_weights(parts.weights, whole.weights, 1e-6)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_weight_that_no_gradient_reaches_does_not_decay(accumulate):
    nodes = "h = MatMul(x, w) g = MatMul(x, router) i = ArgMax<axis = 1>(g) f = Cast<to = 1>(i) y = Add(h, f)"
    model = text_model(f"(float[n, 5] x) => (float[n, 3] y) {{ {nodes} }}", w=(5, 3), router=(5, 2))
    trainer = sx.Trainer(model, "mse", SGD(0.1, weight_decay=0.5), device="reference", accumulate=accumulate)
    before = trainer.weights
    for _ in range(accumulate):
        trainer.step(X, X[:, :3])
    assert [name for name, array in trainer.weights.items() if (array != before[name]).any()] == ["w"]


def test_only_real_weights_are_chosen():
    model = text_model(
        """(int64[n, 4] ids) => (float[n, 4, 1] y) {
        gain = Constant<value = float[4] {1, 1, 1, 1}>()
        e = Gather(table, ids) a = Add(e, positions) p = Pow(a, exponent) q = Add(p, epsilon) g = Mul(q, gain)
        m = Add(g, mask) k = Mul(m, triangle) z = Resize(k, "", scales) o = BatchNormalization(z, s, b, mean, variance)
        t = Transpose(head) h = MatMul(o, t) y = Add(h, bias) }""",
        **dict.fromkeys(("exponent", "s", "b", "mean", "variance", "unused"), (4,)),
        table=(9, 4),
        positions=(4, 4),
        epsilon=(1,),
        head=(1, 4),
        bias=(1,),
        mask=np.triu(np.full((4, 4), -1e9, np.float32), 1),
        triangle=np.tri(4, dtype=np.float32),
        scales=np.ones(3, np.float32),
    )
    assert set(sx.Trainer(model).trainable) == {"table", "positions", "gain", "s", "b", "head", "bias"}
    assert set(sx.Trainer(model, trainable=["*a*", "epsilon"]).trainable) == {
        "table",
        "gain",
        "head",
        "bias",
        "epsilon",
    }


def test_rotary_frequencies_are_no_weight():
    nodes = "a = MatMul(p, frequencies) t = Concat<axis = 1>(a, a) s = Sin(t) c = Cos(t) r = Add(s, c) y = MatMul(r, w)"
    model = text_model(f"(float[n, 1] p) => (float[n, 3] y) {{ {nodes} }}", frequencies=(1, 2), w=(4, 3))
    assert sx.Trainer(model).trainable == ["w"]


def test_position_tables_and_group_normalization_fillers_are_no_weights():
    nodes = "e = Gather(words, i) a = Mul(e, table) r = Reshape(a, shape) y = InstanceNormalization(r, ones, zeros)"
    model = text_model(
        f"(int64[n, 3] i) => (float[n, 2, 3] y) {{ {nodes} }}",
        words=np.float32([[0, 0], [0.3, 0.1]]),
        table=np.sin(np.outer(range(3), [1, 0.01]), dtype=np.float32),
        shape=np.array([-1, 2, 3]),
        ones=np.ones(2, np.float32),
        zeros=np.zeros(2, np.float32),
    )
    assert sx.Trainer(model).trainable == ["words"]


def test_frozen_layers_cost_no_backward_work():
    plans = [sx.Trainer(perceptron(), trainable=each, device="reference").explain(X, LABELS) for each in ("*", "*2")]
    products = [plan.count("Gemm node") + plan.count("MatMul node") for plan in plans]
    assert products == [5, 3]


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("cause", ["loss is nan", "gradient's norm"])
def test_a_bad_step_changes_nothing(device, accumulate, cause):
    def loss(y, target):
        return y.builder.Sqrt(y * y * target)

    trainer, twin = (sx.Trainer(perceptron(), loss, Adam(), device=device, accumulate=accumulate) for _ in range(2))
    good = np.ones((12, 3), np.float32)
    with pytest.raises(sx.Error, match=cause):
        for _ in range(accumulate):
            trainer.step(X, good * (np.nan if "loss" in cause else 0))
    for each in (trainer, twin) * 2:
        each.step(X, good)
    assert_same_weights(trainer.weights, twin.weights)


@pytest.mark.parametrize(
    ("feeds", "target", "message"),
    [
        (X, LABELS + 1, "label 3 is out of range"),
        (X, LABELS - 1, "label -1 is out of range"),
        (X, np.full(12, -100), "every label"),
        (X, LABELS[:1], "axis 0 12 long"),
        (X, LABELS * 0.5, "integer labels"),
        (X[:0], LABELS[:0], "batch is empty"),
        (X, [[0], [1, 2]], "'target' cannot be read as an array"),
        (np.ma.masked_less(X, 0), LABELS, "masked elements"),
        (X, None, "needs a target"),
        ({"z": X}, LABELS, "no input named 'z'"),
    ],
)
def test_bad_batches(device, feeds, target, message):
    trainer = sx.Trainer(perceptron(), device=device)
    trainer.step(X, LABELS)
    before = trainer.weights
    with pytest.raises(sx.Error, match=message):
        trainer.step(feeds, target)
    assert_same_weights(trainer.weights, before)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: sx.Trainer(perceptron(), "hinge"), "not one of cross_entropy"),
        (lambda: sx.Trainer(perceptron(), trainable=["w3"]), "matches no weight"),
        (lambda: sx.Trainer(perceptron(), accumulate=0), "accumulate must be"),
        (lambda: sx.Trainer(perceptron(), accumulate=None), "accumulate must be"),
        (lambda: sx.Trainer(perceptron(), dropout=True), "depends on no Dropout node"),
        (lambda: sx.Trainer(perceptron(), update_statistics=True), "depends on no BatchNormalization node"),
        (lambda: sx.Trainer(perceptron(), class_axis="last"), "class_axis must be"),
        (lambda: sx.Trainer(perceptron(), "mse", class_axis=1), "applies only to the loss cross_entropy"),
        (lambda: sx.Trainer(perceptron(), class_axis=2).step(X, LABELS), "the output has 2 axes"),
        (lambda: sx.Trainer(perceptron(), 3), "loss must be"),
        (lambda: sx.Trainer(perceptron(), lambda y, target: y - target).step(X), "need a target"),
        (lambda: sx.Trainer(perceptron(), limits=sx.Limits(memory=9)).step(X, LABELS), "the limit is 9"),
        (lambda: setattr(Adam(), "learning_rate", 1), "no setting 'learning_rate'"),
        (lambda: LinearDecay(1, None), "steps must be"),
        (lambda: SGD(lr=-1), "lr must be"),
        (lambda: SGD(nesterov=True), "needs a momentum"),
        (lambda: Adam(betas=(0.9, 1)), "beta2 must be"),
        (lambda: setattr(Adam(), "eps", 1), "only lr"),
    ],
)
def test_bad_settings(make, message):
    with pytest.raises(sx.Error, match=message):
        make()


@pytest.mark.filterwarnings("ignore:the model has no trainable matrices")
def test_dropout_is_off_unless_asked_for(device):
    model = text_model(
        "(float[n, 50] x) => (float[n, 50] y) { h = Mul(x, w) y = Dropout(h, ratio, on) }",
        w=np.ones(50, np.float32),
        ratio=np.float32(0.2),
        on=np.array(True),
    )
    ones = np.ones((400, 50), np.float32)
    assert sx.Trainer(model, "mse", device=device).step(ones, ones) == 0
    runs = [sx.Trainer(model, "mse", SGD(0), device=each, dropout=True) for each in (device, "reference")]
    losses, expected = ([trainer.step(ones, ones) for _ in range(2)] for trainer in runs)
    assert losses == pytest.approx(expected, rel=1e-5)
    assert losses == pytest.approx([0.25] * 2, abs=0.01)  # The variance of the mask: ratio / (1 - ratio).
    assert losses[0] != losses[1]
    assert runs[0].evaluate(ones, ones).loss == 0


@pytest.mark.parametrize("update", [False, True])
@pytest.mark.filterwarnings("ignore:the model has no trainable matrices")
def test_statistics_are_frozen_unless_asked_for(device, update, tmp_path):
    model = text_model(
        "(float[n, 5] x) => (float[n, 5] y) { y, m, v = BatchNormalization<training_mode = 1>(x, s, b, mean, spread) }",
        s=(5,),
        b=(5,),
        mean=np.zeros(5, np.float32),
        spread=np.ones(5, np.float32),
    )
    trainer = sx.Trainer(model, "mse", device=device, update_statistics=update)
    trainer.step(X, X)
    trainer.export(tmp_path / "m.onnx")
    np.testing.assert_allclose(initializers(onnx.load(tmp_path / "m.onnx"))["mean"], X.mean(0) * 0.1 * update, 1e-4)


def test_half_precision_weights_keep_small_updates(device, tmp_path):
    model = text_model("(float16[n, 1] x) => (float16[n, 1] y) { y = MatMul(x, w) }", w=np.float16([[1]]))
    trainer = sx.Trainer(model, "l1", SGD(1e-4), device=device)
    for _ in range(20):
        trainer.step([[1.0]], [[0.0]])
    trainer.export(tmp_path / "m.onnx")
    assert initializers(onnx.load(tmp_path / "m.onnx"))["w"] == np.float16(0.998)


def test_schedules():
    assert list(map(LinearDecay(1, 6, warmup=2), range(8))) == [0.5, 1, 1, 0.75, 0.5, 0.25, 0, 0]
    assert list(map(CosineDecay(3, 3, 1), range(4))) == pytest.approx([3, 2.5, 1.5, 1])
    assert list(map(StepDecay(1, 2, 0.5), range(5))) == [1, 1, 0.5, 0.5, 0.25]


def unranked_layer(declared="float[]"):
    return text_model(f"({declared} x) => (float[] y) {{ h = MatMul(x, w) y = Add(h, b) }}", w=(5, 3), b=(3,))


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize(("loss", "target"), [("cross_entropy", LABELS), ("mse", X[:, :3])])
def test_the_first_batch_settles_an_undeclared_rank(loss, target, accumulate, device):
    models = unranked_layer(), unranked_layer("float[a, b, 5]")
    trainer, declared = (sx.Trainer(each, loss, SGD(0.5), device=device, accumulate=accumulate) for each in models)
    for rows in (2, 3):
        batch = X.reshape(rows, -1, 5), target.reshape(rows, -1, *target.shape[1:])
        assert trainer.step(*batch) == pytest.approx(declared.step(*batch))
    assert_same_weights(trainer.weights, declared.weights, 1e-6)
    with pytest.raises(sx.Error, match="'x' has rank 2, but had rank 3 in the first batch"):
        trainer.step(X, target)
    np.testing.assert_allclose(trainer.predict(X[0]), X[0] @ trainer.weights["w"] + trainer.weights["b"], 1e-5)


def test_a_refused_batch_settles_no_rank(device):
    trainer, fresh = (sx.Trainer(unranked_layer(), device=device) for _ in range(2))
    with pytest.raises(sx.Error, match="target"):
        trainer.step(X.reshape(2, 6, 5), LABELS)
    assert trainer.step(X, LABELS) == fresh.step(X, LABELS)


@pytest.mark.parametrize("trainable", [[1], 1, b"w1", [["w1"]]])
def test_trainable_must_be_text(trainable):
    with pytest.raises(sx.Error, match="trainable must be names or glob patterns"):
        sx.Trainer(perceptron(), trainable=trainable)


def test_paths_that_name_no_file(tmp_path):
    trainer = sx.Trainer(perceptron(), device="reference")
    for method in (trainer.save_checkpoint, trainer.load_checkpoint, trainer.export):
        with pytest.raises(sx.Error, match="path must be a file's path, not None"):
            method(None)
        with pytest.raises(sx.Error, match="it is a folder"):
            method(tmp_path)
    with pytest.raises(sx.Error, match="checkpoint must be a file's path, not True"):
        trainer.fit(X, LABELS, checkpoint=True)


@pytest.mark.parametrize("validation", [[X, LABELS], [{"x": X}, LABELS], [[X[:6], LABELS[:6]], [X[6:], LABELS[6:]]]])
def test_validation_data_in_a_list(validation):
    trainer = sx.Trainer(perceptron(), device="reference")
    history = trainer.fit(X, LABELS, validation=validation)
    assert history.validation_loss == pytest.approx([trainer.evaluate(X, LABELS).loss])


def test_evaluation_can_drop_a_short_batch():
    trainer = sx.Trainer(perceptron(batch=5), device="reference")
    with pytest.raises(sx.Error, match="drop_last"):
        trainer.evaluate(X, LABELS)
    assert trainer.evaluate(X, LABELS, drop_last=True) == trainer.evaluate(X[:10], LABELS[:10])
