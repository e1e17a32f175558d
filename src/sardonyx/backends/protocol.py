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
    #: Such as "gemm", "loop" or "fallback", and the sizes that go with it.
    kind: str
    sizes: tuple[int, ...]
    nodes: Sequence[Node]
    #: On a device that compiles, why these nodes are not compiled.
    reason: str | None = None
    #: Arithmetic operations, or 0 if they are not counted.
    operations: int = 0
    #: The size of all that the step reads or writes.
    bytes: int = 0
    arena_bytes: int = 0
    seconds: float = 0.0

    @property
    def description(self) -> str:
        if self.reason:
            return f"{'falls back' if self.kind == 'fallback' else self.kind}: {self.reason}"
        return f"{self.kind} {'x'.join(map(str, self.sizes))}".rstrip()


class Executable(Protocol):
    """A graph that is ready to run, on inputs of any shape and from any thread."""

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        """The graph's outputs, from its inputs followed by its captures. The results are the caller's own."""

    def holding(self, held: Sequence[Array]) -> Callable[[Sequence[Any]], list[Any]]:
        """`run`, with its last inputs fixed. They are C-contiguous, and may change only in their elements."""
        return lambda given: self.run([*given, *held])

    def plan(self, inputs: Sequence[Any]) -> list[StepReport]:
        """The steps that `run` would take. Only the inputs' types and shapes count, and nothing is run."""

    def explain(self, inputs: Sequence[Any]) -> str:
        """`plan` as text."""

    def profile(self, inputs: Sequence[Any]) -> list[StepReport]:
        """Run once, step by step. Inputs that the graph updates are left as they are."""


class Device(Protocol):
    def compile(self, graph: Graph, updates: Mapping[str, str] | None = None) -> Executable:
        """`updates` maps outputs to the inputs that they overwrite, in place, as weights are in training.

        Such an input must be a writable C-contiguous array of the output's type and shape, and it is also
        what `run` returns for that output. Every node sees the input's old elements.
        """
