"""From the same starting values, twenty steps of LoRA follow PEFT's."""

import numpy as np
import pytest

import sardonyx as sx
from tests.generation.oracle import Oracle
from tests.support.oracle import onnxruntime_results

torch = pytest.importorskip("torch", reason="the torch extra is not installed")
peft = pytest.importorskip("peft", reason="the torch extra is not installed")
transformers = pytest.importorskip("transformers", reason="the torch extra is not installed")
pytestmark = [pytest.mark.torch, pytest.mark.filterwarnings("ignore")]

from benchmarks.language.dequantizing import load_dequantized  # noqa: E402
from tests.generation.tiny_models import build_with_genai, save_pretrained  # noqa: E402

RATE = 2e-3


def follow(trainer, module, batches, loss_of, folder):
    """PEFT starts from the trainer's adapters, by reading their folder. The result is PEFT's trained model."""
    trainer.export_adapters(folder / "adapters")
    module = peft.PeftModel.from_pretrained(module, folder / "adapters", is_trainable=True).eval()
    own = {name: each for name, each in module.named_parameters() if each.requires_grad}
    optimizer = torch.optim.AdamW(own.values(), RATE)
    for batch in batches:
        expected = loss_of(module, *map(torch.tensor, batch))
        optimizer.zero_grad()
        expected.backward()
        optimizer.step()
        assert trainer.step(*batch) == pytest.approx(expected.item(), rel=1e-4)
    assert trainer.steps == 20 and len(own) == len(trainer.trainable)
    for name, array in trainer.weights.items():
        theirs = own[f"base_model.model.{name.removesuffix('weight')}default.weight"].detach().numpy()
        assert np.linalg.norm(array - theirs) < 2e-3 * np.linalg.norm(theirs), name
    return module


@pytest.mark.parametrize(
    ("family", "precision", "targets", "count"),
    [
        ("llama-tied", "int4", None, 14),
        ("qwen2", "fp32", ["q_proj", "*v_proj*"], 4),
        ("qwen3", "int4", ["self_attn.k_proj", "down_proj"], 4),
        ("gemma2", "fp32", None, 14),
        ("phi3", "fp32", ["qkv_proj"], 2),
    ],
)
def test_a_language_model_from_the_builder(family, precision, targets, count, tmp_path):
    module = save_pretrained(family, tmp_path / "pretrained")
    if family == "gemma2":
        module.set_attn_implementation("eager")  # The others ignore its cap on the scores.
        module.model.embed_tokens.embed_scale.round_(decimals=2)  # As the builder does.
    build_with_genai(tmp_path / "pretrained", tmp_path / "built", precision)
    load_dequantized(module, tmp_path / "built/model.onnx")
    lora = sx.LoRA(4, 12, targets)
    trainer = sx.Trainer(tmp_path / "built", "next_token", sx.optim.AdamW(RATE), lora=lora, fallback=False)
    assert len(trainer.trainable) == 2 * count
    batches = [np.random.default_rng(step).integers(3, 259, (2, 30 + step)) for step in range(20)]
    labelled = [(ids, np.where(np.arange(ids.shape[1]) < 7, -100, ids)) for ids in batches]
    module = follow(trainer, module, labelled, lambda model, ids, labels: model(ids, labels=labels).loss, tmp_path)

    trainer.export(tmp_path / "tuned")
    expected = module(torch.tensor(batches[0])).logits[0, -1].detach().numpy()
    tolerance = 0.05 if precision == "int4" else 1e-3  # The exported file still lets runtimes round to int8.
    found = Oracle(tmp_path / "tuned").logits(batches[0][0])
    assert np.linalg.norm(found - expected) < tolerance * np.linalg.norm(expected)
    assert next(sx.Generator(tmp_path / "tuned").stream(batches[0][0].tolist(), temperature=0)) == expected.argmax()


@pytest.mark.parametrize("dynamo", [True, False], ids=["torch.export", "TorchScript"])
def test_an_encoder(dynamo, tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
    module = transformers.BertForSequenceClassification(
        transformers.BertConfig(vocab_size=50, initializer_range=0.2, **sizes)
    ).eval()
    batches = [(np.random.default_rng(step).integers(1, 50, (4, 9)), np.arange(4) % 2) for step in range(20)]
    torch.onnx.export(module, (torch.tensor(batches[0][0]),), path := tmp_path / "m.onnx", dynamo=dynamo, verbose=False)
    trainer = sx.Trainer(
        path, optimizer=sx.optim.AdamW(RATE), lora=sx.LoRA(8, 16, ["*query*", "*value*", "pooler.dense"])
    )
    assert len(trainer.trainable) == 10
    module = follow(trainer, module, batches, lambda model, ids, labels: model(ids, labels=labels).loss, tmp_path)

    trainer.export(tmp_path / "merged.onnx")
    (found,) = onnxruntime_results(tmp_path / "merged.onnx", {trainer.input_names[0]: batches[0][0]})
    np.testing.assert_allclose(found, module(torch.tensor(batches[0][0])).logits.detach(), 1e-3, 1e-3)

    module.save_pretrained(tmp_path / "from peft")
    fresh = sx.Trainer(path, lora=sx.LoRA(8, 16, ["query", "value", "pooler.dense"]))
    fresh.load_weights(tmp_path / "from peft")
    np.testing.assert_allclose(fresh.predict(batches[0][0]), found, 1e-3, 1e-3)


def test_convolutions(tmp_path):
    torch.manual_seed(0)
    layers = torch.nn.Conv2d(3, 6, 3, 2, 1), torch.nn.Tanh(), torch.nn.Conv2d(6, 2, (1, 3))
    module, random = torch.nn.Sequential(*layers).eval(), np.random.default_rng(0)
    batches = [[random.standard_normal(shape, np.float32) for shape in ((2, 3, 8, 8), (2, 2, 4, 2))] for _ in range(20)]
    torch.onnx.export(module, (torch.tensor(batches[0][0]),), tmp_path / "m.onnx", dynamo=False)
    trainer = sx.Trainer(tmp_path / "m.onnx", "mse", sx.optim.AdamW(RATE), lora=sx.LoRA(2))
    follow(trainer, module, batches, lambda model, x, y: torch.nn.functional.mse_loss(model(x), y), tmp_path)
