"""The next-token loss, and language models' folders in and out."""

import numpy as np
import onnx
import pytest
from scipy.special import log_softmax

import sardonyx as sx
from sardonyx.optim import SGD
from tests.generation.oracle import Oracle
from tests.generation.small_models import spelled_out, write_genai, write_optimum, write_two_decoders
from tests.support.trainable import assert_same_weights, initializers, text_model

#: More tokens than one chunk takes, and no multiple of its size.
IDS = np.random.default_rng(0).integers(3, 259, (2, 41))
LABELS = np.where(np.arange(41) < [[5], [30]], -100, IDS)
SHIFTED = np.append(LABELS[:, 1:], [[-100], [-100]], 1)
FOLDERS = {
    "genai": write_genai,
    "optimum": lambda path: write_optimum(path, {"model": spelled_out()}),
    "merged": lambda path: write_two_decoders(path, has_encoder=False, is_merged=True),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_genai(tmp_path_factory.mktemp("genai"))


def bigrams(vocabulary, head="y = MatMul(t, head)"):
    nodes = f"e = Gather(words, ids) h = MatMul(e, w) t = Tanh(h) {head}"
    shapes = {
        "words": (vocabulary, 8),
        "w": (8, 8),
        "head": (8, vocabulary),
        "bias": (vocabulary,),
        "cap": np.float32(3),
    }
    return text_model(f"(int64[b, n] ids) => (float[b, n, {vocabulary}] y) {{ {nodes} }}", **shapes)


@pytest.mark.parametrize("form", FOLDERS)
def test_a_folder_goes_in_and_comes_out(form, tmp_path):
    source = FOLDERS[form](tmp_path / "source")
    trainer = sx.Trainer(source, "next_token", sx.optim.AdamW(0.01), lora=sx.LoRA(2), fallback=False)
    assert trainer.input_names == ["input_ids"] and len(trainer.trainable) == 8
    oracle, places = Oracle(source), np.argwhere(LABELS[:, :9] >= 0)
    expected = [-log_softmax(oracle.logits(IDS[row, :place]))[IDS[row, place]] for row, place in places]
    assert trainer.step(IDS[:, :9], LABELS[:, :9]) == pytest.approx(np.mean(expected), rel=1e-4)
    losses = [trainer.step(IDS, LABELS) for _ in range(5)]
    assert losses == sorted(losses, reverse=True)

    trainer.export(tmp_path / "tuned")
    logits = trainer.predict(IDS)
    assert next(sx.Generator(tmp_path / "tuned").stream(IDS[0].tolist(), stop_tokens=())) == logits[0, -1].argmax()
    if form != "merged":
        np.testing.assert_allclose(Oracle(tmp_path / "tuned").logits(IDS[0]), logits[0, -1], 1e-4, 1e-4)
    with pytest.raises(sx.Error, match="the model's own folder"):
        trainer.export(source)


def test_the_settings_give_the_size_of_a_head_that_the_graph_leaves_open(tmp_path):
    model = spelled_out()
    for past in model.graph.input[1:]:
        past.type.tensor_type.shape.dim[-1].dim_param = "kv_cache_dim"
    onnx.save(model, write_genai(tmp_path) / "model.onnx")
    found, expected = (sx.Trainer(each, "next_token", device="reference") for each in (tmp_path, spelled_out()))
    assert found.step(IDS, LABELS) == expected.step(IDS, LABELS)
    with pytest.raises(sx.Error, match="does not show what an empty cache is"):
        sx.Trainer(model, "next_token")


def test_an_output_layer_that_is_trained_in_full_costs_no_other_layer_its_adapter():
    trainer = sx.Trainer(bigrams(259), "next_token", trainable="head", lora=sx.LoRA(), device="reference")
    assert trainer.trainable == ["head", "w.lora_A.weight", "w.lora_B.weight"]


def test_recomputation_changes_no_gradient(folder, monkeypatch):
    def weights():
        trainer = sx.Trainer(folder, "next_token", SGD(0.1), fallback=False)
        trainer.step(IDS, LABELS)
        return trainer.weights, {node.op_type for step in trainer.plan(IDS, LABELS) for node in step.nodes}

    recomputed, operators = weights()
    assert "Attend" in operators
    monkeypatch.setattr(
        "sardonyx.transforms.autodiff.reverse.with_recomputation", lambda b, _, backward, active: backward
    )
    assert_same_weights(recomputed, weights()[0], 1e-5)


def test_memory_does_not_grow_with_the_square_of_the_length(tmp_path):
    """Plain attention stores no scores. Four layers of any other form need those of one at a time."""

    def arena(layers, softmax):
        attention = "q# = MatMul(x#, w#) k# = Transpose<perm = [0, 2, 1]>(q#)"
        attention += f" s# = MatMul(q#, k#) {softmax} x@ = MatMul(p#, q#)"
        nodes = " ".join(attention.replace("#", str(n)).replace("@", str(n + 1)) for n in range(layers))
        text = (
            f"(int64[b, n] ids) => (float[b, n, 9] y) {{ x0 = Gather(words, ids) {nodes} y = MatMul(x{layers}, head) }}"
        )
        model = text_model(text, words=(9, 4), head=(4, 9), **{f"w{n}": (4, 4) for n in range(layers)})
        ids = np.ones((1, 1000), np.int64)
        return max(step.arena_bytes for step in sx.Trainer(model, "next_token").plan(ids, ids))

    assert arena(4, "p# = Softmax(s#)") < 1000**2
    other = "t# = Tanh(s#) p# = Softmax(t#)"
    assert 4 * 1000**2 < arena(4, other) < 1.2 * arena(1, other)


@pytest.mark.parametrize(
    "head",
    [
        "y = MatMul(t, head)",
        "tied = Transpose(words) z = MatMul(t, tied) s = Add(z, bias) d = Div(s, cap) c = Tanh(d) y = Mul(c, cap)",
        "z = MatMul(t, head) y = LogSoftmax(z)",
        "z = MatMul(t, head) y = Relu(z)",
    ],
)
def test_chunks_give_the_loss_of_the_whole(head, device):
    ids, options = np.tile(IDS, (4, 1)), {"optimizer": SGD(0.5), "label_smoothing": 0.1}
    chunked = sx.Trainer(bigrams(259, head), "next_token", device=device, **options)
    whole = sx.Trainer(bigrams(259, head), device="reference", **options)
    labels, shifted = np.tile(LABELS, (4, 1)), np.tile(SHIFTED, (4, 1))
    for _ in range(2):
        assert chunked.step(ids, labels) == pytest.approx(whole.step(ids, shifted), rel=1e-5)
    assert_same_weights(chunked.weights, whole.weights, 1e-5)
    ours, expected = chunked.evaluate(ids, labels), whole.evaluate(ids, shifted)
    assert ours.by_class == expected.by_class and ours.loss == pytest.approx(expected.loss, rel=1e-5)


@pytest.mark.parametrize(("loss", "targets"), [("next_token", "w"), ("next_token", "head"), ("cross_entropy", "w")])
def test_the_logits_are_never_held_whole(loss, targets):
    trainer, ids = sx.Trainer(bigrams(5000), loss, lora=sx.LoRA(targets=targets)), np.ones((4, 1000), np.int64)
    assert max(step.arena_bytes for step in trainer.plan(ids, ids)) < ids.size * 5000 * 4 / 10


def test_padding_on_either_side_changes_nothing(folder):
    trainer, mask = sx.Trainer(folder, "next_token", device="reference"), np.arange(41) < [[41], [25]]
    alone = trainer.evaluate([(IDS[:1], IDS[:1]), (IDS[1:, :25], IDS[1:, :25])]).loss
    moved = np.stack([IDS[0], np.roll(IDS[1], 16)])
    for ids, ones in ((IDS, mask), (moved, mask[:, ::-1])):
        assert trainer.evaluate({"input_ids": ids, "attention_mask": ones * 1}, ids).loss == pytest.approx(
            alone, rel=1e-5
        )


def test_cross_entropy_with_the_model_s_own_inputs(folder, tmp_path):
    empty = np.zeros((2, 1, 0, 16), np.float32)
    feeds = {
        "input_ids": IDS,
        "attention_mask": IDS * 0 + 1,
        "past_key_values.0.key": empty,
        "past_key_values.0.value": empty,
    }
    plain = sx.Trainer(folder / "model.onnx", lora=sx.LoRA(), device="reference")
    shifting = sx.Trainer(folder, "next_token", lora=sx.LoRA(), device="reference")
    assert plain.step(feeds, SHIFTED) == pytest.approx(shifting.step(IDS, LABELS), rel=1e-5)
    with pytest.raises(sx.Error, match=r"leave out 'past_key_values\.0\.key'"):
        plain.step(feeds | {"past_key_values.0.key": np.ones((2, 1, 3, 16), np.float32)}, SHIFTED)

    plain.export(f"{tmp_path}/folder/")
    shifting.export(tmp_path / "file.onnx")
    assert (tmp_path / "folder/tokenizer.json").exists()
    assert_same_weights(
        *(initializers(onnx.load(tmp_path / name)) for name in ("folder/model.onnx", "file.onnx")), 1e-4
    )


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (IDS * 0 - 100, "every label of the batch is the ignore index"),
        (IDS + 300, "out of range: the output has 288 classes"),
        (IDS[:, 1:], "the target has shape"),
        (np.float32(IDS), "takes integer labels"),
    ],
)
def test_bad_labels_are_named(labels, message, folder):
    with pytest.raises(sx.Error, match=message):
        sx.Trainer(folder, "next_token", device="reference").step(IDS, labels)
