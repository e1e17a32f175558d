"""From a kernel's description to object code, and from that to an address. A process loads each kernel once."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterable
from functools import cache
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from sardonyx.backends.cpu.codegen.builder import Kernel, Module
from sardonyx.backends.cpu.object_files import imports_of
from sardonyx.backends.cpu.target import Target, host_target
from sardonyx.host import in_background
from sardonyx.ir.constants import digest
from sardonyx.runtime.cache import KERNELS, SOFTWARE

#: Part of every key in the cache.
TOOLCHAIN = f"{SOFTWARE} {llvmlite.__version__}"

_lock = threading.RLock()
_compiled: dict[tuple[Kernel, Target], tuple[str, bytes]] = {}
_loaded: dict[str, int] = {}

if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock._at_fork_reinit)  # type: ignore[attr-defined]


class NotCompilable(Exception):
    """A whole graph cannot run as native code here. The message says why."""


def address_of(kernel: Kernel, target: Target) -> int:
    return load(*object_code(kernel, target))


def object_code(kernel: Kernel, target: Target) -> tuple[str, bytes]:
    """The name of the kernel's function, which is also its key in the cache, and its object file."""
    if known := _compiled.get((kernel, target)):
        return known
    with _lock:
        if (known := _compiled.get((kernel, target))) is None:
            name = f"kernel_{digest(TOOLCHAIN, target, kernel)}"
            if (code := KERNELS.read(name)) is None:
                KERNELS.write(name, code := compile_kernel(kernel, target, name))
            known = _compiled[kernel, target] = name, code
        return known


def compile_in_background(kernels: Iterable[Kernel], target: Target) -> None:
    """Compiles on another thread. LLVM releases the GIL, so the caller's own work goes on meanwhile."""
    if missing := [kernel for kernel in kernels if (kernel, target) not in _compiled]:
        in_background(lambda: [object_code(kernel, target) for kernel in missing])


def load(name: str, code: bytes) -> int:
    """Raises `NotCompilable` for code that calls a function which cannot be linked."""
    with _lock:
        if name not in _loaded:
            engine = _engine()
            for each in imports_of(code):
                if each.needs_stub or not llvm.address_of_symbol(each.name):
                    raise NotCompilable(f"its code calls {each.name}, which cannot be linked in this process")
            engine.add_object_file(llvm.ObjectFileRef.from_data(code))
            engine.finalize_object()
            _loaded[name] = engine.get_function_address(name)
        return _loaded[name]


def loaded_kernels() -> int:
    return len(_loaded)


def compile_kernel(kernel: Kernel, target: Target, name: str = "kernel") -> bytes:
    """An object file. The IR is already vectorised and unrolled, so a few clean-up passes are all it needs."""
    kernel.write(source := Module(target), name)
    machine = _machine(target)
    module = llvm.parse_assembly(f"{_module_head(target)}\n{source}")
    module.verify()
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(1)))
    for function in module.functions if source.calls_library else ():
        if function.is_declaration and not function.name.startswith("llvm."):
            # Also for calls that LLVM's passes add, such as exp2 for pow.
            function.add_function_attribute("nonlazybind")
    return bytes(machine.emit_object(module))


@cache
def _module_head(target: Target) -> str:
    machine = _machine(target)
    return f'target datalayout = "{machine.target_data}"\ntarget triple = "{machine.triple}"'


@cache
def _machine(target: Target) -> Any:
    return _new_machine(target)


def _new_machine(target: Target) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()
    # LLVM's loader is dependable with ELF, also on Windows, but not with COFF.
    triple = f"{target.triple}-elf" if target.is_windows else target.triple
    # The C library may lie beyond the reach of a branch. Only on Linux do all calls of it go through the GOT; elsewhere
    # it takes the large code model to reach it, and on Windows to reach `__chkstk`, which large stack frames call.
    reloc, code_model = ("pic", "small") if target.is_linux else ("default", "large")
    return llvm.Target.from_triple(triple).create_target_machine(
        target.cpu, target.features, opt=2, reloc=reloc, codemodel=code_model, jit=True
    )


@cache
def _engine() -> Any:
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _new_machine(host_target()), use_lmm=True)
    # Workers run this code until the process ends, so it must outlive the interpreter's clean-up.
    engine.close = engine._dispose = lambda: None
    return engine
