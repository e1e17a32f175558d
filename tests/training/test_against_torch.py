"""PyTorch judges the optimizers and the losses."""

import numpy as np
import pytest

import sardonyx as sx
from tests.support import hub
from tests.support.trainable import assert_same_weights, initializers, text_model

torch = pytest.importorskip("torch", reason="the torch extra is not installed")
functional = torch.nn.functional
pytestmark = pytest.mark.torch

NETWORK = """(float[n, 2, 6, 6] x) => (float[n, 3] y) {
    c = Conv<pads = [1, 1, 1, 1]>(x, k, kb) r = Relu(c) p = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(r)
    f = Flatten(p) y = Gemm(f, w, b) }"""
LOSSES = {
    "cross_entropy": functional.cross_entropy,
    "mse": functional.mse_loss,
    "l1": functional.l1_loss,
    "bce_with_logits": functional.binary_cross_entropy_with_logits,
}


def follow(device, name, settings, loss="cross_entropy", labels=True, clip_norm=None):
    model = text_model(NETWORK, k=(4, 2, 3, 3), kb=(4,), w=(36, 3), b=(3,))
    trainer = sx.Trainer(model, loss, getattr(sx.optim, name)(**settings), device=device, clip_norm=clip_norm)
    own = {name: torch.tensor(array, requires_grad=True) for name, array in initializers(model).items()}
    optimizer = getattr(torch.optim, name)(own.values(), **settings)
    generator = np.random.default_rng(0)
    for _ in range(20):
        x = generator.normal(size=(5, 2, 6, 6)).astype(np.float32)
        target = np.append(generator.integers(0, 3, 4), -100) if labels else generator.random((5, 3), np.float32)
        features = functional.max_pool2d(functional.conv2d(torch.tensor(x), own["k"], own["kb"], padding=1).relu(), 2)
        expected = LOSSES[loss](features.flatten(1) @ own["w"] + own["b"], torch.tensor(target))
        optimizer.zero_grad()
        expected.backward()
        if clip_norm:
            torch.nn.utils.clip_grad_norm_(own.values(), clip_norm)
        optimizer.step()
        assert trainer.step({"x": x}, target) == pytest.approx(expected.item(), rel=1e-4)
    assert_same_weights(trainer.weights, {name: each.detach().numpy() for name, each in own.items()}, 1e-4)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        *((name, {}) for name in ("SGD", "Adam", "AdamW", "Adagrad", "Adadelta", "RMSprop")),
        ("SGD", {"lr": 0.02, "momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
        ("SGD", {"lr": 0.02, "momentum": 0.8, "nesterov": True}),
        ("Adam", {"lr": 0.01, "betas": (0.8, 0.7), "eps": 0.01, "weight_decay": 0.1, "amsgrad": True}),
        ("AdamW", {"lr": 0.01, "weight_decay": 0.3, "maximize": True}),
        ("Adagrad", {"lr_decay": 0.1, "initial_accumulator_value": 0.2, "weight_decay": 0.1}),
        ("Adadelta", {"lr": 0.5, "rho": 0.7, "weight_decay": 0.1}),
        ("RMSprop", {"lr": 0.001, "alpha": 0.9, "momentum": 0.5, "centered": True, "weight_decay": 0.1}),
    ],
    ids=str,
)
def test_optimizers(device, name, settings):
    follow(device, name, settings)


@pytest.mark.parametrize("loss", LOSSES)
def test_losses_with_clipping(device, loss):
    follow(device, "SGD", {"lr": 0.1}, loss, labels=False, clip_norm=0.5)


@pytest.mark.hub
def test_minilm():
    transformers = pytest.importorskip("transformers", reason="the torch extra is not installed")
    trainer = sx.Trainer(hub.minilm(), "mse", sx.optim.AdamW(lr=1e-4))
    module = transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2", add_pooling_layer=False)
    assert sum(each.size for each in trainer.weights.values()) == module.num_parameters()
    optimizer = torch.optim.AdamW(module.eval().parameters(), lr=1e-4)
    for step in range(20):
        feeds = hub.minilm_feeds(2, 5 + step % 3)
        target = np.zeros((*feeds["input_ids"].shape, 384), np.float32)
        states = module(**{name: torch.tensor(each) for name, each in feeds.items()}).last_hidden_state
        expected = functional.mse_loss(states, torch.tensor(target))
        optimizer.zero_grad()
        expected.backward()
        optimizer.step()
        assert trainer.step(feeds, target) == pytest.approx(expected.item(), rel=1e-3)
