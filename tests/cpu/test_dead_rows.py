"""A step computes only the rows that are read."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import sardonyx as sx
from tests.cpu.plans import assert_as_reference, compiled, floats, model_of, steps
from tests.support.matching import assert_same
from tests.support.oracle import onnxruntime_results

WIDTH = 32
WEIGHTS = {name: floats(WIDTH, WIDTH, seed=seed) / 4 for seed, name in enumerate(("wq", "wk", "wv", "w"))}
#: An encoder layer whose result is `h`. Its MLP takes batch and tokens as one axis, as with Gemm nodes.
LAYER = """
  heads = Constant<value_ints = [0, 0, 4, 8]>()  shape = Shape(x)  flat = Constant<value_ints = [-1, 32]>()
  q0 = MatMul(x, wq)  q1 = Reshape(q0, heads)  q = Transpose<perm = [0, 2, 1, 3]>(q1)
  k0 = MatMul(x, wk)  k1 = Reshape(k0, heads)  k = Transpose<perm = [0, 2, 3, 1]>(k1)
  v0 = MatMul(x, wv)  v1 = Reshape(v0, heads)  v = Transpose<perm = [0, 2, 1, 3]>(v1)
  s0 = MatMul(q, k)  s = Add(s0, mask)  p = Softmax(s)  a0 = MatMul(p, v)
  a1 = Transpose<perm = [0, 2, 1, 3]>(a0)  a = Reshape(a1, shape)  r = Add(a, x)  n = LayerNormalization(r, gain)
  m0 = Reshape(n, flat)  m1 = Gemm(m0, w, gain)  m2 = Tanh(m1)  m = Reshape(m2, shape)  h = Add(m, n)
"""


def encoder(head, outputs="y", sizes=("N", "S"), **constants):
    batch, length = sizes
    inputs = f"float[{batch}, {length}, {WIDTH}] x, float[{length}, {length}] mask"
    constants = {name: np.array(each) for name, each in {"tokens": [1], **constants}.items()}
    return model_of(f"g ({inputs}) => ({outputs}) {{ {LAYER} {head} }}", gain=floats(WIDTH), **WEIGHTS, **constants)


def feeds_of(batch, length):
    return {"x": floats(batch, length, WIDTH), "mask": floats(length, length)}


def rows(evaluator, feeds):
    """The rows of each GEMM in ascending order, and the queries of attention."""
    plan = steps(evaluator, feeds)
    (attention,) = (step for step in plan if step.kind == "attention")
    return sorted(step.sizes[0] for step in plan if step.kind == "gemm"), attention.sizes[1]


@pytest.mark.parametrize("sizes", [("N", "S"), (3, 40)], ids=["symbolic", "static"])
@pytest.mark.parametrize(
    ("head", "constants", "live"),
    [
        ("y = Gather<axis = 1>(h, token)", {"token": 0}, 1),
        ("y = Gather<axis = 1>(h, token)", {"token": -1}, 1),
        ("y = Slice(h, start, end, tokens)", {"start": [3], "end": [10]}, 7),
        ("a2 = Gather<axis = 1>(h, i)  b2 = Gather<axis = 1>(h, j)  y = Add(a2, b2)", {"i": 0, "j": 2}, 3),
        ("a2 = Gather<axis = 1>(h, i)  b2 = Gather<axis = 1>(h, j)  y = Add(a2, b2)", {"i": 0, "j": -1}, 40),
        ("a2 = Gather<axis = 1>(h, i)  b2 = ReduceMax<keepdims = 0>(h, tokens)  y = Add(a2, b2)", {"i": 0}, 40),
        ("i = ArgMax<keepdims = 0>(mask)  y = Gather<axis = 1>(h, i)", {}, 40),
    ],
    ids=["first", "last", "some", "two", "far apart", "pooled too", "chosen by data"],
)
def test_a_head_that_reads_some_tokens(head, constants, live, sizes):
    model, feeds = encoder(head, sizes=sizes, **constants), feeds_of(3, 40)
    evaluator = compiled(model)
    assert_same(evaluator.run(None, feeds), onnxruntime_results(model, feeds), 1e-4, 1e-4)
    assert rows(evaluator, feeds) == ([3 * live, 3 * live, 120, 120], live)


def test_an_output_keeps_all_its_rows():
    model, feeds = encoder("y = Gather<axis = 1>(h, token)", "y, n", token=0), feeds_of(3, 40)
    evaluator = compiled(model)
    assert_as_reference(evaluator, model, feeds, atol=1e-4)
    assert rows(evaluator, feeds) == ([3, 120, 120, 120], 40)


@settings(max_examples=12)
@given(st.integers(-6, 6), st.integers(-6, 9), st.sampled_from([0, 1, 2]), st.sampled_from([1, 1, 2, -1]))
def test_any_slice_at_any_size(start, end, axis, step):
    head = "y = Slice(h, start, end, axis, step)"
    model = encoder(head, start=[start], end=[end], axis=[axis], step=[step])
    evaluator = compiled(model)
    for sizes in (9, 21), (7, 50), (2, 4):
        assert_as_reference(evaluator, model, feeds_of(*sizes), atol=1e-4)


def test_an_index_out_of_range_is_an_error_in_a_dead_row_too():
    text = """g (int64[2, 9] x) => (y) <int64 first = {0}> {
      e = Gather(w, x)  h = MatMul(e, wq)  y = Gather<axis = 1>(h, first)
    }"""
    x = np.zeros((2, 9), int)
    x[1, 5] = WIDTH
    with pytest.raises(sx.Error, match="out of range"):
        compiled(model_of(text, **WEIGHTS)).run(None, {"x": x})
