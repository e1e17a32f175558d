"""Lowering of pooling: a reduction over a view of the windows."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from sardonyx import scalar
from sardonyx.compiler.loop_ir.steps import as_float, identity, load, mean, reduce, root_mean_square, size
from sardonyx.compiler.loop_ir.tensors import Tensor, count_of, nominal
from sardonyx.compiler.lowering.emitter import Emitter, broadcast
from sardonyx.compiler.lowering.images import (
    channels_last,
    extent_of,
    padded_image,
    windows_of,
)
from sardonyx.ir import dims
from sardonyx.ir.dims import Dim, Shape
from sardonyx.ir.primitives import Pooling, Window
from sardonyx.ir.scalar import Scalar
from sardonyx.ir.types import static

#: Shorter rows are mostly the tail of a vector, and the padding around it.
_LONG_ROW = 16
#: A window with this many taps along an axis is worth a guard that tells whether the image is shorter.
_MANY_TAPS = 16
#: Bounds on the time to compile a pooling by regions.
_MAX_REGIONS, _LONGEST_SIDE = 9, 1 << 12


def pool(emitter: Emitter, primitive: Pooling, data: Tensor, shape: Shape) -> Tensor:
    primitive = replace(primitive, window=_clipped(primitive.window, data.shape[2:]))
    window, statistic = primitive.window, primitive.statistic
    fill = identity("maximum" if statistic == "maximum" else "add", data.dtype)
    # An image whose rows are contiguous is pooled along them, if they are long. That saves transposing it.
    is_planar = data.strides[-1] == 1 and window.strides[-1] <= 2 and nominal(shape[-1]) >= _LONG_ROW
    if is_planar and statistic == "maximum" and (regions := _regions(window, data.shape[2:], shape[2:])):
        return _maximum_by_regions(emitter, window, data, regions, shape)
    image = padded_image(emitter, data, window.before, extent_of(window, shape), fill, is_planar=is_planar)
    order = range(len(shape)) if is_planar else channels_last(len(shape))

    def count(axis: int, space: Shape, position: int) -> Dim | Scalar:
        return _taps_counted(primitive, axis, data.shape[axis + 2], space, position) if statistic == "mean" else 1

    # Windows that overlap much share their work: the image is first pooled along one axis alone.
    remaining = list(range(len(shape) - 2))
    for axis in remaining[:-1]:
        is_long = nominal(window.kernel[axis]) >= emitter.tuning.long_window * window.strides[axis]
        if is_long and nominal(window.kernel[-1]) > 1:
            taps, window = _taps_along(image, window, axis, shape[axis + 2])
            divisor = _as_divisor(count(axis, taps.shape, axis + 2), taps)
            image = _reduce_taps(emitter, statistic, taps, order, divisor)
            remaining.remove(axis)
    taps = windows_of(image, window, shape)
    divisor = _product(emitter, [count(axis, shape[2:], axis) for axis in remaining], taps)
    return _reduce_taps(emitter, statistic, taps, order, divisor)


class _Run(NamedTuple):
    """Adjacent windows along one axis, in which the same taps lie inside the image."""

    start: int
    length: int
    taps: range


def _regions(window: Window, image: Shape, result: Shape) -> list[tuple[_Run, ...]]:
    """The interior and the borders of the result, as a run along each axis. Empty unless they are few and known."""
    runs = []
    for sizes in zip(image, result, window.kernel, window.strides, window.dilations, window.before, strict=True):
        if not all(isinstance(each, int) for each in sizes) or static(sizes[1]) > _LONGEST_SIDE:
            return []
        length, count, taps, stride, dilation, before = map(static, sizes)
        inside = [
            range(max(-(start // dilation), 0), min(-((start - length) // dilation), taps))
            for start in range(-before, count * stride - before, stride)
        ]
        if not all(inside):
            return []
        runs.append([_Run(inside.index(each), inside.count(each), each) for each in dict.fromkeys(inside)])
    return list(itertools.product(*runs)) if 1 < math.prod(map(len, runs)) <= _MAX_REGIONS else []


def _maximum_by_regions(
    emitter: Emitter, window: Window, data: Tensor, regions: Sequence[Sequence[_Run]], shape: Shape
) -> Tensor:
    """Needs no padded copy. For a planar image, which is mostly an input, no earlier step could write that for free."""
    result = Tensor.fresh(data.dtype, shape)
    for region in regions:
        into, source = result, data
        for axis, (start, count, taps) in enumerate(region):
            first = start * window.strides[axis] + taps.start * window.dilations[axis] - window.before[axis]
            into = into.sliced(axis + 2, start, count)
            source = source.sliced(axis + 2, first, data.shape[axis + 2] - first)
        windows = windows_of(source, replace(window, kernel=tuple(len(run.taps) for run in region)), into.shape)
        emitter.write_reduced(into, windows.shape, reduce("maximum", load(windows)))
    return result


def _clipped(window: Window, image: Shape) -> Window:
    """The window without the taps beyond the padded image. EfficientNet pools 7x7 pixels with a window of 1280x1280."""
    kernel = []
    for taps, dilation, *parts in zip(window.kernel, window.dilations, window.before, image, window.after, strict=True):
        within = dims.ceil_divide(sum(parts), dilation)
        is_clipped = isinstance(taps, int) and taps >= _MANY_TAPS and dims.at_most(within + 1, taps)
        kernel.append(within if is_clipped else taps)
    return replace(window, kernel=tuple(kernel))


def _reduce_taps(emitter: Emitter, statistic: str, taps: Tensor, order: Sequence[int], divisor: Scalar) -> Tensor:
    """The statistic over the axes that follow those of the result, which lie in `order`."""
    rank = len(order)
    tap, is_alone = load(taps), all(each == 1 for each in taps.shape[rank:])
    if statistic == "mean":
        value = tap / divisor if is_alone else mean(tap, divisor)
    elif statistic == "norm":
        value = abs(tap) if is_alone else root_mean_square(tap, divisor, 0)
    else:
        value = reduce("maximum", tap)
    result = Tensor.fresh(taps.dtype, taps.shape[:rank], order)
    emitter.write_reduced(result, taps.shape, value)
    return result


def _taps_along(image: Tensor, window: Window, axis: int, length: Dim) -> tuple[Tensor, Window]:
    """The image with the taps along one spatial axis as a last axis, and what is left of the window without those."""
    axes = image.axes
    stride = image.strides[axis + 2]
    axes[axis + 2] = length, stride * window.strides[axis]
    taps = image.with_axes([*axes, (window.kernel[axis], stride * window.dilations[axis])])
    kernel, strides = (
        tuple(1 if index == axis else each for index, each in enumerate(sizes))
        for sizes in (window.kernel, window.strides)
    )
    return taps, replace(window, kernel=kernel, strides=tuple(map(static, strides)))


def _as_divisor(count: Dim | Scalar, taps: Tensor) -> Scalar:
    return count.astype(taps.dtype) if isinstance(count, Scalar) else as_float(count, taps.shape, taps.dtype)


def _product(emitter: Emitter, counts: Sequence[Dim | Scalar], taps: Tensor) -> Scalar:
    """The divisor for `taps`, from counts over its spatial axes. If those vary, it is stored once for all channels."""
    fixed = dims.product(each for each in counts if not isinstance(each, Scalar))
    if not (varying := [each for each in counts if isinstance(each, Scalar)]):
        return _as_divisor(fixed, taps)
    space = taps.shape[2 : 2 + (rank := len(taps.shape) // 2 - 1)]
    total = math.prod(varying, start=size(fixed, space))
    table = emitter.write(Tensor.fresh(taps.dtype, space), total.astype(taps.dtype))
    return load(broadcast(table.with_axes([*table.axes, *[(1, 0)] * rank]), taps.shape))


def _taps_counted(primitive: Pooling, axis: int, length: Dim, space: Shape, position: int) -> Dim | Scalar:
    """How many taps along a spatial axis count towards the mean. The windows lie along axis `position` of `space`."""
    window = primitive.window
    taps, dilation, before = window.kernel[axis], window.dilations[axis], window.before[axis]
    low, high = (0, before + length + window.after[axis]) if primitive.counts_padding else (before, before + length)
    last_tap = (space[position] - 1) * window.strides[axis] + (taps - 1) * dilation
    if low == 0 and dims.is_nonnegative(high - 1 - last_tap):
        return taps
    start = load(count_of(space, axis=position)) * window.strides[axis]

    def taps_before(limit: Dim) -> Scalar:
        distance = scalar.maximum(size(limit, space) - start, 0)
        return scalar.minimum(distance if dilation == 1 else (distance + (dilation - 1)) / dilation, size(taps, space))

    return taps_before(high) if low == 0 else taps_before(high) - taps_before(low)
