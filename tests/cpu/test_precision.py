"""Long sums, whose rounding errors add up."""

import numpy as np
import pytest

import sardonyx as sx
from tests.cpu.plans import compiled
from tests.support.models import parse

LENGTH = 1_000_003


@pytest.mark.parametrize("body", ["y = MatMul(ones, x)", "y = ReduceSum<keepdims = 0>(x, first)"])
def test_a_million_equal_terms(body):
    model = parse(f"(float[n] ones, float[n, 2] x) => (float[2] y) <int64[1] first = {{0}}> {{ {body} }}")
    feeds = {"ones": np.ones(LENGTH, np.float32), "x": np.full((LENGTH, 2), 0.1, np.float32)}
    np.testing.assert_allclose(compiled(model).run(None, feeds)[0], LENGTH / 10, rtol=1e-6)


def test_a_softmax_whose_sum_exceeds_float16(device):
    evaluator = sx.Evaluator(parse("(float16[n] x) => (float16[n] y) { y = Softmax(x) }"), device, fallback=False)
    np.testing.assert_array_equal(evaluator.run(None, {"x": np.zeros(2**17, np.float16)})[0], 2.0**-17)
