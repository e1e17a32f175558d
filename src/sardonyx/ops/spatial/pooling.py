"""Pooling: a statistic of each window, or of the whole image."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from sardonyx.errors import ModelError, ShapeError
from sardonyx.ir import dims, dtypes
from sardonyx.ir.builder import Builder, Value
from sardonyx.ir.dims import UNREACHABLE, Dim
from sardonyx.ir.dtypes import INT64, Array
from sardonyx.ir.primitives import Pooling
from sardonyx.ir.routines.windows import MaxPoolingWithIndices
from sardonyx.ir.types import TensorType, static
from sardonyx.ops.building import count_up, length, widened
from sardonyx.ops.checks import require_positive
from sardonyx.ops.operator import Backward, Operator
from sardonyx.ops.registry import register
from sardonyx.ops.spatial.adjoints import Adjoints
from sardonyx.ops.spatial.geometry import Geometry, Sliding, numbers
from sardonyx.ops.statistics.arrays import without_overflow
from sardonyx.ops.statistics.graphs import Reducer, p_norm

#: LpPool and MaxPool's gradient have a few nodes for each tap up to this many (3 x 3 x 3), and use indices beyond.
_MOST_UNROLLED = 27


class _WindowPool(Sliding):
    def validate(self) -> None:
        super().validate()
        if not self.kernel_shape:
            raise ModelError("kernel_shape must have an entry for each spatial axis, but has none")

    def geometry(self, x: TensorType | Array) -> Geometry:
        return self.over(self.image_shape(TensorType(shape=x.shape))[2:], self.kernel_shape)

    def infer(self, x: TensorType) -> Any:
        return x.with_shape((*self.image_shape(x)[:2], *self.geometry(x).counts))

    def adjoints(self, b: Builder, x: Value, y: Value) -> Adjoints:
        return Adjoints(b, self, self.geometry(x.tensor), x, y, b.constant(self.kernel_shape, INT64))

    @property
    def is_unrolled(self) -> bool:
        """Whether a graph with a few nodes for each tap, and for each phase of a stride, stays small."""
        return max(math.prod(self.kernel_shape), *self.strides, 1) <= _MOST_UNROLLED

    def each_channel(self, b: Builder, x: Value, convolve: Callable[[Value, Value, int], Value]) -> Value:
        """`convolve(x, weights, groups)` on each channel alone, with weights of one."""
        channels = x.dims[1]
        if isinstance(channels, int) and channels:
            return convolve(x, b.Expand(b.like(1, x), [channels, 1, *self.kernel_shape]), channels)
        # The number of groups is an attribute, so a symbolic number of channels is folded into the batch.
        planes = b.Reshape(x, [b.size(x, 0) * b.size(x, 1), 1, b.shape(x, 2)], allowzero=1)
        planes = convolve(planes, b.Expand(b.like(1, x), [1, 1, *self.kernel_shape]), 1)
        return b.Reshape(planes, [b.shape(x, 0, 2), b.shape(planes, 2)], allowzero=1)


@register
class MaxPool(_WindowPool):
    storage_order: int = 0

    def validate(self) -> None:
        super().validate()
        self.choice("storage_order", ("0", "1"))

    def reference(self, x: Array) -> Array | tuple[Array, Array]:
        geometry, wide = self.geometry(x), dtypes.widen(x)
        patches = geometry.patches(wide, -np.inf if dtypes.is_float(x.dtype) else np.iinfo(x.dtype).min)
        y = _combine(np.maximum, geometry, patches)
        result = y.astype(x.dtype, copy=False)
        return (result, self._indices(geometry, patches, y, x.shape)) if self.wants(1) else result

    def _indices(self, geometry: Geometry, patches: Array, y: Array, shape: tuple[int, ...]) -> Array:
        """The index of each window's first maximum. Padding is never chosen, even if it ties."""
        area = math.prod(shape[2:])
        places = np.arange(area, dtype=INT64).reshape((1, 1, *shape[2:]), order="F" if self.storage_order else "C")
        places = geometry.patches(places, -1)
        indices = np.full(y.shape, -1, INT64)
        for seen, place in zip(geometry.by_tap(patches)[::-1], geometry.by_tap(places)[::-1], strict=True):
            np.copyto(indices, place, where=((seen == y) | np.isnan(seen)) & (place >= 0))
        planes = np.arange(shape[0] * shape[1]).reshape(*shape[:2], *[1] * len(shape[2:]))
        return np.where(indices < 0, indices, indices + planes * area)

    def infer(self, x: TensorType) -> tuple[TensorType, TensorType]:
        y = super().infer(x)
        return y, y.with_dtype(INT64)

    def lower(self, x: TensorType) -> Pooling | MaxPoolingWithIndices | None:
        geometry = self.geometry(x)
        if not self.wants(1):
            return Pooling(geometry.window, "maximum")
        return MaxPoolingWithIndices(geometry.window, bool(self.storage_order)) if geometry.is_moderate else None

    def operations(self, inputs: Sequence[TensorType], outputs: Sequence[TensorType]) -> Dim:
        return next(filter(None, outputs)).size * math.prod(self.kernel_shape)

    def gradient(self, b: Builder, back: Backward, x: Value) -> Value:
        """All of a window's gradient goes to the first of its greatest elements."""
        if not self.is_unrolled:
            _, indices = b.multi("MaxPool", x, outputs=2, **{**self.attributes, "storage_order": 0})
            zeros, indices, grad = (b.Reshape(each, [-1]) for each in (b.full_like(x, 0), indices, back.grad))
            spread = b.ScatterElements(zeros, indices, b.Where(indices < 0, 0.0, grad), reduction="add")
            return b.Reshape(spread, b.shape(x), allowzero=1)
        adjoints = self.adjoints(b, x, back.output)
        taps = adjoints.taps(x, math.nan)  # NaN equals nothing, so padding is never chosen.
        winner = b.like(-1, x)
        for index, tap in reversed(list(enumerate(taps))):
            winner = b.Where(b.Equal(tap, back.output), float(index), winner)
        return adjoints.fold([b.Where(b.Equal(winner, float(index)), back.grad, 0.0) for index in range(len(taps))])


@register
class AveragePool(_WindowPool):
    count_include_pad: int = 0

    def geometry(self, x: TensorType | Array) -> Geometry:
        # The standard's text defers to PyTorch, which never counts the overhang of `ceil_mode`. PyTorch has no
        # dilated mean, though, and for that the standard's test data count the overhang as padding.
        geometry = super().geometry(x)
        if max(geometry.dilations) == 1:
            return geometry
        return Geometry(tuple(replace(each, after=each.after + each.overhang, overhang=0) for each in geometry))

    def reference(self, x: Array) -> Array:
        geometry = self.geometry(x)
        counted = geometry.absorb_padding() if self.count_include_pad else geometry
        wide = dtypes.widen(x)
        counts = _combine(np.add, counted, counted.patches(np.ones((1, 1, *numbers(counted.sizes)), wide.dtype)))
        mean = without_overflow(lambda image: _combine(np.add, geometry, geometry.patches(image)) / counts, wide)
        return mean.astype(x.dtype, copy=False)

    def lower(self, x: TensorType) -> Pooling:
        return Pooling(self.geometry(x).window, "mean", bool(self.count_include_pad))

    def gradient(self, b: Builder, back: Backward, x: Value) -> Value:
        adjoints = self.adjoints(b, x, back.output)
        return self.each_channel(b, back.grad / self._divisor(b, adjoints), adjoints.to_image)

    def _divisor(self, b: Builder, adjoints: Adjoints) -> Value | int:
        """How many elements each window counts."""
        x, geometry = adjoints.image, adjoints.geometry
        counted = geometry.absorb_padding() if self.count_include_pad else geometry
        if all(
            slide.before == 0 and (slide.after + slide.overhang == 0 or dims.is_nonnegative(-slide.reach))
            for slide in counted
        ):
            return math.prod(self.kernel_shape)
        sizes = b.shape(x, 2)
        if self.count_include_pad:
            sizes += b.constant(numbers([slide.before + slide.after for slide in geometry]), INT64)
        ones = b.Expand(b.like(1, x), [1, 1, sizes])
        counting = Adjoints(b, self, counted, ones, adjoints.windows, adjoints.kernel)
        return b.Max(self.each_channel(b, ones, counting.to_windows), 1.0)


class _LpNorm(Operator):
    """The p-norm of some elements. In opset 1, p is a float."""

    since = 2
    p: float = 2

    def validate(self) -> None:
        super().validate()
        require_positive(self, "p")

    def decompose(self, b: Builder, x: Value) -> Value:
        raise NotImplementedError

    def upgrade(self, b: Builder, x: Value) -> Value:
        if self.p % 1 != 0:
            return self.decompose(b, x)
        return b.op(self.op_type, x, **{**self.attributes, "p": int(self.p)})


@register
class LpPool(_LpNorm, _WindowPool):
    def lower(self, x: TensorType) -> Pooling | None:
        return Pooling(self.geometry(x).window, "norm") if self.p == 2 else None

    def decompose(self, b: Builder, x: Value) -> Value:
        geometry = self.geometry(x.tensor)
        if self.p == 1:
            return b.cast(self._window_sums(b, b.Abs(widened(b, x)), geometry), x.dtype)
        axes = list(range(2, len(geometry.slides) + 2))
        # With `auto_pad`, the only case in which `Adjoints` reads their shape, the windows start a stride apart.
        starts = b.Slice(x, [0] * len(axes), [UNREACHABLE] * len(axes), axes, geometry.strides)
        adjoints = self.adjoints(b, x, starts)
        if self.is_unrolled:
            return b.cast(p_norm(b, adjoints.taps(x), self.p, Reducer.over(b, ())), x.dtype)
        # The norm of a window is the norm of the norms of its rows.
        y = adjoints.fully_padded(x)
        for axis, slide in zip(axes, geometry, strict=True):
            count = (length(b, y, axis) - static(slide.extent) + slide.stride) / slide.stride
            places = (
                count_up(b, b.constant(slide.kernel, INT64), 1) * slide.dilation + count_up(b, count) * slide.stride
            )
            norms = p_norm(b, [b.Gather(y, places, axis=axis)], self.p, Reducer.over(b, [axis]), x.dtype)
            y = b.cast(b.Squeeze(norms, [axis]), dtypes.working(x.dtype))
        return b.cast(y, x.dtype)

    def _window_sums(self, b: Builder, x: Value, geometry: Geometry) -> Value:
        attributes: dict[str, Any] = {"strides": geometry.strides, "dilations": geometry.dilations}
        if self.pads_to_same:
            attributes["auto_pad"] = self.auto_pad
        else:
            attributes["pads"] = [*geometry.before, *(slide.after + slide.overhang for slide in geometry)]
        return self.each_channel(b, x, lambda image, ones, groups: b.Conv(image, ones, group=groups, **attributes))

    def operations(self, inputs: Sequence[TensorType], outputs: Sequence[TensorType]) -> Dim:
        return outputs[0].size * (2 * math.prod(self.kernel_shape) + 1)


class _GlobalPool(Operator):
    reduction: str

    def infer(self, x: TensorType) -> TensorType:
        return x.with_shape((*x.dims[:2], *(1 for _ in _spatial_axes(x.rank))))

    def decompose(self, b: Builder, x: Value) -> Value:
        return b.op(self.reduction, x, _spatial_axes(x.rank), noop_with_empty_axes=1)


@register
class GlobalAveragePool(_GlobalPool):
    reduction = "ReduceMean"


@register
class GlobalMaxPool(_GlobalPool):
    reduction = "ReduceMax"


@register
class GlobalLpPool(_GlobalPool, _LpNorm):
    def decompose(self, b: Builder, x: Value) -> Value:
        if self.p == 2:
            return b.ReduceL2(x, _spatial_axes(x.rank), noop_with_empty_axes=1)
        return b.cast(p_norm(b, [x], self.p, Reducer.over(b, _spatial_axes(x.rank))), x.dtype)


def _spatial_axes(rank: int) -> range:
    if rank < 2:
        raise ShapeError(f"the input needs a batch and channels, but has rank {rank}")
    return range(2, rank)


def _combine(combine: np.ufunc, geometry: Geometry, patches: Array) -> Array:
    """Each window's elements, combined."""
    rank = len(geometry.slides)
    if math.prod(patches.shape[2:-rank]) > math.prod(patches.shape[-rank:]):
        return np.asarray(combine.reduce(patches, tuple(range(2, rank + 2))))
    # NumPy is slow at many short reductions, so a small kernel is combined one tap at a time.
    first, *others = geometry.by_tap(patches)
    result = first.copy()
    for seen in others:
        combine(result, seen, out=result)
    return result
