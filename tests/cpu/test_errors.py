"""Bad input names its cause, also when it is a kernel that meets it."""

import numpy as np
import pytest

import sardonyx as sx
from tests.cpu.plans import floats
from tests.support.models import parse

LOOKUP = parse(
    "(float[5, 3] table, int64[n] ids) => (float[n, 3] y) { [embed] rows = Gather(table, ids)  y = Neg(rows) }"
)


def test_a_missing_input(device):
    with pytest.raises(sx.Error, match=r"'ids'.*missing"):
        sx.Evaluator(LOOKUP, device).run(None, {"table": floats(5, 3)})


def test_a_wrong_shape(device):
    with pytest.raises(sx.Error, match=r"'table'.*5, 4"):
        sx.Evaluator(LOOKUP, device).run(None, {"table": floats(5, 4), "ids": np.array([1])})


def test_shapes_that_clash_after_a_run_in_which_they_did_not(device):
    evaluator = sx.Evaluator(parse("(float[a, b] x, float[c, d] w) => (float[] y) { [mix] y = MatMul(x, w) }"), device)
    evaluator.run(None, {"x": floats(2, 7), "w": floats(7, 9)})
    with pytest.raises(sx.Error, match=r"'mix'.*2, 7.*6, 9"):
        evaluator.run(None, {"x": floats(2, 7), "w": floats(6, 9)})


def test_an_unknown_operator(device):
    with pytest.raises(sx.Error, match=r"Frobnicate.*'odd'"):
        sx.Evaluator(parse("(float x) => (float y) { [odd] y = Frobnicate(x) }"), device)


@pytest.mark.parametrize("index", [5, -6, 2**40, -(2**63)])
def test_an_index_out_of_range(device, index):
    evaluator, table = sx.Evaluator(LOOKUP, device), floats(5, 3)
    with pytest.raises(sx.Error, match=rf"'embed'.*{index}"):
        evaluator.run(None, {"table": table, "ids": np.array([0, index, 1])})
    (y,) = evaluator.run(None, {"table": table, "ids": np.array([0, -5, 4])})
    np.testing.assert_array_equal(y, -table[[0, 0, 4]])


def test_lanes_past_the_end_do_not_count_as_division_by_zero():
    evaluator = sx.Evaluator(parse("(int32[n] x, int32[n] z) => (int32[n] y) { y = Div(x, z) }"), fallback=False)
    for size in (1, 7, 19):
        x = np.arange(size, dtype=np.int32)
        np.testing.assert_array_equal(evaluator.run(None, {"x": x, "z": np.full_like(x, 2)})[0], x // 2)


@pytest.mark.traps
def test_a_stride_too_large_to_count_in_bytes(device):
    text = f"(float[1, 1, h, w] x) => (y) {{ y = MaxPool<kernel_shape = [2, 2], strides = [{2**63 - 1}, 2]>(x) }}"
    (y,) = sx.Evaluator(parse(text), device).run(None, {"x": np.arange(12, dtype=np.float32).reshape(1, 1, 3, 4)})
    np.testing.assert_array_equal(y, [[[[5, 7]]]])


@pytest.mark.parametrize("shape", [(0, 5, 0), (2, 5, 3)])
def test_a_window_far_wider_than_the_channels(device, shape):
    size, x = 2**31, floats(*shape)
    model = parse(f"(float[n, c, w] x) => (y) {{ y = LRN<size = {size}, alpha = {size}.0, beta = 1.0>(x) }}")
    (y,) = sx.Evaluator(model, device).run(None, {"x": x})
    np.testing.assert_allclose(y, x / (1 + (x * x).sum(1, keepdims=True)), rtol=1e-5)


def test_an_optimizer_with_state_of_another_type(device):
    model = parse("(float[3] x, float16[3] s) => (a, b, c) { a, b, c = sardonyx.training.Adadelta(x, x, s, x) }")
    model.opset_import.add(domain="sardonyx.training", version=1)
    with pytest.raises(sx.Error, match="'AvgSquaredGrad' is float16"):
        sx.Evaluator(model, device).run(None, {"x": floats(3), "s": np.ones(3, np.float16)})
