"""Operators whose elements follow from their position: triangles, diagonals and one-hot vectors."""

from __future__ import annotations

import numpy as np

from sardonyx import scalar
from sardonyx.errors import ShapeError
from sardonyx.ir import dims, dtypes
from sardonyx.ir.builder import Builder, Value
from sardonyx.ir.dtypes import INT64, Array, DType
from sardonyx.ir.primitives import Map
from sardonyx.ir.types import TensorType, normalize_axis
from sardonyx.ops.checks import agreed_shape, check_inputs, check_least_rank, check_one_element, check_rank, size_from
from sardonyx.ops.elementwise.conversion import convert
from sardonyx.ops.operator import Backward, Operator
from sardonyx.ops.registry import register
from sardonyx.ops.tensor.parameters import zero
from sardonyx.scalar import Scalar


def _diagonals(shape: tuple[int, ...]) -> Array:
    """For each place in the last two axes, the number of its diagonal: 0 for the main one, more above it."""
    return np.arange(shape[-1]) - np.arange(shape[-2])[:, None]


def _diagonal(rank: int) -> Scalar:
    return scalar.position(rank - 1) - scalar.position(rank - 2)


@register
class Trilu(Operator):
    upper: int

    def reference(self, data: Array, k: Array | None = None) -> Array:
        check_least_rank(data.shape, 2, "the input")
        diagonals, limit = _diagonals(data.shape), 0 if k is None else k.item()
        return np.where(diagonals >= limit if self.upper else diagonals <= limit, data, zero(data.dtype))

    def infer(self, data: TensorType, k: TensorType | None = None) -> TensorType:
        check_least_rank(data.shape, 2, "the input")
        if k is not None:
            check_one_element(k.shape, "k")
        return data.plain()

    def lower(self, data: TensorType, k: TensorType | None = None) -> Map:
        def formula(x: Scalar, given: Scalar | None) -> Scalar:
            diagonal, limit = _diagonal(data.rank), 0 if given is None else given
            return scalar.where(diagonal >= limit if self.upper else diagonal <= limit, x, 0)

        return Map.of(formula, data, k)

    def gradient(self, b: Builder, back: Backward, data: Value, k: Value | None = None) -> Value:
        return b.Trilu(back.grad, k, upper=self.upper)


@register
class EyeLike(Operator):
    dtype: int | None
    k: int

    def element(self, given: DType | None) -> DType | None:
        return given if self.dtype is None else dtypes.from_code(self.dtype)

    def reference(self, data: Array) -> Array:
        check_rank(data.shape, 2, "the input")
        return np.asarray(_diagonals(data.shape) == self.k, self.element(data.dtype))

    def infer(self, data: TensorType) -> TensorType:
        check_rank(data.shape, 2, "the input")
        return TensorType(self.element(data.dtype), data.shape or self.unknown_shape(2))

    def lower(self, data: TensorType) -> Map:
        return Map((_diagonal(2).equals(self.k).astype(self.infer(data).element),))

    def gradient(self, b: Builder, back: Backward, data: Value) -> None:
        return None


@register
class OneHot(Operator):
    grows = True
    since = 11
    axis: int

    def reference(self, indices: Array, depth: Array, values: Array) -> Array:
        check_inputs(self, indices, depth, values)
        count = int(depth.item())
        axis = normalize_axis(self.axis, indices.ndim + 1)
        hot = np.expand_dims(convert(indices, INT64), axis)
        classes = np.arange(count).reshape(count, *[1] * (indices.ndim - axis))
        return np.where(np.where(hot < 0, hot + count, hot) == classes, values[1, ...], values[0, ...])

    def infer(self, indices: TensorType, depth: TensorType, values: TensorType) -> TensorType:
        agreed_shape(values, (2,), "values")
        if depth.constant is not None and not np.isfinite(depth.constant).all():
            raise ShapeError(f"depth must be finite, but is {depth.constant}")
        count = size_from(self, "depth", depth, least=0)
        axis = normalize_axis(self.axis, indices.rank + 1)
        return values.with_shape((*indices.dims[:axis], count, *indices.dims[axis:]))

    def decompose(self, b: Builder, indices: Value, depth: Value, values: Value) -> Value:
        axis = normalize_axis(self.axis, indices.rank + 1)
        count = b.Reshape(b.cast(depth, INT64), [])
        hot = b.Unsqueeze(b.cast(indices, INT64), [axis])
        classes = b.Reshape(b.Range(0, count, 1), [b.Unsqueeze(count, [0]), *[1] * (indices.rank - axis)], allowzero=1)
        is_hot = b.Equal(b.Where(hot < 0, hot + count, hot), classes)
        return b.Where(is_hot, b.Gather(values, 1), b.Gather(values, 0))

    def upgrade(self, b: Builder, indices: Value, depth: Value, values: Value) -> Value:
        """Before opset 11, a negative index is out of range, and does not count from the end."""
        hot = b.cast(indices, INT64)
        return b.OneHot(b.Where(hot < 0, dims.UNREACHABLE, hot), b.cast(depth, INT64), values, axis=self.axis)
