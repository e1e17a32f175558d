"""Lowering of pooling: a reduction over a view of the windows."""

from __future__ import annotations

import math
from dataclasses import replace

from sardonyx import scalar
from sardonyx.compiler.loop_ir.steps import identity, load, reduce, size
from sardonyx.compiler.loop_ir.tensors import Tensor, count_of, nominal
from sardonyx.compiler.lowering.emitter import Emitter, broadcast
from sardonyx.compiler.lowering.images import (
    channels_last,
    extent_of,
    padded_image,
    windows_of,
)
from sardonyx.ir.dims import Dim, Shape
from sardonyx.ir.primitives import Pooling, Window
from sardonyx.ir.types import static


def pool(emitter: Emitter, primitive: Pooling, data: Tensor, shape: Shape) -> Tensor:
    window, is_mean = primitive.window, primitive.statistic == "mean"
    combine = "add" if is_mean else "maximum"
    padded = padded_image(emitter, data, window.before, extent_of(window, shape), identity(combine, data.dtype))
    rest = window
    for axis in range(len(shape) - 3):
        if (
            nominal(rest.kernel[axis]) >= emitter.tuning.long_window * rest.strides[axis]
            and nominal(rest.kernel[-1]) > 1
        ):
            padded, rest = _pooled_along(emitter, padded, rest, axis, shape[axis + 2], combine)
    windows = windows_of(padded, rest, shape)
    value = reduce(combine, load(windows))
    if is_mean:
        counts = [_taps_counted(primitive, axis, data.shape[axis + 2], shape[2:]) for axis in range(len(shape) - 2)]
        total = math.prod(counts[1:], start=counts[0]).astype(data.dtype)
        divisors = emitter.write(Tensor.fresh(data.dtype, shape[2:]), total)
        value /= load(broadcast(divisors.with_axes([*divisors.axes, *[(1, 0)] * len(counts)]), windows.shape))
    result = Tensor.fresh(data.dtype, shape, channels_last(len(shape)))
    emitter.write_reduced(result, windows.shape, value)
    return result


def _pooled_along(
    emitter: Emitter, padded: Tensor, window: Window, axis: int, length: Dim, combine: str
) -> tuple[Tensor, Window]:
    """Windows that overlap much share their work: the image combined along one axis, and what is left of the window."""
    axes = padded.axes
    stride = padded.strides[axis + 2]
    axes[axis + 2] = length, stride * window.strides[axis]
    taps = padded.with_axes([*axes, (window.kernel[axis], stride * window.dilations[axis])])
    result = Tensor.fresh(padded.dtype, taps.shape[:-1], channels_last(len(axes)))
    emitter.write_reduced(result, taps.shape, reduce(combine, load(taps)))
    kernel, strides = (
        tuple(1 if index == axis else each for index, each in enumerate(sizes))
        for sizes in (window.kernel, window.strides)
    )
    return result, replace(window, kernel=kernel, strides=tuple(map(static, strides)))


def _taps_counted(primitive: Pooling, axis: int, length: Dim, space: Shape) -> scalar.Scalar:
    """How many taps of each window along a spatial axis count towards the mean."""
    window = primitive.window
    taps, dilation, before = window.kernel[axis], window.dilations[axis], window.before[axis]
    low, high = (0, before + length + window.after[axis]) if primitive.counts_padding else (before, before + length)
    start = load(count_of(space, axis=axis)) * window.strides[axis]

    def taps_before(limit: Dim) -> scalar.Scalar:
        distance = scalar.maximum(size(limit, space) - start, 0)
        return scalar.minimum((distance + (dilation - 1)) / dilation, size(taps, space))

    return taps_before(high) if low == 0 else taps_before(high) - taps_before(low)
