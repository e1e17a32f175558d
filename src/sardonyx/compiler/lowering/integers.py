"""Products and convolutions of bytes, summed in int32. They are exact: no instruction may saturate."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from sardonyx.compiler.loop_ir.steps import BYTE_GEMM, INT16_GEMM, GemmOp, GemmTypes, LoopNest, Store, load
from sardonyx.compiler.loop_ir.tensors import Tensor
from sardonyx.compiler.lowering.emitter import Emitter, broadcast, require
from sardonyx.compiler.lowering.images import as_rows, channels_last, extent_of, padded_image, split_groups, windows_of
from sardonyx.compiler.options import Capabilities
from sardonyx.ir import dims
from sardonyx.ir.dims import Shape
from sardonyx.ir.dtypes import INT32
from sardonyx.ir.primitives import IntegerConvolution
from sardonyx.ir.types import static

_INT16, _UINT8 = np.dtype(np.int16), np.dtype(np.uint8)
#: With fewer channels in a group, most of each tile would be padding.
_FEWEST_CHANNELS = 4


class _Sides(NamedTuple):
    """The sides of a product, in the types that are multiplied."""

    types: GemmTypes
    left: Tensor
    right: Tensor
    #: If bytes are multiplied, the left side keeps this zero point. The right side's column sums take it out again.
    left_zero: Tensor | None = None


def write_gemm(emitter: Emitter, into: Tensor, gemm: GemmOp, left_zero: Tensor, right_zero: Tensor) -> None:
    """The product of each side less its zero point, which has that side's shape."""
    require(len(gemm.a.shape) == len(into.shape), "a quantized product without a depth")
    sides = _prepared(emitter, gemm.a, left_zero, gemm.b, right_zero)
    zero = sides.left_zero and sides.left_zero.with_axes([*sides.left_zero.axes[:-1], (into.shape[-1], 0)])
    _write(emitter, into, replace(gemm, a=_grouped(emitter, sides.left, -1, sides.types.group)), sides, zero)


def convolve(
    emitter: Emitter,
    primitive: IntegerConvolution,
    data: Tensor,
    weights: Tensor,
    zero_points: Sequence[Tensor | None],
    shape: Shape,
) -> Tensor:
    rank, groups, channels = len(shape), primitive.groups, static(weights.shape[1])
    require(data.dtype.itemsize == weights.dtype.itemsize == 1, "operands that are not bytes")
    require(dims.equal(data.shape[1], channels * groups), "the channels of a convolution")
    require(groups == 1 or channels % _FEWEST_CHANNELS == 0, "the channels in each group")
    data_zero, weights_zero = (zero_or(*pair) for pair in zip(zero_points, (data, weights), strict=True))
    require(dims.equal(data_zero.size, 1) and len(weights_zero.shape) <= 1, "the shapes of its zero points")
    weights_zero = broadcast(weights_zero.with_axes([*weights_zero.axes, *[(1, 0)] * (rank - 1)]), weights.shape)
    right, right_zero = (
        split_groups(each, 0, groups).permuted([0, *range(3, rank + 1), 2, 1]) for each in (weights, weights_zero)
    )
    sides = _prepared(emitter, data, broadcast(data_zero.with_axes([]), data.shape), right, right_zero)

    zero, filled = sides.left_zero and sides.left_zero.with_axes([]), -(-channels // sides.types.group)
    window = replace(primitive.window, kernel=weights.shape[2:])
    padded = padded_image(
        emitter, sides.left, window.before, extent_of(window, shape), zero or 0, filled * sides.types.group * groups
    )
    if padded.strides[1] != 1:  # Its channels are one, repeated.
        padded = emitter.arranged(padded, channels_last(rank))
    left = as_rows(windows_of(padded, window, shape), groups).sliced(-1, 0, filled, sides.types.group)
    result = Tensor.fresh(INT32, shape, channels_last(rank))
    into = as_rows(result, groups)
    _write(emitter, into, GemmOp(left, right, 1, rank - 1), sides, zero and broadcast(zero, into.shape))
    return result


def zero_or(zero_point: Tensor | None, side: Tensor) -> Tensor:
    return zero_point or Tensor.of_array(np.zeros((), side.dtype))


def _prepared(emitter: Emitter, left: Tensor, left_zero: Tensor, right: Tensor, right_zero: Tensor) -> _Sides:
    right = _centred(emitter, right, right_zero)
    if not (right.is_constant and left_zero.strides[-1] == 0 and _suit_bytes(emitter.capabilities, right)):
        return _Sides(INT16_GEMM, _centred(emitter, left, left_zero), right)
    narrowed = Tensor.derived("narrow", np.asarray, [right], BYTE_GEMM.b, right.shape)
    return _Sides(BYTE_GEMM, _unsigned(emitter, left), narrowed, _unsigned(emitter, left_zero))


def _write(emitter: Emitter, into: Tensor, gemm: GemmOp, sides: _Sides, zero: Tensor | None) -> None:
    """`product` has its left side in groups, and `zero` is that side's zero point for each element of `into`."""
    gemm = replace(gemm, b=_grouped(emitter, sides.right, -2, sides.types.group), types=sides.types)
    value = gemm.result()
    if zero is not None:
        weights, depth = sides.right, tuple(range(gemm.batch_rank, len(sides.right.shape) - 1))
        shape = (*weights.shape[: gemm.batch_rank], weights.shape[-1])
        sums = Tensor.derived(("sum", depth), partial(np.sum, axis=depth, dtype=INT32), [weights], INT32, shape)
        *batches, columns = sums.axes
        sums = sums.with_axes([*batches, *((size, 0) for size in into.shape[len(batches) : -1]), columns])
        value -= load(zero).astype(INT32) * load(sums)
    emitter.steps.append(LoopNest(into.shape, [Store(into, value)], gemm=gemm))


def _unsigned(emitter: Emitter, tensor: Tensor) -> Tensor:
    """Signed bytes are moved up by 128. So is their zero point, and then the differences are the same."""
    if tensor.dtype == _UINT8:
        return tensor
    return emitter.mapped(tensor, lambda each: each.astype(_UINT8) ^ 128)


def _suit_bytes(capabilities: Capabilities, side: Tensor) -> bool:
    """Without VNNI, two neighbouring products are summed in int16: safe for weights of seven bits, as many are."""
    if not capabilities.has_byte_gemm or (weights := side.evaluate()).min() < -128 or weights.max() > 127:
        return False
    if not capabilities.byte_gemm_saturates:
        return True
    pairs = np.abs(weights[..., :-1:2, :]) + np.abs(weights[..., 1::2, :])
    return int(pairs.max(initial=0)) * 255 < 2**15


def _centred(emitter: Emitter, side: Tensor, zero: Tensor) -> Tensor:
    if side.is_constant and zero.is_constant:
        return Tensor.derived("centre", partial(np.subtract, dtype=_INT16), [side, zero], _INT16, side.shape)
    return emitter.write(
        Tensor.fresh(_INT16, side.shape, side.memory_order()), load(side).astype(_INT16) - load(zero).astype(_INT16)
    )


def _grouped(emitter: Emitter, side: Tensor, axis: int, group: int) -> Tensor:
    """The first of each `group` elements along `axis`, in a layout where the others follow it in memory."""
    rank = len(side.shape)
    axis %= rank
    order = [*(each for each in range(rank) if each != axis), axis]
    groups = dims.ceil_divide(side.shape[axis], group)
    shape = (*side.shape[:axis], groups * group, *side.shape[axis + 1 :])
    return emitter.arranged(emitter.padded(side, (0,) * rank, shape, 0, order), order).sliced(axis, 0, groups, group)
