"""An identity that the compiler does not see through."""

from __future__ import annotations

from sardonyx.ir.dtypes import Array
from sardonyx.ir.routines.barrier import Barrier
from sardonyx.ir.types import TensorType
from sardonyx.ops.operator import Operator
from sardonyx.ops.optimizers.steps import DOMAIN
from sardonyx.ops.registry import register


@register
class OptimizationBarrier(Operator):
    """Keeps a computation that is repeated on purpose from being merged or fused with the first."""

    domain = DOMAIN

    def reference(self, x: Array) -> Array:
        return x

    def infer(self, x: TensorType) -> TensorType:
        return x.plain()

    def lower(self, x: TensorType) -> Barrier:
        return Barrier()
