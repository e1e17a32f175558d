"""The state that the schedulers of all kinds of step share."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias, TypeVar

from sardonyx.backends.cpu.options import ScheduleTuning
from sardonyx.backends.cpu.schedule.blocking import Machine
from sardonyx.backends.cpu.schedule.calls import KernelCall
from sardonyx.backends.cpu.target import Target
from sardonyx.compiler.loop_ir.steps import Step
from sardonyx.compiler.loop_ir.tensors import Buffer, Tensor
from sardonyx.formats.alignment import Slabs
from sardonyx.ir import dims
from sardonyx.ir.dims import Dim, Example
from sardonyx.runtime.artifact import Unpacking
from sardonyx.runtime.sizes import SizeBuilder

Blocks = TypeVar("Blocks")
#: Schedules the steps inside a loop or a branch.
ScheduleBlock: TypeAlias = "Callable[[Sequence[Step], Context], list[KernelCall]]"


@dataclass(frozen=True)
class Context:
    target: Target
    machine: Machine
    sizes: SizeBuilder
    example: Example
    #: Turns a call into a function of its input and output arrays, so that it can run at compile time.
    standalone: Callable[[KernelCall, Target, int], Callable[..., None]]
    #: Memory for packed weights.
    slabs: Slabs
    #: The matrices that were packed so far, by their source, its batch rank and the panels' width.
    packed: dict[tuple[Tensor, int, int], Tensor] = field(default_factory=dict)
    #: The `standalone` functions that pack weights, by format and geometry.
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
        """Whether `size` is above `limit`. It adds a guard, as a choice of code needs one and a block size does not."""
        with self.example:
            return not dims.at_most(size, limit)
