"""Running another processor's micro-kernels here, with a portable stand-in for each instruction that the host lacks.

Lowering, packing and the tile shapes are that processor's own. Each stand-in follows the manual's definition.
"""

from dataclasses import dataclass
from functools import partial

import llvmlite.binding as llvm

from sardonyx.backends.cpu import jit
from sardonyx.backends.cpu.codegen.builder import FLOAT, I16, I32, Code, Module
from sardonyx.backends.cpu.target import Target, host_target

_X86, _ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
#: Each with the instruction that its GEMM of bytes must compile to.
PROCESSORS = {
    "AVX-512 VNNI": (
        Target(
            _X86, "znver4", "+avx2,+f16c,+avx512bw,+avx512vnni,+avx512vbmi,+avx512bf16,+sse4a,-prefer-256-bit", 64, 32
        ),
        r"vpdpbusd\s.*zmm",
    ),
    "AVX-VNNI": (Target(_X86, "alderlake", "+avx2,+f16c,+avxvnni", 32, 16), r"\{vex\}\s+vpdpbusd\s.*ymm"),
    "AVX-512": (Target(_X86, "skylake-avx512", "+avx2,+f16c,+avx512bw,-prefer-256-bit", 64, 32), r"vpmaddwd\s.*zmm"),
    "ARM dotprod": (Target(_ARM, "generic", "+neon,+dotprod", 16, 32), r"\ssdot\s"),
    "ARM i8mm": (Target(_ARM, "generic", "+neon,+dotprod,+i8mm", 16, 32), r"\susdot\s"),
    "ARM": (Target(_ARM, "generic", "+neon", 16, 32), r"\ssmull|\ssmlal"),
}


@dataclass(frozen=True)
class Imitation(Target):
    """The host, claiming another processor's features."""

    claimed: str = ""

    def has(self, feature):
        return f"+{feature}" in self.claimed.split(",") or (feature == "f16c" and super().has(feature))


def recorded_kernels(monkeypatch):
    """A set that collects the kernels which are linked from now on."""
    kernels, object_code = set(), jit.object_code
    monkeypatch.setattr(jit, "object_code", lambda kernel, *rest: kernels.add(kernel) or object_code(kernel, *rest))
    return kernels


def assembly(kernel, target):
    kernel.write(module := Module(target), "kernel")
    return jit._machine(target).emit_assembly(llvm.parse_assembly(str(module)))


def imitate(target, monkeypatch):
    host, call = host_target(), Code.call

    def call_or_stand_in(code, function, result, *arguments):
        if isinstance(code.target, Imitation) and isinstance(function, str):
            for name, stand_in in _STAND_INS.items():
                if name in function:
                    return _outlined(code, function, result, stand_in, arguments)
        return call(code, function, result, *arguments)

    monkeypatch.setattr(Code, "call", call_or_stand_in)
    monkeypatch.setattr(Code, "opaque", lambda code, value: value)
    shape = target.vector_bytes, target.vector_registers
    return Imitation(host.triple, host.cpu, host.features, *shape, claimed=target.features)


def _outlined(code, name, result, stand_in, arguments):
    """Calls the stand-in as a function, which compiles much faster than hundreds of copies of it."""
    functions = vars(code.module).setdefault("stand_ins", {})
    if name not in functions:
        types = [each.type for each in arguments]
        body, parameters = code.module.function(f"portable.{name}", types, result, internal=True)
        body.ret(stand_in(*parameters))
        functions[name] = body.address
    return code.call(functions[name], result, *arguments)


def _adjacent_sums(a, b, count, a_extension="sext"):
    products = a.convert(a_extension, I32) * b.convert("sext", I32)
    first, *others = (products.shuffle(range(start, products.type.lanes, count)) for start in range(count))
    return sum(others, first)


def _dot(a_extension, sums, a, b):
    return sums + _adjacent_sums(a, b, 4, a_extension)


def _pmaddubsw(a, b):
    saturated = a.code.minimum(a.code.maximum(_adjacent_sums(a, b, 2, "zext"), -32768), 32767)
    return saturated.convert("trunc", a.type._replace(element="i16"))


def _pshufb(table, indices):
    """For indices below 16. Each 16 lanes pick from their own part of the table."""
    code, lanes = table.code, range(table.type.lanes)
    picks = (indices.lane(lane) + lane // 16 * 16 for lane in lanes)
    return code.vector([code.emit(table.type.times(1), f"extractelement {table}, {each}") for each in picks])


def _vpermi2b(first, indices, second):
    code, table = first.code, first.shuffle(range(128), second)
    picks = (indices.lane(lane) & 127 for lane in range(64))
    return code.vector([code.emit(table.type.times(1), f"extractelement {table}, {each}") for each in picks])


def _vdpbf16ps(sums, *operands):
    a, b = ((each.convert("bitcast", I16).convert("zext", I32) << 16).convert("bitcast", FLOAT) for each in operands)
    products, lanes = a * b, a.type.lanes
    return sums + products.shuffle(range(1, lanes, 2)) + products.shuffle(range(0, lanes, 2))


_STAND_INS = {
    ".pshuf.b": _pshufb,
    ".vpermi2var.qi.": _vpermi2b,
    ".dpbf16ps.": _vdpbf16ps,
    ".vpdpbusd.": partial(_dot, "zext"),
    ".usdot.": partial(_dot, "zext"),
    ".sdot.": partial(_dot, "sext"),
    **dict.fromkeys((".pmadd.wd", ".pmaddw.d."), partial(_adjacent_sums, count=2)),
    **dict.fromkeys((".pmadd.ub.sw", ".pmaddubs.w."), _pmaddubsw),
}
