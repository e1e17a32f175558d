"""Passes for quantized models: they keep activations as bytes in memory, and as floats within a loop."""

from __future__ import annotations

import numpy as np

from sardonyx import scalar
from sardonyx.compiler.loop_ir.plan import Plan
from sardonyx.compiler.loop_ir.steps import LoopNest, fusable_multiply, load
from sardonyx.compiler.loop_ir.tensors import Buffer, Tensor
from sardonyx.compiler.options import Tuning
from sardonyx.compiler.passes.fusion import sink_maps
from sardonyx.ir.dtypes import FLOAT32, INT32, INT64
from sardonyx.ir.narrow import INT16
from sardonyx.ir.scalar import Scalar

#: A float32 of this size has no fraction bits. Adding it rounds to the nearest even integer, which the low bits hold.
_ROUNDER = 1.5 * 2**23


def fuse_dequantization_into_readers(plan: Plan, tuning: Tuning) -> None:
    """Fused into the loop that wrote the bytes, a dequantization would store floats, which are four times as large."""

    def is_wanted(loop: LoopNest, consumer: LoopNest) -> bool:
        reads = [buffer for buffer in loop.reads() if buffer.constant is None]
        return bool(reads) and all(map(_holds_bytes, reads)) and all(each.dtype == FLOAT32 for each in loop.writes())

    written = (buffer for loop in plan.loop_nests() for buffer in loop.writes())
    if any(map(_holds_bytes, written)):
        plan.rewrite_blocks(lambda steps, live_out: sink_maps(tuning, is_wanted, steps, live_out))


def _holds_bytes(buffer: Buffer) -> bool:
    return buffer.dtype.kind in "iu" and buffer.dtype.itemsize == 1


def simplify_requantization(plan: Plan, tuning: Tuning) -> None:
    """Spells out each "quantize", with its bounds computed in advance, and simplifies the code around it.

    A value that is quantized and dequantized in one loop is only clamped and rounded. Where scaled integers are added
    up and then quantized, the multiplications are contracted into the additions.
    """
    for loop in plan.loop_nests():
        if any(each.operation == "quantize" for each in loop.expressions()):
            loop.substitute(_simplified)
            loop.substitute(_spelled_out)


def look_up_bytes_in_registers(plan: Plan, tuning: Tuning) -> None:
    """A byte that indexes a table of 256 bytes needs no check, and a back end can shuffle where it would gather."""
    for loop in plan.loop_nests():
        if any(each.operands and _holds_bytes(tensor.buffer) for each, tensor in loop.loads()):
            loop.substitute(_as_table_lookup)


def _simplified(each: Scalar) -> Scalar:
    match each:
        case Scalar("quantize", dtype, (Scalar("divide", _, (value, Scalar("constant", detail=1))), zero)):
            return Scalar("quantize", dtype, (_contracted(value), zero))
        case Scalar("subtract", _, (Scalar("cast", _, (Scalar("quantize", _, (value, zero)),)), subtracted)):
            is_same = zero.operation == subtracted.operation == "constant" and zero.detail == subtracted.detail
            if is_same and each.dtype == FLOAT32:  # Unlike round_even, this gives no negative zero.
                return _clamped(value, zero) + _ROUNDER - _ROUNDER
            if each.dtype == INT16 and (is_same or _is_cast_of(subtracted, zero)):
                return Scalar("low_bits", INT16, (_clamped(value, zero) + _ROUNDER,))
    return each


def _is_cast_of(cast: Scalar, value: Scalar) -> bool:
    source = cast.operands[0] if cast.operation == "cast" else cast
    is_leaf = source.operation == value.operation and not source.operands and source.dtype == value.dtype
    return source is value or (is_leaf and source.detail == value.detail)


def _spelled_out(each: Scalar) -> Scalar:
    if each.operation != "quantize":
        return each
    value, zero = each.operands
    return Scalar("low_bits", each.dtype, (_clamped(value, zero) + _ROUNDER,)) + zero


def _clamped(value: Scalar, zero: Scalar) -> Scalar:
    """`value` within the range that a byte with this zero point covers. A NaN gives the lowest."""
    offset = zero.detail if isinstance(zero.detail, int) else zero.astype(FLOAT32)
    low = np.iinfo(zero.dtype).min - offset
    value = scalar.where(value > low, value, low)
    return scalar.where(value < low + 255, value, low + 255)


def _contracted(value: Scalar) -> Scalar:
    match value:
        case Scalar("add", _, (Scalar("multiply", _, (integer, scale)), other)) if _is_whole(integer):
            return fusable_multiply(integer, scale) + other
    return value


def _is_whole(value: Scalar) -> bool:
    match value:
        case Scalar("subtract", _, (first, Scalar("constant", detail=float(number)))):
            return number == _ROUNDER or (number.is_integer() and _is_whole(first))
        case Scalar("cast", _, (source,)):
            return source.dtype.kind in "iu"
    return False


def _as_table_lookup(each: Scalar) -> Scalar:
    match each:
        case Scalar("load", _, (offset,), Tensor() as table) if _holds_bytes(table.buffer) and not any(table.strides):
            match offset:
                case Scalar("multiply", _, (checked, Scalar("constant", detail=1))):
                    offset = checked
            match offset:
                case Scalar("index", _, (index, Scalar("constant", detail=256))):
                    while index.operation == "cast" and index.dtype in (INT32, INT64):
                        (index,) = index.operands
                    return load(table, index) if index.dtype == np.uint8 else each
    return each
