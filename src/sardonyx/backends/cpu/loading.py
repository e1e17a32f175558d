"""Loading an image into this process, and binding it to the sizes of some inputs."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Mapping
from functools import cache
from typing import NamedTuple, TypeAlias

import numpy as np

from sardonyx.backends.cpu import jit
from sardonyx.backends.cpu.codegen.arena_layout import SCRATCH_WORDS
from sardonyx.backends.cpu.codegen.arguments import WORD, Slot
from sardonyx.backends.cpu.codegen.binder import BinderKernel
from sardonyx.backends.cpu.codegen.builder import CACHE_LINE
from sardonyx.backends.cpu.codegen.runner import RunnerKernel, TableHead
from sardonyx.backends.cpu.target import host_target
from sardonyx.backends.cpu.threads import WORKERS
from sardonyx.ir.dtypes import Array
from sardonyx.runtime.artifact import Image
from sardonyx.runtime.sizes import round_up

#: `launch(arrays, has_time_limit)` runs a range of commands, and returns a `Status`.
Launcher: TypeAlias = Callable[[tuple[Array, ...], bool], int]

_METH_FASTCALL = 0x80
_new_function = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)(
    ("PyCFunction_NewEx", ctypes.pythonapi)
)


@cache
def _runner_definition() -> int:
    """The address of a PyMethodDef. Functions refer to it until the process ends, so it is never freed."""
    name, code = ctypes.c_char_p(b"run"), jit.address_of(RunnerKernel(), host_target())
    definition = (ctypes.c_void_p * 4)(ctypes.cast(name, ctypes.c_void_p), code, _METH_FASTCALL, None)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((name, definition)))
    return ctypes.addressof(definition)


@cache
def _native_binder() -> Callable[[int, int, int, int], int]:
    signature = ctypes.PYFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * 4)
    return signature(jit.address_of(BinderKernel(), host_target()))


class BoundTable(NamedTuple):
    words: Array
    address: int
    arena_bytes: int

    def launcher(self, commands: range) -> Launcher:
        """A function that runs `commands`. It is valid for as long as this table and its image live."""
        launch = np.array([self.address, commands.start, commands.stop], np.int64)
        function: Launcher = _new_function(_runner_definition(), launch, None)
        return function


class LoadedImage:
    def __init__(self, image: Image) -> None:
        self._image = image
        #: The table holds their addresses, so they must live as long as it does.
        self._constants = [np.asarray(constant.evaluate(), order="C") for constant in image.constants]
        addresses = [*(jit.load(*kernel) for kernel in image.kernels), *(each.ctypes.data for each in self._constants)]
        self._table = image.table.copy()
        self._table[TableHead._fields.index("pool")] = WORKERS.address
        positions, symbols = image.relocations.T
        self._table[positions] += np.array(addresses, np.int64)[symbols]
        frame_bytes = round_up((Slot.ARENA + 1 + image.array_count) * WORD, 2 * CACHE_LINE)
        tables = image.sizes.instructions, image.buffers, image.patches
        self._arguments = np.array(
            [*(word for each in tables for word in (each.ctypes.data, len(each))), frame_bytes, image.slot_budget]
        )
        self._arguments_address = self._arguments.ctypes.data

    def bind(self, sizes: Mapping[str, int]) -> BoundTable | None:
        """The table for these sizes. None if a size overflows 64 bits, or a buffer is too large for any machine."""
        image, words = self._image, self._table.copy()
        registers, scratch = image.sizes.registers.copy(), np.zeros(SCRATCH_WORDS * (len(image.buffers) + 1), np.int64)
        registers[image.table_register] = address = words.ctypes.data
        for symbol, register in image.sizes.symbols.items():
            registers[register] = sizes[symbol]
        arena_bytes = _native_binder()(self._arguments_address, registers.ctypes.data, address, scratch.ctypes.data)
        return BoundTable(words, address, arena_bytes) if arena_bytes >= 0 else None
