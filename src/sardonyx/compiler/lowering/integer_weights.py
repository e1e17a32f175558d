"""Constant weights of an integer GEMM, in the form that the device multiplies fastest. They stay one byte each."""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from sardonyx.compiler.loop_ir.steps import BYTE_GEMM, INT16_BYTE_GEMM, SIGNED_BYTE_GEMM, GemmTypes
from sardonyx.compiler.loop_ir.tensors import Tensor, strided_view
from sardonyx.compiler.lowering.emitter import Emitter
from sardonyx.ir.constants import Origin
from sardonyx.ir.dtypes import INT32, Array
from sardonyx.ir.narrow import INT8, INT16
from sardonyx.ir.types import static

Geometry: TypeAlias = tuple[list[int], list[int], int]


class IntegerWeights(NamedTuple):
    """B - zero point = `grouped` - `zero`. All tensors have the axes of B: batch, K and N."""

    types: GemmTypes
    #: The weights as int8, in groups along the last axis of K, which is padded with zeros.
    grouped: Tensor
    #: The sums along K of `grouped`, as int32. They are needed only if A keeps its zero point.
    sums: Tensor | None = None
    #: What is left of the zero point as int32, if subtracting all of it would not leave int8.
    zero: Tensor | None = None


def integer_weights(emitter: Emitter, b: Tensor, zero: Tensor, batch_rank: int) -> IntegerWeights:
    """`zero` has the shape of `b`, and does not vary along K."""
    rank = len(b.shape)
    order = [*range(batch_rank), rank - 1, *range(batch_rank, rank - 1)]  # From here on, K is last.
    back, k_axes = np.argsort(order).tolist(), tuple(range(batch_rank + 1, rank))
    b, zero, weight = b.permuted(order), zero.distinct().permuted(order), b.buffer.constant
    assert weight is not None
    elements = strided_view(weight.evaluate(), *b.geometry)
    shift, rest = _split_zero_point(elements, zero)
    offset = np.array(shift.evaluate())
    types = _fastest_types(emitter, elements, offset, len(k_axes))

    steps = -(-static(b.shape[-1]) // types.group)
    shape, by_column = (*b.shape[:-1], steps * types.group), (*b.shape[: batch_rank + 1], *[1] * len(k_axes))
    narrow = Tensor.derived("shift", partial(_shifted, steps * types.group), [b, shift], INT8, shape)
    sums = Tensor.derived(("sums", k_axes), partial(_centred_sums, k_axes), [b, shift], INT32, by_column)
    if b.covers_buffer() and b.size == b.buffer.size:
        assert narrow.buffer.constant is not None
        narrow.buffer.constant.origin = Origin(weight, partial(_restored, b.geometry, offset, weight.shape))
    grouped = narrow.sliced(-1, 0, steps, types.group).permuted(back)
    return IntegerWeights(types, grouped, sums.permuted(back), rest and rest.permuted(back))


def _split_zero_point(elements: Array, zero: Tensor) -> tuple[Tensor, Tensor | None]:
    """A part of the zero point whose subtraction leaves all weights in int8, and the rest if there is one."""
    middle = Tensor.of_array(np.array(128 if elements.dtype.kind == "u" else 0, elements.dtype))
    if (zero.evaluate() == middle.evaluate()).all():
        return middle, None
    centred = np.subtract(elements, zero.evaluate(), dtype=INT16)
    if centred.min() >= -128 and centred.max() <= 127:
        return zero, None
    subtract = partial(np.subtract, dtype=INT32)
    return middle, Tensor.derived("remaining zero point", subtract, [zero, middle], INT32, zero.shape)


def _fastest_types(emitter: Emitter, elements: Array, shift: Array, k_rank: int) -> GemmTypes:
    available = emitter.capabilities.gemm_types
    if BYTE_GEMM not in available:
        return SIGNED_BYTE_GEMM if SIGNED_BYTE_GEMM in available else INT16_BYTE_GEMM
    if not (width := emitter.capabilities.saturating_panel) or elements.shape[-1] < 2:
        return BYTE_GEMM
    # Two adjacent products are added in int16. That holds 255 * 128, and weights of opposite signs only cancel.
    # One panel's worth of columns stands for all.
    columns = elements.shape[-k_rank - 1]
    sample: Any = (..., slice(None, None, max(columns // width, 1)), *[slice(None)] * k_rank)
    centred = np.subtract(elements[sample], np.broadcast_to(shift, elements.shape)[sample], dtype=INT16)
    saturates = (np.abs(centred[..., :-1:2] + centred[..., 1::2]) > 128).any(-k_rank - 1)
    return INT16_BYTE_GEMM if saturates.mean() > emitter.tuning.max_saturating_share else BYTE_GEMM


def _shifted(length: int, elements: Array, shift: Array) -> Array:
    """elements - shift, which fits in int8, with its last axis padded to `length`."""
    result = np.zeros((*elements.shape[:-1], length), INT8)
    np.subtract(elements.view(INT8), shift.view(INT8), out=result[..., : elements.shape[-1]])
    return result


def _restored(geometry: Geometry, shift: Array, shape: tuple[int, ...], shifted: Array) -> Array:
    """Undoes `_shifted`, and the view that it was given."""
    sizes, strides, _ = geometry
    weight = np.empty(shape, shift.dtype)
    view = np.lib.stride_tricks.as_strided(weight, sizes, strides)
    np.add(shifted[..., : sizes[-1]].view(shift.dtype), shift, out=view)
    weight.flags.writeable = False
    return weight


def _centred_sums(axes: tuple[int, ...], elements: Array, shift: Array) -> Array:
    sums = elements.sum(axes, INT32, keepdims=True)
    return np.asarray(sums - shift.astype(INT32) * (elements.size // sums.size))
