"""What becomes one step, and that fusing changes no result."""

import numpy as np
import pytest

from tests.cpu.plans import assert_as_reference, compiled, floats, kinds, model_of, steps
from tests.operators.samples import optimizers
from tests.support.matching import assert_same
from tests.support.models import parse
from tests.support.oracle import onnxruntime_results

ROWS = {"x": (3, 7, 37)}
HEADS = {"q": (2, 3, 13, 10), "k": (2, 3, 19, 10), "v": (2, 3, 19, 12)}
FUSED = {
    "softmax": ("reduction", ROWS, "y = Softmax(x)"),
    "softmax over columns": ("reduction", ROWS, "y = Softmax<axis = 1>(x)"),
    "layer normalization": ("reduction", {**ROWS, "g": (37,), "b": (37,)}, "y = LayerNormalization(x, g, b)"),
    "layer normalization spelled out": (
        "reduction",
        {**ROWS, "g": (37,)},
        """last = Constant<value_ints = [-1]>()  two = Constant<value_float = 2.0>()
        mean = ReduceMean(x, last)  centred = Sub(x, mean)  squares = Pow(centred, two)
        variance = ReduceMean(squares, last)  deviation = Sqrt(variance)
        normal = Div(centred, deviation)  y = Mul(normal, g)""",
    ),
    "bias, GELU and residual": (
        "gemm",
        {**ROWS, "w": (37, 37), "b": (37,)},
        "product = MatMul(x, w)  biased = Add(product, b)  active = Gelu(biased)  y = Add(active, x)",
    ),
    "convolution and ReLU": (
        "gemm",
        {"x": (2, 1, 9, 11), "w": (6, 1, 3, 3), "b": (6,)},
        "features = Conv(x, w, b)  y = Relu(features)",
    ),
    "attention": ("attention", HEADS, "y = Attention<is_causal = 1>(q, k, v)"),
    "attention spelled out": (
        "attention",
        {**HEADS, "mask": (2, 1, 1, 19)},
        """columns = Transpose<perm = [0, 1, 3, 2]>(k)  scores = MatMul(q, columns)
        masked = Add(scores, mask)  weights = Softmax(masked)  y = MatMul(weights, v)""",
    ),
}


@pytest.mark.parametrize(("kind", "shapes", "body"), FUSED.values(), ids=FUSED)
def test_it_is_one_step(kind, shapes, body):
    inputs = ", ".join(f"float{list(shape)} {name}" for name, shape in shapes.items())
    model = parse(f"({inputs}) => (float[] y) {{ {body} }}", 23)
    feeds = {name: floats(*shape, seed=seed) for seed, (name, shape) in enumerate(shapes.items())}
    evaluator = compiled(model)
    assert kinds(evaluator, feeds) == [kind]
    assert_as_reference(evaluator, model, feeds)


@pytest.mark.parametrize("sample", optimizers.SAMPLES, ids=lambda sample: sample.op_type)
def test_an_optimizer_makes_one_pass_over_each_weight_and_its_state(sample):
    plan = steps(compiled(sample.model()), sample.feeds)
    assert all(step.kind == "loop" for step in plan)
    sizes = {result.shape for result in sample.expected if result.size > 1}
    assert len([step for step in plan if step.sizes]) == len(sizes), plan


@pytest.mark.parametrize("axis", [0, 1])
def test_a_mul_node_is_not_contracted_with_its_sum(axis):
    model = parse(f"""(float[n, m] x, float[n, m] z) => (float[] y) <int64[1] axes = {{{axis}}}> {{
        products = Mul(x, z)
        y = ReduceSum(products, axes)
    }}""")
    x, z = floats(1, 40), floats(1, 40, seed=1)
    feeds = {"x": np.concatenate([x, x]), "z": np.concatenate([z, -z])}
    (y,) = compiled(model).run(None, {name: np.moveaxis(each, 0, axis) for name, each in feeds.items()})
    assert not y.any()


def test_fused_arithmetic_is_neither_reordered_nor_contracted():
    model = parse("""(float[n] a, float[n] b, float[n] c) => (float[n] y) {
        product = Mul(a, b)  total = Add(product, c)  less = Sub(total, a)  y = Div(less, b)
    }""")
    a, b, c = (floats(1001, seed=seed) for seed in range(3))
    (y,) = compiled(model).run(None, {"a": a, "b": b, "c": c})
    np.testing.assert_array_equal(y, (a * b + c - a) / b)


def test_an_outer_product_is_rounded_before_softmax_subtracts_its_maximum():
    model = parse("(float[n, 3, 1] a, float[n, 1, 3] b) => (y) { scores = MatMul(a, b)  y = Softmax(scores) }")
    assert_as_reference(compiled(model), model, {"a": floats(20, 3, 1) * 1e19, "b": floats(20, 1, 3)})


def test_a_minimum_and_a_maximum_read_their_tensor_once():
    model = parse(
        "(float[n, 37] x) => (low, high) { low = ReduceMin<axes = [1]>(x) high = ReduceMax<axes = [1]>(x) }", 17
    )
    evaluator, feeds = compiled(model), {"x": floats(5, 37)}
    assert kinds(evaluator, feeds) == ["reduction"]
    assert_as_reference(evaluator, model, feeds)


def test_queries_and_keys_from_one_gemm_are_scaled_without_a_copy():
    text = """g (float[N, S, 32] x) => (y) <int64[5] heads = {0, 0, 3, 4, 8}, int64[1] one = {0}, float c = {0.6}> {
      all = MatMul(x, w)  split = Reshape(all, heads)  moved = Transpose<perm = [2, 0, 3, 1, 4]>(split)
      q0, k0, v0 = Split<num_outputs = 3>(moved)  q1 = Squeeze(q0, one)  k1 = Squeeze(k0, one)  v = Squeeze(v0, one)
      k2 = Transpose<perm = [0, 1, 3, 2]>(k1)  q = Mul(q1, c)  k = Mul(k2, c)
      s = MatMul(q, k)  p = Softmax(s)  a = MatMul(p, v)  y = Transpose<perm = [0, 2, 1, 3]>(a)
    }"""
    model, feeds = model_of(text, w=floats(32, 96) / 4), {"x": floats(2, 19, 32)}
    evaluator = compiled(model)
    assert_same(evaluator.run(None, feeds), onnxruntime_results(model, feeds), 1e-4, 1e-5)
    assert kinds(evaluator, feeds) == ["gemm", "attention"]
