"""Weights in the layout that the product kernel reads. All plans of a device share one packed copy."""

from __future__ import annotations

import weakref
from collections.abc import Hashable

import numpy as np

from sardonyx.devices.cpu.plan.tensors import Tensor
from sardonyx.devices.cpu.runtime import arena
from sardonyx.devices.cpu.runtime.program import Program, native_runner
from sardonyx.devices.cpu.schedule.calls import Call
from sardonyx.devices.cpu.target import Target
from sardonyx.graph.dtypes import Array
from sardonyx.graph.types import static


class PackedWeights:
    def __init__(self, target: Target, threads: int) -> None:
        self._target, self._threads = target, threads
        self._packed: dict[Hashable, tuple[weakref.ref[Array], weakref.ref[Array]]] = {}

    def pack(self, source: Tensor, call: Call) -> None:
        """Make the output of `call`, which packs `source`, a constant."""
        (output,), owner = call.outputs, source.buffer.constant
        assert owner is not None
        key = (owner.ctypes.data, owner.dtype, source[1:], call.kernel, call.sizes)
        while isinstance(owner.base, np.ndarray):
            owner = owner.base
        # An address means the same weights only for as long as their owner lives.
        known_owner, known = (each() for each in self._packed[key]) if key in self._packed else (None, None)
        if known_owner is owner and known is not None:
            output.constant = known
            return
        size = static(output.size)
        output.constant = arena.aligned(arena.allocate(size * 4))[: size * 4].view(np.float32)
        binding = Program([call], {}, self._target, self._threads).bind({})
        native_runner()(binding.start, (output.constant,))
        self._packed[key] = weakref.ref(owner), weakref.ref(output.constant)
