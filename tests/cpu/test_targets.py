"""Every kind of kernel, for processors that the host may not be."""

from dataclasses import replace

import numpy as np
import onnx
import pytest

import sardonyx as sx
from sardonyx.backends.cpu import jit
from sardonyx.backends.cpu.codegen.binder import BinderKernel
from sardonyx.backends.cpu.codegen.control import BranchKernel, ForLoopKernel
from sardonyx.backends.cpu.codegen.runner import RunnerKernel, WorkerKernel
from sardonyx.backends.cpu.target import AARCH64, Target, host_target
from tests.cpu.plans import compiled, floats
from tests.cpu.stand_ins import recorded_kernels
from tests.support.matching import assert_same
from tests.support.models import parse


def integers(dtype, low, high, *shape):
    return np.random.default_rng(shape).integers(low, high, shape).astype(dtype)


def gemm(m, k, n):
    return "p = MatMul(x, w)  y = Relu(p)", {"x": floats(m, k), "w": floats(k, n)}


#: Between them, every kernel class, and each way in which a loop reads, writes and reduces.
WORK = {
    "inline functions": (
        "e = Exp(x)  l = Log(e)  t = Tanh(l)  r = Erf(t)  s = Softplus(r)  y = Elu(s)",
        {"x": floats(5, 131)},
    ),
    "library calls": ("f = Floor(x)  s = Sin(f)  d = Cast<to = 11>(s)  y = Exp(d)", {"x": floats(67)}),
    "integers and booleans": (
        "q = Div(x, z)  less = Less(q, z)  y = Where(less, x, q)",
        {"x": integers(np.int8, -128, 128, 3, 77), "z": integers(np.int8, 1, 9, 77)},
    ),
    "transposing": ("t = Transpose(x)  y = Add(t, z)", {"x": floats(45, 150), "z": floats(150, 45)}),
    "row reduction": ("y = Softmax(x)", {"x": floats(9, 147)}),
    "short row reduction": ("y = LogSoftmax(x)", {"x": floats(50, 3)}),
    "column reduction": ("y = Softmax<axis = 0>(x)", {"x": floats(11, 83)}),
    "gather": ("y = GatherElements<axis = 1>(x, i)", {"x": floats(5, 9), "i": integers(np.int64, -9, 9, 5, 41)}),
    "scatter": (
        'y = ScatterND<reduction = "add">(x, i, u)',
        {"x": floats(5, 37), "i": integers(np.int64, 0, 5, 9, 1), "u": floats(9, 37)},
    ),
    "pooling": ("y = AveragePool<kernel_shape = [3, 2], pads = [1, 0, 1, 1]>(x)", {"x": floats(2, 21, 7, 9)}),
    **{f"GEMM {sizes}": gemm(*sizes) for sizes in ((1, 70, 5), (15, 33, 29), (23, 9, 47), (37, 600, 191))},
    "transposed A and B": ("y = Gemm<transA = 1, transB = 1>(x, w)", {"x": floats(53, 17), "w": floats(61, 53)}),
    "strided B": (
        'y = Einsum<equation = "ik,kjj->ij">(x, w)',
        {"x": floats(7, 19), "w": floats(19, 21, 21)},
    ),
    "integer GEMM": (
        "y = MatMulInteger(x, w)",
        {"x": integers(np.uint8, 0, 256, 13, 67), "w": integers(np.int8, -128, 128, 67, 59)},
    ),
    "convolution": ("y = Conv<pads = [1, 1, 1, 1]>(x, w)", {"x": floats(2, 5, 9, 11), "w": floats(27, 5, 3, 3)}),
    "Winograd": ("y = Conv<pads = [1, 0, 1, 2]>(x, w)", {"x": floats(2, 67, 21, 18), "w": floats(75, 67, 3, 3) / 24}),
    "depthwise": ("y = Conv<group = 19>(x, w)", {"x": floats(1, 19, 9, 8), "w": floats(19, 1, 3, 3)}),
    "attention": (
        "y = Attention<is_causal = 1>(q, k, v)",
        {"q": floats(1, 2, 45, 20), "k": floats(1, 2, 71, 20), "v": floats(1, 2, 71, 28)},
    ),
}
each_work = pytest.mark.parametrize(("body", "feeds"), WORK.values(), ids=WORK)

SAPPHIRE_RAPIDS = Target("x86_64-unknown-linux-gnu", "sapphirerapids", "+avx2,+avx512bw,-prefer-256-bit", 64, 32)
FOREIGN = {"aarch64": AARCH64, "avx512": SAPPHIRE_RAPIDS}
ELF_MACHINES = {AARCH64: 183, SAPPHIRE_RAPIDS: 62}


def run_in_shape_of(target, body, feeds):
    """LLVM splits vectors that are too wide and spills registers that are missing, so any shape runs here."""
    shaped = replace(host_target(), vector_bytes=target.vector_bytes, vector_registers=target.vector_registers)
    model = parse(f"({', '.join(feeds)}) => (y) {{ {body} }}", 23)
    for declared, value in zip(model.graph.input, feeds.values(), strict=True):
        code = onnx.helper.np_dtype_to_tensor_dtype(value.dtype)
        declared.type.CopyFrom(onnx.helper.make_tensor_type_proto(code, value.shape))
    evaluator = compiled(model, target=shaped, cache=False)
    assert_same(evaluator.run(None, feeds), sx.Evaluator(model, "reference").run(None, feeds), 1e-4, 1e-4)


def assert_compiles(kernel, target):
    code = jit.compile_kernel(kernel, target)
    assert (code[:4], code[18]) == (b"\x7fELF", ELF_MACHINES[target])


@each_work
@pytest.mark.parametrize("target", FOREIGN.values(), ids=FOREIGN)
def test_kernels_run_here_in_the_targets_shape_and_compile_for_it(target, body, feeds, monkeypatch):
    kernels = recorded_kernels(monkeypatch)
    run_in_shape_of(target, body, feeds)
    assert kernels
    for kernel in kernels:
        assert_compiles(kernel, target)


@pytest.mark.parametrize(
    "kernel",
    [RunnerKernel(), WorkerKernel(), ForLoopKernel(), BranchKernel(), BinderKernel()],
    ids=lambda each: type(each).__name__,
)
@pytest.mark.parametrize("target", FOREIGN.values(), ids=FOREIGN)
def test_the_runtime_compiles(target, kernel):
    assert_compiles(kernel, target)


@pytest.mark.skipif(host_target().is_x86, reason="needs an ARM processor; see .ci/arm")
def test_arms_dot_product_is_found_where_numpy_finds_it():
    assert host_target().has_sdot == np._core._multiarray_umath.__cpu_features__["ASIMDDP"]


def test_an_unknown_target_is_refused(monkeypatch):
    monkeypatch.setenv("SARDONYX_CPU_TARGET", "sse9")
    with pytest.raises(sx.Error, match=r"host, avx2 or baseline.*sse9"):
        compiled(parse("(float x) => (float y) { y = Neg(x) }"))
