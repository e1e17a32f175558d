"""What the hardware is, and the most that it can do: the yardsticks for shares of peak."""

import contextlib
import ctypes
import platform
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, reduce
from operator import add
from pathlib import Path

import numpy as np

from benchmarks.measuring import seconds
from sardonyx.backends.cpu import jit
from sardonyx.backends.cpu.codegen.builder import FLOAT, I64, POINTER
from sardonyx.backends.cpu.target import chosen_target

#: Enough independent sums to hide the latency of two FMA units, and few enough for 16 registers.
_SUMS = 12
_STREAMS = 4


@dataclass(frozen=True)
class _MultiplyAdds:
    """Arithmetic that stays in registers."""

    def write(self, module, name):
        code, (data, count) = module.function(name, [POINTER, I64])
        vector, width = FLOAT.times(module.target.lanes), module.target.vector_bytes
        factor = code.load(data, vector)
        sums = [code.variable(code.load(data + (1 + index) * width, vector)) for index in range(_SUMS)]
        for _ in code.loop(0, count):
            for total in sums:
                total.value = code.intrinsic("fmuladd", total.value, factor, factor)
        code.store(data + width, reduce(add, (total.value for total in sums)))


@dataclass(frozen=True)
class _Streams:
    """Memory traffic like an optimizer's: several arrays are read and written in place, side by side."""

    def write(self, module, name):
        code, (data, size) = module.function(name, [POINTER, I64])
        starts = [data + size * stream for stream in range(_STREAMS)]
        for offset in code.loop(0, size, module.target.vector_bytes):
            for address in (start + offset for start in starts):
                code.store(address, code.load(address, FLOAT.times(module.target.lanes)) + 1.0)


@dataclass(frozen=True)
class _Reads:
    """Memory traffic like a decoder's: several arrays are only read."""

    def write(self, module, name):
        code, (data, size) = module.function(name, [POINTER, I64])
        vector, starts = FLOAT.times(module.target.lanes), [data + size * stream for stream in range(_STREAMS)]
        sums = [code.variable(code.load(start, vector)) for start in starts]
        for offset in code.loop(0, size, module.target.vector_bytes):
            for total, start in zip(sums, starts, strict=True):
                total.value = total.value + code.load(start + offset, vector)
        code.store(data, reduce(add, (total.value for total in sums)))


def _best_seconds(kernel, buffers, count):
    """One thread for each buffer. ctypes releases the GIL."""
    function = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(jit.address_of(kernel, chosen_target()))
    addresses = [buffer.ctypes.data + -buffer.ctypes.data % 64 for buffer in buffers]
    with ThreadPoolExecutor(len(buffers)) as pool:
        return min(seconds(lambda: list(pool.map(function, addresses, [count] * len(buffers)))) for _ in range(10))


@cache
def peak_flops(threads):
    """Float32 operations a second, at the vector width of the target that is in force."""
    trips = 20_000_000
    buffers = [np.full(1024, 0.5, np.float32) for _ in range(threads)]
    return 2 * _SUMS * chosen_target().lanes * trips * threads / _best_seconds(_MultiplyAdds(), buffers, trips)


@cache
def bandwidth(threads):
    """Bytes read plus bytes written, a second."""
    return 2 * _bytes_a_second(_Streams(), threads)


@cache
def read_bandwidth(threads):
    return _bytes_a_second(_Reads(), threads)


def _bytes_a_second(kernel, threads):
    size = (64 << 20) // threads // 64 * 64 + 1024
    buffers = [np.ones(_STREAMS * size // 4 + 16, np.float32) for _ in range(threads)]
    return _STREAMS * size * threads / _best_seconds(kernel, buffers, size)


def description(threads):
    name, target = platform.processor() or platform.machine(), chosen_target()
    with contextlib.suppress(OSError, IndexError):
        name = Path("/proc/cpuinfo").read_text().split("model name")[1].splitlines()[0].strip("\t :")
    return (
        f"{name} ({target.cpu}, {8 * target.vector_bytes}-bit vectors), {threads} threads, "
        f"measured FMA peak {peak_flops(threads) / 1e9:.0f} GFLOP/s"
    )
