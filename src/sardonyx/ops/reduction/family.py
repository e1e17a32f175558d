"""What every Reduce operator shares: the choice of axes, the shape rule and the handling of narrow types."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from sardonyx.errors import ShapeError
from sardonyx.ir import dtypes
from sardonyx.ir.builder import Builder, Value
from sardonyx.ir.dtypes import Array
from sardonyx.ir.types import TensorType, Unknown, normalize_axes
from sardonyx.ops.elementwise.conversion import convert
from sardonyx.ops.operator import Backward, Operator


class Reduce(Operator):
    """The base of the Reduce operators. A subclass defines `reduce` and, for its gradient, `spread`."""

    since = 18
    promoted: ClassVar = {"axes": 1}
    keepdims: int
    noop_with_empty_axes: int

    def reduce(self, data: Array, axes: tuple[int, ...]) -> Array:
        """The result with the axes kept. `data` is in its working type, and the result may be wider still."""
        raise NotImplementedError

    def spread(self, b: Builder, grad: Value, result: Value, data: Value, axes: Value | None) -> Value:
        """The gradient of `data`. `grad` and `result` have been shaped to broadcast against it."""
        raise NotImplementedError

    def chosen(self, axes: Sequence[int], rank: int) -> tuple[int, ...]:
        if axes or self.noop_with_empty_axes:
            return tuple(sorted(set(normalize_axes(axes, rank))))
        return tuple(range(rank))

    def known_axes(self, data: TensorType, axes: TensorType | None) -> tuple[int, ...]:
        return self.chosen(_listed(axes), data.rank)

    def reference(self, data: Array, axes: Array | None = None) -> Array:
        chosen = self.chosen(() if axes is None else axes.ravel().tolist(), data.ndim)
        result = convert(np.asarray(self.reduce(dtypes.widen(data), chosen)), data.dtype)
        return result if self.keepdims else result.squeeze(chosen)

    def infer(self, data: TensorType, axes: TensorType | None = None) -> TensorType:
        if axes is not None and axes.shape is not None and axes.rank > 1:
            raise ShapeError(f"axes must be a vector, but have rank {axes.rank}")
        try:
            listed = _listed(axes)
        except Unknown:
            if self.keepdims:
                return data.with_shape(1 if dim == 1 else self.unknown() for dim in data.dims)
            if axes is None or axes.size != 1:  # Axes may repeat, so their number does not give the rank.
                raise
            return data.with_shape(self.unknown_shape(data.rank - 1))
        if not (listed or self.noop_with_empty_axes or self.keepdims):
            return data.with_shape(())
        chosen = self.chosen(listed, data.rank)
        return data.with_shape(
            1 if axis in chosen else dim for axis, dim in enumerate(data.dims) if self.keepdims or axis not in chosen
        )

    def gradient(self, b: Builder, back: Backward, data: Value, axes: Value | None = None) -> Value:
        return self.spread(
            b, self.restore(b, back.grad, data, axes), self.restore(b, back.output, data, axes), data, axes
        )

    def along(self, b: Builder, op_type: str, data: Value, axes: Value | None, *, keep: bool = False) -> Value:
        """Another reduction over this node's axes."""
        keepdims = keep or self.keepdims
        return b.op(op_type, data, axes, keepdims=keepdims, noop_with_empty_axes=self.noop_with_empty_axes)

    def restore(self, b: Builder, reduced: Value, data: Value, axes: Value | None) -> Value:
        """`reduced`, with the axes that this node dropped put back where broadcasting needs them."""
        if self.keepdims or axes is None:
            return reduced
        try:
            chosen = self.known_axes(data.tensor, axes.tensor)
        except Unknown:
            return b.Unsqueeze(reduced, axes)
        return b.Unsqueeze(reduced, chosen) if chosen else reduced


def _listed(axes: TensorType | None) -> tuple[int, ...]:
    return () if axes is None or axes.shape == (0,) else axes.ints()
