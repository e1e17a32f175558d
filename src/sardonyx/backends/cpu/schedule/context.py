"""What the scheduling of every kind of step shares."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from sardonyx.backends.cpu.options import ScheduleTuning
from sardonyx.backends.cpu.schedule.blocking import Machine
from sardonyx.backends.cpu.schedule.calls import KernelCall
from sardonyx.backends.cpu.target import Target
from sardonyx.compiler.loop_ir.tensors import Buffer, Tensor
from sardonyx.formats.alignment import Slabs
from sardonyx.ir import dims
from sardonyx.ir.dims import Dim, Example
from sardonyx.runtime.artifact import Unpacking
from sardonyx.runtime.sizes import SizeBuilder

Blocks = TypeVar("Blocks")


@dataclass(frozen=True)
class Context:
    target: Target
    machine: Machine
    sizes: SizeBuilder
    example: Example
    #: Makes a function of a call, which runs it at compile time on arrays for its inputs and outputs.
    standalone: Callable[[KernelCall, Target, int], Callable[..., None]]
    #: Memory for packed weights.
    slabs: Slabs
    #: The matrices that were packed so far, by their source, its batch rank and the panels' width.
    packed: dict[tuple[Tensor, int, int], Tensor] = field(default_factory=dict)
    #: Such functions for packing weights, by all that they depend on.
    packers: dict[Hashable, Callable[..., None]] = field(default_factory=dict)
    unpackings: list[Unpacking] = field(default_factory=list)
    #: In a for loop: its counter, and the buffers that change from one iteration to the next.
    counter: Tensor | None = None
    changing: frozenset[Buffer] = frozenset()

    @property
    def tuning(self) -> ScheduleTuning:
        return self.machine.tuning

    def blocks(self, function: Callable[..., Blocks], *arguments: Any) -> Blocks:
        """`function(machine, *arguments)`. If some are symbolic, it becomes part of the size program."""
        return self.sizes.call(function, self.machine, *arguments)

    def on_one_thread(self) -> Context:
        return replace(self, machine=self.machine._replace(threads=1))

    def exceeds(self, size: Dim, limit: int) -> bool:
        """For a choice of code. Unlike one of blocks, that needs a guard."""
        with self.example:
            return not dims.at_most(size, limit)
