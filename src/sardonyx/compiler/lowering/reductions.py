"""Lowering of reductions. A large one goes in two stages, so that threads share it and memory is read in order."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection

from sardonyx.compiler.loop_ir.steps import LoopNest, Store, load, reduce
from sardonyx.compiler.loop_ir.tensors import Tensor, nominal
from sardonyx.compiler.lowering.emitter import Emitter, broadcast, summing_type
from sardonyx.compiler.options import Tuning
from sardonyx.ir import dims
from sardonyx.ir.dims import Dim
from sardonyx.ir.scalar import Scalar

#: The heights of a band of a column reduction, best first.
_BAND_ROWS = (*range(16, 33), *range(15, 7, -1))

#: Emits the loop that reduces some axes of a tensor, and returns its result, in which they have length 1.
Stage = Callable[[Tensor, list[int]], Tensor]


def reduce_axes(emitter: Emitter, source: Tensor, axes: Collection[int], combine: str) -> Tensor:
    """The result has the right elements, in the right order, but not necessarily the right shape."""

    def combined(terms: Tensor, count: Dim) -> Scalar:
        working = summing_type(terms.dtype, count) if combine == "add" else terms.dtype
        return reduce(combine, load(terms).astype(working))

    each = stage(emitter, combined)
    return reduce_in_stages(source, axes, each, each, emitter.tuning)


def stage(emitter: Emitter, reduction: Callable[[Tensor, Dim], Scalar]) -> Stage:
    """`reduction(terms, count)` is the expression for one result, which combines `count` terms. It may be wider."""

    def in_one_loop(source: Tensor, axes: list[int]) -> Tensor:
        if all(source.shape[axis] == 1 for axis in axes):
            return source
        shape = [1 if axis in axes else length for axis, length in enumerate(source.shape)]
        result = Tensor.fresh(source.dtype, shape, source.memory_order())
        value = reduction(source, dims.product(source.shape[axis] for axis in axes)).astype(source.dtype)
        emitter.steps.append(LoopNest(source.shape, [Store(broadcast(result, source.shape), value)], frozenset(axes)))
        return result

    return in_one_loop


def reduce_in_stages(source: Tensor, axes: Collection[int], first: Stage, later: Stage, tuning: Tuning) -> Tensor:
    """`first` reduces the source, and `later` any partial results, each of which covers equally many terms."""
    order = [axis for axis in source.memory_order() if source.shape[axis] != 1]
    reduced = [axis for axis in order if axis in axes]
    if not reduced:
        return source
    total = source.size
    if reduced == order and isinstance(total, int) and total > tuning.large_reduction:
        if len(order) == 2 and tuning.staged_row <= nominal(source.shape[order[1]]) <= tuning.large_reduction:
            # Rows of the tensor's own shape, so that the first stage can fuse with whatever made it.
            return later(first(source, order[1:]), order[:1])
        lengths = (*range(8192, 255, -32), *range(8191, 255, -1))
        length = next((length for length in lengths if total % length == 0), None)
        if length and (rows := source.permuted(source.memory_order()).reshaped((total // length, length))):
            return later(first(rows, [1]), [0])
    if reduced == order and not isinstance(total, int):
        # Rows again: the fewest inner axes that fill several vectors. Threads share those, however many there are.
        for split in range(len(order) - 1, 0, -1):
            if math.prod(nominal(source.shape[axis]) for axis in order[split:]) >= tuning.symbolic_row:
                return later(first(source, order[split:]), order[:split])
    outer = [axis for axis in reduced if any(inner not in axes for inner in order[order.index(axis) :])]
    if (
        outer
        and outer != reduced
        and nominal(total) > tuning.large_reduction
        and nominal(source.shape[order[-1]]) < tuning.short_row
    ):
        # As for groups of channels: first down the columns, in whole vectors, and then along the short rows.
        columns = reduce_in_stages(source, outer, first, later, tuning)
        return later(columns, [axis for axis in reduced if axis not in outer])
    terms = [nominal(source.shape[axis]) for axis in reduced]
    sums_columns = (
        order[-1] not in reduced
        and nominal(total) > tuning.large_reduction
        and math.prod(terms) > tuning.max_column_rows
    )
    if sums_columns and len(reduced) > 1 and terms[-1] >= 4:
        return later(first(source, reduced[-1:]), reduced[:-1])
    (axis, *others), length = reduced, source.shape[reduced[0]]
    if sums_columns and not others and isinstance(length, int) and nominal(total) >= tuning.banded_reduction:
        # A pass down all rows would read a cache line of each page. Down a band, it reads them side by side.
        rows = next((each for each in _BAND_ROWS if length % each == 0 and length > each), None)
        if bands := rows and source.reshaped((*source.shape[:axis], length // rows, rows, *source.shape[axis + 1 :])):
            return later(first(bands, [axis + 1]), [axis])
    return first(source, reduced)
