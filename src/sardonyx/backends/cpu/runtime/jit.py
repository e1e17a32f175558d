"""From a kernel's description to the address of its machine code. A process loads each kernel once."""

from __future__ import annotations

import hashlib
import os
import threading
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from sardonyx.backends.cpu import codegen
from sardonyx.backends.cpu.codegen.ir import Kernel, Module
from sardonyx.backends.cpu.runtime import cache as disk
from sardonyx.backends.cpu.target import Target, host_target

_lock = threading.Lock()
_loaded: dict[str, int] = {}

if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def address_of(kernel: Kernel, target: Target) -> int:
    # The text is the identity, and not the kernel's own equality, to which 0.0 and -0.0 are the same.
    key = hashlib.sha256(_identity(target) + repr(kernel).encode()).hexdigest()
    with _lock:
        if key not in _loaded:
            name = f"kernel_{key}"
            if (code := disk.read(key)) is None:
                disk.write(key, code := compile_kernel(kernel, target, name))
            _engine().add_object_file(llvm.ObjectFileRef.from_data(code))
            _engine().finalize_object()
            _loaded[key] = _engine().get_function_address(name)
        return _loaded[key]


def loaded_kernels() -> int:
    return len(_loaded)


def compile_kernel(kernel: Kernel, target: Target, name: str = "kernel") -> bytes:
    """An object file. The IR is already vectorised and unrolled, so a few clean-up passes are all it needs."""
    kernel.write(source := Module(target), name)
    machine = _machine(target)
    module = llvm.parse_assembly(str(source))
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(1)))
    return bytes(machine.emit_object(module))


@cache
def _identity(target: Target) -> bytes:
    """All that a kernel's code depends on, besides its description."""
    sources = (*sorted(Path(codegen.__file__).parent.glob("*.py")), Path(__file__))
    return hashlib.sha256(
        f"{llvmlite.__version__} {target}".encode() + b"".join(map(Path.read_bytes, sources))
    ).digest()


@cache
def _machine(target: Target) -> Any:
    return _new_machine(target)


def _new_machine(target: Target) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()
    return llvm.Target.from_triple(target.triple).create_target_machine(
        target.cpu, target.features, opt=2, reloc="pic", codemodel="small", jit=True
    )


@cache
def _engine() -> Any:
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _new_machine(host_target()), use_lmm=True)
    # Workers run this code until the process ends, so it must outlive the interpreter's clean-up.
    engine.close = engine._dispose = lambda: None
    return engine
