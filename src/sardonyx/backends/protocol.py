"""What every device offers."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from sardonyx.ir.dtypes import Array
from sardonyx.ir.graph import Graph, Node


@dataclass(frozen=True)
class StepReport:
    """One step of a run."""

    device: str
    description: str
    nodes: Sequence[Node]
    #: Arithmetic operations, or 0 if they are not counted.
    operations: int
    #: The size of all that the step reads or writes.
    bytes: int
    arena_bytes: int
    seconds: float


class Executable(Protocol):
    """A graph that is ready to run, on inputs of any shape and from any thread."""

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        """The graph's outputs, from its inputs followed by its captures. The results are the caller's own."""

    def holding(self, held: Sequence[Array]) -> Callable[[Sequence[Any]], list[Any]]:
        """`run`, with its last inputs fixed. They are C-contiguous, and may change only in their elements."""
        return lambda given: self.run([*given, *held])

    def explain(self, inputs: Sequence[Any]) -> str:
        """How `run` would go about it."""

    def profile(self, inputs: Sequence[Any]) -> list[StepReport]:
        """Run once, step by step. Inputs that the graph updates are left as they are."""


class Device(Protocol):
    def compile(self, graph: Graph, updates: Mapping[str, str] | None = None) -> Executable:
        """`updates` maps outputs to the inputs that they overwrite, in place, as weights are in training.

        Such an input must be a writable C-contiguous array of the output's type and shape, and it is also
        what `run` returns for that output. Every node sees the input's old elements.
        """
