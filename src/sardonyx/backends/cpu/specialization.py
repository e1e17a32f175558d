"""An artifact that is loaded and ready to be bound, or the reason why some inputs get none."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from sardonyx.backends.cpu.convention import CallingConvention
from sardonyx.backends.cpu.loading import LoadedImage
from sardonyx.ir.graph import Node
from sardonyx.ops.operator import Operator
from sardonyx.runtime.artifact import Artifact
from sardonyx.runtime.guards import Signature

if TYPE_CHECKING:
    from sardonyx.backends.cpu.executable import CpuExecutable


@dataclass(frozen=True)
class Specialization:
    artifact: Artifact
    image: LoadedImage
    convention: CallingConvention
    #: The operators of the artifact's host steps.
    operators: Mapping[Node, Operator]
    #: The artifact's constants for Python, evaluated and read-only.
    constants: dict[str, Any]
    #: What runs after a graph break.
    rest: CpuExecutable | None

    @property
    def signature(self) -> Signature:
        return self.artifact.signature

    @cached_property
    def fallbacks(self) -> list[str]:
        """Each node that runs on NumPy, with the reason."""
        return [f"{step.nodes[0]} ({step.reason})" for step in self.artifact.steps if step.reason]


@dataclass(frozen=True)
class Uncompiled:
    """For inputs of this signature, the whole graph runs on the reference."""

    signature: Signature
    reason: str
