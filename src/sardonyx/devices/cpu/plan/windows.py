"""Lowering of convolutions and pooling.

Once the input is padded and has its channels last, its windows are a strided view. A convolution is then a
matrix product with that view, and pooling is a reduction over it. The copy that pads usually costs nothing:
fusion turns it into the store of the step before.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import replace

import numpy as np

from sardonyx import scalar
from sardonyx.devices.cpu.codegen.elements import identity
from sardonyx.devices.cpu.plan import winograd
from sardonyx.devices.cpu.plan.emitter import FEWEST_COLUMNS, Emitter, require
from sardonyx.devices.cpu.plan.images import (
    along_channels,
    as_rows,
    channels_last,
    extent_of,
    padded_image,
    split_groups,
    windows_of,
)
from sardonyx.devices.cpu.plan.steps import Product, load, reduce, size
from sardonyx.devices.cpu.plan.tensors import Tensor, count_of, nominal
from sardonyx.graph import dims
from sardonyx.graph.dims import Dim, Shape
from sardonyx.graph.types import static
from sardonyx.ops.kinds import Convolution, Pooling, Window

#: Each phase of a transposed convolution is a step of its own.
_MOST_PHASES = 4096
#: Fewer output channels are spread over the taps, if what is left of the depth still outweighs adding them up.
_FEW_OUTPUTS, _LEAST_DEPTH = 6, 32


def convolve(
    emitter: Emitter, kind: Convolution, data: Tensor, weights: Tensor, bias: Tensor | None, shape: Shape
) -> Tensor:
    channels = weights.shape[1]
    require(dims.equal(data.shape[1], channels * kind.groups), "the channels of a convolution")
    if tile := winograd.best_tile(emitter, kind, weights, shape):
        return winograd.convolve(emitter, tile, kind.window, data, weights, bias, shape)
    result = Tensor.fresh(data.dtype, shape, channels_last(len(shape)))
    window = replace(kind.window, kernel=weights.shape[2:])
    padded = padded_image(emitter, data, window.before, extent_of(window, shape), 0)
    _slide(emitter, padded, window, split_groups(weights, 0, kind.groups), bias, result)
    return result


def convolve_transposed(
    emitter: Emitter, kind: Convolution, data: Tensor, weights: Tensor, bias: Tensor | None, shape: Shape
) -> Tensor:
    """Outputs that lie a stride apart meet the same taps, so each such *phase* is an ordinary convolution."""
    require(dims.equal(data.shape[1], weights.shape[0]), "the channels of a convolution")
    window, rank = kind.window, len(shape)
    require(math.prod(window.strides) <= _MOST_PHASES, "the size of its strides")
    if kind.groups == 1 and all(stride == 1 for stride in window.strides):
        plain_kind, flipped = _as_convolution(window, weights)
        if not winograd.best_tile(emitter, plain_kind, flipped, shape):  # That method looks at its results anyway.
            _, flipped = _as_convolution(window, _finite(emitter, weights))
        return convolve(emitter, plain_kind, data, flipped, bias, shape)
    result = Tensor.fresh(data.dtype, shape, channels_last(rank))
    weights = split_groups(_finite(emitter, weights), 0, kind.groups).permuted([0, 2, 1, *range(3, rank + 1)])
    # Enough zeros on both sides for every phase. Those that no phase reads are cut by the view.
    kernel, cropped = ([static(each) for each in sizes] for sizes in (weights.shape[3:], window.before))
    geometry = list(zip(kernel, window.strides, window.dilations, cropped, shape[2:], strict=True))
    margins = [-((crop - (taps - 1) * dilation) // stride) for taps, stride, dilation, crop, _ in geometry]
    extent = [
        margin + (length - 1 + crop) // stride + 1
        for margin, (_, stride, _, crop, length) in zip(margins, geometry, strict=True)
    ]
    padded = padded_image(emitter, data, tuple(margins), tuple(extent), 0)

    for phases in itertools.product(*map(range, window.strides)):
        source, taken, into, dilations = padded, weights, result, []
        for axis, (phase, margin, (taps, stride, dilation, crop, length)) in enumerate(
            zip(phases, margins, geometry, strict=True), 2
        ):
            into = into.sliced(axis, phase, dims.ceil_divide(length - phase, stride), stride)
            # From the last tap to the first, so that the input is read forwards.
            met = [tap for tap in reversed(range(taps)) if (phase + crop - tap * dilation) % stride == 0]
            taken = taken.sliced(axis + 1, met[0] if met else 0, len(met), -stride // math.gcd(stride, dilation))
            if met:
                source = source.sliced(axis, margin + (phase + crop - met[0] * dilation) // stride, source.shape[axis])
            dilations.append(dilation // math.gcd(stride, dilation))
        if 0 in into.shape:
            continue
        if 0 in taken.shape:
            zero = scalar.constant(0, data.dtype)
            emitter.write(into, zero if bias is None else load(along_channels(bias, into.shape)))
        else:
            plain = Window(taken.shape[3:], (1,) * len(phases), tuple(dilations), (), ())
            _slide(emitter, source, plain, taken, bias, into)
    return result


def _finite(emitter: Emitter, weights: Tensor) -> Tensor:
    """Zeros stand in for the inputs beyond the edge, and only a finite weight makes nothing of them."""
    if (known := weights.array) is not None:
        require(bool(np.isfinite(known).all()), "weights that are not finite")
        return weights
    checked = Tensor.fresh(weights.dtype, weights.shape, weights.memory_order())
    return emitter.write(checked, scalar.Scalar("finite", weights.dtype, (load(weights),)))


def _as_convolution(window: Window, weights: Tensor) -> tuple[Convolution, Tensor]:
    """Without strides, a transposed convolution is a plain one with its kernel flipped."""
    weights = weights.permuted([1, 0, *range(2, len(weights.shape))])
    for axis, taps in enumerate(weights.shape[2:], 2):
        weights = weights.sliced(axis, taps - 1, taps, -1)
    geometry = zip(weights.shape[2:], window.dilations, window.before, strict=True)
    return Convolution(
        replace(window, before=tuple((taps - 1) * step - crop for taps, step, crop in geometry))
    ), weights


def pool(emitter: Emitter, kind: Pooling, data: Tensor, shape: Shape) -> Tensor:
    window, is_mean = kind.window, kind.statistic == "mean"
    combine = "add" if is_mean else "maximum"
    padded = padded_image(emitter, data, window.before, extent_of(window, shape), identity(combine, data.dtype))
    windows = windows_of(padded, window, shape)
    value = reduce(combine, load(windows))
    if is_mean:
        counts = [_taps_counted(kind, axis, data.shape[axis + 2], windows.shape) for axis in range(len(shape) - 2)]
        value /= math.prod(counts[1:], start=counts[0]).astype(data.dtype)
    result = Tensor.fresh(data.dtype, shape, channels_last(len(shape)))
    emitter.write_reduced(result, windows.shape, value)
    return result


def _taps_counted(kind: Pooling, axis: int, length: Dim, space: Shape) -> scalar.Scalar:
    """How many taps of each window along a spatial axis count towards the mean."""
    window = kind.window
    taps, dilation, before = window.kernel[axis], window.dilations[axis], window.before[axis]
    low, high = (0, before + length + window.after[axis]) if kind.counts_padding else (before, before + length)
    start = load(count_of(space, axis=axis + 2)) * window.strides[axis]

    def taps_before(limit: Dim) -> scalar.Scalar:
        distance = scalar.maximum(size(limit, space) - start, 0)
        return scalar.minimum((distance + (dilation - 1)) / dilation, size(taps, space))

    return taps_before(high) if low == 0 else taps_before(high) - taps_before(low)


def _slide(
    emitter: Emitter, padded: Tensor, window: Window, weights: Tensor, bias: Tensor | None, into: Tensor
) -> None:
    """`weights` has the axes group, output channel, input channel, taps.

    A few output channels, such as an image's three, would leave a tile mostly empty. Then each tap of the last axis
    gets columns of its own, and a second loop adds those up, each shifted by its tap's place.
    """
    groups, outputs, *depth, taps = weights.shape
    is_narrow = isinstance(outputs, int) and isinstance(taps, int) and outputs < _FEW_OUTPUTS <= outputs * taps
    if not (is_narrow and groups == window.strides[-1] == 1 and nominal(dims.product(depth)) >= _LEAST_DEPTH):
        _multiply(emitter, windows_of(padded, window, into.shape), weights, bias, into)
        return
    rank, dilation = len(into.shape), window.dilations[-1]
    shape = (into.shape[0], taps * outputs, *into.shape[2:-1], into.shape[-1] + (taps - 1) * dilation)
    parts = Tensor.fresh(into.dtype, shape, channels_last(rank))
    by_tap = emitter.arranged(weights.permuted([0, rank, *range(1, rank)]), [0, *range(4, rank + 1), 3, 1, 2])
    by_tap = by_tap.with_axes([(1, 0), (taps * outputs, 1), *by_tap.axes[3:], (1, 0)])
    _multiply(emitter, windows_of(padded, replace(window, kernel=by_tap.shape[3:]), shape), by_tap, None, parts)
    shifts = (taps, outputs + dilation * taps * outputs)
    terms = parts.with_axes([*zip(into.shape, parts.strides, strict=True), shifts])
    value = reduce("add", load(terms))
    if bias is not None:
        value += load(along_channels(bias, terms.shape))
    emitter.write_reduced(into, terms.shape, value)


def _multiply(emitter: Emitter, windows: Tensor, weights: Tensor, bias: Tensor | None, into: Tensor) -> None:
    groups, rank = static(weights.shape[0]), len(into.shape)
    taps = range(3, rank + 1)
    require(dims.equal(weights.shape[1] * groups, into.shape[1]), "the channels of a convolution")
    if weights.shape[2] == 1 and groups > 1:  # Depthwise: vectors run across groups.
        weights = emitter.arranged(weights, [*taps, 2, 1, 0])
    elif nominal(weights.shape[1]) < FEWEST_COLUMNS:  # No tiles: vectors run along the window, as in the input.
        weights = emitter.arranged(weights, [0, 1, *taps, 2])
    right = weights.permuted([0, *taps, 2, 1])
    bias = bias and as_rows(along_channels(bias, into.shape), groups)
    emitter.write_product(as_rows(into, groups), Product(as_rows(windows, groups), right, 1, rank - 1), bias)
