"""Checks that a plan is well formed. Kernels trust it blindly, so a pass that breaks a rule must fail here."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping

import numpy as np

from sardonyx.compiler.loop_ir.plan import Plan
from sardonyx.compiler.loop_ir.printer import format_step
from sardonyx.compiler.loop_ir.steps import (
    MEAN,
    ROOT_MEAN_SQUARE,
    Branch,
    Fallback,
    ForLoop,
    LoopNest,
    Step,
)
from sardonyx.compiler.loop_ir.tensors import COUNTING, Buffer, Tensor
from sardonyx.ir import algebra
from sardonyx.ir.dims import CAPACITY
from sardonyx.ir.dtypes import BOOL, FLOAT32, INT64
from sardonyx.ir.scalar import Scalar

_COMPARISONS = frozenset(("less", "at_most", "equal"))
#: How many operands each kind of "reduce" has.
_REDUCTIONS = {"add": 1, "multiply": 1, "maximum": 1, "minimum": 1, MEAN: 2, ROOT_MEAN_SQUARE: 3}


class VerificationError(AssertionError):
    """A bug in the compiler. It is not a `sardonyx.Error`, so it is never mistaken for a problem with the model."""


def verify(plan: Plan, sizes: Mapping[str, int], after: str) -> None:
    """Raises `VerificationError` for a malformed plan. Bounds are checked with the symbols set to `sizes`."""
    defined = {COUNTING, *(tensor.buffer for tensor in plan.inputs.values())}
    _verify_block([*plan.steps, *plan.update_steps], defined, {CAPACITY: 1 << 20, **sizes}, plan, after)
    results = {**plan.outputs, **{name: each.tensor for name, each in plan.bounded.items()}}
    for name, tensor in results.items():
        if tensor.buffer not in defined and tensor.size != 0:
            raise VerificationError(f"after {after}, no step writes the output {name!r}")


def _verify_block(
    steps: Iterable[Step], defined: set[Buffer], sizes: Mapping[str, int], plan: Plan, after: str
) -> None:
    """Adds to `defined` what the steps write. Of a branch, that is only what both sides write."""
    for step in steps:
        for each in [step.a_producer, step] if isinstance(step, LoopNest) and step.a_producer else [step]:
            for problem in _problems(each, defined, sizes):
                raise VerificationError(f"after {after}, {problem}:\n{format_step(plan, each)}")
            if isinstance(each, ForLoop):
                defined.add(each.counter.buffer)
                _verify_block([*each.body, *each.latch], defined, sizes, plan, after)
            elif isinstance(each, Branch):
                if_true, if_false = set(defined), set(defined)
                _verify_block(each.if_true, if_true, sizes, plan, after)
                _verify_block(each.if_false, if_false, sizes, plan, after)
                defined |= if_true & if_false
            else:
                defined.update(each.writes())


def _problems(step: Step, defined: Collection[Buffer], sizes: Mapping[str, int]) -> Iterator[str]:
    scattered = step.writes() if isinstance(step, LoopNest) and step.scatters else ()
    is_compound = isinstance(step, ForLoop | Branch)
    for buffer in [each.buffer for each in _accesses(step)] if is_compound else step.reads():
        is_given = buffer.constant is not None or buffer.symbolic is not None or buffer.size == 0
        if not (is_given or buffer in defined or buffer in scattered):
            yield "a step reads a buffer that no earlier step writes"
    if any(buffer.constant or buffer.symbolic for buffer in step.writes()):
        yield "a step writes a constant"
    if isinstance(step, LoopNest):
        yield from _shape_problems(step, sizes)
        yield from _type_problems(step)
        yield from _dependence_problems(step)
    if not all(_is_within_buffer(tensor, sizes) for tensor in _accesses(step)):
        yield f"an access lies outside its buffer for the sizes {dict(sizes)}"


def _shape_problems(loop: LoopNest, sizes: Mapping[str, int]) -> Iterator[str]:
    tensors = [each.detail for each in loop.expressions() if isinstance(each.detail, Tensor)]
    shapes = {loop.space, *(each.shape for each in tensors), *(store.tensor.shape for store in loop.stores)}
    if len({tuple(algebra.evaluate(size, sizes) for size in shape) for shape in shapes}) > 1:
        yield "a tensor does not have the shape of the iteration space"
    if not loop.reduced <= set(range(len(loop.space))):
        yield "a reduced axis is not in the iteration space"
    if gemm := loop.gemm:
        outer = gemm.batch_rank + gemm.row_rank
        if outer != len(loop.space) - 1 or len(gemm.a.shape) < outer or len(gemm.b.shape) <= gemm.batch_rank:
            yield "the ranks of a GEMM do not fit its epilogue"
        if (gemm.a.dtype, gemm.b.dtype) != (gemm.types.a, gemm.types.b):
            yield "A or B does not have the GEMM's type"


def _type_problems(loop: LoopNest) -> Iterator[str]:
    for each in loop.expressions():
        if not _is_well_typed(each, loop):
            yield f"the types of {each.operation!r} do not fit"
    for store in loop.stores:
        if store.value.dtype != store.tensor.dtype or (store.offset is not None and store.offset.dtype != INT64):
            yield "the types of a store do not fit"


def _is_well_typed(expression: Scalar, loop: LoopNest) -> bool:
    dtype, operands = expression.dtype, [operand.dtype for operand in expression.operands]
    match expression.operation:
        case "constant":
            return not operands
        case "load" | "count":
            if not isinstance(tensor := expression.detail, Tensor) or tensor.dtype != dtype:
                return False
            is_table = dtype.itemsize == 1 and not any(tensor.strides)
            return operands in ([], [INT64]) or (is_table and operands == [np.uint8])
        case "low_bits":
            return operands == [FLOAT32] and dtype.itemsize <= 2
        case "gemm":
            return loop.gemm is not None and loop.gemm.types.c == dtype
        case "cast":
            return len(operands) == 1
        case "bitcast":
            return len(operands) == 1 and operands[0].itemsize == dtype.itemsize
        case "reduce":
            count = _REDUCTIONS.get(str(expression.detail))
            return count is not None and operands == [dtype] * count and (count == 1 or dtype.kind == "f")
        case "quantize":
            return operands == [FLOAT32, dtype] and dtype.kind in "iu" and dtype.itemsize == 1
        case "where":
            return operands == [BOOL, dtype, dtype]
        case operation if operation in _COMPARISONS:
            return dtype == BOOL and len(operands) == 2 and operands[0] == operands[1]
    return bool(operands) and all(operand == dtype for operand in operands)


def _dependence_problems(loop: LoopNest) -> Iterator[str]:
    """Finds reductions that have lost their axes, and iterations that depend on each other."""
    varies: dict[Scalar, frozenset[int]] = {}
    for each in loop.expressions():
        axes = frozenset().union(*(varies[operand] for operand in each.operands))
        if isinstance(each.detail, Tensor):
            axes |= _moving_axes(each.detail)
        elif each.operation == "gemm":
            axes = frozenset(axis for axis, size in enumerate(loop.space) if size != 1)
        elif each.operation == "reduce":
            if not loop.reduced:
                yield "a loop reduces over no axis"
            if any(varies[operand] & loop.reduced for operand in each.operands[1:]):
                yield "the count or the epsilon of a statistic varies along a reduced axis"
            axes -= loop.reduced
        varies[each] = axes
    for store in loop.stores:
        if store.offset is not None:
            continue
        if not varies[store.value] <= _moving_axes(store.tensor):
            yield "a store writes different values to one element"
        if any(
            tensor.buffer is store.tensor.buffer and (tensor != store.tensor or load.operands)
            for load, tensor in loop.loads()
        ):
            yield "a loop reads elements that its other iterations write"
    if loop.reduced and not {tensor.buffer for _, tensor in loop.loads()}.isdisjoint(loop.writes()):
        yield "a loop that reduces works in place"


def _moving_axes(tensor: Tensor) -> frozenset[int]:
    return frozenset(axis for axis, stride in enumerate(tensor.strides) if stride != 0)


def _accesses(step: Step) -> list[Tensor]:
    """The tensors that a step accesses. A gather or scatter is checked at offset 0 here, and its index at run time."""
    if isinstance(step, LoopNest):
        matrices = (step.gemm.a, step.gemm.b) if step.gemm else ()
        return [*matrices, *(tensor for _, tensor in step.loads()), *(store.tensor for store in step.stores)]
    if isinstance(step, ForLoop | Branch):
        return [step.condition] if step.condition else []
    if isinstance(step, Fallback):
        return [*step.inputs.values(), *step.outputs.values()]
    return [*filter(None, (*step.inputs, *step.outputs))]


def _is_within_buffer(tensor: Tensor, sizes: Mapping[str, int]) -> bool:
    low = high = algebra.evaluate(tensor.offset, sizes)
    for size, stride in tensor.axes:
        if (length := algebra.evaluate(size, sizes)) <= 0:
            return True
        span = (length - 1) * algebra.evaluate(stride, sizes)
        low, high = low + min(span, 0), high + max(span, 0)
    return low >= 0 and high < algebra.evaluate(tensor.buffer.size, sizes)
