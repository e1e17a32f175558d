"""Lowering of convolutions.

Once the input is padded and has its channels last, its windows are a strided view, and a convolution is a GEMM with
that view as A. The copy that pads usually costs nothing: fusion turns it into the store of the step before.
"""

from __future__ import annotations

from dataclasses import replace

from sardonyx.compiler.loop_ir.steps import GemmOp, load, reduce
from sardonyx.compiler.loop_ir.tensors import Tensor, nominal
from sardonyx.compiler.lowering import dilated, winograd
from sardonyx.compiler.lowering.emitter import Emitter, require
from sardonyx.compiler.lowering.images import (
    along_channels,
    as_rows,
    channels_last,
    extent_of,
    padded_image,
    split_groups,
    windows_of,
)
from sardonyx.ir import dims
from sardonyx.ir.dims import Shape
from sardonyx.ir.primitives import Convolution, Window
from sardonyx.ir.types import static


def convolve(
    emitter: Emitter, primitive: Convolution, data: Tensor, weights: Tensor, bias: Tensor | None, shape: Shape
) -> Tensor:
    channels = weights.shape[1]
    require(dims.equal(data.shape[1], channels * primitive.groups), "the channels of a convolution")
    tile = winograd.best_tile(emitter, primitive, weights, shape)
    if dilated.pays(emitter, primitive, weights, shape, emitter.tuning.max_shares_inside[bool(tile)]):
        return dilated.convolve(emitter, primitive.window, data, weights, bias, shape)
    if tile:
        return winograd.convolve(emitter, tile, primitive.window, data, weights, bias, shape)
    result = Tensor.fresh(data.dtype, shape, channels_last(len(shape)))
    window = replace(primitive.window, kernel=weights.shape[2:])
    padded = padded_image(emitter, data, window.before, extent_of(window, shape), 0)
    slide(emitter, padded, window, split_groups(weights, 0, primitive.groups), bias, result)
    return result


def slide(emitter: Emitter, padded: Tensor, window: Window, weights: Tensor, bias: Tensor | None, into: Tensor) -> None:
    """`weights` has the axes group, output channel, input channel, taps.

    A few output channels, such as an image's three, would leave a tile mostly empty. Then each tap of the last axis
    gets columns of its own, and a second loop adds those up, each shifted by its tap's position.
    """
    groups, outputs, *k_sizes, taps = weights.shape
    is_narrow = (
        isinstance(outputs, int) and isinstance(taps, int) and outputs < emitter.tuning.few_outputs <= outputs * taps
    )
    is_narrow = is_narrow and nominal(into.shape[-1]) >= nominal(taps)  # The margins are computed too.
    if not (
        is_narrow
        and groups == window.strides[-1] == 1
        and nominal(dims.product(k_sizes)) >= emitter.tuning.min_tap_depth
    ):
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
    elif (
        nominal(weights.shape[1]) < emitter.tuning.min_gemm_columns
    ):  # No tiles: vectors run along the window, as in the input.
        weights = emitter.arranged(weights, [0, 1, *taps, 2])
    b = weights.permuted([0, *taps, 2, 1])
    bias = bias and as_rows(along_channels(bias, into.shape), groups)
    emitter.write_gemm(as_rows(into, groups), GemmOp(as_rows(windows, groups), b, 1, rank - 1), bias)
