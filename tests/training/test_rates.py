"""Default rates, parameter groups and schedules."""

import numpy as np
import onnx
import pytest

import sardonyx as sx
from sardonyx.optim import SGD, AdamW, ParameterGroup
from tests.support import hub
from tests.support.trainable import (
    assert_same_weights,
    examples,
    initializers,
    perceptron,
    text_model,
    with_marked_head,
)

X, LABELS = examples(20)


def first_moves(trainer):
    """Adam's first update moves each element by its rate."""
    before = trainer.weights
    trainer.step(X, LABELS)
    return {name: float(np.abs(array - before[name]).max()) for name, array in trainer.weights.items()}


def test_a_head_and_its_body_get_rates_of_their_own(device, tmp_path):
    trainer = sx.Trainer(with_marked_head(), optimizer=sx.optim.Adam(), device=device)
    expected = {"w1": 1e-4, "b1": 1e-4, "w2": 1e-3, "b2": 1e-3}
    assert trainer.learning_rates == pytest.approx(expected)
    assert first_moves(trainer) == pytest.approx(expected, rel=1e-2)
    trainer.optimizer.lr = 1e-3
    assert set(trainer.learning_rates.values()) == {1e-3}
    trainer.export(tmp_path / "m.onnx")
    assert [entry.key for entry in onnx.load(tmp_path / "m.onnx").metadata_props] == ["author"]


def test_a_given_rate_is_used_as_it_is():
    trainer = sx.Trainer(with_marked_head(), optimizer=sx.optim.Adam(1e-3), device="reference")
    assert first_moves(trainer) == pytest.approx(dict.fromkeys(trainer.trainable, 1e-3), rel=1e-2)


def test_the_schedule_multiplies_every_rate():
    optimizer = sx.optim.Adam(groups=[ParameterGroup("b1", lr=0.02)], schedule=sx.optim.Warmup(1, warmup=2))
    moves = first_moves(sx.Trainer(with_marked_head(), optimizer=optimizer, device="reference"))
    assert moves == pytest.approx({"w1": 5e-5, "b1": 1e-2, "w2": 5e-4, "b2": 5e-4}, rel=1e-2)


@pytest.mark.parametrize("seed", range(3))
def test_only_a_deep_network_that_has_learned_counts_as_pretrained(seed):
    generator = np.random.default_rng(seed)

    def rate(matrix, depth=8, trainable=None):
        nodes = " ".join(f"m{i} = MatMul(x{i}, w{i}) x{i + 1} = Relu(m{i})" for i in range(depth))
        weights = {f"w{i}": np.float32(matrix()) for i in range(depth)}
        model = text_model(f"(float[n, 64] x0) => (float[n, 64] x{depth}) {{ {nodes} }}", **weights)
        (found,) = set(sx.Trainer(model, trainable=trainable, device="reference").learning_rates.values())
        return found

    def normal():
        return generator.normal(size=(64, 64))

    def learned():
        return normal() + generator.normal(size=(64, 2)) @ generator.normal(size=(2, 64))

    def folded():
        return normal() * generator.lognormal(size=(64, 1))

    for initial in (normal, folded, lambda: generator.random((64, 64)), lambda: np.linalg.qr(normal())[0]):
        assert rate(initial) == 1e-3
    assert rate(learned) == pytest.approx(1e-4)
    assert rate(learned, depth=3) == rate(learned, trainable="w7") == 1e-3


@pytest.mark.hub
def test_minilm_counts_as_a_pretrained_transformer():
    assert set(sx.Trainer(hub.minilm(), "mse", trainable="*encoder*").learning_rates.values()) == {5e-5}


@pytest.mark.parametrize("accumulate", [1, 2])
def test_groups(accumulate, device):
    groups = [ParameterGroup("w2", lr=0.5), ParameterGroup("b*", weight_decay=0), ParameterGroup("*2", lr=0.25)]
    grouped = sx.Trainer(
        perceptron(), optimizer=SGD(0.1, weight_decay=0.2, groups=groups), device=device, accumulate=accumulate
    )
    plain = sx.Trainer(perceptron(), optimizer=SGD(1), device="reference")
    for trainer in (plain, *[grouped] * accumulate):
        trainer.step(X, LABELS)
    start, settings = initializers(perceptron()), {"w1": (0.1, 0.2), "b1": (0.1, 0), "w2": (0.5, 0.2), "b2": (0.25, 0)}
    expected = {
        name: start[name] - rate * (start[name] - plain.weights[name] + decay * start[name])
        for name, (rate, decay) in settings.items()
    }
    assert_same_weights(grouped.weights, expected, 1e-5)
    groups[0].lr = 0.0
    for _ in range(accumulate):
        grouped.step(X, LABELS)
    np.testing.assert_allclose(grouped.weights["w2"], expected["w2"], 1e-5, 1e-5)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (
            lambda: sx.Trainer(perceptron(), optimizer=AdamW(groups=[ParameterGroup("w9", lr=1)])),
            "group 'w9' matches no",
        ),
        (lambda: sx.Trainer(perceptron(), "mse", AdamW(groups=[ParameterGroup("w1", lr=1)]), "w2"), "that is trained"),
        (lambda: AdamW(groups=[{"params": "w1"}]), "list of sardonyx.optim.ParameterGroup"),
        (lambda: ParameterGroup("w1", lr=-1), "lr must be"),
        (lambda: setattr(ParameterGroup("w1", weight_decay=0), "lr", 1), "only if the group was given one"),
        (lambda: AdamW(schedule="cosine"), "schedule must be"),
    ],
)
def test_bad_settings_are_refused(make, message):
    with pytest.raises(sx.Error, match=message):
        make()
