"""Fitting a loop to the loop kernel: its operands, how wide its vectors are, and what is left to run time."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from sardonyx.backends.cpu.codegen import transcendental
from sardonyx.backends.cpu.codegen.loops import Instruction, LoopArguments, LoopKernel, Operand, Write
from sardonyx.backends.cpu.codegen.tasks import LoopTask, LoopTaskArguments
from sardonyx.backends.cpu.codegen.transposing import SIDE
from sardonyx.backends.cpu.plan.steps import Loop
from sardonyx.backends.cpu.plan.tensors import COUNTING, Tensor, nominal
from sardonyx.backends.cpu.schedule.axes import Axis, across, arrange
from sardonyx.backends.cpu.schedule.blocking import Machine, loop_blocks
from sardonyx.backends.cpu.schedule.calls import Call, Entry, address, choose
from sardonyx.ir import dims
from sardonyx.ir.dims import Dim
from sardonyx.ir.scalar import Scalar, ordered

#: Rough costs, in vector operations.
_COSTS = {"constant": 0, "divide": 4, "sqrt": 6, **dict.fromkeys(transcendental.INLINE, 20)}
_LIBRARY_CALL = 100
#: Columns of a task in which some operand is transposed, so that its lines are still cached for the next row.
_TRANSPOSING_COLUMNS = 128
#: A loop over this many elements does not find them in a core's own caches.
_FAR_ELEMENTS = 1 << 17
_LONG_SWEEP = 40
#: In a shorter row the tail is much of the work, so it gets a vector of its very length, and no slow mask.
_SHORT_ROW = 48
_ROWS_AT_ONCE = 4
#: A loop that costs more gains little by transposing in registers, for which its code is repeated.
_MOST_TRANSPOSING = 48


@dataclass(frozen=True)
class FittedLoop:
    kernel: LoopKernel
    arguments: LoopArguments
    rows: Dim
    columns: Dim
    #: Operations for each column of each row.
    cost: Dim


def loop_call(loop: Loop, machine: Machine) -> Call:
    granule = 4 * machine.lanes
    fitted = fit(loop, machine.lanes, granule)
    transposes = any(operand.step is None for operand in fitted.kernel.operands)
    blocks = choose(
        loop_blocks,
        machine._replace(threads=1) if loop.scatters else machine,
        fitted.rows,
        fitted.columns,
        fitted.cost,
        0 if fitted.kernel.reduces_columns or loop.scatters else granule,
        _TRANSPOSING_COLUMNS if transposes else 0,
        fitted.kernel.rows_at_once,
    )
    arguments = LoopTaskArguments(Entry(fitted.kernel), fitted.arguments, fitted.rows, fitted.columns, *blocks[1:])
    title = "scatter" if loop.scatters else "reduction" if loop.reduced else "loop"
    arithmetic = sum(1 for each in fitted.kernel.instructions if each.inputs)
    operations = dims.product(loop.space) * arithmetic
    return Call(
        LoopTask(), blocks.tasks, arguments, loop.reads(), loop.writes(), title, loop.space, loop.nodes, operations
    )


def fit(loop: Loop, lanes: int, granule: int, *, writes_tile: bool = False) -> FittedLoop:
    """`granule` divides each block of columns but the last. With `writes_tile`, the one store goes to a tile."""
    expressions = loop.expressions()
    stored = [] if writes_tile else [store.tensor for store in loop.stores]
    places = _shared_places([*stored, *(each.detail for each in expressions if isinstance(each.detail, Tensor))])
    tensors = list(dict.fromkeys(tensor for tensor, _ in places.values()))
    cost = sum(map(_cost, expressions)) + len(loop.stores)
    outer, middle, inner = arrange(loop, Counter(base for base, _ in places.values()), lanes, cost)

    transposed = _transposed_operands(loop, tensors, outer, inner) if cost <= _MOST_TRANSPOSING else set()
    rows_at_once = (
        _transposing_rows(loop, outer[-1], cost) if transposed else _rows_at_once(loop, outer, middle, inner, lanes)
    )

    operands, records = [], []
    for index, tensor in enumerate(tensors):
        is_count = tensor.buffer is COUNTING
        unit = 1 if is_count else tensor.dtype.itemsize
        step = {0: 0, 1: unit}.get(inner.strides[index])  # type: ignore[arg-type]
        moves = any(axis.strides[index] != 0 for axis in middle)
        moves_by_row = rows_at_once == 1 or outer[-1].strides[index] != 0
        operands.append(Operand("count" if is_count else "memory", step, moves, moves_by_row, index in transposed))
        strides = (axis.strides[index] * unit for axis in (*outer, *middle, inner))
        records.append((tensor.offset if is_count else address(tensor), *strides))
    tile_read, tile_written = len(operands), len(operands) + 1
    operands += [Operand("tile read", 4), Operand("tile written", 4)][: 2 if writes_tile else int(bool(loop.product))]
    where = {tensor: (tensors.index(base), displacement) for tensor, (base, displacement) in places.items()}

    # Equal expressions get one number, so that work which two fused nodes share is done once.
    numbers: dict[Scalar, int] = {}
    instructions: dict[tuple[Instruction, str], int] = {}
    for each in expressions:
        operation, detail = ("load", (tile_read, 0)) if each.operation == "tile" else (each.operation, each.detail)
        detail = where[detail] if isinstance(detail, Tensor) else detail
        instruction = Instruction(operation, each.dtype, tuple(numbers[operand] for operand in each.operands), detail)
        numbers[each] = instructions.setdefault((instruction, repr(detail)), len(instructions))
    writes = tuple(
        Write(
            *((tile_written, 0) if writes_tile else where[store.tensor]),
            numbers[store.value],
            None if store.offset is None else numbers[store.offset],
            store.combine,
        )
        for store in loop.stores
    )

    if inner.size == 1 or (loop.scatters and not _scatters_whole_rows(loop, where, inner)):
        widths = 1, 0, False
    else:
        is_plain = all(operand.step is not None for operand in operands) and cost < _LIBRARY_CALL
        widths = _widths(
            inner.size,
            lanes,
            granule,
            1 if not is_plain else 4 if cost < 16 and rows_at_once == 1 else 2,
            inner.is_reduced,
        )
    kernel = LoopKernel(
        tuple(operands),
        tuple(instruction for instruction, _ in instructions),
        writes,
        len(outer),
        _unrolled([axis.size for axis in middle], cost, inner.is_reduced),
        inner.is_reduced,
        *widths,
        _sweeps_far(loop, middle, inner),
        rows_at_once,
    )
    arguments = LoopArguments(tuple(axis.size for axis in (*outer, *middle)), tuple(records))
    rows, sweep = (dims.product(axis.size for axis in axes) for axes in (outer, middle))
    return FittedLoop(kernel, arguments, rows, inner.size, sweep * cost)


def _shared_places(tensors: Iterable[Tensor]) -> dict[Tensor, tuple[Tensor, int]]:
    """For each tensor, an operand and a fixed displacement from it. Many taps on one buffer share a register."""
    distinct = list(dict.fromkeys(tensors))
    counts = Counter((tensor.buffer, tensor.strides) for tensor in distinct)
    bases: dict[Any, list[Tensor]] = {}
    places = {}
    for tensor in distinct:
        key = tensor.buffer, tensor.strides
        known = bases.setdefault(key, []) if counts[key] > 3 and tensor.buffer is not COUNTING else []
        for base in known:
            if isinstance(distance := tensor.offset - base.offset, int):
                places[tensor] = base, distance * tensor.dtype.itemsize
                break
        else:
            known.append(tensor)
            places[tensor] = tensor, 0
    return places


def _transposed_operands(loop: Loop, tensors: Sequence[Tensor], outer: Sequence[Axis], inner: Axis) -> set[int]:
    if loop.reduced or loop.scatters or min(nominal(outer[-1].size), nominal(inner.size)) < SIDE:
        return set()
    unfit = {COUNTING, *(tensor.buffer for expression, tensor in loop.loads() if expression.operands)}
    found = across(outer[-1], inner)
    return {index for index in found if tensors[index].dtype.itemsize == 4 and tensors[index].buffer not in unfit}


def _transposing_rows(loop: Loop, rows: Axis, cost: int) -> int:
    """Enough for whole cache lines, if that leaves few rows over and the code short. A product's strips are low."""
    size = nominal(rows.size)
    fitting = (
        each for each in (4 * SIDE, 2 * SIDE) if size % each <= size // 8 and each * cost <= 2 * _MOST_TRANSPOSING
    )
    return SIDE if loop.product else next(fitting, SIDE)


def _widths(columns: Dim, lanes: int, granule: int, most_vectors: int, is_reduced: bool) -> tuple[int, int, bool]:
    """The lanes of the main loop and of the tail, and whether the tail needs a mask."""
    if not isinstance(columns, int):
        return lanes * min(most_vectors, 2), lanes, True
    if columns < lanes:  # A sum across lanes halves its vector again and again.
        return (0, lanes, True) if is_reduced and columns.bit_count() > 1 else (columns, 0, False)
    if columns < _SHORT_ROW and columns % lanes:
        return lanes, columns % lanes, False
    whole = math.gcd(columns, granule)
    main = next(
        (lanes * vectors for vectors in (4, 2) if vectors <= most_vectors and whole % (lanes * vectors) == 0), 0
    )
    if main or (most_vectors == 1 and whole % lanes == 0):
        return main or lanes, 0, False
    return lanes * min(most_vectors, 2), lanes, columns % lanes != 0


def _unrolled(sizes: Sequence[Dim], cost: int, reduces_columns: bool) -> tuple[int | None, ...]:
    """Small windows are unrolled, from the innermost axis out."""
    result: list[int | None] = []
    budget = 0 if reduces_columns else 9 if cost < 48 else 1
    for size in reversed(sizes):
        if isinstance(size, int) and size <= budget:
            result.append(size)
            budget //= size
        else:
            result.append(None)
            budget = 0
    return tuple(reversed(result))


def _rows_at_once(loop: Loop, outer: Sequence[Axis], middle: Sequence[Axis], inner: Axis, lanes: int) -> int:
    """A sum of products loads two vectors for each step, and in a short row it also waits for the step before."""
    sums = [each for each in loop.expressions() if each.operation == "reduce"]
    is_one_sum = len(sums) == 1 and sums[0].operands[0].detail == "unrounded" and not inner.is_reduced
    if not is_one_sum or any(store.tensor.strides[axis] != 0 for store in loop.stores for axis in loop.reduced):
        return 1
    gains = nominal(dims.product(axis.size for axis in middle)) > 9 or nominal(inner.size) < 4 * lanes
    return _ROWS_AT_ONCE if gains and nominal(outer[-1].size) >= 2 * _ROWS_AT_ONCE else 1


def _sweeps_far(loop: Loop, middle: Sequence[Axis], inner: Axis) -> bool:
    is_long = bool(middle) and not inner.is_reduced and nominal(middle[-1].size) >= _LONG_SWEEP
    return is_long and nominal(dims.product(loop.space)) >= _FAR_ELEMENTS


def _scatters_whole_rows(loop: Loop, where: dict[Tensor, tuple[int, int]], inner: Axis) -> bool:
    """Whether the lanes of a vector are sure to go to different places."""
    offsets = ordered(store.offset for store in loop.stores if store.offset is not None)
    indices = (each.detail for each in offsets if isinstance(each.detail, Tensor))
    return all(inner.strides[where[tensor][0]] == 0 for tensor in indices) and all(
        inner.strides[where[store.tensor][0]] != 0 for store in loop.stores
    )


def _cost(expression: Scalar) -> int:
    operation = expression.operation
    if operation in ("power", "remainder") or (_COSTS.get(operation) == 20 and expression.dtype.itemsize > 4):
        # Work on one number, such as an optimizer's bias correction, is done once for a whole row.
        varies = any(any(each.detail.strides) for each in ordered([expression]) if isinstance(each.detail, Tensor))
        return _LIBRARY_CALL if varies else 0
    return _COSTS.get(operation, 1)
