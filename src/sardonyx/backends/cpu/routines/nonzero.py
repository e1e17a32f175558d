"""The kernel of NonZero. One pass lists the flat indices, and a second splits them into coordinates."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from sardonyx.backends.cpu.codegen.arguments import TASK, WORD, ArgumentBuffer, Status, end_run, should_stop
from sardonyx.backends.cpu.codegen.builder import DOUBLE, I8, I64, IRValue, Module
from sardonyx.backends.cpu.codegen.ordering import Elements, set_lanes
from sardonyx.backends.cpu.routines import schedule_routine
from sardonyx.backends.cpu.schedule.calls import KernelCall, address
from sardonyx.backends.cpu.schedule.context import Context
from sardonyx.compiler.loop_ir.steps import RoutineStep
from sardonyx.ir.routines.selections import TruePositions

#: Booleans that are tested at once, and between two looks at the clock.
_BLOCK, _CHUNK = TruePositions.SLACK, 1 << 20
#: From this double on, consecutive integers have consecutive bit patterns.
_SHIFT, _SHIFT_BITS = 2.0**52, 0x433 << 52


@schedule_routine.register
def _schedule(routine: TruePositions, step: RoutineStep, context: Context) -> list[KernelCall]:
    mask, rows, count = filter(None, (*step.inputs, *step.outputs))
    arguments = NonZeroArguments(
        mask=address(mask),
        size=mask.size,
        rank=len(mask.shape),
        shape=mask.shape,
        rows=address(rows),
        row_bytes=rows.strides[0] * WORD,
        capacity=rows.shape[1],
        count=address(count),
    )
    return [KernelCall(NonZeroTask(), 1, arguments, step.reads(), step.writes(), routine.name, mask.shape, step.nodes)]


class NonZeroArguments(NamedTuple):
    mask: Any
    size: Any
    rank: Any
    shape: Any
    #: The output's address, the distance between its rows, and the most columns that it may get.
    rows: Any
    row_bytes: Any
    capacity: Any
    count: Any


@dataclass(frozen=True)
class NonZeroTask:
    def write(self, module: Module, name: str) -> None:
        code, (buffer, frame, *_) = module.function(name, TASK)
        arguments = ArgumentBuffer(buffer, frame, NonZeroArguments._fields)
        mask, size, capacity = arguments.address("mask"), arguments["size"], arguments["capacity"]
        indices, count = Elements(arguments.address("rows")), code.variable(0)

        def append(start: IRValue, block: IRValue) -> None:
            for lane in set_lanes(block.differs(0)):
                indices[count.value] = start + lane
                count.value += 1
            with code.when(count.value > capacity):
                end_run(frame, Status.CAPACITY_EXCEEDED)
                code.ret()

        whole = size & -_BLOCK
        for chunk in code.loop(0, whole, _CHUNK):
            for start in code.loop(chunk, code.minimum(chunk + _CHUNK, whole), _BLOCK):
                append(start, code.load(mask + start, I8.times(_BLOCK)))
            with code.when(should_stop(frame)):
                code.ret()
        for start in code.loop(whole, size):
            append(start, code.load(mask + start, I8))
        code.store(arguments.address("count"), count.value)
        _unravel(arguments, indices, count.value)


def _unravel(arguments: ArgumentBuffer, indices: Elements, count: IRValue) -> None:
    """Splits off one axis at a time, from the last, which leaves the first coordinate in place of the index.

    Processors divide vectors only in floating point. (i + 1/2) / n is at least 1 / 2n away from an integer, so for
    indices below 2**50 its floor survives the rounding.
    """
    code, rank, row_bytes = count.code, arguments["rank"], arguments["row_bytes"]
    lanes = code.target.vector_bytes // WORD
    for done in code.loop(1, rank):
        length = arguments.nested("shape")[rank - done].convert("sitofp", DOUBLE)
        reciprocal, row = 1.0 / length, Elements(indices.start + (rank - done) * row_bytes)
        for start in code.loop(0, count, lanes):
            index = (code.load(indices.at(start), I64.times(lanes)) | _SHIFT_BITS).convert("bitcast", DOUBLE) - _SHIFT
            quotient = code.intrinsic("floor", (index + 0.5) * reciprocal)
            for into, value in ((indices, quotient), (row, index - quotient * length)):
                into[start] = (value + _SHIFT).convert("bitcast", I64) ^ _SHIFT_BITS
