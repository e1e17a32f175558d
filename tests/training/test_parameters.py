"""Finding the parameters in files that do not say which they are."""

import numpy as np
import onnx
import pytest
from onnxruntime.quantization import quantize_dynamic

import sardonyx as sx
from sardonyx.optim import SGD
from tests.support import hub
from tests.support.command import run_command
from tests.support.oracle import onnxruntime_results
from tests.support.trainable import assert_same_weights, blurred_model, examples, initializers, perceptron, text_model

X, LABELS = examples(12)
IDS = np.arange(20).reshape(4, 5) % 7
ONES, ZEROS = np.ones(5, np.float32), np.zeros(5, np.float32)


def five_wide(nodes, opset=21, **tensors):
    return text_model(f"(float[n, 5] x) => (float[n, 5] y) {{ {nodes} }}", opset, **tensors)


def named(model, *names):
    for node, name in zip(model.graph.node, names, strict=True):
        node.name = name
    return model


def test_a_blurred_model_trains_as_the_network_it_was(device, tmp_path):
    nodes = """e = Gather(embedding, ids) p = Add(e, alibi) n = LayerNormalization(p, g1, b1) h = MatMul(n, w)
        t = Tanh(h) m = LayerNormalization(t, g2, b2) o = BatchNormalization(m, g3, b3, mean, variance)
        head = Transpose(embedding) y = MatMul(o, head)"""
    stored = initializers(blurred_model())
    trained = {**dict.fromkeys(("g1", "g2", "g3"), ONES), **dict.fromkeys(("b1", "b2", "b3"), ZEROS)}
    trained |= {name: stored[name] for name in ("embedding", "w")}
    text = f"(int64[n, 5] ids) => (float[n, 5, 7] y) {{ {nodes} }}"
    original = text_model(text, alibi=stored["alibi"], mean=ZEROS, variance=ONES, **trained)
    expected = sx.Trainer(original, optimizer=SGD(0.3), trainable=list(trained), device=device)
    trainer = sx.Trainer(blurred_model(), optimizer=SGD(0.3), device=device)
    assert len(trainer.trainable) == len(trained)
    for _ in range(5):
        assert trainer.step(IDS, IDS[::-1]) == pytest.approx(expected.step(IDS, IDS[::-1]), rel=1e-5)

    trainer.export(path := tmp_path / "m.onnx")
    onnx.checker.check_model(path, full_check=True)
    np.testing.assert_allclose(onnxruntime_results(str(path), {"ids": IDS})[0], expected.predict(IDS), 1e-4, 1e-5)
    assert_same_weights(sx.Trainer(path).weights, trainer.weights)


def test_merged_statistics_are_updated_apart(tmp_path):
    nodes = "a = BatchNormalization(x, s, b, b, s) h = MatMul(a, w) y = BatchNormalization(h, s, b, b, s)"
    trainer = sx.Trainer(five_wide(nodes, s=ONES, b=ZEROS, w=(5, 5)), "mse", device="reference", update_statistics=True)
    assert len(trainer.trainable) == 5
    trainer.step(X, X)
    trainer.export(tmp_path / "m.onnx")
    model = onnx.load(tmp_path / "m.onnx")
    first, _, second = model.graph.node
    assert len({*first.input[1:], *second.input[1:]}) == 8
    np.testing.assert_allclose(initializers(model)[first.input[3]], X.mean(0) / 10, 1e-4)


def test_separated_tensors_are_inputs_where_the_format_demands_it(tmp_path):
    model = five_wide("h = MatMul(x, w) t = Tanh(h) v = Identity(w) y = MatMul(t, v)", 8, w=(5, 5))
    model.ir_version = 3
    model.graph.input.append(onnx.helper.make_tensor_value_info("w", onnx.TensorProto.FLOAT, (5, 5)))
    trainer = sx.Trainer(model, "mse")
    assert trainer.trainable == ["w", "v"]
    trainer.export(tmp_path / "m.onnx")
    onnx.checker.check_model(tmp_path / "m.onnx")


def test_an_alias_that_a_branch_reads_is_separated():
    branch = "() => (float[n, 5] r) { r = MatMul(h, v) }"
    nodes = f"v = Identity(w) h = MatMul(x, w) y = If<then_branch = a {branch}, else_branch = b {branch}>(yes)"
    trainer = sx.Trainer(five_wide(nodes, w=(5, 5), yes=np.array(True)), "mse", SGD(0.1), device="reference")
    trainer.step(X, X)
    w, v = trainer.weights.values()
    assert not np.allclose(w, v)
    np.testing.assert_allclose(trainer.predict(X), X @ w @ v, 1e-4, 1e-6)


def test_a_layer_that_runs_twice_stays_one_layer():
    nodes = "a = MatMul(x, w) c = Add(a, b) t = Tanh(c) d = MatMul(t, w) e = Add(d, b) f = MatMul(e, v) y = Add(f, b)"
    assert sx.Trainer(five_wide(nodes, w=(5, 5), v=(5, 5), b=ZEROS)).trainable == ["w", "v", "b", "y.bias"]


@pytest.mark.parametrize(("second", "count"), [("/fc_1/MatMul", 1), ("/other/MatMul", 2)])
def test_torchscript_folds_a_weight_for_each_call(second, count):
    nodes = (
        '"onnx::MatMul_2" = Identity("onnx::MatMul_1") h = MatMul(x, "onnx::MatMul_1") y = MatMul(h, "onnx::MatMul_2")'
    )
    model = named(five_wide(nodes, **{"onnx::MatMul_1": (5, 5)}), "", "/fc/MatMul", second)
    assert len(sx.Trainer(model).trainable) == count


def test_an_embedding_stays_tied_through_an_alias():
    nodes = "head = Identity(table) e = Gather(table, ids) y = Gemm<transB = 1>(e, head)"
    model = text_model(f"(int64[n] ids) => (float[n, 7] y) {{ {nodes} }}", table=(7, 5))
    assert sx.Trainer(model).trainable == sx.Trainer(model, trainable="head").trainable == ["table"]


def test_a_token_that_was_broadcast_over_the_batch_stays_one_token(device):
    token = np.float32([0.3, -0.7, 0.11, 0.9, -0.2])
    text = "(float[3, 2, 5] x) => (float[3, 3, 5] y) { c = Concat<axis = 1>(token, x) y = MatMul(c, w) }"
    trainer = sx.Trainer(text_model(text, token=np.tile(token, (3, 1, 1)), w=(5, 5)), "mse", SGD(0.1), device=device)
    x, target, w = X[:6].reshape(3, 2, 5), X[:9].reshape(3, 3, 5), trainer.weights["w"]
    trainer.step(x, target)
    gradient = 2 * (token @ w - target[:, 0]).sum(0) @ w.T / target.size
    np.testing.assert_allclose(trainer.weights["token.rows"], [token - 0.1 * gradient], 1e-5)


PLACES = np.arange(16.0)
ANGLES = np.tile(PLACES[:, None] * 1e4 ** -(np.arange(4) / 4), 2)
GRID = np.stack(np.meshgrid(PLACES[:4], PLACES[:4])).reshape(2, 16, 1) * [1, 0.01]
FOURIER = np.pi / 8 * PLACES[:8, None] * PLACES[:8]
SCORES = "k = Transpose<perm = [0, 2, 1]>(h) s = MatMul(h, k) a = Add(s, t) p = Softmax(a) r = MatMul(p, h)"
#: For each kind of table, nodes that make `r` from `h` with it.
TABLES = {
    "rotary": ("r = Mul(h, t)", np.cos(ANGLES)),
    "scaled rotary": ("r = Mul(h, t)", 1.19 * np.sin(ANGLES / 4)),
    "rotary cache": ("c = Gather(t, ids) r = Mul(h, c)", np.cos(ANGLES / 4)),
    "positions of a grid": ("r = Add(h, t)", np.hstack([np.sin(GRID[0]), np.cos(GRID[0]), np.sin(GRID[1]), GRID[1]])),
    "anchors": ("r = Add(h, t)", np.tile(PLACES[:, None] + 0.5, 8)),
    "strides": ("r = Mul(h, t)", np.where(PLACES < 12, 8, 16)[:, None]),
    "window": ("r = Mul(h, t)", np.hanning(8)),
    "window mask": (SCORES, -100 * ((PLACES[:, None] < 8) != (PLACES < 8))),
    "ALiBi": (SCORES, -np.abs(PLACES[:, None] - PLACES) * 2**-0.5),
    "mel filters": ("r = MatMul(h, t)", np.maximum(1 - np.abs(PLACES[:8, None] - PLACES[:8] * 0.9) / 1.7, 0)),
    "Fourier basis": ("r = MatMul(h, t)", np.cos(FOURIER) * np.hanning(8)[:, None]),
    "pooling": ("r = MatMul(h, t)", PLACES[:8, None] // 2 == PLACES[:8]),
}


def around(nodes, table, dtype):
    name = {np.float32: "float", np.float16: "float16"}[dtype]
    text = f"""({name}[n, 16, 8] x, int64[n, 16] ids) => ({name}[n, 16, 8] y) {{
        g = MatMul(x, w) h = Tanh(g) {nodes} y = Tanh(r) }}"""
    return text_model(text, w=np.eye(8, dtype=dtype), t=table.astype(dtype))


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("kind", TABLES)
def test_a_formula_makes_no_weight_but_random_numbers_in_its_place_do(kind, dtype):
    nodes, table = TABLES[kind]
    assert sx.Trainer(around(nodes, table, dtype)).trainable == ["w"]
    for seed, (mean, spread) in enumerate([(0, 1), (0, 0.02), (1, 0.002), (1, 0.3)]):
        learned = np.random.default_rng(seed).normal(mean, spread, table.shape)
        assert sx.Trainer(around(nodes, learned, dtype)).trainable == ["w", "t"]


def test_the_statistics_of_inputs_and_targets_are_no_weights():
    nodes = "c = Sub(x, k1) s = Mul(c, k2) h = MatMul(s, w) a = Add(h, b) m = Mul(a, k3) y = Add(m, k4)"
    model = five_wide(nodes, w=(5, 5), **dict.fromkeys(("b", "k1", "k2", "k3", "k4"), (5,)))
    assert sx.Trainer(model).trainable == ["w", "b"]


@pytest.mark.parametrize(
    ("name", "is_weight"),
    [
        *((name, False) for name in ("rotary.cos_cached", "attn_mask", "/Constant_3_output_0", "net/mul/y:0")),
        *((name, True) for name in ("mask_token", "log_std", "mean.weight", "pos_embed", "onnx::Mul_4")),
    ],
)
def test_names_tell_buffers_from_parameters(name, is_weight):
    model = five_wide(f'h = MatMul(x, w) m = Mul(h, "{name}") y = Tanh(m)', w=(5, 5), **{name: (5,)})
    assert (name in sx.Trainer(model).trainable) == is_weight


def test_the_exporters_signature_outweighs_appearances():
    model = around("m = Mul(h, t) r = Add(m, noise)", np.cos(ANGLES), np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(X[:1, :1].repeat(8, 1) + np.float32(ANGLES), "noise"))
    signature = "p_w: PARAMETER target='w'\np_t: PARAMETER target='t'\nb_noise: BUFFER target='noise' persistent=True"
    model.graph.metadata_props.add(key="pkg.torch.export.ExportedProgram.graph_signature", value=signature)
    assert sx.Trainer(model).trainable == ["w", "t"]


def test_the_literals_of_a_norm_without_parameters_are_no_weights():
    literals = "s = Constant<value = float[5] {1, 1, 1, 1, 1}>() b = Constant<value = float[5] {0, 0, 0, 0, 0}>()"
    model = five_wide(f"{literals} h = MatMul(x, w) y = LayerNormalization(h, s, b)", w=(5, 5))
    assert sx.Trainer(model).trainable == ["w"]


def test_a_keras_model():
    """tf2onnx merges a new bias with a literal, and writes layer normalization as a BatchNormalization of rows."""
    nodes = """h = MatMul(x, w) a = Add(h, "net/zeros/Const:0") r = Reshape(a, rows)
        m = ReduceMean<keepdims = 0>(r, others) v = ReduceSumSquare<keepdims = 0>(r, others)
        n = BatchNormalization(r, fill_1, fill_2, m, v) f = Flatten<axis = 2>(n)
        g = Mul(f, gamma) y = Add(g, beta)"""
    tensors = {"net/zeros/Const:0": ZEROS, "fill_1": ONES[:3], "fill_2": ZEROS[:3], "gamma": ONES, "beta": ZEROS}
    text = f"(float[3, 5] x) => (float[3, 5] y) {{ {nodes} }}"
    model = text_model(text, w=(5, 5), rows=np.array([1, 3, 5]), others=np.array([0, 2]), **tensors)
    assert sx.Trainer(model).trainable == ["w", "net/zeros/Const:0", "gamma", "beta"]


def test_a_number_that_scales_a_matrix_is_no_weight():
    model = five_wide("v = Mul(w, factor) y = MatMul(x, v)", w=(5, 5), factor=np.float32(0.3))
    assert sx.Trainer(model).trainable == ["w"]


@pytest.mark.parametrize("per_channel", [False, True])
def test_quantization_scales_are_no_weights(per_channel, tmp_path, capsys):
    onnx.save(perceptron(), tmp_path / "m.onnx")
    quantize_dynamic(tmp_path / "m.onnx", path := tmp_path / "q.onnx", per_channel=per_channel)
    with pytest.warns(UserWarning, match="no trainable matrices.*quantized: train the floating-point model"):
        assert sx.Trainer(path).trainable == ["b1", "b2"]
    assert "warning: the model has no trainable matrices" in run_command(capsys, "train", path, "--list").err


def test_a_model_with_scales_alone_says_what_can_be_done():
    nodes = "c = Cast<to = 1>(codes) w = Mul(c, k) y = MatMul(x, w)"
    with pytest.raises(sx.Error, match=r"no floating-point weights.*quantized: train the floating-point model"):
        sx.Trainer(five_wide(nodes, codes=np.ones((5, 5), np.int8), k=(5,)))


def two_layers():
    nodes = """a = MatMul(x, "onnx::MatMul_1") b = Add(a, "encoder.layer.0.dense.bias") c = Tanh(b)
        d = MatMul(c, "onnx::MatMul_2") y = MatMul(d, "onnx::MatMul_3")"""
    matrices = {f"onnx::MatMul_{index}": (5, 5) for index in (1, 2, 3)}
    model = five_wide(nodes, **matrices, **{"encoder.layer.0.dense.bias": (5,)})
    return named(model, "MatMul_0", "Add_1", "Tanh_2", "/encoder/layer.1/dense/MatMul", "/head/head.0/MatMul")


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("encoder.layer.0.*", ["onnx::MatMul_1", "encoder.layer.0.dense.bias"]),
        ("encoder.layer.1.*", ["onnx::MatMul_2"]),
        ("*dense.weight", ["onnx::MatMul_1", "onnx::MatMul_2"]),
        ("*.bias", ["encoder.layer.0.dense.bias"]),
        ("head.0", ["onnx::MatMul_3"]),
    ],
)
def test_patterns_match_modules(pattern, expected):
    assert sx.Trainer(two_layers(), trainable=pattern).trainable == expected


def test_the_list_shows_modules(tmp_path, capsys):
    onnx.save(two_layers(), tmp_path / "m.onnx")
    lines = run_command(capsys, "train", tmp_path / "m.onnx", "--list").out.splitlines()
    assert lines[2].split() == ["onnx::MatMul_2", "[5,", "5]", "25", "encoder.layer.1.dense.weight"]


@pytest.mark.hub
def test_minilm():
    assert len(sx.Trainer(hub.minilm(), trainable="encoder.layer.5.*").trainable) == 16
    with pytest.warns(UserWarning, match="no trainable matrices"):
        names = sx.Trainer(hub.minilm("model_quantized")).trainable
    assert len(names) == 62
    assert all(name.endswith((".bias", "LayerNorm.weight")) for name in names)
