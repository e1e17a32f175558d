"""Recurrences whose parts run on threads of their own, and those that must not be split."""

import numpy as np
import pytest

import sardonyx as sx
from tests.cpu.plans import compiled, floats, model_of, steps
from tests.random_graphs.thresholds import AS_LARGE
from tests.support.matching import assert_same
from tests.support.oracle import onnxruntime_results


def scans(evaluator, feeds):
    """For each, into how many parts it is split, and how many steps an iteration has."""
    return [(step.sizes[0], step.sizes[2]) for step in steps(evaluator, feeds) if step.kind == "scan"]


def layer(op_type, direction, hidden=48):
    ways, rows = 1 + (direction == "bidirectional"), {"LSTM": 4, "GRU": 3}[op_type] * hidden
    text = f"""g (float[T, B, 20] x, int32[B] lengths) => (y, h) {{
      y, h = {op_type}<hidden_size = {hidden}, direction = "{direction}">(x, w, r, "", lengths)
    }}"""
    return model_of(text, w=floats(ways, rows, 20) / 4, r=floats(ways, rows, hidden) / 8)


@pytest.mark.parametrize("threads", [2, 3, 4])
@pytest.mark.parametrize("direction", ["reverse", "bidirectional"])
@pytest.mark.parametrize("op_type", ["LSTM", "GRU"])
def test_one_plan_serves_batches_that_are_split_and_those_that_are_not(op_type, direction, threads, specializations):
    model = layer(op_type, direction)
    evaluator = compiled(model, cores=threads)
    for length, batch in ((40, 5), (2, 2), (40, 2), (41, 13)):
        feeds = {"x": floats(length, batch, 20), "lengths": (np.arange(batch, dtype=np.int32) * 7 - 1) % length + 1}
        assert_same(evaluator.run(None, feeds), onnxruntime_results(model, feeds), 1e-4, 1e-5)
    ((parts, _),) = scans(evaluator, feeds)
    assert parts == (threads + threads % 2 if direction == "bidirectional" else threads)
    assert specializations() == 1


def test_an_iteration_of_an_lstm_is_a_gemm_its_gates_and_a_copy_to_the_output():
    text = "g (float[5, 1, 20] x) => (y) { y = LSTM<hidden_size = 48>(x, w, r) }"
    evaluator = compiled(model_of(text, w=floats(1, 192, 20), r=floats(1, 192, 48)))
    assert scans(evaluator, {"x": floats(5, 1, 20)}) == [(1, 3)]


BODIES = {
    "rows apart": ("p = MatMul(s, w)  q = Add(p, x)  t = Softmax(q)", True),
    "a state that is read after its update": ("t = Add(s, x)  o = MatMul(s, w)", True),
    "transposed": ("p = Transpose(s)  t = Add(p, x)", False),
    "along the batch": ("q = Add(s, x)  t = Softmax<axis = 0>(q)", False),
    "as B of a GEMM": ("p = MatMul(x, s)  t = Tanh(p)", False),
    "one row for all": ("p = Gather(s, second)  t = Add(p, x)", False),
    "rows looked up": ("p = Gather(s, order)  t = Add(p, x)", False),
    "reversed": ("p = Slice(s, last, never, first, last)  t = Sub(x, p)", False),
}


@pytest.mark.parametrize(("body", "is_split"), BODIES.values(), ids=BODIES)
def test_only_independent_rows_are_split(body, is_split):
    stacked = "" if "o =" in body else "o = Neg(t)"
    text = f"""g (float[8, 8] start, float[30, 8, 8] xs) => (end, ys) {{
      end, ys = Scan(start, xs) <num_scan_inputs = 1,
        body = step (float[8, 8] s, float[8, 8] x) => (float[8, 8] t, float[8, 8] o) {{ {body}  {stacked} }}>
    }}"""
    numbers = {"second": 1, "order": [3, 1, 7, 0, 0, 6, 2, 5], "last": [-1], "never": [-99], "first": [0]}
    model = model_of(text, w=floats(8, 8), **{name: np.array(value) for name, value in numbers.items()})
    feeds = {"start": floats(8, 8), "xs": floats(30, 8, 8) / 4}
    evaluator = compiled(model, cores=2, **AS_LARGE)
    assert_same(evaluator.run(None, feeds), onnxruntime_results(model, feeds), 1e-4, 1e-4)
    assert scans(evaluator, feeds)[0][0] == 1 + is_split


def test_trained_weights_are_packed_once_for_all_parts():
    model, feeds = layer("LSTM", "bidirectional"), {"x": floats(30, 6, 20), "lengths": np.full(6, 30, np.int32)}
    target, optimizer = floats(30, 2, 6, 48), sx.optim.SGD(1.0)
    ours, reference = (
        sx.Trainer(model, "mse", optimizer, device=each, threads=4, fallback=False) for each in ("cpu", "reference")
    )
    for _ in range(2):
        assert ours.step(feeds, target) == pytest.approx(reference.step(feeds, target), 1e-5)
    assert_same([*ours.weights.values()], [*reference.weights.values()], 1e-4, 1e-6)
    assert [(step.kind, step.sizes) for step in ours.plan(feeds, target)].count(("pack", (48, 192))) == 2


@pytest.mark.parametrize("iterations", [0, 1, 6])
def test_a_recurrent_weights_gradient_is_one_gemm_after_the_scan(device, iterations):
    """With s = s @ w + x and w = 2 I, the state before each iteration and its gradient are known."""
    text = """g (float[3, 4] start, float[T, 3, 4] xs, float[4, 4] w) => (float[3, 4] end) {
      end = Scan(start, xs) <num_scan_inputs = 1,
        body = step (float[3, 4] s, float[3, 4] x) => (float[3, 4] t) { p = MatMul(s, w)  t = Add(p, x) }>
    }"""
    model = sx.grad(model_of(text), "end", ["w"])
    state, xs, expected = floats(3, 4), floats(iterations, 3, 4), np.zeros((4, 4), np.float32)
    feeds = {"start": state, "xs": xs, "w": 2 * np.eye(4, dtype=np.float32)}
    for iteration, x in enumerate(xs):
        expected += state.T @ np.full((3, 4), 2.0 ** (iterations - 1 - iteration))
        state = 2 * state + x
    assert_same(sx.Evaluator(model, device).run(["w_grad"], feeds), [expected], 1e-5, 1e-5)
    assert [node.op_type for node in model.graph.node].count("MatMul") == 1


REDUCING = {
    "Softmax": "a = Softmax(h)",
    "LogSoftmax": "a = LogSoftmax<axis = 0>(h)",
    "LayerNormalization": "a = LayerNormalization(h, gain)",
    "a mean": "m = ReduceMean(h, last)  a = Sub(h, m)",
    "a maximum": "m = ReduceMax(h)  a = Div(h, m)",
}


@pytest.mark.parametrize("body", REDUCING.values(), ids=REDUCING)
def test_a_body_keeps_its_reduction_beside_a_value_with_two_uses(body):
    text = f"""g (float[3, 4] start, float[5, 3, 4] xs) => (float[3, 4] end, ys) {{
      end, ys = Scan(start, xs) <num_scan_inputs = 1,
        body = step (float[3, 4] h, float[3, 4] x) => (float[3, 4] n, float[3, 4] o) {{
          {body}  n = Add(a, x)  o = Identity(x) }}>
    }}"""
    model, feeds = model_of(text, gain=floats(4), last=np.array([-1])), {"start": floats(3, 4), "xs": floats(5, 3, 4)}
    for each in (model, sx.grad(model, "end", ["start", "xs"])):
        assert_same(compiled(each).run(None, feeds), onnxruntime_results(each, feeds), 1e-4, 1e-5)
