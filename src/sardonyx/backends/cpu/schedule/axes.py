"""Loop ordering: which axes of a loop nest are merged, their order in the kernel, and which one is vectorised."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from sardonyx.backends.cpu.codegen.transposing import SIDE
from sardonyx.compiler.loop_ir.steps import LoopNest
from sardonyx.compiler.loop_ir.tensors import COUNTING, Buffer, Tensor, nominal
from sardonyx.ir import dims
from sardonyx.ir.dims import Dim
from sardonyx.ir.dtypes import INT64
from sardonyx.ir.scalar import ordered

#: The fixed cost of starting a row, in vector operations.
_ROW_OVERHEAD = 12


class Axis(NamedTuple):
    size: Dim
    #: The stride of each of the loop's operands.
    strides: tuple[Dim, ...]
    is_reduced: bool = False


def arrange(loop: LoopNest, tensors: Counter[Tensor], lanes: int, cost: int) -> tuple[list[Axis], list[Axis], Axis]:
    """Returns the outer axes (at least one), the middle axes and the inner axis; see `codegen.loops`.

    `tensors` are the operands, each with the number of displacements at which the loop accesses it.
    """
    axes = [
        Axis(size, tuple(tensor.strides[axis] for tensor in tensors), axis in loop.reduced)
        for axis, size in enumerate(loop.space)
    ]
    single = Axis(1, (0,) * len(tensors))
    if loop.gemm:
        return _merged(axes[:-1]) or [single], [], axes[-1]
    if not loop.scatters:  # A scatter keeps its order, which decides the last of several writes to one element.
        guide = min(tensors, key=lambda tensor: tensor.strides.count(0))
        axes = [axes[axis] for axis in guide.memory_order()]
    axes = [*_merged(each for each in axes if not each.is_reduced), *_merged(each for each in axes if each.is_reduced)]

    offsets = ordered(
        offset for expression, _ in loop.loads() for offset in expression.operands if offset.dtype == INT64
    )
    indices = {each.detail for each in offsets if isinstance(each.detail, Tensor)}

    only_loaded = plainly_loaded(loop)
    pass_length = nominal(dims.product(loop.space[index] for index in loop.reduced))

    def varies_in_pass(tensor: Tensor) -> bool:
        return any(tensor.strides[axis] != 0 for axis in loop.reduced)

    def time_per_element(axis: Axis) -> float:
        size = max(nominal(axis.size), 1)
        gathers = sum(
            count
            * (1 if axis.is_reduced or each in indices or varies_in_pass(each) else 1 / pass_length)
            * (1 / lanes if stride == 2 and each.buffer in only_loaded and each not in indices else 1)
            for stride, (each, count) in zip(axis.strides, tensors.items(), strict=True)
            if stride != 0 and (each in indices or (stride != 1 and each.buffer is not COUNTING))
        )
        if gathers and len(axes) > 2 and axis is axes[0] and not isinstance(axis.size, int):
            size = 1  # Most likely a batch, and often of one.
        return (math.ceil(size / lanes) * (cost + gathers * lanes * 2) + _ROW_OVERHEAD) / size

    # Vectorise the axis that is estimated to be fastest, given its length and the gathers that it would need.
    inner = min(reversed(axes[-1:] if loop.scatters else axes), key=time_per_element, default=single)
    others = [axis for axis in axes if axis is not inner]
    outer = [axis for axis in others if not axis.is_reduced]
    # Put last an outer axis along which the gathered operands are contiguous, so that adjacent rows share cache lines.
    if not loop.reduced and not loop.scatters:
        outer.sort(
            key=lambda axis: bool((contiguous_across_rows if nominal(axis.size) >= SIDE else interleaved)(axis, inner))
        )
    return outer or [single], [axis for axis in others if axis.is_reduced], inner


def plainly_loaded(loop: LoopNest) -> set[Buffer]:
    """The buffers that are only read, and at no offset. At a stride of two, they need a shuffle and no gather."""
    indexed = {tensor.buffer for expression, tensor in loop.loads() if expression.operands}
    return {tensor.buffer for _, tensor in loop.loads()} - indexed - {*loop.writes()}


def contiguous_across_rows(rows: Axis, inner: Axis) -> set[int]:
    """The operands that are contiguous along `rows` instead of `inner`."""
    pairs = enumerate(zip(rows.strides, inner.strides, strict=True))
    return {index for index, (by_row, by_column) in pairs if by_row == 1 and by_column not in (0, 1)}


def interleaved(rows: Axis, inner: Axis) -> set[int]:
    """Those of them that have only a few rows, and no gap from one column to the next."""
    is_short = isinstance(rows.size, int) and rows.size <= SIDE
    return {index for index in contiguous_across_rows(rows, inner) if is_short and inner.strides[index] == rows.size}


def _merged(axes: Iterable[Axis]) -> list[Axis]:
    merged: list[Axis] = []
    for axis in axes:
        if axis.size == 1:
            continue
        if merged and all(a == b * axis.size for a, b in zip(merged[-1].strides, axis.strides, strict=True)):
            axis = axis._replace(size=merged.pop().size * axis.size)
        merged.append(axis)
    return merged
