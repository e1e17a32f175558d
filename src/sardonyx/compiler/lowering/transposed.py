"""Lowering of transposed convolutions, to ordinary ones."""

from __future__ import annotations

import itertools
import math
from dataclasses import replace

import numpy as np

from sardonyx import scalar
from sardonyx.compiler.loop_ir.steps import load
from sardonyx.compiler.loop_ir.tensors import Tensor, nominal
from sardonyx.compiler.lowering import winograd
from sardonyx.compiler.lowering.convolutions import convolve, slide
from sardonyx.compiler.lowering.emitter import Emitter, broadcast, require
from sardonyx.compiler.lowering.images import (
    along_channels,
    channels_last,
    padded_image,
    split_groups,
)
from sardonyx.ir import dims
from sardonyx.ir.dims import Shape
from sardonyx.ir.primitives import Convolution, Window
from sardonyx.ir.types import static

#: Each phase is a step of its own.
_MOST_PHASES = 4096


def convolve_transposed(
    emitter: Emitter, primitive: Convolution, data: Tensor, weights: Tensor, bias: Tensor | None, shape: Shape
) -> Tensor:
    """Outputs that lie a stride apart meet the same taps, so each such *phase* is an ordinary convolution."""
    require(dims.equal(data.shape[1], weights.shape[0]), "the channels of a convolution")
    window, rank = primitive.window, len(shape)
    require(math.prod(window.strides) <= _MOST_PHASES, "the size of its strides")
    if primitive.groups == 1 and all(stride == 1 for stride in window.strides):
        plain_kind, flipped = _as_convolution(window, weights)
        if not winograd.best_tile(emitter, plain_kind, flipped, shape):  # That method checks its weights itself.
            _, flipped = _as_convolution(window, _finite(emitter, weights))
        return convolve(emitter, plain_kind, data, flipped, bias, shape)
    if _suits_one_gemm(emitter, primitive, weights, shape):
        return _with_phases_as_channels(emitter, window, data, weights, bias, shape)
    result = Tensor.fresh(data.dtype, shape, channels_last(rank))
    weights = split_groups(_finite(emitter, weights), 0, primitive.groups).permuted([0, 2, 1, *range(3, rank + 1)])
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
            slide(emitter, source, plain, taken, bias, into)
    return result


def _suits_one_gemm(emitter: Emitter, primitive: Convolution, weights: Tensor, shape: Shape) -> bool:
    """Whether all phases of the last axis have the same taps, and each would be too narrow a GEMM by itself."""
    stride, taps, outputs = primitive.window.strides[-1], static(weights.shape[-1]), nominal(shape[1])
    is_regular = primitive.groups == primitive.window.dilations[-1] == 1 and stride > 1 and taps % stride == 0
    return is_regular and static(primitive.window.before[-1]) >= 0 and outputs < emitter.tuning.narrow_phase


def _with_phases_as_channels(
    emitter: Emitter, window: Window, data: Tensor, weights: Tensor, bias: Tensor | None, shape: Shape
) -> Tensor:
    """With channels last, the pixels within a stride of the last axis are one pixel with that many more channels."""
    stride, crop, outputs, rank = window.strides[-1], window.before[-1], shape[1], len(shape)
    inputs, own_outputs, *others, (taps, step) = weights.axes
    split = weights.with_axes([inputs, (stride, step), own_outputs, *others, (taps // stride, step * stride)])
    merged = emitter.reshaped(split, (inputs[0], stride * outputs, *split.shape[3:]))
    bias = bias and emitter.reshaped(broadcast(bias, (stride, outputs)), (stride * outputs,))
    plain = replace(window, strides=(*window.strides[:-1], 1), before=(*window.before[:-1], crop // stride))
    length = dims.ceil_divide(crop % stride + shape[-1], stride)
    wide = convolve_transposed(
        emitter, Convolution(plain, 1, True), data, merged, bias, (shape[0], stride * outputs, *shape[2:-1], length)
    )
    wide = emitter.arranged(wide, channels_last(rank))
    return wide.with_axes([wide.axes[0], (outputs, 1), *wide.axes[2:-1], (shape[-1], outputs)], crop % stride * outputs)


def _finite(emitter: Emitter, weights: Tensor) -> Tensor:
    """Zeros stand in for the inputs beyond the edge, and only a finite weight makes nothing of them."""
    if weights.is_constant:
        require(bool(np.isfinite(weights.evaluate()).all()), "weights that are not finite")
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
