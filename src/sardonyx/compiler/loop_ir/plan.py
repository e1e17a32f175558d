"""A whole graph in the loop IR."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from sardonyx.compiler.loop_ir.steps import Branch, ForLoop, LoopNest, Step
from sardonyx.compiler.loop_ir.tensors import Buffer, Tensor
from sardonyx.ir import dims
from sardonyx.ir.dims import Dim
from sardonyx.ir.graph import Graph


def capacity_for(item_bytes: Dim, most: Dim | None) -> Dim:
    """How many items to set memory aside for, if there can be at `most` so many."""
    fitting = dims.symbol(dims.CAPACITY) // dims.maximum(item_bytes, 1) + 1
    return fitting if most is None else dims.minimum(most, fitting)


class Bounded(NamedTuple):
    """A result whose size depends on data: the first `length` slices of `tensor` along `axis`."""

    tensor: Tensor
    axis: int
    length: Tensor


@dataclass
class Plan:
    steps: list[Step]
    #: The inputs and captures that kernels can read, by name.
    inputs: dict[str, Tensor]
    #: The values that are written to arrays of their own, outside the arena: for the caller, or for `rest`.
    outputs: dict[str, Tensor]
    #: The constants that Python needs: for a fallback, for `rest`, or because they are outputs.
    constants: dict[str, Any]
    #: After a graph break, the nodes that wait for a shape which depends on data.
    rest: Graph | None
    #: Maps each output that overwrites an input, as an optimizer's new weights do, to that input.
    updates: dict[Buffer, Buffer] = field(default_factory=dict)
    #: Steps that run after `steps` and compute those outputs. They are fused among themselves.
    update_steps: list[Step] = field(default_factory=list)
    #: The results that Python copies out of the arena at the end, once their sizes are known.
    bounded: dict[str, Bounded] = field(default_factory=dict)
    #: The inputs of `rest` whose elements are symbols, each with the value that they are read from.
    measured: dict[str, str] = field(default_factory=dict)

    @property
    def output_buffers(self) -> set[Buffer]:
        return {*(tensor.buffer for tensor in self.outputs.values()), *self.bounded_buffers}

    @property
    def bounded_buffers(self) -> list[Buffer]:
        return [tensor.buffer for each in self.bounded.values() for tensor in (each.tensor, each.length)]

    def rewrite_blocks(self, rewrite: Callable[[list[Step], Collection[Buffer]], list[Step]]) -> None:
        """Replaces each list of steps by `rewrite(steps, live_out)`. `live_out` are the buffers read after them."""
        self.rewrite_loop_bodies(rewrite)
        outputs = self.output_buffers
        self.update_steps = rewrite(self.update_steps, outputs)
        self.steps = rewrite(self.steps, outputs.union(*(step.reads() for step in self.update_steps)))

    def rewrite_loop_bodies(self, rewrite: Callable[[list[Step], Collection[Buffer]], list[Step]]) -> None:
        """As `rewrite_blocks`, but only for the steps inside for loops and branches, innermost first."""
        for step in [*walk(self.steps)][::-1]:
            if isinstance(step, ForLoop):
                step.body = rewrite(step.body, {buffer for each in step.latch for buffer in each.reads()})
            elif isinstance(step, Branch):
                outputs = {tensor.buffer for tensor in step.outputs}
                step.if_true, step.if_false = (rewrite(side, outputs) for side in step.sides)

    def for_loops(self) -> list[ForLoop]:
        """All for loops, with inner ones before those that contain them."""
        return [step for step in walk(self.steps) if isinstance(step, ForLoop)][::-1]

    def loop_nests(self) -> list[LoopNest]:
        return [step for step in walk([*self.steps, *self.update_steps]) if isinstance(step, LoopNest)]


def walk(steps: Iterable[Step]) -> Iterator[Step]:
    """The steps, and all that are nested in them."""
    for step in steps:
        yield step
        if isinstance(step, ForLoop):
            yield from walk([*step.body, *step.latch])
        elif isinstance(step, Branch):
            yield from walk([*step.if_true, *step.if_false])
        elif isinstance(step, LoopNest) and step.a_producer:
            yield step.a_producer
