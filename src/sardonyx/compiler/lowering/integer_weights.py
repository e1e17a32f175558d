"""Constant weights of an integer GEMM, in the form that the device multiplies fastest. They stay one byte each."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

import numpy as np

from sardonyx.compiler.loop_ir.steps import BYTE_GEMM, INT16_BYTE_GEMM, SIGNED_BYTE_GEMM, GemmTypes
from sardonyx.compiler.loop_ir.tensors import Origin, Tensor, strided_view
from sardonyx.compiler.options import Capabilities
from sardonyx.ir.dtypes import INT32, Array, DType
from sardonyx.ir.types import static

_INT8, _INT16 = np.dtype(np.int8), np.dtype(np.int16)


class IntegerWeights(NamedTuple):
    """B - zero point = `grouped` - `zero`. All tensors have the axes of B: batch, K and N."""

    types: GemmTypes
    #: The weights as int8, in groups along the last axis of K, which is padded with zeros.
    grouped: Tensor
    #: The sums of those along K, as int32. They are needed only if A keeps its zero point.
    sums: Tensor | None
    #: What is left of the zero point as int32, if subtracting all of it would not leave int8.
    zero: Tensor | None


def integer_weights(capabilities: Capabilities, b: Tensor, zero: Tensor, batch_rank: int) -> IntegerWeights:
    """`zero` has the shape of `b`, and does not vary along K."""
    rank = len(b.shape)
    order = [*range(batch_rank), rank - 1, *range(batch_rank, rank - 1)]
    back = np.argsort(order).tolist()
    b, zero = b.permuted(order), zero.distinct().permuted(order)
    assert b.buffer.constant is not None
    elements = strided_view(b.buffer.constant.evaluate(), *b.geometry)

    shift = Tensor.of_array(np.array(128 if b.dtype.kind == "u" else 0, b.dtype))
    rest = None
    if (zero.evaluate() != shift.evaluate()).any():
        centred = np.subtract(elements, zero.evaluate(), dtype=_INT16)
        if centred.min() >= -128 and centred.max() <= 127:
            shift = zero
        else:
            rest = Tensor.derived(
                "remaining zero point", partial(np.subtract, dtype=INT32), [zero, shift], INT32, zero.shape
            )
    types = _fastest_types(capabilities, elements, shift.evaluate())

    groups = -(-static(b.shape[-1]) // types.group)
    shape = (*b.shape[:-1], groups * types.group)
    narrow = Tensor.derived("shift", partial(_shifted, static(shape[-1])), [b, shift], _INT8, shape)
    if b.covers_buffer() and b.size == b.buffer.size:
        restore = partial(_restored, b.geometry, np.array(shift.evaluate()), b.dtype, b.buffer.constant.shape)
        narrow.buffer.origin = Origin(b.buffer.constant, restore)
    k_axes = tuple(range(batch_rank + 1, rank))
    sums_shape = (*b.shape[: batch_rank + 1], *[1] * len(k_axes))
    sums = Tensor.derived(("sums", k_axes), partial(_centred_sums, k_axes), [b, shift], INT32, sums_shape)
    grouped = narrow.sliced(-1, 0, groups, types.group)
    return IntegerWeights(types, grouped.permuted(back), sums.permuted(back), rest and rest.permuted(back))


def _fastest_types(capabilities: Capabilities, elements: Array, shift: Array) -> GemmTypes:
    if BYTE_GEMM not in capabilities.gemm_types:
        return SIGNED_BYTE_GEMM if SIGNED_BYTE_GEMM in capabilities.gemm_types else INT16_BYTE_GEMM
    if not capabilities.byte_gemm_saturates:
        return BYTE_GEMM
    # Two adjacent products are added in int16. That holds 255 * 128, and weights of opposite signs only cancel.
    pairs = np.add(elements[..., :-1:2], elements[..., 1::2], dtype=_INT16) - 2 * shift.astype(_INT16)
    return BYTE_GEMM if np.abs(pairs).max(initial=0) <= 128 else INT16_BYTE_GEMM


def _shifted(length: int, elements: Array, shift: Array) -> Array:
    """elements - shift, which fits in int8, with its last axis padded to `length`."""
    result = np.zeros((*elements.shape[:-1], length), _INT8)
    np.subtract(elements.view(_INT8), shift.view(_INT8), out=result[..., : elements.shape[-1]])
    return result


def _restored(
    geometry: tuple[list[int], list[int], int], shift: Array, dtype: DType, shape: tuple[int, ...], shifted: Array
) -> Array:
    """Undoes `_shifted`, and the view that it was given."""
    sizes, strides, _ = geometry
    weight = np.empty(shape, dtype)
    view = np.lib.stride_tricks.as_strided(weight.view(_INT8), sizes, strides)
    np.add(shifted[..., : sizes[-1]], shift.view(_INT8), out=view)
    weight.flags.writeable = False
    return weight


def _centred_sums(axes: tuple[int, ...], elements: Array, shift: Array) -> Array:
    sums = elements.sum(axes, INT32, keepdims=True)
    return np.asarray(sums - shift.astype(INT32) * (elements.size // sums.size))
