"""What lowering a primitive gets to see of its node."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from sardonyx.compiler.loop_ir.tensors import Tensor
from sardonyx.compiler.lowering.emitter import require
from sardonyx.ir.types import TensorType

#: The tensor for an input of the node, or None if it is absent. Inputs that are never asked for may be of any type.
Inputs = Callable[[int], Tensor | None]


class Operands:
    """A node's inputs as tensors, and the types that its outputs must have."""

    def __init__(self, fetch: Inputs, count: int, outputs: Sequence[TensorType | None]) -> None:
        self.optional, self.count, self.outputs = fetch, count, outputs

    def __getitem__(self, index: int) -> Tensor:
        tensor = self.optional(index)
        assert tensor is not None
        require(0 not in tensor.shape, "an empty input")
        return tensor

    @property
    def output(self) -> TensorType:
        return next(filter(None, self.outputs))
