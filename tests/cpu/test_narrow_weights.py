"""bfloat16, weights that stay 16 bits wide, and the precisions that a user may ask for."""

import re

import numpy as np
import pytest

import sardonyx as sx
from sardonyx.backends.cpu import jit
from sardonyx.backends.cpu.codegen.gemm_blocks import MacroKernel
from sardonyx.backends.cpu.options import CpuOptions
from sardonyx.backends.cpu.target import host_target
from sardonyx.ir.dtypes import FLOAT16
from sardonyx.ir.narrow import BFLOAT16
from tests.cpu.plans import assert_as_reference, compiled, floats, kinds, model_of, optimized_plan
from tests.cpu.stand_ins import PROCESSORS, assembly, imitate, recorded_kernels
from tests.support.oracle import onnxruntime_results

needs_float16 = pytest.mark.skipif(not host_target().converts_float16, reason="this processor cannot convert float16")


def test_every_bfloat16_is_converted_exactly():
    every = np.arange(2**16, dtype=np.uint32) << 16
    near = (every[:, None] + np.uint32([0, 0x7FFF, 0x8000, 0x8001, 0xFFFF])).ravel().view(np.float32)
    model = model_of("g (bfloat16[N] x, float[M] near) => (y, z) { y = Cast<to = 1>(x)  z = Cast<to = 16>(near) }")
    y, z = compiled(model).run(None, {"x": (every >> 16).astype(np.uint16).view(BFLOAT16), "near": near})
    np.testing.assert_array_equal(y.view(np.uint32), every)
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(z.astype("f"), near.astype(BFLOAT16).astype("f"))


@pytest.mark.parametrize(("dtype", "power"), [("int32", 30), ("int64", 62), ("uint64", 63), ("double", 40)])
def test_a_wide_number_is_rounded_to_bfloat16_once(dtype, power):
    tie, evaluator = (
        2**power + 2 ** (power - 8),
        compiled(model_of(f"g ({dtype}[N] x) => (y) {{ y = Cast<to = 16>(x) }}")),
    )
    for sign in (1,) if dtype == "uint64" else (1, -1):
        (y,) = evaluator.run(None, {"x": np.array([sign * each for each in (tie, tie + 1, 3)], dtype)})
        assert y.astype("d").tolist() == [sign * each for each in (2**power, 2**power + 2 ** (power - 7), 3)]


def test_a_bfloat16_model():
    text = """g (int64[N] x) => (y) {
        e = Gather(table, x)  p = Gemm<transB = 1>(e, w)  s = Add(p, e)  both = Concat<axis = 0>(s, e)
        padded = Pad(both, pads, one)  n = LayerNormalization(padded, gain)  y = Softmax(n) }"""
    weights = {"table": floats(50, 40), "w": floats(40, 40) / 6, "gain": floats(40), "one": np.array(1.5)}
    model = model_of(text, pads=np.array([1, 0, 0, 0]), **{name: w.astype(BFLOAT16) for name, w in weights.items()})
    for _ in range(2):  # The second comes from the cache.
        assert_as_reference(compiled(model), model, {"x": np.arange(-9, 9)}, 2e-2, 1e-5)


@pytest.mark.parametrize("dtype", [pytest.param(FLOAT16, marks=needs_float16), BFLOAT16], ids=str)
@pytest.mark.parametrize(
    ("node", "x", "w"),
    [
        ("y = MatMul(x, wide)", (13, 70), (70, 67)),
        ("y = Gemm<transB = 1>(x, wide)", (1, 70), (67, 70)),
        ("y = Conv<strides = [2, 1]>(x, wide)", (1, 9, 7, 6), (35, 9, 3, 3)),
        ("i = Cast<to = 7>(x)  y = Gather(wide, i)", (5,), (70, 67)),
    ],
    ids=["MatMul", "Gemm", "Conv", "Gather"],
)
def test_weights_stay_narrow(dtype, node, x, w):
    text = f"g (float{list(x)} x) => (y) {{ wide = Cast<to = 1>(w)  {node} }}"
    model = model_of(text, w=(weight := floats(*w).astype(dtype)))
    evaluator = compiled(model)
    assert_as_reference(evaluator, model, {"x": floats(*x)}, atol=1e-4)
    read = [buffer for step in optimized_plan(model, x=x).steps for buffer in step.reads() if buffer.constant]
    assert [buffer.dtype for buffer in read] == [dtype]
    assert evaluator.run(["w"], {})[0].tobytes() == weight.tobytes()


@pytest.mark.parametrize("dtype", [pytest.param(FLOAT16, marks=needs_float16), BFLOAT16], ids=str)
@pytest.mark.parametrize("name", ["AVX-512", "ARM"])
def test_narrow_weights_in_the_tiles_of_other_processors(dtype, name, monkeypatch):
    text = """g (float[13, 70] x) => (y) {
        a = Cast<to = 1>(w)  b = Cast<to = 1>(v)  h = MatMul(x, a)  y = Gemm<transB = 1>(h, b) }"""
    model = model_of(text, w=(floats(70, 123) / 8).astype(dtype), v=(floats(59, 123) / 8).astype(dtype))
    target, kernels = PROCESSORS[name][0], recorded_kernels(monkeypatch)
    with monkeypatch.context() as patch:
        assert_as_reference(
            compiled(model, 1, target=imitate(target, patch), cache=False), model, {"x": floats(13, 70)}
        )
    assert any(isinstance(each, MacroKernel) and each.config.weight_format.types.b == dtype for each in kernels)
    assert all(jit.compile_kernel(kernel, target).startswith(b"\x7fELF") for kernel in kernels)


NETWORK = model_of(
    """g (float[N, 12, 6, 5] x) => (y) {
        c = Conv<pads = [1, 0, 1, 0], strides = [2, 1]>(x, kernel, shift)  r = Relu(c)  flat = Flatten(r)
        h = Gemm<transB = 1, alpha = 0.5, beta = 2.0>(flat, w, bias)  y = MatMul(h, v) }""",
    kernel=floats(20, 12, 3, 3) * np.logspace(-2, 0, 20, dtype="f")[:, None, None, None],
    shift=floats(20),
    w=floats(50, 180),
    bias=floats(50),
    v=floats(50, 37) * (np.arange(37) > 0).astype("f"),
)


def relative_error(evaluator, batch=3):
    feeds = {"x": floats(batch, 12, 6, 5)}
    (y,), (expected,) = evaluator.run(None, feeds), onnxruntime_results(NETWORK, feeds)
    return np.linalg.norm(y - expected) / np.linalg.norm(expected)


def test_each_precision_has_its_own_error_and_artifact():
    for precision, low, high in (("bfloat16", 5e-4, 8e-3), ("int8", 8e-3, 3e-2), ("float32", 0, 1e-6)):
        evaluator = sx.Evaluator(NETWORK, fallback=False, precision=precision)
        assert all(low <= relative_error(evaluator, batch) < high for batch in (3, 1))
        assert kinds(evaluator, {"x": (3, 12, 6, 5)}).count("integer gemm") == 3 * (precision == "int8")


def test_int8_rows_do_not_affect_each_other():
    evaluator = sx.Evaluator(
        model_of("g (float[N, 64] x) => (y) { y = MatMul(x, w) }", w=floats(64, 9)), fallback=False, precision="int8"
    )
    x = floats(6, 64) * np.float32([[1], [1e30], [1e-30], [0], [1], [1]])
    x[4, 0], x[5, 0] = np.nan, np.inf
    (y,) = evaluator.run(None, {"x": x})
    for row, exact in zip(y[:4], x[:4].astype("d") @ floats(64, 9), strict=True):
        assert np.linalg.norm(row - exact) <= 0.03 * np.linalg.norm(exact)
    assert not np.isfinite(y[4:]).any()


def test_bfloat16_dot_products(monkeypatch):
    target, kernels = PROCESSORS["AVX-512 VNNI"][0], recorded_kernels(monkeypatch)
    with monkeypatch.context() as patch:
        options = CpuOptions(target=imitate(target, patch), cache=False)
        assert (
            relative_error(sx.Evaluator(NETWORK, threads=1, fallback=False, precision="bfloat16", options=options))
            < 8e-3
        )
    gemms = [kernel for kernel in kernels if isinstance(kernel, MacroKernel)]
    assert {each.config.weight_format.name for each in gemms} == {"bfloat16"}
    assert re.search(r"vdpbf16ps\s.*zmm", assembly(gemms[0], target))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"precision": "fp16"}, "'bfloat16' or 'int8'"), ({"precision": "int8", "device": "reference"}, "the cpu device")],
)
def test_a_precision_that_cannot_be_given_is_refused(arguments, message):
    with pytest.raises(sx.Error, match=message):
        sx.Evaluator(NETWORK, **arguments)
