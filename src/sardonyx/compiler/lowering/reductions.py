"""Lowering of reductions. A large one goes in two stages, so that threads share it and memory is read in order."""

from __future__ import annotations

import math
from collections.abc import Collection

from sardonyx.compiler.loop_ir.steps import LoopNest, Store, load, reduce
from sardonyx.compiler.loop_ir.tensors import Tensor, nominal
from sardonyx.compiler.lowering.emitter import Emitter, broadcast, summing_type
from sardonyx.ir import dims


def reduce_axes(emitter: Emitter, source: Tensor, axes: Collection[int], combine: str) -> Tensor:
    """The result has the right elements, in the right order, but not necessarily the right shape."""
    order = [axis for axis in source.memory_order() if source.shape[axis] != 1]
    reduced = [axis for axis in order if axis in axes]
    if not reduced:
        return source
    total, tuning = source.size, emitter.tuning
    if reduced == order and isinstance(total, int) and total > tuning.large_reduction:
        if len(order) == 2 and tuning.staged_row <= nominal(source.shape[order[1]]) <= tuning.large_reduction:
            # Rows of the tensor's own shape, so that the first stage can fuse with whatever made it.
            return _in_one_loop(emitter, _in_one_loop(emitter, source, order[1:], combine), order[:1], combine)
        lengths = (*range(8192, 255, -32), *range(8191, 255, -1))
        length = next((length for length in lengths if total % length == 0), None)
        if length and (rows := source.permuted(source.memory_order()).reshaped((total // length, length))):
            return _in_one_loop(emitter, _in_one_loop(emitter, rows, [1], combine), [0], combine)
    outer = [axis for axis in reduced if any(later not in axes for later in order[order.index(axis) :])]
    if (
        outer
        and outer != reduced
        and nominal(total) > tuning.large_reduction
        and nominal(source.shape[order[-1]]) < tuning.short_row
    ):
        # As for groups of channels: first down the columns, in whole vectors, and then along the short rows.
        columns = reduce_axes(emitter, source, outer, combine)
        return _in_one_loop(emitter, columns, [axis for axis in reduced if axis not in outer], combine)
    terms = [nominal(source.shape[axis]) for axis in reduced]
    sums_columns = (
        order[-1] not in reduced
        and nominal(total) > tuning.large_reduction
        and math.prod(terms) > tuning.max_column_rows
    )
    if sums_columns and len(reduced) > 1 and terms[-1] >= 4:
        source, reduced = _in_one_loop(emitter, source, reduced[-1:], combine), reduced[:-1]
    return _in_one_loop(emitter, source, reduced, combine)


def _in_one_loop(emitter: Emitter, source: Tensor, axes: list[int], combine: str) -> Tensor:
    if all(source.shape[axis] == 1 for axis in axes):
        return source
    shape = [1 if axis in axes else length for axis, length in enumerate(source.shape)]
    result = Tensor.fresh(source.dtype, shape, source.memory_order())
    terms = dims.product(source.shape[axis] for axis in axes)
    working = summing_type(source.dtype, terms) if combine == "add" else source.dtype
    value = reduce(combine, load(source).astype(working)).astype(source.dtype)
    emitter.steps.append(LoopNest(source.shape, [Store(broadcast(result, source.shape), value)], frozenset(axes)))
    return result
