"""Slice: evenly spaced elements along some axes."""

from __future__ import annotations

from typing import ClassVar, NamedTuple

from sardonyx.errors import ShapeError
from sardonyx.ir import dims
from sardonyx.ir.builder import Builder, Value
from sardonyx.ir.dims import Dim, Shape
from sardonyx.ir.dtypes import INT64, Array
from sardonyx.ir.primitives import AxisSlice, View
from sardonyx.ir.types import TensorType, Unknown, static
from sardonyx.ops.checks import check_rank
from sardonyx.ops.operator import Backward, Operator
from sardonyx.ops.registry import register
from sardonyx.ops.tensor.parameters import distinct_axes, entries, replaced, window
from sardonyx.ops.tensor.routing import embed, route_back

#: As an end, this lies before the first element of any axis.
_BEFORE_ALL = -(2**63)
#: Up to this step, spreading a gradient out with zeros is cheaper than scattering it.
_WIDEST_SPREAD = 16


class _Cut(NamedTuple):
    """The start, end and step of a Slice along one axis."""

    axis: int
    start: Dim
    end: Dim
    step: Dim

    def resolve(self, size: Dim) -> tuple[Dim, Dim]:
        """The index of the first element that is taken from an axis of this size, and how many are."""
        step = static(self.step)
        (start, starts_from_end), (end, ends_from_end) = _locate(self.start, size), _locate(self.end, size)
        if step > 0:
            end = end if ends_from_end else dims.minimum(end, size)
            first = dims.maximum(start, 0) if starts_from_end else start
            # This is `end - first`, in a form that stays short: the last two of n are Min(2, n).
            extent = dims.minimum(end - start, end) if starts_from_end else end - start
        else:
            first = dims.minimum(dims.maximum(start, 0), size - 1)
            extent = first - dims.maximum(end, -1)
        extent = extent if dims.is_nonnegative_given(extent, size) else dims.maximum(extent, 0)
        return first, dims.ceil_divide(extent, abs(step))


def _locate(bound: Dim, size: Dim) -> tuple[Dim, bool]:
    """A bound counted from the start of the axis, not yet clamped, and whether it was given from the end."""
    if isinstance(bound, int) and abs(bound) >= dims.UNREACHABLE:
        return (size, False) if bound > 0 else (-1, True)
    is_from_start = dims.is_nonnegative_given(bound, size) or dims.at_most(0, bound)
    if is_from_start is None:
        raise Unknown(f"the sign of {bound}")
    return (bound, False) if is_from_start else (bound + size, True)


def _cuts(rank: int, parameters: list[Shape | None]) -> list[_Cut]:
    starts, ends, axes, steps = (*parameters, None, None)[:4]
    assert starts is not None and ends is not None
    axes = tuple(range(len(starts))) if axes is None else axes
    steps = (1,) * len(starts) if steps is None else steps
    if not len(starts) == len(ends) == len(axes) == len(steps):
        given = f"starts {list(starts)}, ends {list(ends)}, axes {list(axes)} and steps {list(steps)}"
        raise ShapeError(f"{given} must have one length")
    if 0 in steps:
        raise ShapeError(f"steps {list(steps)} must not hold 0")
    return list(map(_Cut, distinct_axes(map(static, axes), rank), starts, ends, steps))


@register
class Slice(Operator):
    since = 10
    promoted: ClassVar = {"starts": 1, "ends": 2, "axes": 3}
    moves = slice(1)

    def reference(self, data: Array, *parameters: Array | None) -> Array:
        index = [slice(None)] * data.ndim
        given = [None if each is None else tuple(each.reshape(-1).tolist()) for each in parameters]
        for cut in _cuts(data.ndim, given):
            first, count = map(static, cut.resolve(data.shape[cut.axis]))
            stop = first + count * static(cut.step)
            index[cut.axis] = slice(first, stop if stop >= 0 else None, cut.step) if count else slice(0)
        return window(data, index)

    def cuts(self, data: TensorType, *parameters: TensorType | None) -> list[_Cut]:
        return _cuts(data.rank, [None if each is None else entries(self, each, signed=True) for each in parameters])

    def infer(self, data: TensorType, *parameters: TensorType | None) -> TensorType:
        for each in parameters:
            check_rank(None if each is None else each.shape, 1, "each of starts, ends, axes and steps")
        shape = data.dims
        try:
            cuts = self.cuts(data, *parameters)
        except Unknown:
            return data.with_shape(self.unknown_shape(data.rank))
        for cut in cuts:
            try:
                _, count = cut.resolve(shape[cut.axis])
            except Unknown:
                count = self.unknown()
            shape = replaced(shape, cut.axis, count)
        return data.with_shape(shape)

    def lower(self, data: TensorType, *parameters: TensorType | None) -> View | None:
        slices = list(map(AxisSlice, range(data.rank)))
        for cut in self.cuts(data, *parameters):
            first, count = cut.resolve(data.dims[cut.axis])
            if abs(step := static(cut.step)) >= 2**31 and count != 1:
                return None
            slices[cut.axis] = AxisSlice(cut.axis, first, 1 if count == 1 else step)
        return View((tuple(slices),))

    def gradient(self, b: Builder, back: Backward, data: Value, starts: Value, *others: Value | None) -> Value:
        try:
            cuts = self.cuts(data.tensor, starts.tensor, *(None if each is None else each.tensor for each in others))
        except Unknown:
            cuts = None
        if cuts is None or not all(isinstance(cut.step, int) and abs(cut.step) <= _WIDEST_SPREAD for cut in cuts):
            return route_back(b, back.grad, data, lambda numbers: b.Slice(numbers, starts, *others))
        grad = back.grad
        for index, cut in enumerate(cuts):
            start = b.cast(b.Slice(starts, [index], [index + 1]), INT64)
            grad = _restore_axis(b, grad, data, cut.axis, start, static(cut.step))
        return grad


def _restore_axis(b: Builder, grad: Value, data: Value, axis: int, start: Value, step: int) -> Value:
    """`grad` with zeros for the elements that a cut along `axis` skipped."""
    if abs(step) > 1:
        spread = b.Pad(b.Unsqueeze(grad, [axis + 1]), [0, abs(step) - 1], None, [axis + 1])
        merged = [b.shape(grad, 0, axis), b.size(grad, axis) * abs(step), b.shape(grad, axis + 1)]
        grad = b.Reshape(spread, merged, allowzero=1)
    # The clamped start is measured as the length of another slice, so that clamping is not implemented twice.
    if step > 0:
        return embed(b, grad, data, axis, b.size(b.Slice(data, [0], start, [axis]), axis))
    skipped = b.size(data, axis) - b.size(b.Slice(data, start, [_BEFORE_ALL], [axis], [-1]), axis)
    return b.Slice(embed(b, grad, data, axis, skipped), [-1], [_BEFORE_ALL], [axis], [-1])
