"""Use-def information for a list of steps."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import accumulate

from sardonyx.compiler.loop_ir.steps import LoopNest, Step
from sardonyx.compiler.loop_ir.tensors import Buffer


class Uses:
    """Which steps define and use each buffer. A step that accesses a buffer several times is listed once for each.

    A pass that changes what a step reads must call `add_reads`, or build a new `Uses`.
    """

    def __init__(self, steps: Sequence[Step]) -> None:
        self.position = {step: index for index, step in enumerate(steps)}
        self.writers: dict[Buffer, list[Step]] = defaultdict(list)
        for step in steps:
            for buffer in step.writes():
                self.writers[buffer].append(step)

    @cached_property
    def readers(self) -> dict[Buffer, list[Step]]:
        readers: dict[Buffer, list[Step]] = defaultdict(list)
        for step in self.position:
            for buffer in step.reads():
                readers[buffer].append(step)
        return readers

    def add_reads(self, step: Step, buffers: Iterable[Buffer]) -> None:
        for buffer in buffers:
            self.readers[buffer].append(step)

    @cached_property
    def region(self) -> dict[Step, int]:
        """Each step's fusion region: the number of GEMMs up to and including it.

        Loops do not fuse across a GEMM, so what passes from one region to a later one is kept in memory.
        """
        counts = accumulate(int(isinstance(step, LoopNest) and step.gemm is not None) for step in self.position)
        return dict(zip(self.position, counts, strict=True))

    def last_region(self, buffer: Buffer) -> int:
        """The last region that reads `buffer`."""
        return max(map(self.region.__getitem__, self.readers[buffer]), default=0)
