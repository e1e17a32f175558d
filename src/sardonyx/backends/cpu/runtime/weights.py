"""Weights in the layout that the product kernel reads. All plans of a device share one packed copy."""

from __future__ import annotations

import math
import weakref
from collections.abc import Hashable
from dataclasses import dataclass
from functools import partial

import numpy as np

from sardonyx.backends.cpu.plan.tensors import Tensor
from sardonyx.backends.cpu.runtime.program import Program, native_runner
from sardonyx.backends.cpu.schedule.calls import Call
from sardonyx.backends.cpu.target import Target
from sardonyx.errors import LimitError
from sardonyx.formats.alignment import LARGE_BYTES, Slabs
from sardonyx.ir.dtypes import FLOAT32, Array
from sardonyx.ir.types import static
from sardonyx.ir.weights import Weights


@dataclass(frozen=True)
class _Layout:
    """How a packed array follows from the memory that it was packed from."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    #: Batches, if there are several; depth; columns.
    sizes: tuple[int, ...]
    width: int


class PackedWeights:
    def __init__(self, target: Target, threads: int) -> None:
        self._target, self._threads = target, threads
        self._slabs = Slabs()
        #: By the address of the source. That stands for the same weights only while their owner lives.
        self._packed: dict[tuple[int, Hashable], tuple[weakref.ref[Array], weakref.ref[Array]]] = {}
        self._newly_packed: dict[int, tuple[_Layout, Array]] = {}

    def pack(self, source: Tensor, call: Call, width: int) -> None:
        """Make the output of `call`, which packs `source` into panels of `width`, a constant."""
        (output,), view = call.outputs, source.array
        assert view is not None and source.buffer.constant is not None
        layout = _Layout(view.shape, view.strides, tuple(map(static, call.sizes)), width)
        key, owner = (view.ctypes.data, layout), _owner(source.buffer.constant)
        known_owner, known = (each() for each in self._packed[key]) if key in self._packed else (None, None)
        if known_owner is owner and known is not None:
            output.constant = known
            return
        packed = output.constant = self._allocate(static(output.size))
        binding = Program([call], {}, self._target, self._threads).bind({})
        native_runner()(binding.start, (packed,))
        self._packed[key] = weakref.ref(owner), weakref.ref(packed)
        if (
            view.dtype == FLOAT32
            and view.nbytes >= LARGE_BYTES
            and source.covers_buffer()
            and view.size == math.prod(layout.sizes)
        ):
            self._newly_packed[key[0]] = layout, packed

    def replace_originals(self, weights: object) -> None:
        """Let `weights` drop the arrays that were just packed whole. They are unpacked if they are ever needed."""
        newly_packed, self._newly_packed = self._newly_packed, {}
        if not (newly_packed and isinstance(weights, Weights)):
            return
        for name, array in weights.items():
            layout, packed = newly_packed.get(array.ctypes.data, (None, None))
            if (
                layout
                and packed is not None
                and array.flags.c_contiguous
                and array.dtype == FLOAT32
                and array.size == math.prod(layout.sizes)
            ):
                weights.set_aside(name, partial(self._unpack, packed, layout, array.shape))

    def _unpack(self, packed: Array, layout: _Layout, shape: tuple[int, ...]) -> Array:
        depth, columns = layout.sizes[-2:]
        panels = packed.reshape(-1, -(-columns // layout.width), depth, layout.width)
        matrices = panels.swapaxes(1, 2).reshape(len(panels), depth, -1)[..., :columns]
        original = np.empty(shape, FLOAT32)
        np.lib.stride_tricks.as_strided(original, layout.shape, layout.strides)[...] = matrices.reshape(layout.shape)
        original.flags.writeable = False
        self._packed[original.ctypes.data, layout] = weakref.ref(original), weakref.ref(packed)
        return original

    def _allocate(self, size: int) -> Array:
        try:
            return self._slabs.empty((size,), FLOAT32)
        except (MemoryError, ValueError, OverflowError) as error:
            raise LimitError(f"there is not enough memory to pack a weight of {size:,} elements") from error


def _owner(array: Array) -> Array:
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array
