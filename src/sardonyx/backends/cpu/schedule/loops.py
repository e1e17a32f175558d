"""Schedules a loop nest: the kernel's operands and vector widths, and which values are run-time arguments."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from sardonyx.backends.cpu.codegen import transcendental
from sardonyx.backends.cpu.codegen.arguments import C_BYTES, WORD
from sardonyx.backends.cpu.codegen.builder import CACHE_LINE
from sardonyx.backends.cpu.codegen.loop_body import Instruction, Write
from sardonyx.backends.cpu.codegen.loop_memory import Operand
from sardonyx.backends.cpu.codegen.loops import LoopArguments, LoopKernel
from sardonyx.backends.cpu.codegen.tasks import LoopTask, LoopTaskArguments
from sardonyx.backends.cpu.codegen.transposing import SIDE
from sardonyx.backends.cpu.options import ScheduleTuning
from sardonyx.backends.cpu.schedule.axes import Axis, arrange, contiguous_across_rows, interleaved, plainly_loaded
from sardonyx.backends.cpu.schedule.blocking import LoopBlocks, loop_blocks
from sardonyx.backends.cpu.schedule.calls import KernelAddress, KernelCall, address
from sardonyx.backends.cpu.schedule.context import Context
from sardonyx.backends.cpu.schedule.register_tiles import RegisterTile, register_tile
from sardonyx.compiler.loop_ir.steps import LoopNest, Store, has_divisor
from sardonyx.compiler.loop_ir.tensors import COUNTING, Tensor, nominal
from sardonyx.ir import dims
from sardonyx.ir.dims import Dim
from sardonyx.ir.dtypes import DType
from sardonyx.ir.scalar import Scalar, ordered
from sardonyx.runtime.sizes import minimum

#: Rough costs, in vector operations.
_COSTS = {"constant": 0, "divide": 4, "sqrt": 6, **dict.fromkeys(transcendental.INLINE, 20)}
_LIBRARY_CALL, _TABLE_LOOKUP = 100, 8
#: The fewest places at which a loop must access an operand at once for prefetching its rows to pay.
_MIN_STREAMS = 4
#: Numbers that are compiled into a kernel. Others are its arguments, so that one kernel serves for all.
_LITERALS = frozenset((1, -1, 2, -2, 0.5, math.inf, -math.inf))


@dataclass(frozen=True)
class ScheduledLoop:
    kernel: LoopKernel
    arguments: LoopArguments
    rows: Dim
    columns: Dim
    #: Vector operations for each vector of a row, over all middle axes.
    cost: Dim


def loop_call(loop: LoopNest, context: Context) -> KernelCall:
    granule = 4 * context.machine.lanes
    scheduled = schedule_loop(loop, context, granule)
    if loop.scatters:  # One task, because the last write to an element must win.
        rows, columns = map(context.sizes.of, (scheduled.rows, scheduled.columns))
        blocks = LoopBlocks(minimum(rows, columns) > 0, rows, columns)
    else:
        kernel = scheduled.kernel
        transposes = not kernel.interleaved and any(operand.column_stride is None for operand in kernel.operands)
        blocks = context.blocks(
            loop_blocks,
            scheduled.rows,
            scheduled.columns,
            scheduled.cost,
            0 if scheduled.kernel.reduces_columns else granule,
            context.tuning.transposing_columns if transposes else 0,
            scheduled.kernel.rows_at_once,
        )
    arguments = LoopTaskArguments(
        KernelAddress(scheduled.kernel), scheduled.arguments, scheduled.rows, scheduled.columns, *blocks[1:]
    )
    kind = "scatter" if loop.scatters else "reduction" if loop.reduced else "loop"
    arithmetic = sum(1 for each in scheduled.kernel.instructions if each.inputs)
    operations = dims.product(loop.space) * arithmetic
    return KernelCall(
        LoopTask(), blocks.tasks, arguments, loop.reads(), loop.writes(), kind, loop.space, loop.nodes, operations
    )


def schedule_loop(loop: LoopNest, context: Context, granule: int, *, writes_next_a: bool = False) -> ScheduledLoop:
    """Chooses the kernel for a loop, which will be called on blocks whose columns are a multiple of `granule`.

    Only the last block may have other widths. With `writes_next_a`, the loop is the first epilogue of a back-to-back
    GEMM, and its one store goes to scratch memory.
    """
    expressions, lanes, tuning = loop.expressions(), context.machine.lanes, context.tuning
    stored = [] if writes_next_a else [store.tensor for store in loop.stores]
    displaced = _common_bases([*stored, *(each.detail for each in expressions if isinstance(each.detail, Tensor))])
    tensors = list(dict.fromkeys(tensor for tensor, _ in displaced.values()))
    cost = sum(map(_cost, expressions)) + len(loop.stores)
    accesses = Counter(base for base, _ in displaced.values())
    outer, middle, inner = arrange(loop, accesses, lanes, cost)

    transposed, interleaves = _transposed_operands(loop, tensors, outer[-1], inner, cost, tuning)
    if interleaves:
        outer, middle, tile = outer[:-1] or [Axis(1, (0,) * len(tensors))], outer[-1:], RegisterTile()
    elif transposed:
        tile = RegisterTile(_transposing_rows(loop, outer[-1], cost, tuning), 2)
    else:
        tile = register_tile(loop, outer[-1], middle, inner, cost, context)

    only_loaded = plainly_loaded(loop)
    operands, operand_arguments = [], []
    for index, tensor in enumerate(tensors):
        is_count = tensor.buffer is COUNTING
        unit = 1 if is_count else tensor.dtype.itemsize
        column_stride = {0: 0, 1: unit}.get(inner.strides[index])  # type: ignore[arg-type]
        if inner.strides[index] == 2 and index not in transposed and tensor.buffer in only_loaded:
            column_stride = 2 * unit
        moves = any(axis.strides[index] != 0 for axis in middle)
        moves_by_row = tile.rows == 1 or outer[-1].strides[index] != 0
        kind: Literal["count", "memory"] = "count" if is_count else "memory"
        prefetch = _prefetch(loop, tensor, accesses[tensor], moves, middle, inner, tuning) if column_stride else None
        slide = tile.slides.get(index)
        operands.append(Operand(kind, column_stride, moves, moves_by_row, index in transposed, slide, prefetch))
        strides = (axis.strides[index] * unit for axis in (*outer, *middle, inner))
        operand_arguments.append((tensor.offset if is_count else address(tensor), *strides))
    gemm_result, next_a = len(operands), len(operands) + 1
    operands += [Operand("gemm result", C_BYTES), Operand("next a", C_BYTES)][
        : 2 if writes_next_a else int(bool(loop.gemm))
    ]
    locations = {tensor: (tensors.index(base), displacement) for tensor, (base, displacement) in displaced.items()}

    # Value numbering: equal expressions get one number, so that work which two fused nodes share is done once.
    numbers: dict[Scalar, int] = {}
    instructions: dict[Instruction, int] = {}
    parameters: dict[tuple[DType, int], int] = {}
    divisors = {each.operands[1] for each in expressions if has_divisor(each) or each.operation.startswith("shift")}
    for each in expressions:
        operation, detail = ("load", (gemm_result, 0)) if each.operation == "gemm" else (each.operation, each.detail)
        if operation == "constant" and not _is_literal(each, each in divisors):
            operation, detail = "parameter", parameters.setdefault(_bits(each), len(parameters))
        detail = locations[detail] if isinstance(detail, Tensor) else detail
        instruction = Instruction(operation, each.dtype, tuple(numbers[operand] for operand in each.operands), detail)
        numbers[each] = instructions.setdefault(instruction, len(instructions))
    writes = tuple(
        Write(
            *((next_a, 0) if writes_next_a else locations[store.tensor]),
            numbers[store.value],
            None if store.offset is None else numbers[store.offset],
            store.combine,
            store.if_changed,
        )
        for store in loop.stores
    )

    if inner.size == 1 or (loop.scatters and not _can_scatter_vectors(loop, locations, inner)):
        widths = 1, 0, False
    else:
        is_plain = all(operand.column_stride is not None for operand in operands) and cost < _LIBRARY_CALL
        vectors = 1 if not is_plain else tile.vectors or (4 if cost <= tuning.max_wide_loop_cost else 2)
        widths = _widths(inner.size, lanes, granule, vectors, inner.is_reduced, tuning)
    unrolled = _unrolled([axis.size for axis in middle], cost, inner.is_reduced)
    if tile.slides:
        unrolled = (*[None] * (len(middle) - 1), nominal(middle[-1].size))
    indivisible = loop.space if loop.scatters else [loop.space[axis] for axis in loop.reduced]
    kernel = LoopKernel(
        tuple(operands),
        tuple(instructions),
        writes,
        len(outer),
        unrolled,
        inner.is_reduced,
        *widths,
        tile.rows,
        not loop.gemm and context.exceeds(dims.product(indivisible), tuning.max_uninterrupted_work // cost),
        nominal(middle[0].size) if interleaves else 0,
    )
    arguments = LoopArguments(
        tuple(axis.size for axis in (*outer, *middle)), tuple(operand_arguments), tuple(bits for _, bits in parameters)
    )
    rows, pass_length = (dims.product(axis.size for axis in axes) for axes in (outer, middle))
    return ScheduledLoop(kernel, arguments, rows, inner.size, pass_length * cost)


def _is_literal(constant: Scalar, is_divisor: bool) -> bool:
    """Whether to compile a constant in: if that is much faster, or it is so common that kernels are still shared."""
    value = constant.detail
    assert isinstance(value, int | float)
    if value == 0 or value != value:
        return value != 0 or math.copysign(1, value) > 0
    is_power_of_two = math.frexp(value)[0] == 0.5
    if constant.dtype.kind == "f":
        return value in _LITERALS or (is_divisor and is_power_of_two)
    return value in _LITERALS or is_divisor or is_power_of_two


def _bits(constant: Scalar) -> tuple[DType, int]:
    data = np.array(constant.detail, constant.dtype).tobytes()
    return constant.dtype, int.from_bytes(data.ljust(WORD, b"\0"), "little", signed=True)


def _common_bases(tensors: Iterable[Tensor]) -> dict[Tensor, tuple[Tensor, int]]:
    """For each tensor, a base tensor and a constant displacement in bytes. Many taps on one buffer share a register."""
    distinct = list(dict.fromkeys(tensors))
    counts = Counter((tensor.buffer, tensor.strides) for tensor in distinct)
    bases: dict[Any, list[Tensor]] = {}
    displaced = {}
    for tensor in distinct:
        key = tensor.buffer, tensor.strides
        known = bases.setdefault(key, []) if counts[key] > 3 and tensor.buffer is not COUNTING else []
        for base in known:
            if isinstance(distance := tensor.offset - base.offset, int):
                displaced[tensor] = base, distance * tensor.dtype.itemsize
                break
        else:
            known.append(tensor)
            displaced[tensor] = tensor, 0
    return displaced


def _transposed_operands(
    loop: LoopNest, tensors: Sequence[Tensor], rows: Axis, inner: Axis, cost: int, tuning: ScheduleTuning
) -> tuple[set[int], bool]:
    """The operands to transpose in registers, by their numbers, and whether their rows are interleaved."""
    if loop.reduced or loop.scatters or nominal(inner.size) < SIDE or cost > tuning.max_transposing_cost:
        return set(), False
    excluded = {COUNTING, *(tensor.buffer for expression, tensor in loop.loads() if expression.operands)}
    found = {index for index in contiguous_across_rows(rows, inner) if tensors[index].buffer not in excluded}
    if loop.gemm:
        found = {index for index in found if tensors[index].dtype.itemsize == 4}
    elif found and (found <= interleaved(rows, inner) or nominal(rows.size) < SIDE):
        found &= interleaved(rows, inner)
        return found, bool(found)
    return {index for index in found if nominal(rows.size) >= SIDE and tensors[index].dtype.itemsize <= 4}, False


def _transposing_rows(loop: LoopNest, rows: Axis, cost: int, tuning: ScheduleTuning) -> int:
    """How many rows to transpose at once: enough for whole cache lines, if few are left over and the code stays short.

    An epilogue takes the minimum, because an M block has few rows.
    """
    size = nominal(rows.size)
    fitting = (
        each
        for each in (4 * SIDE, 2 * SIDE)
        if size % each <= size // 8 and each * cost <= 2 * tuning.max_transposing_cost
    )
    return SIDE if loop.gemm else next(fitting, SIDE)


def _widths(
    columns: Dim, lanes: int, granule: int, most_vectors: int, is_reduced: bool, tuning: ScheduleTuning
) -> tuple[int, int, bool]:
    """The lanes of the main loop and of the tail, and whether the tail needs a mask."""
    if not isinstance(columns, int):
        return lanes * min(most_vectors, 2), lanes, True
    if columns < lanes:  # A horizontal reduction needs a power of two.
        return (0, lanes, True) if is_reduced and columns.bit_count() > 1 else (columns, 0, False)
    if columns < tuning.short_row and columns % lanes:
        return lanes, columns % lanes, False
    whole = math.gcd(columns, granule)
    main = next(
        (lanes * vectors for vectors in (4, 2) if vectors <= most_vectors and whole % (lanes * vectors) == 0), 0
    )
    if main or (most_vectors == 1 and whole % lanes == 0):
        return main or lanes, 0, False
    return lanes * min(most_vectors, 2), lanes, columns % lanes != 0


def _unrolled(sizes: Sequence[Dim], cost: int, reduces_columns: bool) -> tuple[int | None, ...]:
    """The size of each middle axis that is unrolled, or None. Small windows are, from the innermost axis outwards."""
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


def _prefetch(
    loop: LoopNest, tensor: Tensor, taps: int, moves: bool, middle: Sequence[Axis], inner: Axis, tuning: ScheduleTuning
) -> Literal["steps", "rows"] | None:
    """What to prefetch of an operand, where the hardware would not: it follows only a few ascending streams.

    `taps` counts the loop's accesses to the operand, and `moves` says whether its address changes within a pass.
    """
    if inner.is_reduced:
        return None
    if moves and nominal(middle[-1].size) >= tuning.prefetch_rows:
        return "steps" if nominal(dims.product(loop.space)) >= tuning.prefetch_elements else None
    if moves:  # A large window finds nearly all its elements in the cache, and so does one over narrow pixels.
        is_wide = nominal(inner.size) * tensor.dtype.itemsize >= 2 * CACHE_LINE
        has_many_streams = is_wide and _MIN_STREAMS <= nominal(dims.product(axis.size for axis in middle)) <= 9
    else:
        has_many_streams = taps >= _MIN_STREAMS
    is_large = nominal(tensor.buffer.size) * tensor.dtype.itemsize >= tuning.prefetch_bytes
    return "rows" if has_many_streams and is_large else None


def _can_scatter_vectors(loop: LoopNest, locations: dict[Tensor, tuple[int, int]], inner: Axis) -> bool:
    """Whether no lane of a vector can miss another lane's write. LLVM's scatter writes the lanes in order."""

    def is_vectorisable(store: Store) -> bool:
        offsets = ordered([] if store.offset is None else [store.offset])
        indices = (each.detail for each in offsets if isinstance(each.detail, Tensor))
        if any(inner.strides[locations[tensor][0]] != 0 for tensor in indices):
            return store.combine is None
        return inner.strides[locations[store.tensor][0]] != 0

    return all(map(is_vectorisable, loop.stores))


def _is_slow_in_float64(function: Scalar) -> bool:
    return function.dtype.itemsize > 4 and function.operation not in transcendental.INLINE_IN_DOUBLE


def _cost(expression: Scalar) -> int:
    operation = expression.operation
    if operation in ("power", "remainder") or (_COSTS.get(operation) == 20 and _is_slow_in_float64(expression)):
        # Work on one number, such as an optimizer's bias correction, is done once for a whole row.
        varies = any(any(each.detail.strides) for each in ordered([expression]) if isinstance(each.detail, Tensor))
        return _LIBRARY_CALL if varies else 0
    return _TABLE_LOOKUP if _is_table_lookup(expression) else _COSTS.get(operation, 1)


def _is_table_lookup(expression: Scalar) -> bool:
    """Whether it loads from a table of 256 bytes. That takes as long for a whole vector of bytes as for a few."""
    return expression.operation == "load" and any(each.dtype == np.uint8 for each in expression.operands)
