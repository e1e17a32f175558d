"""Small models to train, and data for them."""

import json

import numpy as np
import onnx

from sardonyx.training.rates import NEW_WEIGHTS
from tests.support.models import parse


def text_model(text, opset=21, **shapes):
    """A model from the ONNX text of a graph, with a seeded initializer for each shape, or the given array."""
    model = parse(text, opset)
    generator = np.random.default_rng(0)
    for name, shape in shapes.items():
        array = generator.normal(0, 0.3, shape).astype(np.float32) if isinstance(shape, tuple) else shape
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
    return model


def perceptron(batch="n", hidden=7, middle="Identity(r)"):
    nodes = f"h = Gemm(x, w1, b1) r = Tanh(h) d = {middle} y = Gemm(d, w2, b2)"
    text = f"(float[{batch}, 5] x) => (float[{batch}, 3] y) {{ {nodes} }}"
    return text_model(text, w1=(5, hidden), b1=(hidden,), w2=(hidden, 3), b2=(3,))


def with_marked_head():
    model = perceptron()
    onnx.helper.set_model_props(model, {NEW_WEIGHTS: json.dumps(["w2", "b2"]), "author": "someone"})
    return model


def blurred_model():
    """What an exporter leaves of a new network: merged gains, a folded copy of a tied embedding, and a buffer."""
    nodes = """second_gain = Identity(gain) variance = Identity(scale) mean = Identity(shift)
        e = Gather(embedding, ids) p = Add(e, alibi) n = LayerNormalization(p, gain, bias) h = MatMul(n, w) t = Tanh(h)
        m = LayerNormalization(t, second_gain, bias) o = BatchNormalization(m, scale, shift, mean, variance)
        y = MatMul(o, head)"""
    embedding = np.random.default_rng(1).normal(size=(7, 5)).astype(np.float32)
    return text_model(
        f"(int64[n, 5] ids) => (float[n, 5, 7] y) {{ {nodes} }}",
        embedding=embedding,
        head=embedding.T,
        w=(5, 5),
        alibi=-np.abs(np.arange(5.0) - np.arange(5.0)[:, None], dtype=np.float32) / 3,
        **dict.fromkeys(("gain", "scale"), np.ones(5, np.float32)),
        **dict.fromkeys(("bias", "shift"), np.zeros(5, np.float32)),
    )


def examples(count, seed=0):
    x = np.random.default_rng(seed).normal(size=(count, 5)).astype(np.float32)
    return x, x[:, :3].argmax(1)


def initializers(model):
    return {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer}


def assert_same_weights(actual, expected, tolerance=0.0):
    assert actual.keys() == expected.keys()
    for name, array in expected.items():
        np.testing.assert_allclose(actual[name], array, tolerance, tolerance, err_msg=name)


def branching_model():
    """A layer in the main graph, and one in each branch of an If, whose matrices have the same name."""
    branch = "() => (float[n, 3] z) { z = MatMul(t, v) }"
    nodes = f"h = MatMul(x, w) t = Tanh(h) y = If<then_branch = a {branch}, else_branch = b {branch}>(first)"
    model = text_model(f"(float[n, 5] x, bool first) => (float[n, 3] y) {{ {nodes} }}", w=(5, 4))
    for seed, attribute in enumerate(model.graph.node[-1].attribute, 1):
        array = np.random.default_rng(seed).normal(0, 0.3, (4, 3)).astype(np.float32)
        attribute.g.initializer.append(onnx.numpy_helper.from_array(array, "v"))
    return model
