"""Weights are transformed one at a time, once for all specializations, and only what is packed is kept."""

import tracemalloc

import numpy as np

import sardonyx as sx
from sardonyx.ir.constants import Constant
from tests.cpu.plans import compiled, floats, model_of
from tests.support.matching import assert_same


def test_dequantized_weights_exist_one_at_a_time():
    count, size = 12, 1024
    layers = " ".join(f"r{i} = DequantizeLinear(w{i}, s)  h{i + 1} = MatMul(h{i}, r{i})" for i in range(count))
    weights = {f"w{i}": np.roll(np.eye(size, dtype=np.int8), i, 0) * 2 for i in range(count)}
    model = model_of(f"g (float[n, {size}] h0) => (h{count}) {{ {layers} }}", s=np.float32(0.5), **weights)
    evaluator, x = compiled(model, cache=False), floats(3, size)
    tracemalloc.start()
    try:
        (y,) = evaluator.run(None, {"h0": x})
        kept, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert_same([y], [np.roll(x, -sum(range(count)), 1)])
    assert peak - kept < 4 * (4 * size * size)


def test_a_second_specialization_computes_no_weight_again():
    calls = []

    class Neg(sx.Operator):
        def reference(self, x):
            calls.append(x.shape)
            return -x

        def infer(self, x):
            return x

    model = model_of("g (float[] x) => (y) { v = Neg(w)  y = MatMul(x, v) }", w=floats(40, 50))
    evaluator = sx.Evaluator(model, new_ops=[Neg], fallback=False)
    for x in (floats(3, 40), floats(7, 40)):
        assert_same(evaluator.run(None, {"x": x}), [x @ -floats(40, 50)], 1e-5, 1e-5)
    assert calls == [(40, 50)]


def test_a_long_chain_with_shared_operands_is_evaluated_once_each():
    calls = []

    def add(*arrays):
        calls.append(None)
        return sum(arrays) % 7

    chain = [Constant.of(np.array([0])), Constant.of(np.array([1]))]
    for _ in range(3000):
        chain.append(Constant.derived("add", add, chain[-2:], chain[0].dtype, (1,)))
    assert (chain[-1].evaluate().tolist(), len(calls)) == ([6], 3000)  # Fibonacci's numbers repeat after 16, modulo 7.
