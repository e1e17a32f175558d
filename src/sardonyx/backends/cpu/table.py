"""Laying argument buffers out as the words of a table; see `codegen.arguments` for the format."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from sardonyx.backends.cpu import jit
from sardonyx.backends.cpu.codegen.arguments import WORD, Slot
from sardonyx.backends.cpu.codegen.builder import Kernel
from sardonyx.backends.cpu.jit import NotCompilable
from sardonyx.backends.cpu.schedule.calls import Address, KernelAddress
from sardonyx.backends.cpu.target import Target
from sardonyx.compiler.loop_ir.tensors import Buffer, Tensor
from sardonyx.ir.constants import Constant
from sardonyx.ir.dims import Dim
from sardonyx.limits import check_time
from sardonyx.runtime.artifact import Image, Placement
from sardonyx.runtime.sizes import SizeBuilder, SymbolicInt

#: About what the caches keep from one step to the next. Slots make an arena larger by about as much.
_SLOT_BUDGET = 16 << 20


class TableBuilder:
    """Builds the table. A word gets a relocation if it depends on an address, and a patch if it depends on sizes."""

    def __init__(self, sizes: SizeBuilder, arrays: Mapping[Buffer, int]) -> None:
        """`arrays` gives the position of each input and output buffer among the arrays that follow the arena."""
        self._sizes, self._arrays = sizes, arrays
        self._words: list[int] = []
        self._patches: list[int] = []
        self._kernel_uses: list[tuple[int, int]] = []
        self._constant_uses: list[tuple[int, int]] = []
        self.kernels: dict[Kernel, int] = {}
        self._constants: dict[Constant, int] = {}
        #: For each buffer in the arena: its size's register, its first and last step, and its offset's register.
        self._arena: dict[Buffer, list[int]] = {}
        self._shapes: dict[Buffer, int] = {}
        self._own_address = sizes.new_register().register

    def reserve(self, step: int, buffers: Iterable[Buffer], scratch: Mapping[Buffer, Dim | SymbolicInt]) -> None:
        """Extends the live ranges of these buffers to `step`. Steps must come in order."""
        for buffer in (*buffers, *scratch):
            if row := self._arena.get(buffer):
                row[2] = step
            elif buffer.constant is None and buffer.symbolic is None and buffer not in self._arrays:
                size = self._sizes.register_of(scratch.get(buffer, buffer.size * buffer.dtype.itemsize))
                self._arena[buffer] = [size, step, step, self._sizes.new_register().register]

    def is_reserved(self, buffer: Buffer) -> bool:
        return buffer in self._arena

    def add(self, arguments: Sequence[Any]) -> int:
        """Appends an argument buffer, with all that are nested in it, and returns its position."""
        words, start = self._words, len(self._words)
        words += [0] * len(arguments)
        for position, word in enumerate(arguments, start):
            if isinstance(word, int):
                words[position] = word
            elif isinstance(word, tuple):
                words[position] = (self.add(word) - start) * WORD
            elif isinstance(word, Address):
                words[position] = (self._add_address(word) - start) * WORD
            elif isinstance(word, KernelAddress):
                self._kernel_uses.append((position, self.kernels.setdefault(word.kernel, len(self.kernels))))
            else:
                self._patches += position, self._sizes.register_of(word)
        return start

    def follow(self, position: int, field: int) -> int:
        """The position of the argument buffer that is a field of the one at `position`."""
        return position + self._words[position + field] // WORD

    def add_placement(self, tensor: Tensor) -> Placement:
        """Appends a tensor's offset, shape and strides, so that Python can make an array of it."""
        buffer, size = tensor.buffer, tensor.dtype.itemsize
        position = self.add((tensor.offset * size, *tensor.shape, *(stride * size for stride in tensor.strides)))
        self._add_offset(position, buffer)
        memory = 0 if buffer in self._arena else 1 + self._arrays[buffer] if buffer in self._arrays else buffer.constant
        return Placement(tensor.dtype, len(tensor.shape), position, memory)

    def finish(self, target: Target, threads: int, keep: Callable[[Constant], Constant], array_count: int) -> Image:
        """Compiles the kernels, and evaluates the constants through `keep`."""
        relocations = [*self._kernel_uses, *((at, len(self.kernels) + index) for at, index in self._constant_uses)]
        try:
            table, sizes = np.array(self._words, np.int64), self._sizes.finish()
        except OverflowError as error:
            raise NotCompilable("a size or a stride does not fit in 64 bits") from error
        kernels, constants = [], []
        for constant in self._constants:
            check_time()
            constants.append(keep(constant))
        for kernel in self.kernels:
            check_time()
            kernels.append(jit.object_code(kernel, target))
        return Image(
            kernels=kernels,
            constants=constants,
            table=table,
            relocations=np.array(relocations, np.int64).reshape(-1, 2),
            sizes=sizes,
            patches=np.array(self._patches, np.int64).reshape(-1, 2),
            buffers=np.array([*self._arena.values()], np.int64).reshape(-1, 4),
            slot_budget=_SLOT_BUDGET if threads > 1 else 0,
            table_register=self._own_address,
            array_count=array_count,
        )

    def _add_address(self, address: Address) -> int:
        buffer = address.buffer
        if buffer in self._arrays:
            return self.add((Slot.ARENA + 1 + self._arrays[buffer], address.bytes))
        position = self.add((Slot.ARENA if buffer in self._arena else Slot.ABSOLUTE, address.bytes))
        self._add_offset(position + 1, buffer)
        if buffer.constant is not None:
            self._constant_uses.append(
                (position + 1, self._constants.setdefault(buffer.constant, len(self._constants)))
            )
        elif buffer.symbolic is not None:
            self._patches += position + 1, self._own_address
        return position

    def _add_offset(self, position: int, buffer: Buffer) -> None:
        """Adds a buffer's offset to a word: its offset in the arena, or for a buffer of sizes, in the table."""
        if buffer in self._arena:
            self._patches += position, self._arena[buffer][3]
        elif buffer.symbolic is not None:
            if buffer not in self._shapes:
                self._shapes[buffer] = self.add(buffer.symbolic)
            self._words[position] += self._shapes[buffer] * WORD
