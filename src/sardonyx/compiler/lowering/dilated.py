"""Convolutions whose dilation is so large that many taps fall in the padding, as in DeepLab's pyramid.

Each tap is a GEMM over just the pixels for which it lies inside the image, and a last loop adds the taps up.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Sequence
from functools import reduce

import numpy as np

from sardonyx import scalar
from sardonyx.compiler.loop_ir.steps import GemmOp, load
from sardonyx.compiler.loop_ir.tensors import Tensor
from sardonyx.compiler.lowering.emitter import Emitter
from sardonyx.compiler.lowering.images import along_channels, as_rows, channels_last
from sardonyx.compiler.lowering.size_classes import choose_by_size, typical_pixels
from sardonyx.ir import dims
from sardonyx.ir.dims import Dim, Shape
from sardonyx.ir.dtypes import FLOAT32
from sardonyx.ir.primitives import Convolution, Window
from sardonyx.ir.types import static

#: Each tap stores a result of its own.
_MAX_TAPS = 9


def pays(emitter: Emitter, primitive: Convolution, weights: Tensor, shape: Shape, share: float) -> bool:
    """Whether it applies, and would do at most this `share` of the multiplications."""
    window, tuning = primitive.window, emitter.tuning
    if primitive.groups > 1 or set(window.strides) != {1} or max(window.dilations) < tuning.min_skipping_dilation:
        return False
    if not (weights.is_constant and weights.dtype == FLOAT32):
        return False
    _, channels, *kernel = map(static, weights.shape)
    if channels < tuning.min_skipping_channels or math.prod(kernel) > _MAX_TAPS:
        return False

    def is_small(open_size: int) -> bool:
        sides = typical_pixels((1, *shape[2:]), open_size)[1:]
        inside = (
            np.mean([max(1 - abs(tap - (taps - 1) / 2) * dilation / max(side, 1), 0) for tap in range(taps)])
            for side, taps, dilation in zip(sides, kernel, window.dilations, strict=True)
        )
        return bool(math.prod(inside) <= share)

    open_size = dims.product(side for side in shape[2:] if not isinstance(side, int))
    # Zero times an infinite weight is NaN, so then the padding counts.
    return choose_by_size(open_size, is_small) and bool(np.isfinite(weights.evaluate()).all())


def convolve(
    emitter: Emitter, window: Window, data: Tensor, weights: Tensor, bias: Tensor | None, shape: Shape
) -> Tensor:
    order = channels_last(len(shape))
    data = emitter.shared_copy(data, order)
    terms = []
    for tap in itertools.product(*(range(static(taps)) for taps in weights.shape[2:])):
        shifts = [
            before - index * step for before, index, step in zip(window.before, tap, window.dilations, strict=True)
        ]
        if inside := _overlap(data, shifts, shape):
            part = Tensor.fresh(FLOAT32, (*shape[:2], *inside.shape[2:]), order)
            offset = sum(map(operator.mul, tap, weights.strides[2:]))
            matrix = weights.with_axes([(1, 0), weights.axes[1], weights.axes[0]], offset)
            emitter.write_gemm(as_rows(part, 1), GemmOp(as_rows(inside, 1), matrix, 1, len(shape) - 1))
            start = (0, 0, *(dims.maximum(shift, 0) for shift in shifts))
            terms.append(load(emitter.padded(part, start, shape, 0, order)))
    if bias is not None:
        terms.append(load(along_channels(bias, shape)))
    total = reduce(operator.add, terms) if terms else scalar.constant(0, FLOAT32)
    return emitter.write(Tensor.fresh(FLOAT32, shape, order), total)


def _overlap(data: Tensor, shifts: Sequence[Dim], shape: Shape) -> Tensor | None:
    """The part of `data` that lies within `shape` once it is shifted, or None if nothing does."""
    for axis, shift in enumerate(shifts, 2):
        first, end = dims.maximum(-shift, 0), dims.minimum(data.shape[axis], shape[axis] - shift)
        if dims.at_most(end, first):
            return None
        data = data.sliced(axis, first, end - first)
    return data
