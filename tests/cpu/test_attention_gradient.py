"""Attention's gradient in float32 has a rule and a kernel of its own.

In float64 it is derived from the decomposition, which finite differences judge, and so that is the oracle here.
"""

from dataclasses import replace

import numpy as np
import onnx
import pytest

import sardonyx as sx
from sardonyx.backends import open_device
from sardonyx.backends.cpu import jit
from sardonyx.backends.cpu.options import CpuOptions
from sardonyx.backends.cpu.target import host_target
from tests.cpu.plans import floats, model_of
from tests.cpu.stand_ins import PROCESSORS, recorded_kernels
from tests.cpu.test_attention import model_of as node_model
from tests.cpu.test_attention import random_attention
from tests.support.matching import assert_same


def trainer_of(model, feeds, trained, dtype, device="cpu", threads=None):
    """The inputs become weights, and one step of this trainer subtracts their gradient."""
    model = onnx.ModelProto.FromString(model.SerializeToString())
    del model.graph.input[:]
    for name, array in feeds.items():
        model.graph.initializer.append(
            onnx.numpy_helper.from_array(array.astype(dtype) if array.dtype.kind == "f" else array, name)
        )
    return sx.Trainer(
        model,
        lambda y, t: y.builder.ReduceSum(y * t, keepdims=0),
        sx.optim.SGD(1.0),
        trained,
        "y",
        device,
        threads,
        fallback=False,
    )


def gradients(model, feeds, trained="qkv", dtype=np.float32, **options):
    """With the kinds of the steps that computed them."""
    trainer = trainer_of(model, feeds, [*trained], dtype, **options)
    target = floats(*trainer.predict({}).shape).astype(dtype)
    trainer.step({}, target)
    kinds = {step.kind for step in trainer.plan({}, target)}
    return [(feeds[name] - trainer.weights[name]).astype(np.float32) for name in trained], kinds


def assert_as_in_float64(model, feeds, trained="qkv", **options):
    ours, kinds = gradients(model, feeds, trained, **options)
    assert_same(ours, gradients(model, feeds, trained, np.float64, device="reference")[0], 1e-4, 1e-4)
    return kinds


@pytest.mark.parametrize("seed", range(18))
def test_random_attention(seed):
    model, feeds = random_attention(seed)
    is_capped = any(each.name == "softcap" for each in model.graph.node[0].attribute)
    assert ("attention gradient" in assert_as_in_float64(model, feeds)) != is_capped
    assert_as_in_float64(model, feeds, device="reference")


def causal(queries, keys, size=20, value_size=48):
    feeds = {"q": floats(2, 4, queries, size), "k": floats(2, 2, keys, size), "v": floats(2, 2, keys, value_size)}
    return node_model("Attention", {**feeds, "m": floats(queries, keys)}, is_causal=1)


@pytest.mark.parametrize("processor", ["AVX-512", "ARM"])
def test_other_processors(processor, monkeypatch):
    target, kernels = PROCESSORS[processor][0], recorded_kernels(monkeypatch)
    shaped = replace(host_target(), vector_bytes=target.vector_bytes, vector_registers=target.vector_registers)
    options = CpuOptions(target=shaped, cache=False)
    monkeypatch.setattr(
        "sardonyx.training.trainer.open_device",
        lambda name, *rest, **more: open_device(name, *rest, **more, options=options if name == "cpu" else None),
    )
    assert "attention gradient" in assert_as_in_float64(*causal(85, 90))
    assert all(jit.compile_kernel(kernel, target) for kernel in [*kernels] if "Attention" in repr(kernel))


def test_a_trained_bias_keeps_the_weights():
    assert "attention gradient" not in assert_as_in_float64(*causal(9, 9), trained="qkvm")


def test_the_result_does_not_depend_on_the_threads():
    assert_same(*(gradients(*causal(150, 150), threads=each)[0] for each in (1, 2)), 0, 0)


def test_exported_attention_trains_in_memory_that_is_linear_in_the_length():
    text = """g (float[N, 2, S, 8] x, float[N, 1, 1, S] mask) => (y) <float root = {2.8}> {
      q = MatMul(x, wq)  k = MatMul(x, wk)  kt = Transpose<perm = [0, 1, 3, 2]>(k)
      s0 = MatMul(q, kt)  s1 = Div(s0, root)  s = Add(s1, mask)  p = Softmax(s)  y = MatMul(p, x)
    }"""
    trainer = sx.Trainer(model_of(text, wq=floats(8, 8), wk=floats(8, 8, seed=1)), "mse", fallback=False)
    x = floats(1, 2, 2000, 8)
    first, *_ = trainer.plan({"x": x, "mask": floats(1, 1, 1, 2000)}, x)
    assert first.arena_bytes < 2000 * 2000 * 4 / 2
