"""Passes for quantized models: they keep activations as bytes in memory, and as floats within a loop."""

from __future__ import annotations

import numpy as np

from sardonyx import scalar
from sardonyx.compiler.loop_ir.plan import Plan
from sardonyx.compiler.loop_ir.steps import LoopNest, fusable_multiply
from sardonyx.compiler.loop_ir.tensors import Buffer
from sardonyx.compiler.options import Tuning
from sardonyx.compiler.passes.fusion import sink_maps
from sardonyx.ir.dtypes import FLOAT32
from sardonyx.ir.scalar import Scalar, substitute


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
    """A value that is quantized and dequantized in one loop is only clamped and rounded.

    Where scaled integers are added up and then quantized, the multiplications are contracted into the additions.
    """
    for loop in plan.loop_nests():
        if any(each.operation == "quantize" for each in loop.expressions()):
            values = substitute((store.value for store in loop.stores), _simplified)
            loop.stores = [store._replace(value=value) for store, value in zip(loop.stores, values, strict=True)]


def _simplified(each: Scalar) -> Scalar:
    match each:
        case Scalar("quantize", dtype, (Scalar("divide", _, (value, Scalar("constant", detail=1))), zero)):
            return Scalar("quantize", dtype, (_contracted(value), zero))
        case Scalar(
            "subtract",
            _,
            (
                Scalar("cast", _, (Scalar("quantize", dtype, (value, Scalar("constant", detail=int(zero_point)))),)),
                Scalar("constant", detail=subtracted),
            ),
        ) if each.dtype == FLOAT32 and subtracted == zero_point:
            low, high = np.iinfo(dtype).min - zero_point, np.iinfo(dtype).max - zero_point
            # Adding 0 turns a negative zero into the positive one that an integer converts to.
            return scalar.round_even(scalar.minimum(scalar.where(value > low, value, low), high)) + 0
    return each


def _contracted(value: Scalar) -> Scalar:
    match value:
        case Scalar("add", _, (Scalar("multiply", _, (integer, scale)), other)) if _is_whole(integer):
            return fusable_multiply(integer, scale) + other
    return value


def _is_whole(value: Scalar) -> bool:
    match value:
        case Scalar("add" | "subtract", _, (first, Scalar("constant", detail=float(number)))):
            return number.is_integer() and _is_whole(first)
        case Scalar("cast", _, (source,)):
            return source.dtype.kind in "iu"
    return value.operation == "round_even"
