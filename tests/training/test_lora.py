"""Adapters on each kind of layer: their gradients, their export, and their files."""

import numpy as np
import onnx
import pytest
import safetensors.numpy
from onnxruntime import quantization
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

import sardonyx as sx
from sardonyx.optim import SGD
from tests.support.oracle import onnxruntime_results
from tests.support.trainable import assert_same_weights, branching_model, initializers, text_model, with_marked_head

RANDOM = np.random.default_rng(0)
X, Y = RANDOM.standard_normal((6, 64), np.float32), RANDOM.standard_normal((6, 32), np.float32)
LORA = sx.LoRA(rank=4, alpha=2)


def two_layers():
    nodes = '["/first/MatMul"] h = MatMul(x, w1) t = Tanh(h) ["/second/MatMul"] y = MatMul(t, w2)'
    return text_model(f"(float[n, 64] x) => (float[n, 32] y) {{ {nodes} }}", w1=(64, 96), w2=(96, 32))


def trained(model, x=X, y=Y, lora=LORA, **options):
    trainer = sx.Trainer(model, "mse", SGD(0.3), lora=lora, **options)
    for _ in range(3):
        trainer.step(x, y)
    return trainer


def exported(trainer, folder):
    trainer.export(folder / "tuned.onnx")
    model = onnx.load(folder / "tuned.onnx")
    onnx.checker.check_model(model)
    return model


def test_steps_follow_the_equations(device):
    trainer = sx.Trainer(two_layers(), "mse", SGD(0.3), lora=sx.LoRA(4, 2, "first"), device=device, fallback=False)
    assert trainer.trainable == ["first.lora_A.weight", "first.lora_B.weight"]
    (w1, w2), (a, b) = initializers(two_layers()).values(), trainer.weights.values()
    assert a.shape == (4, 64) and 0.12 < np.abs(a).max() <= 1 / 8 and not b.any()
    for _ in range(4):
        t = np.tanh(X @ (w1 + 0.5 * (b @ a).T))
        assert trainer.step(X, Y) == pytest.approx(np.mean((t @ w2 - Y) ** 2), rel=1e-4)
        to_change = 0.5 * (2 / Y.size * (t @ w2 - Y) @ w2.T * (1 - t * t)).T @ X
        a, b = a - 0.3 * b.T @ to_change, b - 0.3 * to_change @ a.T
    assert_same_weights(trainer.weights, dict(zip(trainer.trainable, (a, b), strict=True)), 1e-5)


FLOAT_LAYERS = {
    "Gemm": ("y = Gemm<transB = 1, alpha = 0.5>(x, w, b)", (5, 4), {"w": (3, 4), "b": (3,)}),
    "transposed": ("t = Transpose(w) y = MatMul(x, t)", (2, 5, 4), {"w": (3, 4)}),
    "called twice": ("h = MatMul(x, w) t = Tanh(h) y = MatMul(t, w)", (5, 4), {"w": (4, 4)}),
    "Conv": ("y = Conv<strides = [2, 1], pads = [1, 0, 0, 1]>(x, w, b)", (2, 3, 6, 5), {"w": (4, 3, 3, 2), "b": (4,)}),
    "grouped": ("y = Conv<group = 2, dilations = [2]>(x, w)", (2, 4, 9), {"w": (6, 2, 3)}),
    "function": (
        'y = local.Layer(x, w) } <domain: "local", opset_import: ["" : 21]> Layer (a, b) => (c) { c = MatMul(a, b)',
        (5, 4),
        {"w": (4, 3)},
    ),
}


@pytest.mark.parametrize("name", FLOAT_LAYERS)
def test_adapters_are_merged_into_float_weights(name, tmp_path):
    nodes, shape, weights = FLOAT_LAYERS[name]
    model = text_model(f"(float{list(shape)} x) => (float[{', '.join('?' * len(shape))}] y) {{ {nodes} }}", **weights)
    x = np.random.default_rng(1).standard_normal(shape, np.float32)
    (before,) = onnxruntime_results(model, {"x": x})
    trainer = trained(model, x, -before, device="reference")
    tuned = exported(trainer, tmp_path)
    assert len(trainer.trainable) == 2 and tuned.graph.node == model.graph.node
    assert initializers(tuned).keys() == weights.keys() and np.abs(trainer.predict(x) - before).max() > 1e-3
    np.testing.assert_allclose(onnxruntime_results(tuned, {"x": x})[0], trainer.predict(x), 1e-5, 1e-5)


def test_a_float16_model(tmp_path):
    model = text_model("(float16[n, 64] x) => (float16[n, 32] y) { y = MatMul(x, w) }", w=np.float16(X.T @ Y / 9))
    trainer = trained(model, x := np.float16(X))
    assert {array.dtype for array in trainer.weights.values()} == {np.dtype(np.float32)}
    (y,) = onnxruntime_results(exported(trainer, tmp_path), {"x": x})
    assert np.abs(y - onnxruntime_results(model, {"x": x})[0]).max() > 0.5
    np.testing.assert_allclose(y, trainer.predict(x), 5e-3, 2e-2)


def test_a_weight_that_is_also_a_table_keeps_its_adapter_beside_it(tmp_path):
    nodes = "e = Gather(words, ids) t = Transpose(words) y = MatMul(e, t)"
    model, ids = text_model(f"(int64[n] ids) => (float[n, 32] y) {{ {nodes} }}", 9, words=(32, 64)), np.arange(6)
    for _ in range(2):  # The second time, the model has adapters already.
        trainer = trained(model, ids, lora=sx.LoRA(targets="words"))
        model, words = exported(trainer, tmp_path), initializers(model)["words"]
        np.testing.assert_array_equal(initializers(model)["words"], words)
        np.testing.assert_allclose(onnxruntime_results(model, {"ids": ids})[0], trainer.predict(ids), 1e-4, 1e-4)


def test_layers_inside_branches(tmp_path):
    feeds = {"x": X[:, :5], "first": np.array(False)}
    trainer = trained(branching_model(), feeds, Y[:, :3], device="reference")
    tuned = exported(trainer, tmp_path)
    for first in (True, False):
        feeds["first"] = np.array(first)
        np.testing.assert_allclose(onnxruntime_results(tuned, feeds)[0], trainer.predict(feeds), 1e-5, 1e-5)
    assert len(trainer.trainable) == 6


def quantized(form, folder):
    onnx.save(two_layers(), folder / "float.onnx")
    paths, batches = (folder / "float.onnx", folder / "quantized.onnx"), iter([{"x": X}])
    if form == "4-bit":
        quantizer = MatMulNBitsQuantizer(two_layers(), block_size=32)
        quantizer.process()
        return quantizer.model.model
    if form.startswith("dynamic"):
        quantization.quantize_dynamic(
            *paths, per_channel=form.endswith("columns"), weight_type=quantization.QuantType.QUInt8
        )
    else:
        reader = type("Reader", (), {"get_next": lambda _: next(batches, None)})()
        quantization.quantize_static(*paths, reader, per_channel=True, reduce_range=True)
    return onnx.load(paths[1])


def weight_only():
    nodes = "w1 = DequantizeLinear<axis = 0>(q1, s1, z1) h = Gemm<transB = 1>(x, w1) t = Tanh(h)"
    nodes += " w2 = DequantizeLinear(q2, s2) y = MatMul(t, w2)"
    random = np.random.default_rng(2)
    return text_model(
        f"(float[n, 64] x) => (float[n, 32] y) {{ {nodes} }}",
        q1=random.integers(0, 256, (96, 64), np.uint8),
        z1=random.integers(100, 150, 96, np.uint8),
        s1=random.random(96, np.float32) / 500,
        q2=random.integers(-128, 128, (96, 32), np.int8),
        s2=np.float32(1 / 500),
    )


@pytest.mark.parametrize("form", ["4-bit", "dynamic", "dynamic by columns", "QDQ", "weight only"])
def test_quantized_weights_stay_packed(form, tmp_path, monkeypatch):
    model = weight_only() if form == "weight only" else quantized(form, tmp_path)
    trainer = trained(model, fallback=False)
    products = [
        step
        for step in trainer.plan(X, Y)
        if "gemm" in step.kind and not {4}.intersection(step.sizes[-2:] + step.sizes[:1])
    ]
    assert len(products) == 3 and "gemm" not in {step.kind for step in products}

    tuned = exported(trainer, tmp_path)
    assert_same_weights({name: initializers(tuned)[name] for name in initializers(model)}, initializers(model))
    before, after = (onnxruntime_results(each, {"x": X})[0] for each in (model, tuned))
    assert np.abs(after - trainer.predict(X)).mean() < np.abs(after - before).mean() / 50

    monkeypatch.setattr("sardonyx.training.network.keep_int8_weights_packed", lambda graph, _: graph)
    assert_same_weights(trainer.weights, trained(model, device="reference").weights, 1e-4)


def test_large_frozen_weights_come_back_exactly_after_packing(tmp_path):
    trainer = trained(two_layers(), lora=sx.LoRA(targets="first"))
    np.testing.assert_array_equal(initializers(exported(trainer, tmp_path))["w2"], initializers(two_layers())["w2"])


def test_a_new_head_is_trained_in_full_at_its_own_rate():
    rates = sx.Trainer(with_marked_head(), lora=sx.LoRA(), trainable="b1", device="reference").learning_rates
    assert rates == {"b1": 5e-4, "w2": 1e-3, "b2": 1e-3, "w1.lora_A.weight": 5e-4, "w1.lora_B.weight": 5e-4}


def test_a_run_resumes(tmp_path):
    def start(model=None, lora=LORA):
        return sx.Trainer(model or two_layers(), "mse", lora=lora)

    whole, resumed = start(), start()
    whole.fit(X, Y, epochs=2, batch_size=3, checkpoint=tmp_path / "c")
    resumed.load_checkpoint(tmp_path / "c")
    assert whole.fit(X, Y, batch_size=3) == resumed.fit(X, Y, batch_size=3)
    assert_same_weights(resumed.weights, whole.weights)
    for other, message in [
        (start(lora=sx.LoRA(4, 8)), "alpha / rank = 0.5, but this trainer's have 2"),
        (start(lora=sx.LoRA(2, 1)), r"is F32\[4, 64\]"),
        (start(lora=None), "it lacks 'weights/w1'"),
        (start(exported(whole, tmp_path)), "different base model"),
    ]:
        with pytest.raises(sx.Error, match=message):
            other.load_checkpoint(tmp_path / "c")


@pytest.mark.parametrize("name", ["alone.safetensors", "folder"])
def test_adapters_alone_fit_another_export_of_the_model(name, tmp_path):
    trainer = trained(quantized("4-bit", tmp_path))
    trainer.export_adapters(path := tmp_path / name)
    held = safetensors.numpy.load_file(path if path.is_file() else path / "adapter_model.safetensors")
    assert_same_weights(held, {f"base_model.model.{name}": array for name, array in trainer.weights.items()})
    on_floats = sx.Trainer(two_layers(), lora=LORA, seed=1)
    on_floats.load_weights(path)
    assert_same_weights(on_floats.weights, trainer.weights)
    for lora, message in [
        (sx.LoRA(4, 4), "alpha / rank"),
        (sx.LoRA(4, 2, "first"), "same LoRA targets"),
        (None, "no adapters"),
    ]:
        with pytest.raises(sx.Error, match=message):
            sx.Trainer(two_layers(), lora=lora).load_weights(path)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: sx.LoRA(0), "rank must be"),
        (lambda: sx.LoRA(alpha=-1), "alpha must be"),
        (lambda: sx.LoRA(targets=[]), "targets must be"),
        (lambda: sx.Trainer(two_layers(), lora=8), "lora must be"),
        (
            lambda: sx.Trainer(two_layers(), lora=sx.LoRA(targets=["first", "secnd"])),
            r"'secnd'.*nearest are \['second'",
        ),
        (
            lambda: sx.Trainer(text_model("(float[n] x) => (float[n] y) { y = Mul(x, g) }", g=(1,)), lora=LORA),
            "no frozen",
        ),
        (lambda: sx.Trainer(two_layers()).export("folder/"), "the model came without one"),
        (lambda: sx.Trainer(two_layers()).export_adapters("nothing"), "has no adapters"),
    ],
)
def test_bad_settings_are_refused(make, message):
    with pytest.raises(sx.Error, match=message):
        make()


def test_a_convolutions_adapter_states_its_kernels(tmp_path):
    """Otherwise each adapter doubles the formula of a symbolic size, and a deep quantized network never compiles."""
    text = "(float[n, 3, 6, 5] x) => (float[n, 4, 4, 4] y) { w = DequantizeLinear(codes, scale) y = Conv(x, w) }"
    model = text_model(text, codes=np.ones((4, 3, 3, 2), np.int8), scale=np.float32(0.1))
    sx.Trainer(model, "mse", lora=LORA).export(path := tmp_path / "m.onnx")
    nodes = onnx.load(path).graph.node
    assert [each.ints for node in nodes for each in node.attribute if each.name == "kernel_shape"] == [[3, 2], [1, 1]]
