"""The axes of a loop in the kernel's order: which merge, and which one is vectorised."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from sardonyx.backends.cpu.codegen.transposing import SIDE
from sardonyx.compiler.loop_ir.steps import LoopNest
from sardonyx.compiler.loop_ir.tensors import COUNTING, Tensor, nominal
from sardonyx.ir import dims
from sardonyx.ir.dims import Dim
from sardonyx.ir.scalar import ordered

#: In vector operations.
_ROW_OVERHEAD = 12


class Axis(NamedTuple):
    size: Dim
    #: Of each tensor of the loop.
    strides: tuple[Dim, ...]
    is_reduced: bool = False


def arrange(loop: LoopNest, tensors: Counter[Tensor], lanes: int, cost: int) -> tuple[list[Axis], list[Axis], Axis]:
    """The outer axes, of which there is at least one, the middle axes, and the inner axis.

    `tensors` are the operands, each with the number of places that the loop touches in it.
    """
    axes = [
        Axis(size, tuple(tensor.strides[axis] for tensor in tensors), axis in loop.reduced)
        for axis, size in enumerate(loop.space)
    ]
    single = Axis(1, (0,) * len(tensors))
    if loop.gemm:
        return _merged(axes[:-1]) or [single], [], axes[-1]
    if not loop.scatters:  # There, the order decides which of several writes to one place is the last.
        guide = min(tensors, key=lambda tensor: tensor.strides.count(0))
        axes = [axes[axis] for axis in guide.memory_order()]
    axes = [*_merged(each for each in axes if not each.is_reduced), *_merged(each for each in axes if each.is_reduced)]

    offsets = ordered(offset for expression, _ in loop.loads() for offset in expression.operands)
    indices = {each.detail for each in offsets if isinstance(each.detail, Tensor)}

    sweep = nominal(dims.product(loop.space[index] for index in loop.reduced))

    def is_swept(tensor: Tensor) -> bool:
        return any(tensor.strides[axis] != 0 for axis in loop.reduced)

    def time_per_element(axis: Axis) -> float:
        size = max(nominal(axis.size), 1)
        gathers = sum(
            count * (1 if axis.is_reduced or each in indices or is_swept(each) else 1 / sweep)
            for stride, (each, count) in zip(axis.strides, tensors.items(), strict=True)
            if stride != 0 and (each in indices or (stride != 1 and each.buffer is not COUNTING))
        )
        if gathers and len(axes) > 2 and axis is axes[0] and not isinstance(axis.size, int):
            size = 1  # Most likely a batch, and often of one.
        return (math.ceil(size / lanes) * (cost + gathers * lanes * 2) + _ROW_OVERHEAD) / size

    inner = min(reversed(axes[-1:] if loop.scatters else axes), key=time_per_element, default=single)
    others = [axis for axis in axes if axis is not inner]
    outer = [axis for axis in others if not axis.is_reduced]
    if not loop.reduced and not loop.scatters:  # What the inner axis must gather, neighbouring rows should share.
        outer.sort(key=lambda axis: nominal(axis.size) >= SIDE and bool(across(axis, inner)))
    return outer or [single], [axis for axis in others if axis.is_reduced], inner


def across(rows: Axis, inner: Axis) -> set[int]:
    """The operands that are contiguous along `rows` instead of `inner`."""
    pairs = enumerate(zip(rows.strides, inner.strides, strict=True))
    return {index for index, (by_row, step) in pairs if by_row == 1 and step not in (0, 1)}


def _merged(axes: Iterable[Axis]) -> list[Axis]:
    merged: list[Axis] = []
    for axis in axes:
        if axis.size == 1:
            continue
        if merged and all(a == b * axis.size for a, b in zip(merged[-1].strides, axis.strides, strict=True)):
            axis = axis._replace(size=merged.pop().size * axis.size)
        merged.append(axis)
    return merged
