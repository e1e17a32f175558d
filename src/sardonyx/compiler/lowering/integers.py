"""GEMMs and convolutions of bytes, summed in int32. They are exact: no instruction may saturate.

With zero points za and zb, each sum is

    sum((a - za) * (b - zb)) = sum(a * b) - za * sum(b) - zb * sum(a - za)

The second term is a constant for each column. The third vanishes for weights that fit in int8 once zb is subtracted.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from sardonyx.compiler.loop_ir.steps import INT16_GEMM, GemmOp, LoopNest, Store, load, narrow_multiply, reduce
from sardonyx.compiler.loop_ir.tensors import Tensor
from sardonyx.compiler.lowering.emitter import Emitter, broadcast, require
from sardonyx.compiler.lowering.images import as_rows, channels_last, extent_of, padded_image, split_groups, windows_of
from sardonyx.compiler.lowering.integer_weights import IntegerWeights, integer_weights
from sardonyx.ir import dims
from sardonyx.ir.dims import Shape
from sardonyx.ir.dtypes import INT32, DType
from sardonyx.ir.narrow import INT16, UINT8
from sardonyx.ir.primitives import IntegerConvolution, Window
from sardonyx.ir.scalar import Scalar
from sardonyx.ir.types import static


def write_gemm(emitter: Emitter, into: Tensor, gemm: GemmOp, a_zero: Tensor, b_zero: Tensor) -> None:
    """The product of A and B, each less its zero point, which has that operand's shape."""
    require(len(gemm.a.shape) == len(into.shape), "a quantized GEMM whose K is not one axis")
    weights = _prepared_b(emitter, gemm.b, b_zero, gemm.batch_rank, a_zero.strides[-1] == 0)
    a, zero = _prepared_a(emitter, gemm.a, a_zero, weights.types.a)
    gemm = GemmOp(_grouped(emitter, a, -1, weights.types.group), weights.grouped, gemm.batch_rank, gemm.row_rank)
    _write(emitter, into, gemm, weights, a, zero)


def convolve(
    emitter: Emitter,
    primitive: IntegerConvolution,
    data: Tensor,
    kernel: Tensor,
    zero_points: Sequence[Tensor | None],
    shape: Shape,
) -> Tensor:
    rank, groups, channels = len(shape), primitive.groups, static(kernel.shape[1])
    require(data.dtype.itemsize == kernel.dtype.itemsize == 1, "operands that are not bytes")
    require(dims.equal(data.shape[1], channels * groups), "the channels of a convolution")
    data_zero, kernel_zero = (zero_or(*pair) for pair in zip(zero_points, (data, kernel), strict=True))
    require(dims.equal(data_zero.size, 1) and len(kernel_zero.shape) <= 1, "the shapes of its zero points")
    data_zero = broadcast(data_zero.with_axes([]), data.shape)
    kernel_zero = broadcast(kernel_zero.with_axes([*kernel_zero.axes, *[(1, 0)] * (rank - 1)]), kernel.shape)
    window, result = replace(primitive.window, kernel=kernel.shape[2:]), Tensor.fresh(INT32, shape, channels_last(rank))
    if channels == 1 < groups:
        _convolve_depthwise(emitter, window, data, data_zero, kernel, kernel_zero, result)
        return result

    b, b_zero = (
        split_groups(each, 0, groups).permuted([0, *range(3, rank + 1), 2, 1]) for each in (kernel, kernel_zero)
    )
    weights = _prepared_b(emitter, b, b_zero, 1, True)
    image, zero = _prepared_a(emitter, data, data_zero, weights.types.a)
    zero, group = zero and zero.with_axes([]), weights.types.group
    steps = -(-channels // group)
    if groups > 1 and channels % group:
        image = _with_padded_groups(emitter, image, groups, steps * group, zero or 0)
    image = padded_image(emitter, image, window.before, extent_of(window, shape), zero or 0, steps * group * groups)
    if image.strides[1] != 1:  # Its channels are one, repeated.
        image = emitter.arranged(image, channels_last(rank))
    a = as_rows(windows_of(image, window, shape), groups)
    gemm = GemmOp(a.sliced(-1, 0, steps, group), weights.grouped, 1, rank - 1)
    _write(emitter, as_rows(result, groups), gemm, weights, a, zero and broadcast(zero, a.shape))
    return result


def zero_or(zero_point: Tensor | None, operand: Tensor) -> Tensor:
    return zero_point or Tensor.of_array(np.zeros((), operand.dtype))


def _convolve_depthwise(
    emitter: Emitter, window: Window, data: Tensor, zero: Tensor, kernel: Tensor, kernel_zero: Tensor, into: Tensor
) -> None:
    """A loop whose vectors run across the channels. Its few weights are widened to int32 in advance."""
    require(kernel.is_constant and kernel_zero.is_constant, "depthwise weights that are not constant")
    rank, groups = len(into.shape), static(data.shape[1])
    data, zero = (_with_sign_of(emitter, each, UINT8) for each in (data, zero))
    image = padded_image(emitter, data, window.before, extent_of(window, into.shape), zero.with_axes([]))
    windows = windows_of(image, window, into.shape)
    into = split_groups(into, 1, groups)  # Batch, group, channel within the group, pixel.
    windows = windows.with_axes([*windows.axes[:2], (into.shape[2], 0), *windows.axes[2:]])

    taps_first = [each.permuted([*range(1, rank), 0]) for each in (kernel, kernel_zero)]
    centred = Tensor.derived(
        "centre as int32", partial(np.subtract, dtype=INT32), taps_first, INT32, taps_first[0].shape
    )
    summed = partial(np.sum, axis=tuple(range(rank - 1)))
    sums = Tensor.derived("sum of taps", summed, [centred], INT32, kernel.shape[:1])

    def in_space(tensor: Tensor) -> Tensor:
        """From the axes (channel, taps), where the taps may be missing."""
        group, channel, *taps = split_groups(tensor, 0, groups).axes
        axes = [group, channel, *[(1, 0)] * (rank - 2), *(taps or [(1, 0)] * (rank - 2))]
        return broadcast(tensor.with_axes(axes), windows.shape)

    weights = in_space(centred.permuted([rank - 1, *range(1, rank - 1)]))
    value = reduce("add", narrow_multiply(load(windows).astype(INT32), load(weights)))
    value = _corrected(value, broadcast(zero.with_axes([]), windows.shape), in_space(sums))
    emitter.write_reduced(into, windows.shape, value)


def _with_padded_groups(emitter: Emitter, image: Tensor, groups: int, channels: int, fill: Tensor | float) -> Tensor:
    """A channels-last copy of an image in which each group has this many `channels`."""
    split = split_groups(image, 1, groups)
    rank, shape = len(split.shape), (split.shape[0], groups, channels, *split.shape[3:])
    padded = emitter.padded(split, (0,) * rank, shape, fill, [0, *range(3, rank), 1, 2])
    return padded.with_axes([padded.axes[0], (groups * channels, 1), *padded.axes[3:]])


def _prepared_b(emitter: Emitter, b: Tensor, zero: Tensor, batch_rank: int, a_zero_is_by_row: bool) -> IntegerWeights:
    if b.is_constant and zero.is_constant and a_zero_is_by_row and not any(zero.strides[batch_rank:-1]):
        return integer_weights(emitter, b, zero, batch_rank)
    return IntegerWeights(INT16_GEMM, _grouped(emitter, _centred(emitter, b, zero), -2, INT16_GEMM.group))


def _prepared_a(emitter: Emitter, a: Tensor, zero: Tensor, dtype: DType) -> tuple[Tensor, Tensor | None]:
    """A as `dtype`, and the zero point that it still has. int16 has room to subtract that."""
    if dtype == INT16:
        return _centred(emitter, a, zero), None
    return _with_sign_of(emitter, a, dtype), _with_sign_of(emitter, zero, dtype)


def _write(
    emitter: Emitter, into: Tensor, gemm: GemmOp, weights: IntegerWeights, a: Tensor, a_zero: Tensor | None
) -> None:
    """`a` is A with all of its elements, where `gemm` has groups. `a_zero` has the same shape."""
    gemm, outer = replace(gemm, types=weights.types), len(into.shape) - 1

    def by_row(tensor: Tensor) -> Tensor:
        return tensor.with_axes([*tensor.axes[:outer], (into.shape[-1], 0)])

    def by_column(tensor: Tensor) -> Tensor:
        axes = [*tensor.axes[: gemm.batch_rank], *[(1, 0)] * gemm.row_rank, tensor.axes[-1]]
        return broadcast(tensor.with_axes(axes), into.shape)

    value = gemm.result()
    if a_zero and weights.sums:
        value = _corrected(value, by_row(a_zero), by_column(weights.sums))
    if weights.zero:
        row_sums, terms = Tensor.fresh(INT32, a.shape[:outer]), load(a).astype(INT32)
        emitter.write_reduced(row_sums, a.shape, reduce("add", terms - load(a_zero).astype(INT32) if a_zero else terms))
        value -= load(by_column(weights.zero)) * load(by_row(row_sums))
    emitter.steps.append(LoopNest(into.shape, [Store(into, value)], gemm=gemm))


def _corrected(value: Scalar, zero: Tensor, sums: Tensor) -> Scalar:
    """value - zero * sums. If the zero point is one constant, the product is computed at compile time."""
    if not (zero.distinct().is_constant and zero.distinct().size == 1):
        return value - load(zero).astype(INT32) * load(sums)
    if not (factor := int(zero.distinct().evaluate().item())):
        return value
    distinct = sums.distinct()
    product = Tensor.derived(("times", factor), partial(np.multiply, factor), [distinct], INT32, distinct.shape)
    return value - load(product._replace(shape=sums.shape))


def _with_sign_of(emitter: Emitter, tensor: Tensor, dtype: DType) -> Tensor:
    """Moves bytes by 128 into the range of `dtype`. Their zero point moves too, so the differences stay the same."""
    if tensor.dtype == dtype:
        return tensor
    if (distinct := tensor.distinct()).is_constant:
        flipped = Tensor.derived("other sign", lambda each: each.view(UINT8) ^ 128, [distinct], dtype, distinct.shape)
        return flipped._replace(shape=tensor.shape)
    return emitter.shared(
        ("flip sign", tensor), lambda: emitter.mapped(tensor, lambda each: (each.astype(UINT8) ^ 128).astype(dtype))
    )


def _centred(emitter: Emitter, operand: Tensor, zero: Tensor) -> Tensor:
    """operand - zero, as int16."""
    if operand.is_constant and zero.is_constant:
        return Tensor.derived("centre", partial(np.subtract, dtype=INT16), [operand, zero], INT16, operand.shape)
    into = Tensor.fresh(INT16, operand.shape, operand.memory_order())
    subtracted = load(zero)
    key = "centre", operand, subtracted.detail
    return emitter.shared(key, lambda: emitter.write(into, load(operand).astype(INT16) - subtracted.astype(INT16)))


def _grouped(emitter: Emitter, operand: Tensor, axis: int, group: int) -> Tensor:
    """The first of each `group` elements along `axis`, in a layout where the others follow it in memory."""
    rank = len(operand.shape)
    axis %= rank
    order = [*(each for each in range(rank) if each != axis), axis]
    groups = dims.ceil_divide(operand.shape[axis], group)
    shape = (*operand.shape[:axis], groups * group, *operand.shape[axis + 1 :])
    padded = emitter.padded(operand, (0,) * rank, shape, 0, order)
    return emitter.arranged(padded, order).sliced(axis, 0, groups, group)
