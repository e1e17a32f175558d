"""Register tiling for a loop that sums products, such as a depthwise convolution.

One row alone needs two loads for each multiply-add, and if it is short, it is also bound by their latency. Several rows
share their weights and, where their windows overlap, their inputs.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

from sardonyx.backends.cpu.schedule.axes import Axis
from sardonyx.backends.cpu.schedule.context import Context
from sardonyx.compiler.loop_ir.steps import LoopNest
from sardonyx.compiler.loop_ir.tensors import nominal
from sardonyx.ir import dims

#: With more accumulators than this, a line of weights no longer fits in sixteen registers.
_ACCUMULATORS = 8
#: The longest line of a window that is unrolled.
_MAX_TAPS = 16


class RegisterTile(NamedTuple):
    rows: int = 1
    #: The most vectors in each row, or None if that is left open.
    vectors: int | None = None
    #: `Operand.slide`, by the operand's number.
    slides: Mapping[int, tuple[int, int]] = MappingProxyType({})


def register_tile(
    loop: LoopNest, rows: Axis, middle: Sequence[Axis], inner: Axis, cost: int, context: Context
) -> RegisterTile:
    sums = [each for each in loop.expressions() if each.operation == "reduce"]
    is_one_sum = len(sums) == 1 and sums[0].operands[0].detail in ("unrounded", "narrow") and not inner.is_reduced
    if not is_one_sum or any(store.tensor.strides[axis] != 0 for store in loop.stores for axis in loop.reduced):
        return RegisterTile()
    together, length = context.tuning.rows_at_once, nominal(rows.size)
    if middle and length >= together and (slides := _slides(rows, middle[-1])):
        ((by_row, by_tap),) = slides.values()
        # What follows the sum needs several vectors to hide its latency, and a strided window whole cache lines.
        if cost > context.tuning.max_tall_tile_cost or by_row > by_tap or not isinstance(rows.size, int):
            return RegisterTile(together, 2, slides)
        taps = nominal(middle[-1].size)
        heights = range(_ACCUMULATORS, together - 1, -1)
        height = min(heights, key=lambda each: length // each * (each + taps) + length % each * 2 * taps)
        return RegisterTile(height, _ACCUMULATORS // height, slides)
    if sums[0].operands[0].detail == "narrow":  # The weights are four times as wide as the bytes that they multiply.
        return RegisterTile(together, 2) if length >= together else RegisterTile()
    gains = nominal(dims.product(axis.size for axis in middle)) > 9 or nominal(inner.size) < 4 * context.machine.lanes
    return RegisterTile(together, 2) if gains and length >= 2 * together else RegisterTile()


def _slides(rows: Axis, taps: Axis) -> dict[int, tuple[int, int]]:
    """The first operand in which the windows of adjacent rows overlap, if there is one."""
    if not isinstance(taps.size, int) or taps.size > _MAX_TAPS:
        return {}
    for index, (by_row, by_tap) in enumerate(zip(rows.strides, taps.strides, strict=True)):
        if isinstance(by_row, int) and isinstance(by_tap, int) and min(by_row, by_tap) > 0:
            unit = math.gcd(by_row, by_tap)
            if by_row // unit < taps.size and by_tap // unit <= 2:
                return {index: (by_row // unit, by_tap // unit)}
    return {}
