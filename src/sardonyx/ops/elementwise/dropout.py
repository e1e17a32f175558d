"""Dropout, which is the identity except in training mode."""

from __future__ import annotations

import numpy as np

from sardonyx import scalar
from sardonyx.errors import RunError, ShapeError
from sardonyx.ir import dtypes
from sardonyx.ir.builder import Builder, Value
from sardonyx.ir.dtypes import BOOL, FLOAT32, Array
from sardonyx.ir.primitives import Map, Reshaping
from sardonyx.ir.types import TensorType
from sardonyx.ops.elementwise.random import generator
from sardonyx.ops.operator import Operator
from sardonyx.ops.registry import register


@register
class Dropout(Operator):
    since = 12
    seed: int | None

    @property
    def is_random(self) -> bool:
        return self.attributes.get("is_test") == 0 or any(self.node.inputs[2:])

    def upgrade(self, b: Builder, x: Value) -> tuple[Value, ...]:
        training = (np.float32(self.attributes["ratio"]), np.True_) if self.is_random else ()
        y, *mask = b.multi("Dropout", x, *training, outputs=1 + self.wants(1))
        return y, *(b.CastLike(each, x) if self.node.version < 10 else each for each in mask)

    def infer(self, x: TensorType, *parameters: TensorType | None) -> tuple[TensorType, TensorType]:
        for name, parameter in zip(("ratio", "training_mode"), parameters, strict=False):
            if parameter is not None and parameter.shape:
                raise ShapeError(f"{name} must be a scalar, but is {parameter}")
        return x.plain(), x.with_dtype(BOOL)

    def reference(self, x: Array, ratio: Array | None = None, training: Array | None = None) -> tuple[Array, Array]:
        if training is None or not training.item():
            return x, np.ones(x.shape if self.wants(1) else (), BOOL)
        rate = _checked_ratio(0.5 if ratio is None else float(ratio.item()))
        mask = np.asarray(np.asarray(generator(self.seed).random(x.shape), FLOAT32) >= rate)
        return np.asarray(dtypes.widen(x) * mask * (1 / (1 - rate)), x.dtype), mask

    def lower(
        self, x: TensorType, ratio: TensorType | None = None, training: TensorType | None = None
    ) -> Map | Reshaping | None:
        if training is not None and training.array().item():
            return None
        return Map.of(lambda element: (element, scalar.constant(True, BOOL)), x) if self.wants(1) else Reshaping()

    def decompose(
        self, b: Builder, x: Value, ratio: Value | None = None, training: Value | None = None
    ) -> tuple[Value, Value]:
        """The gradient is derived from this too, since it needs the mask even where the node does not output it."""
        if training is None or (training.constant is not None and not training.constant.item()):
            return b.Identity(x), b.Expand(np.True_, b.shape(x))
        if training.constant is not None and ratio is not None and ratio.constant is not None:
            _checked_ratio(float(ratio.constant.item()))
        rate = b.Where(training, b.constant(0.5, FLOAT32) if ratio is None else b.cast(ratio, FLOAT32), 0.0)
        if ratio is not None and (ratio.constant is None or not 0 <= ratio.constant.item() < 1):
            # A graph has no assertions, but an index out of range stops a run as well.
            is_refused = b.Not(b.And(rate >= 0, rate < 1))
            rate = b.Gather(b.Unsqueeze(rate, [0]), b.cast(is_refused, dtypes.INT64))
        seed = None if self.seed is None else float(self.seed % 2**32)
        mask = b.RandomUniformLike(x, dtype=dtypes.to_code(FLOAT32), seed=seed) >= rate
        wide = b.cast(x, dtypes.working(x.dtype))
        return b.cast(wide * b.CastLike(mask, wide) * (1 / (1 - b.CastLike(rate, wide))), x.dtype), mask


def _checked_ratio(ratio: float) -> float:
    if not 0 <= ratio < 1:
        raise RunError(f"ratio must be in [0, 1), but is {ratio}")
    return ratio
