"""No library call, even one that LLVM adds, may abort the process. And scalars are arguments of kernels, not code."""

from dataclasses import dataclass, replace

import numpy as np
import pytest

from sardonyx.backends.cpu import jit
from sardonyx.backends.cpu.codegen.builder import FLOAT, POINTER
from sardonyx.backends.cpu.object_files import Import, imports_of
from sardonyx.backends.cpu.target import AARCH64, Target, host_target
from tests.cpu.plans import compiled, floats, model_of

LINUX = Target("x86_64-unknown-linux-gnu", "x86-64", "", 16, 16)


@dataclass(frozen=True)
class Calls:
    function: str

    def write(self, module, name):
        code, (data,) = module.function(name, [POINTER])
        code.store(data, code.call(self.function, FLOAT, code.constant(2, FLOAT), code.load(data, FLOAT)))


@pytest.mark.parametrize("target", [LINUX, AARCH64, replace(AARCH64, triple="arm64-apple-darwin")], ids=str)
def test_a_call_that_llvm_adds_is_found_and_needs_no_stub(target):
    assert imports_of(jit.compile_kernel(Calls("powf"), target)) == [Import("exp2f", needs_stub=False)]


def test_a_call_that_needs_a_stub_is_found():
    class Direct(Calls):
        def write(self, module, name):
            super().write(module, name)
            module.declarations["f"] = "declare hidden float @f(float, float)"

    assert imports_of(jit.compile_kernel(Direct("f"), LINUX)) == [Import("f", needs_stub=True)]


def test_code_that_calls_a_missing_function_is_not_loaded():
    with pytest.raises(jit.NotCompilable, match="no_such_function"):
        jit.address_of(Calls("no_such_function"), host_target())


@pytest.mark.parametrize("target", ["host", "baseline"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("number", [0, 1, 2, 4, 0.5, 10, -1, -2, np.e, np.inf])
def test_stored_bases_and_exponents(number, dtype, target, monkeypatch):
    monkeypatch.setenv("SARDONYX_CPU_TARGET", target)
    model, x = (
        model_of("g (x) => (y, z) { y = Pow(c, x)  z = Pow(x, c) }", c=dtype(number)),
        np.arange(-4, 5, 0.5, dtype),
    )
    with np.errstate(all="ignore"):
        expected = dtype(number) ** x, x ** dtype(number)
    np.testing.assert_allclose(compiled(model).run(None, {"x": x}), expected, 1e-6)


@pytest.mark.parametrize(
    ("body", "function", "dtype"),
    [
        ("s = Sub(x, c)  y = Div(s, c)", lambda x, c: (x - c) / c, np.float32),
        ("y = LeakyRelu<alpha = {}>(x)", lambda x, c: np.where(x < 0, x * c, x), np.float32),
        ("y = Min(x, c)", np.minimum, np.float64),
        ("y = Mul(x, c)", np.multiply, np.int8),
    ],
)
def test_scalars_that_differ_share_a_kernel(body, function, dtype):
    x, counts = (floats(37) * 20).astype(dtype), set()
    for number in map(dtype, (3, -7.25, 11.5, 100)):
        model = model_of(f"g (x) => (y) {{ {body.format(float(number))} }}", c=number)
        np.testing.assert_array_equal(compiled(model).run(None, {"x": x})[0], function(x, number))
        counts.add(jit.loaded_kernels())
    assert len(counts) == 1
