"""Calls and fallbacks, ready to run. A `Program` holds for all sizes; a `Binding` is one for particular sizes."""

from __future__ import annotations

import ctypes
import itertools
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np

from sardonyx.backends.cpu.codegen import runner
from sardonyx.backends.cpu.codegen.records import ABSOLUTE_SLOT, ARENA_SLOT
from sardonyx.backends.cpu.plan.steps import Fallback
from sardonyx.backends.cpu.plan.tensors import Buffer, Tensor, strided_view
from sardonyx.backends.cpu.runtime import arena, jit
from sardonyx.backends.cpu.runtime.table import Table
from sardonyx.backends.cpu.runtime.threads import WORKERS
from sardonyx.backends.cpu.schedule.calls import Call, Chosen, Entry, OffsetOf, SlotOf, stretch_of
from sardonyx.backends.cpu.target import Target, host_target
from sardonyx.formats.alignment import aligned
from sardonyx.ir import algebra
from sardonyx.ir.dtypes import Array

#: Writing an element to main memory takes about as long as this much arithmetic.
_OPERATIONS_PER_STORE = 32


@dataclass(frozen=True)
class Stretch:
    """Calls that run without a return to Python, and where their record lies in the table."""

    calls: Sequence[Call]
    position: int
    #: How many calls there are of each number of operations. Few differ, so they are quick to add up for new sizes.
    work: Counter[Any]


@cache
def native_runner() -> Callable[[int, tuple[Array, ...]], int]:
    """Calling it releases the GIL."""
    signature = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.py_object)
    return signature(jit.address_of(runner.RunnerKernel(), host_target()))


class Program:
    def __init__(
        self,
        steps: Sequence[Call | Fallback],
        arrays: Mapping[Buffer, int],
        target: Target,
        threads: int,
        longest_stretch: int | None = None,
    ) -> None:
        """`arrays` gives the buffers that each run brings, by their position after the arena."""
        self.steps, self.arrays, self.threads, self._target = steps, arrays, threads, target
        self.lifetimes: dict[Buffer, arena.Lifetime] = {}
        self.byte_sizes: dict[Buffer, Any] = {}
        self.symbolic: set[Buffer] = set()
        for index, step in enumerate(steps):
            scratch = step.scratch if isinstance(step, Call) else {}
            for buffer in (*step.reads(), *step.writes(), *scratch):
                if buffer.symbolic is not None:
                    self.symbolic.add(buffer)
                elif buffer.constant is None and buffer not in arrays:
                    self.lifetimes[buffer] = arena.Lifetime(self.lifetimes.get(buffer, (index,))[0], index)
                    self.byte_sizes[buffer] = scratch.get(buffer, buffer.size * buffer.dtype.itemsize)

        self.table = Table()
        self.parts: list[Stretch | Fallback] = []
        for _, group in itertools.groupby(steps, type):
            while batch := list(itertools.islice(group, longest_stretch)):
                calls = [step for step in batch if isinstance(step, Call)]
                self.parts += (
                    [self._stretch(calls)] if calls else [step for step in batch if isinstance(step, Fallback)]
                )

    def bind(self, sizes: Mapping[str, int]) -> Binding:
        binding = Binding(self, sizes)
        offsets, binding.arena_bytes = arena.lay_out(
            list(self.lifetimes.values()), [binding.value_of(size) for size in self.byte_sizes.values()]
        )
        binding.offsets = dict(zip(self.lifetimes, offsets, strict=True))
        for buffer in self.symbolic:
            elements = np.array([binding.value_of(each) for each in buffer.symbolic or ()], np.int64).astype(
                buffer.dtype
            )
            binding.shape_values[buffer], binding.offsets[buffer] = elements, elements.ctypes.data
        binding.words = self.table.fill(binding.value_of)
        binding.start = binding.words.ctypes.data
        return binding

    def _stretch(self, calls: Sequence[Call]) -> Stretch:
        position = self.table.add(stretch_of(calls, WORKERS.address, self.threads), self._resolve)
        work = Counter(call.operations for call in calls)
        work.update(buffer.size * _OPERATIONS_PER_STORE for call in calls for buffer in call.outputs)
        return Stretch(calls, position, work)

    def _resolve(self, word: Any) -> Hashable:
        match word:
            case Entry(kernel):
                return jit.address_of(kernel, self._target)
            case SlotOf(buffer):
                if buffer in self.arrays:
                    return ARENA_SLOT + 1 + self.arrays[buffer]
                return ARENA_SLOT if buffer in self.lifetimes else ABSOLUTE_SLOT
            case OffsetOf(buffer, offset) if buffer.constant is not None:
                return buffer.constant.ctypes.data + offset
            case OffsetOf(buffer, offset) if buffer in self.arrays:
                return offset
        resolved: Hashable = word
        return resolved


@dataclass
class Binding:
    program: Program
    sizes: Mapping[str, int]
    arena_bytes: int = 0
    offsets: dict[Buffer, int] = field(default_factory=dict)
    shape_values: dict[Buffer, Array] = field(default_factory=dict)
    words: Array | None = None
    #: The address of `words`.
    start: int = 0
    _known: dict[Any, int] = field(default_factory=dict)
    #: By the identity of the arguments, which the fields of one choice share, and the program keeps alive.
    _choices: dict[int, tuple[int, ...]] = field(default_factory=dict)

    def value_of(self, word: Any) -> int:
        if isinstance(word, OffsetOf):
            return self.offsets[word.buffer] + self.value_of(word.bytes)
        if isinstance(word, Chosen):
            if (key := id(word.arguments)) not in self._choices:
                self._choices[key] = word.chooser(*map(self.value_of, word.arguments))
            return self._choices[key][word.field]
        if not isinstance(word, algebra.Expression):
            return word  # type: ignore[no-any-return]
        if (value := self._known.get(word)) is None:
            value = self._known[word] = algebra.evaluate(word, self.sizes)
        return value

    def work_of(self, stretch: Stretch) -> int:
        return sum(count * self.value_of(operations) for operations, count in stretch.work.items())

    def shape_of(self, tensor: Tensor) -> tuple[int, ...]:
        return tuple(map(self.value_of, tensor.shape))

    def view(self, tensor: Tensor, arrays: Sequence[Array]) -> Array:
        """`tensor` as an array, in the run that has `arrays`."""
        buffer, shape = tensor.buffer, self.shape_of(tensor)
        if 0 in shape:
            return np.empty(shape, tensor.dtype)
        offset, *strides = map(self.value_of, (tensor.offset, *tensor.strides))
        if buffer.constant is not None:
            return strided_view(buffer.constant, shape, strides, offset)
        if buffer in self.shape_values:
            memory = self.shape_values[buffer]
        elif buffer in self.program.arrays:
            memory = arrays[1 + self.program.arrays[buffer]]
        else:
            memory = aligned(arrays[0])[self.offsets[buffer] :]
        size = tensor.dtype.itemsize
        return np.ndarray(shape, tensor.dtype, memory, offset * size, [stride * size for stride in strides])
