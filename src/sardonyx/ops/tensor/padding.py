"""Operators that lengthen or shorten axes at their ends."""

from __future__ import annotations

from typing import ClassVar, NamedTuple

import numpy as np

from sardonyx.errors import ShapeError
from sardonyx.ir import dims
from sardonyx.ir.builder import Builder, Value
from sardonyx.ir.dims import Dim, Shape
from sardonyx.ir.dtypes import INT64, Array
from sardonyx.ir.primitives import Padding
from sardonyx.ir.types import TensorType, Unknown, static
from sardonyx.ops.checks import check_rank
from sardonyx.ops.operator import Backward, Operator
from sardonyx.ops.registry import register
from sardonyx.ops.tensor.parameters import (
    distinct_axes,
    entries,
    replaced,
    require_sizes,
    window,
    zero,
)
from sardonyx.ops.tensor.routing import route_back, shaped_like


class _Margin(NamedTuple):
    """What is added at the two ends of an axis. A negative amount removes elements."""

    before: Dim = 0
    after: Dim = 0


def _margins(rank: int, pads: Shape, axes: Array | None) -> list[_Margin]:
    """The margin of every axis."""
    padded = range(rank) if axes is None else distinct_axes(axes.flat, rank)
    if len(pads) != 2 * len(padded):
        raise ShapeError(f"pads {list(pads)} must have two entries for each of {len(padded)} axes")
    given = dict(zip(padded, map(_Margin, pads, pads[len(padded) :]), strict=True))
    return [given.get(axis, _Margin()) for axis in range(rank)]


def _padded_shape(shape: Shape, margins: list[_Margin]) -> Shape:
    sizes = (before + size + after for size, (before, after) in zip(shape, margins, strict=True))
    return require_sizes(sizes, "the padded shape")


@register
class Pad(Operator):
    """Elements are removed first, so the modes that copy elements see only those that remain."""

    grows = True
    since = 11
    promoted: ClassVar = {"paddings": 1, "pads": 1, "value": 2}
    mode: str

    def validate(self) -> None:
        self.choice("mode", ("constant", "reflect", "edge", "wrap"))

    def reference(self, data: Array, pads: Array, fill: Array | None = None, axes: Array | None = None) -> Array:
        margins = _margins(data.ndim, tuple(pads.reshape(-1).tolist()), axes)
        shape = [static(size) for size in _padded_shape(data.shape, margins)]
        amounts = [(static(before), static(after)) for before, after in margins]
        ends = [max(size + min(after, 0), 0) for size, (_, after) in zip(data.shape, amounts, strict=True)]
        kept = window(data, (slice(max(-before, 0), end) for (before, _), end in zip(amounts, ends, strict=True)))
        if self.mode != "constant" and 0 not in shape:
            if not kept.size:
                raise ShapeError(f"mode {self.mode!r} has no elements to copy: only shape {list(kept.shape)} remains")
            return np.pad(kept, np.maximum(amounts, 0), self.mode) if amounts else data  # type: ignore[call-overload]
        result = np.full(shape, zero(data.dtype) if fill is None or not fill.size else fill.reshape(()), data.dtype)
        starts = [max(before, 0) for before, _ in amounts]
        window(result, (slice(start, start + size) for start, size in zip(starts, kept.shape, strict=True)))[...] = kept
        return result

    def infer(
        self, data: TensorType, pads: TensorType, fill: TensorType | None = None, axes: TensorType | None = None
    ) -> TensorType:
        check_rank(pads.shape, 1, "pads")
        if data.shape is None and axes is None:
            return data.with_shape(self.unknown_shape(static(pads.size) // 2))
        if axes is not None and axes.constant is None:
            return data.with_shape(self.unknown_shape(data.rank))
        chosen = None if axes is None else axes.constant
        if pads.value is not None:
            return data.with_shape(_padded_shape(data.dims, _margins(data.rank, pads.elements(), chosen)))
        padded = range(data.rank) if chosen is None else distinct_axes(chosen.flat, data.rank)
        return data.with_shape(self.unknown() if axis in padded else size for axis, size in enumerate(data.dims))

    def lower(
        self, data: TensorType, pads: TensorType, fill: TensorType | None = None, axes: TensorType | None = None
    ) -> Padding | None:
        if self.mode != "constant":
            return None
        margins = _margins(data.rank, pads.elements(), None if axes is None else axes.array())
        if fill is not None and fill.size != 0 and fill.array().size > 1:
            raise ShapeError(f"constant_value must be one element, but is {fill}")
        value = 0 if fill is None or fill.size == 0 else fill.array().item()
        return Padding(tuple(margin.before for margin in margins), value)

    def decompose(
        self, b: Builder, data: Value, pads: Value, fill: Value | None = None, axes: Value | None = None
    ) -> Value:
        if self.mode == "constant":
            if fill is None or fill.constant is not None or fill.tensor.size != 1:
                raise Unknown("a fill value that is constant or not a single element")
            is_data = b.Pad(b.Expand(np.True_, b.shape(data)), pads, None, axes)
            return b.Where(is_data, b.Pad(data, pads, None, axes), b.Reshape(fill, []))
        margins = _margins(data.rank, pads.tensor.elements(), None if axes is None else axes.tensor.array())
        sources = {
            axis: self.sources(b, data, axis, static(before), static(after))
            for axis, (before, after) in enumerate(margins)
            if before != 0 or after != 0
        }
        parts, last = [data], data.rank - 1
        # A gather along the last axis takes single elements, so there only the margins are gathered.
        if last in sources and min(map(static, margins[last])) >= 0:
            places, (before, after) = sources.pop(last), map(static, margins[last])
            parts[:0] = [b.Gather(data, b.Slice(places, [0], [before]), axis=last)] if before else []
            parts += [b.Gather(data, b.Slice(places, [-after], [dims.UNREACHABLE]), axis=last)] if after else []
        for axis, places in sources.items():
            parts = [b.Gather(part, places, axis=axis) for part in parts]
        return b.Concat(*parts, axis=last) if len(parts) > 1 else b.Identity(parts[0])

    def sources(self, b: Builder, data: Value, axis: int, before: int, after: int) -> Value:
        """For each place along a padded axis, the index of the element that is copied there."""
        removed = max(-before, 0) + max(-after, 0)
        if not dims.at_most(removed + 1, data.dims[axis]):
            raise Unknown("whether any element remains")
        size = b.Squeeze(b.size(data, axis), [0]) - removed
        places = b.Range(-max(before, 0), size + max(after, 0), 1)
        if self.mode == "edge":
            places = b.Max(b.Min(places, size - 1), 0)
        elif self.mode == "wrap":
            places = b.Mod(places, size)
        else:
            period = b.Max(2 * size - 2, 1)
            phase = b.Mod(places, period)
            places = b.Min(phase, period - phase)
        return places + max(-before, 0)

    def gradient(
        self, b: Builder, back: Backward, data: Value, pads: Value, fill: Value | None = None, axes: Value | None = None
    ) -> tuple[Value | None, ...]:
        if self.mode != "constant":
            return (route_back(b, back.grad, data, lambda numbers: b.Pad(numbers, pads, None, axes, mode=self.mode)),)
        inside = b.Pad(back.grad, -pads, None, axes)
        if fill is None or not back.needed[2]:
            return (inside,)
        is_fill = b.Pad(b.full_like(data, 0), pads, b.like(1, data), axes)
        return inside, None, shaped_like(b, b.ReduceSum(back.grad * is_fill, keepdims=0), fill)


@register
class CenterCropPad(Operator):
    grows = True
    axes: tuple[int, ...] | None

    def infer(self, data: TensorType, shape: TensorType) -> TensorType:
        check_rank(shape.shape, 1, "the shape")
        axes = range(data.rank) if self.axes is None else distinct_axes(self.axes, data.rank)
        if shape.shape is not None:
            dims.agree(shape.size, len(axes), "the numbers of sizes and of axes")
        sizes = self.unknown_shape(len(axes)) if shape.value is None else entries(self, shape)
        result = data.dims
        for axis, size in zip(axes, require_sizes(sizes, "the shape"), strict=True):
            result = replaced(result, axis, size)
        return data.with_shape(result)

    def decompose(self, b: Builder, data: Value, shape: Value) -> Value:
        sizes = b.shape(data) if self.axes is None else b.Gather(b.shape(data), self.axes)
        growth = b.cast(shape, INT64) - sizes
        # Div truncates, so whether elements are added or removed, the odd one is at the end.
        before = growth / 2
        return b.Pad(data, [before, growth - before], None, self.axes)
