"""The processor that code is generated for."""

from __future__ import annotations

import ctypes
import os
import re
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

import llvmlite.binding as llvm

from sardonyx.errors import InputError, UnsupportedError

#: The triples whose code has been loaded and run. On any other, a fault in either would end the process.
_PLATFORMS = re.compile(
    r"(x86_64|aarch64)-.*linux.*|(x86_64|arm64|aarch64)-apple-(darwin|macos).*|x86_64-.*-windows-.*"
)
_AVX2 = ("avx", "avx2", "fma", "f16c", "bmi", "bmi2")
#: ARM features that LLVM does not look for on Linux: the entry of the auxiliary vector that has each, and its bit.
_ARM_HWCAPS = {"dotprod": (16, 20), "i8mm": (26, 13)}


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    features: str
    vector_bytes: int
    vector_registers: int
    #: Bytes of L2 cache for each core. It affects only block sizes, and no machine code.
    cache_bytes: int = field(default=512 << 10, repr=False)

    @property
    def lanes(self) -> int:
        """How many float32 values a vector holds."""
        return self.vector_bytes // 4

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_linux(self) -> bool:
        return "linux" in self.triple

    @property
    def is_windows(self) -> bool:
        return "windows" in self.triple

    @property
    def has_integer_dot_products(self) -> bool:
        """Whether x86's pmaddwd and pmaddubsw exist at this target's vector width."""
        return self.has({32: "avx2", 64: "avx512bw"}.get(self.vector_bytes, "none"))

    @property
    def has_vnni(self) -> bool:
        """Whether it has vpdpbusd, a dot product of bytes that never saturates."""
        return self.has_integer_dot_products and (self.has("avx512vnni") or self.has("avxvnni"))

    @property
    def adds_bytes_in_int16(self) -> bool:
        """Whether its best dot product of bytes is pmaddubsw, which can saturate."""
        return self.has_integer_dot_products and not self.has_vnni

    @property
    def has_sdot(self) -> bool:
        """Whether it has ARM's dot product of signed bytes. LLVM lists no features on macOS, where all chips do."""
        return self.has("dotprod") or self.cpu.startswith("apple-m")

    @property
    def has_usdot(self) -> bool:
        """Whether it has ARM's dot product of unsigned with signed bytes."""
        return self.has("i8mm")

    @property
    def has_bfloat16_dot_products(self) -> bool:
        """Whether vdpbf16ps is there and pays. On AMD's cores it does twice the work of an FMA in the same time."""
        return self.has("avx512bf16") and self.has("sse4a") and self.vector_bytes == 64  # Only AMD has SSE4a.

    @property
    def converts_float16(self) -> bool:
        """Whether instructions convert float16. Otherwise LLVM would call a library that need not be there."""
        return self.has("f16c") or self.triple.startswith(("aarch64", "arm64"))

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")


AARCH64 = Target("aarch64-unknown-linux-gnu", "generic", "+neon", 16, 32)


def chosen_target() -> Target:
    """The host, or a subset of its features if `SARDONYX_CPU_TARGET` is "avx2" or "baseline"."""
    name = os.environ.get("SARDONYX_CPU_TARGET") or "host"
    host = host_target()
    if name == "host":
        return host
    if name == "baseline":
        return replace(host, cpu="x86-64", features="", vector_bytes=16, vector_registers=16) if host.is_x86 else host
    if name != "avx2":
        raise InputError(f"SARDONYX_CPU_TARGET must be host, avx2 or baseline, not {name!r}")
    if not all(map(host.has, _AVX2)):
        raise InputError(f"SARDONYX_CPU_TARGET is avx2, which this processor ({host.cpu}) lacks")
    features = ",".join(f"+{feature}" for feature in _AVX2)
    return replace(host, cpu="haswell", features=features, vector_bytes=32, vector_registers=16)


@cache
def host_target() -> Target:
    if not _PLATFORMS.fullmatch(triple := llvm.get_process_triple()):
        raise UnsupportedError(f'the cpu device cannot compile for {triple}; use device="reference"')
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot list them on some ARM systems; the processor's name implies them.
        features = ""
    host = Target(triple, llvm.get_host_cpu_name(), features, 16, 32, _cache_bytes())
    if host.is_linux and not host.is_x86:
        getauxval = ctypes.CFUNCTYPE(ctypes.c_ulong, ctypes.c_ulong)(("getauxval", ctypes.CDLL(None)))
        found = (f"+{name}" for name, (entry, bit) in _ARM_HWCAPS.items() if getauxval(entry) >> bit & 1)
        return replace(host, features=",".join(filter(None, (features, *found))))
    if not host.is_x86:
        return host
    if host.has("avx512f") and host.has("avx512bw"):
        return replace(host, features=f"{features},-prefer-256-bit", vector_bytes=64)
    return replace(host, vector_bytes=32 if host.has("avx2") else 16, vector_registers=16)


def _cache_bytes() -> int:
    try:
        size = Path("/sys/devices/system/cpu/cpu0/cache/index2/size").read_text()
        return min(max(int(size.strip().removesuffix("K")), 256), 2048) << 10
    except (OSError, ValueError):
        return Target.cache_bytes
