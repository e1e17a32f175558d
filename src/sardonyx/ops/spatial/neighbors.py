"""Operators that combine each element with a few neighbours along one axis."""

from __future__ import annotations

import math
from collections.abc import Sequence

from sardonyx.errors import ShapeError
from sardonyx.ir import dims, dtypes
from sardonyx.ir.builder import Builder, Value
from sardonyx.ir.dims import UNREACHABLE, Dim
from sardonyx.ir.types import TensorType, static
from sardonyx.ops.building import along, indices_along, total, widened
from sardonyx.ops.checks import agreed_shape, require_positive
from sardonyx.ops.operator import Operator
from sardonyx.ops.registry import register
from sardonyx.ops.statistics.graphs import Reducer, p_norm

#: A causal kernel up to this long becomes a sum of slices, which fuses with its activation.
_MOST_UNROLLED = 16
#: Each neighbour in LRN is a node. Beyond this many, those that the channels cannot supply are left out.
_MOST_NEIGHBOURS = 256


@register
class LRN(Operator):
    alpha: float
    beta: float
    bias: float
    size: int

    def validate(self) -> None:
        require_positive(self, "size")

    def infer(self, x: TensorType) -> TensorType:
        if x.shape is not None and x.rank < 2:
            raise ShapeError(f"the input needs a batch and channels, but has rank {x.rank}")
        return x.plain()

    def decompose(self, b: Builder, x: Value) -> Value:
        self.infer(x.tensor)
        wide, before, after = widened(b, x), (self.size - 1) // 2, self.size // 2
        if self.size > _MOST_NEIGHBOURS:
            farthest = 0 if x.tensor.size == 0 else static(x.dims[1]) - 1
            before, after = min(before, farthest), min(after, farthest)

        def neighbours(value: Value) -> list[Value]:
            return _shifts(b, b.Pad(value, [before, after], None, [1]), 1, before + 1 + after)

        if min(self.alpha, self.bias) < 0:
            energy = total(neighbours(wide * wide))
            return b.cast(wide / (self.bias + self.alpha / self.size * energy) ** self.beta, x.dtype)
        # The denominator is (gain * norm^2)^beta, for a Euclidean norm that the gain keeps within range.
        gain = max(self.alpha, 1)
        parts = [
            *neighbours(wide * math.sqrt(self.alpha / gain / self.size)),
            b.like(math.sqrt(self.bias / gain), wide),
        ]
        norm = b.cast(p_norm(b, parts, 2, Reducer.over(b, ())), wide.dtype)
        return b.cast(wide / norm * (norm ** (1 - 2 * self.beta) * gain**-self.beta), x.dtype)

    def operations(self, inputs: Sequence[TensorType], outputs: Sequence[TensorType]) -> Dim:
        return outputs[0].size * (self.size + 4)


@register
class CausalConvWithState(Operator):
    activation: str
    dilation: int = 1

    def validate(self) -> None:
        self.choice("activation", ("none", "silu", "swish"))
        require_positive(self, "dilation")

    def infer(
        self, x: TensorType, w: TensorType, bias: TensorType | None = None, past: TensorType | None = None
    ) -> tuple[TensorType, TensorType]:
        batch, channels, steps = agreed_shape(x, [None] * 3, "the input")
        channels, _, kernel = agreed_shape(w, (channels, 1, None), "the weights")
        if dims.at_most(1, kernel) is False:
            raise ShapeError("the kernel is empty")
        agreed_shape(bias, [channels], "the bias")
        state = agreed_shape(past, (batch, channels, (kernel - 1) * self.dilation), "the past state")
        return x.with_shape((batch, channels, steps)), x.with_shape(state)

    def decompose(
        self, b: Builder, x: Value, w: Value, bias: Value | None = None, past: Value | None = None
    ) -> tuple[Value, Value]:
        self.infer(x.tensor, w.tensor, *(None if each is None else each.tensor for each in (bias, past)))
        if past is None:
            history = b.Pad(x, [(b.size(w, 2) - 1) * self.dilation, 0], None, [2])
        else:
            history = b.Concat(past, x, axis=2)
        dtype, kernel = dtypes.working(x.dtype), w.dims[2]
        samples, w = b.cast(history, dtype), b.cast(w, dtype)
        if isinstance(kernel, int) and kernel <= _MOST_UNROLLED:
            shifts = _shifts(b, samples, 2, kernel, self.dilation)
            y = total(shift * b.Gather(w, tap, axis=2) for tap, shift in enumerate(shifts))
        else:
            places = along(b, indices_along(b, x, 2), 1) + indices_along(b, w, 2) * self.dilation
            y = b.ReduceSum(b.Gather(samples, places, axis=2) * w, [3], keepdims=0)
        if bias is not None:
            y += along(b, b.cast(bias, dtype), 1)
        if self.activation != "none":
            y *= b.Sigmoid(y)
        return b.cast(y, x.dtype), b.Slice(history, b.size(x, 2), [UNREACHABLE], [2])


def _shifts(b: Builder, padded: Value, axis: int, count: int, step: int = 1) -> list[Value]:
    """The `count` equally long slices of an axis that start `step` apart, from its start to its end."""
    last = (count - 1) * step
    return [b.Slice(padded, [start], [start - last or UNREACHABLE], [axis]) for start in range(0, last + 1, step)]
