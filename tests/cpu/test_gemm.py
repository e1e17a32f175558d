"""GEMMs of seeded random sizes, in every way that they are blocked and packed. NumPy judges, in float64."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from sardonyx.backends.cpu.target import host_target
from tests.cpu.plans import compiled, fallbacks, floats, kinds, model_of
from tests.support.matching import relative_error
from tests.support.models import parse


@pytest.fixture(params=[(32, 1), (32, 2), (1024, 2)], ids="{0[0]} kB, {0[1]} threads".format)
def on_machine(request):
    """A small cache makes many blocks of small matrices."""
    kilobytes, threads = request.param
    return partial(compiled, target=replace(host_target(), cache_bytes=kilobytes << 10), cores=threads)


def random_sizes(count, *largest):
    """Each size is as likely to be tiny as large. None is 1, which would need another specialization."""
    generator = np.random.default_rng(largest)
    spread = np.exp(generator.uniform(np.log(2), np.log(largest), (count, len(largest)))).astype(int)
    return [*spread.tolist(), largest]


def assert_close(evaluator, feeds, expected):
    assert relative_error(evaluator.run(None, feeds)[0], expected) < 2e-6, [each.shape for each in feeds.values()]


@pytest.mark.parametrize("a_axes", ["mk", "km"])
@pytest.mark.parametrize("b_axes", ["kn", "nk"])
def test_b_is_an_input(a_axes, b_axes, on_machine):
    inputs = ", ".join(
        f"float[b, {', '.join(axes)}] {name}" for name, axes in zip("xwr", (a_axes, b_axes, "mn"), strict=True)
    )
    equation = f"b{a_axes},b{b_axes}->bmn"
    evaluator = on_machine(parse(f'({inputs}) => (y) {{ p = Einsum<equation = "{equation}">(x, w)  y = Add(p, r) }}'))
    for b, m, k, n in random_sizes(25, 3, 700, 1100, 300):
        sizes = {"m": m, "k": k, "n": n}
        x, w, r = (floats(b, *map(sizes.get, axes)) for axes in (a_axes, b_axes, "mn"))
        feeds = {"x": x, "w": w, "r": r}
        assert_close(evaluator, feeds, np.einsum(equation, x.astype(float), w, optimize=True) + r)
    assert not fallbacks(evaluator, feeds)


@pytest.mark.parametrize(("k", "columns"), [(7, 211), (1043, 131)])
def test_b_is_a_constant(k, columns, on_machine):
    w = floats(k, columns)
    evaluator = on_machine(model_of(f"(float[m, {k}] x) => (y) {{ p = MatMul(x, w)  y = Relu(p) }}", w=w))
    for (rows,) in random_sizes(25, 1300):
        x = floats(rows, k)
        assert_close(evaluator, {"x": x}, np.maximum(x.astype(float) @ w, 0))


@pytest.mark.parametrize("order", [(0, 1, 2), (1, 0, 2), (0, 2, 1)])
def test_a_gemm_without_an_epilogue(order, on_machine):
    text = (
        f"(float[b, m, k] x, float[b, k, 192] w) => (y) {{ p = MatMul(x, w)  y = Transpose<perm = {list(order)}>(p) }}"
    )
    evaluator = on_machine(parse(text))
    for b, m, k in random_sizes(25, 3, 700, 1100):
        x, w = floats(b, m, k), floats(b, k, 192)
        assert_close(evaluator, {"x": x, "w": w}, (x.astype(float) @ w).transpose(order))


def test_attention_packs_each_heads_keys_and_values(on_machine):
    inputs = "float[h, m, d] q, float[h, d, n] k, float[h, n, e] v"
    evaluator = on_machine(parse(f"({inputs}) => (y) {{ s = MatMul(q, k)  p = Softmax(s)  y = MatMul(p, v) }}"))
    for h, m, d, n, e in random_sizes(25, 5, 300, 70, 700, 70):
        feeds = {"q": floats(h, m, d) / d, "k": floats(h, d, n), "v": floats(h, n, e, seed=1)}
        weights = np.exp(feeds["q"].astype(float) @ feeds["k"])
        assert_close(evaluator, feeds, weights / weights.sum(-1, keepdims=True) @ feeds["v"])
    assert "attention" in kinds(evaluator, feeds)
