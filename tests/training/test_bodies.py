"""Weights that are stored inside the bodies of If, Loop and Scan."""

from pathlib import Path

import numpy as np
import onnx
import pytest
import safetensors.numpy

import sardonyx as sx
from sardonyx.optim import SGD
from tests.support.oracle import onnxruntime_results
from tests.support.trainable import assert_same_weights, branching_model, examples, text_model

X, LABELS = examples(12)
CELL = "m = MatMul(s, v) a = Add(m, b) t = Tanh(a)"
BODIES = {
    "Loop": f"""y = Loop<body = b (int64 i, bool go, float[n, 5] s) => (bool on, float[n, 5] t) {{
        on = Identity(go) {CELL} }}>(three, , x)""",
    "Scan": f"""y = Scan<num_scan_inputs = 1, body = b (float[n, 5] s, int64 i) => (float[n, 5] t) {{
        {CELL} }}>(x, times)""",
}


@pytest.mark.parametrize("as_nodes", [False, True], ids=["initializers", "Constant nodes"])
@pytest.mark.parametrize("kind", BODIES)
def test_they_train_as_they_would_outside(kind, as_nodes, device, tmp_path):
    def model():
        text = f"(float[n, 5] x) => (float[n, 5] y) {{ {BODIES[kind]} }}"
        return text_model(text, v=(5, 5), b=(5,), three=np.array(3), times=np.arange(3))

    inside = model()
    body = next(each.g for each in inside.graph.node[0].attribute if each.name == "body")
    for tensor in [inside.graph.initializer.pop(0) for _ in range(2)]:
        if as_nodes:
            body.node.insert(0, onnx.helper.make_node("Constant", [], [tensor.name], value=tensor))
        else:
            body.initializer.append(tensor)
    trainer, outside = (sx.Trainer(each, optimizer=SGD(0.5), device=device) for each in (inside, model()))
    for _ in range(2):
        assert trainer.step(X, LABELS) == pytest.approx(outside.step(X, LABELS), rel=1e-6)
    assert_same_weights(trainer.weights, outside.weights, 1e-6)
    trainer.export(tmp_path / "m.onnx")
    tuned = onnx.load(tmp_path / "m.onnx")
    assert len(tuned.graph.initializer) == 2
    np.testing.assert_allclose(onnxruntime_results(tuned, {"x": X})[0], trainer.predict(X), 1e-5, 1e-6)


def test_only_the_branch_that_runs_learns(device, tmp_path):
    trainer = sx.Trainer(branching_model(), optimizer=sx.optim.AdamW(0.1), device=device)
    for first, taken in ((True, "y/then_branch/v"), (False, "y/else_branch/v")):
        before = trainer.weights
        trainer.step({"x": X, "first": np.array(first)}, LABELS)
        assert {name for name, array in trainer.weights.items() if (array != before[name]).any()} == {"w", taken}
    trainer.export(tmp_path / "m.onnx")
    for feeds in ({"x": X, "first": np.array(first)} for first in (True, False)):
        np.testing.assert_allclose(
            onnxruntime_results(tmp_path / "m.onnx", feeds)[0], trainer.predict(feeds), 1e-5, 1e-6
        )


def test_a_closing_activation_inside_the_branches_is_not_applied_twice():
    def trainer(activation):
        branch = f"() => (float[n, 3] p) {{ z = MatMul(x, w) p = {activation}(z) }}"
        nodes = f"y = If<then_branch = a {branch}, else_branch = b {branch}>(first)"
        model = text_model(f"(float[n, 5] x, bool first) => (float[n, 3] y) {{ {nodes} }}", w=(5, 3))
        return sx.Trainer(model, "bce_with_logits", device="reference")

    batch = {"x": X, "first": np.array(True)}, X[:, :3] > 0
    assert trainer("Sigmoid").step(*batch) == pytest.approx(trainer("Identity").step(*batch))


def test_a_version_2_run_that_left_them_frozen_goes_on():
    path, batch = (
        Path(__file__).parent / "fixtures/version2-branching.safetensors",
        ({"x": X, "first": np.array(True)}, LABELS),
    )
    trainer = sx.Trainer(branching_model(), device="reference")
    expected = trainer.weights | {"w": safetensors.numpy.load_file(path)["weights/w"]}
    trainer.step(*batch)
    trainer.load_checkpoint(path)
    assert_same_weights(trainer.weights, expected)
