"""Every class of kernel as an object file for macOS and Windows, through this system's copy of their loader."""

import inspect
import subprocess
import sys
from functools import cache
from pathlib import Path

import llvmlite.binding as llvm
import pytest

import sardonyx as sx
from sardonyx.backends.cpu import jit, target
from sardonyx.backends.cpu.codegen.binder import BinderKernel
from sardonyx.backends.cpu.codegen.builder import I64, POINTER, VOID, Kernel
from sardonyx.backends.cpu.codegen.runner import RunnerKernel, WorkerKernel
from sardonyx.backends.cpu.object_files import Import, imports_of
from sardonyx.backends.cpu.target import Target, host_target
from sardonyx.host import import_submodules
from tests.cpu.every_kernel import imports_with_underscores, run_all
from tests.cpu.stand_ins import recorded_kernels
from tests.support.models import parse

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="imitates other systems on Linux")

APPLE_SILICON = Target("arm64-apple-darwin24.0.0", "apple-m1", "", 16, 32)
INTEL_MAC = Target("x86_64-apple-darwin24.0.0", "haswell", "+avx2,+f16c", 32, 16)
WINDOWS = Target("x86_64-pc-windows-msvc", "haswell", "+avx2,+f16c", 32, 16)
#: Linux can call the code of the Mac that has its own processor, since their calling conventions agree.
SAME_MAC, OTHER_MAC = (INTEL_MAC, APPLE_SILICON) if host_target().is_x86 else (APPLE_SILICON, INTEL_MAC)


@pytest.fixture(scope="module")
def kernels():
    with pytest.MonkeyPatch.context() as patch:
        recorded = recorded_kernels(patch)
        run_all()
    return recorded | {RunnerKernel(), WorkerKernel(), BinderKernel()}


def test_the_graphs_need_every_class_of_kernel(kernels):
    """A new class needs a graph in every_kernel.py."""
    import_submodules(package := "sardonyx.backends.cpu")
    modules = [module for name, module in sys.modules.items() if name.startswith(package)]
    writers = {each for module in modules for _, each in inspect.getmembers(module) if hasattr(each, "write")}
    classes = {each for each in writers if "module" in inspect.signature(each.write).parameters} - {Kernel}
    assert classes == set(map(type, kernels))


def test_kernels_give_the_right_results_as_mach_o():
    command = sys.executable, "-m", "tests.cpu.every_kernel", SAME_MAC.triple
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "cffaedfe\n"), done.stderr


@pytest.mark.parametrize("system", [OTHER_MAC, WINDOWS], ids=lambda each: each.triple)
def test_kernels_compile_and_load(system, kernels, monkeypatch):
    monkeypatch.setattr(jit, "host_target", lambda: system)
    monkeypatch.setattr(jit, "_engine", cache(jit._engine.__wrapped__))
    monkeypatch.setattr(jit, "_loaded", {})
    monkeypatch.setattr(jit, "imports_of", imports_with_underscores)
    for index, kernel in enumerate(kernels):
        name = f"kernel_{index}"
        assert jit.load(name, jit.compile_kernel(kernel, system, name))


def test_a_large_frame_on_windows_reaches_chkstk_without_a_stub():
    class LargeFrame:
        def write(self, module, name):
            code, (function,) = module.function(name, [POINTER])
            code.call(function, VOID, code.allocate(I64.times(2048)))

    assert imports_of(jit.compile_kernel(LargeFrame(), WINDOWS)) == [Import("__chkstk", needs_stub=False)]


@pytest.mark.parametrize("system", [APPLE_SILICON, INTEL_MAC], ids=lambda each: each.triple)
def test_a_short_branch_to_the_c_library_is_found_in_mach_o(system):
    machine = jit._machine(system)
    near = llvm.Target.from_triple(machine.triple).create_target_machine(codemodel="small")
    module = llvm.parse_assembly("declare void @f()\ndefine void @g() { call void @f() ret void }")
    assert imports_of(near.emit_object(module)) == [Import("f", needs_stub=True)]
    assert imports_of(machine.emit_object(module)) == [Import("f", needs_stub=False)]


@pytest.mark.parametrize("triple", ["aarch64-pc-windows-msvc", "i686-pc-linux-gnu", "x86_64-unknown-freebsd14.0"])
def test_any_other_platform_is_refused_at_once(triple, monkeypatch):
    monkeypatch.setattr(llvm, "get_process_triple", lambda: triple)
    monkeypatch.setattr(target, "host_target", host_target.__wrapped__)
    model = parse("(float x) => (float y) { y = Neg(x) }")
    with pytest.raises(sx.Error, match=f'{triple}; use device="reference"'):
        sx.Evaluator(model)
    assert sx.Evaluator(model, "reference").run(None, {"x": 2.0}) == [-2]
