"""The update of a cache. Each task takes some heads. In place, it writes only the new rows."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from sardonyx.backends.cpu.codegen.arguments import TASK, ArgumentBuffer, Status, StridedTensor, end_run
from sardonyx.backends.cpu.codegen.builder import I8, Module
from sardonyx.backends.cpu.codegen.tasks import split_block
from sardonyx.backends.cpu.routines import schedule_routine
from sardonyx.backends.cpu.schedule.blocking import loop_blocks
from sardonyx.backends.cpu.schedule.calls import KernelCall, strided
from sardonyx.backends.cpu.schedule.context import Context
from sardonyx.compiler.loop_ir.steps import RoutineStep
from sardonyx.ir.routines.attention import CacheUpdate
from sardonyx.ir.types import static

#: The cost in vector operations of copying a vector.
_COPY_COST = 6


class CacheArguments(NamedTuple):
    #: Each is a `StridedTensor`. Without a past, the new rows stand in for it.
    past: Any
    new: Any
    starts: Any
    result: Any
    heads: Any
    past_rows: Any
    new_rows: Any
    rows: Any
    #: The heads of the whole batch, and those in each task.
    pieces: Any
    piece_block: Any


@schedule_routine.register
def _schedule(routine: CacheUpdate, step: RoutineStep, context: Context) -> list[KernelCall]:
    (past, new, starts), (result,) = step.inputs, step.outputs
    assert new and starts and result
    (batch, heads, rows, size), is_in_place = result.shape, past == result
    row_bytes, written = static(size) * new.dtype.itemsize, new.shape[2] if is_in_place else rows
    cost = written * (-(-row_bytes // context.target.vector_bytes) * _COPY_COST)
    blocks = context.blocks(loop_blocks, batch * heads, 1, cost, 0, 0)
    counts = heads, past.shape[2] if past else 0, new.shape[2], rows, batch * heads, blocks.rows
    arguments = CacheArguments(strided(past or new), strided(new), strided(starts), strided(result), *counts)
    kernel, kind = CacheTask(row_bytes, routine.keeps_rest, is_in_place), routine.name + " in place" * is_in_place
    return [KernelCall(kernel, blocks.tasks, arguments, step.reads(), step.writes(), kind, new.shape, step.nodes)]


@dataclass(frozen=True)
class CacheTask:
    row_bytes: int
    keeps_rest: bool
    is_in_place: bool

    def write(self, module: Module, name: str) -> None:
        code, (buffer, frame, task, *_) = module.function(name, TASK)
        arguments, row = ArgumentBuffer(buffer, frame, CacheArguments._fields), I8.times(self.row_bytes)
        past, new, result = (StridedTensor(arguments, each, 3) for each in ("past", "new", "result"))
        for piece in code.loop(*split_block(task, arguments["pieces"], arguments["piece_block"])[1:]):
            head = piece // arguments["heads"], piece % arguments["heads"]
            start = code.load(StridedTensor(arguments, "starts", 1).at(head[0]))
            end = start + arguments["new_rows"]
            with code.when((start < 0) | (start > arguments["past_rows"]) | (end > arguments["rows"])):
                end_run(frame, Status.INDEX_OUT_OF_RANGE)
                code.ret()
            for index in () if self.is_in_place else code.loop(0, start):
                code.store(result.at(*head, index), code.load(past.at(*head, index), row))
            for index in code.loop(start, end):
                code.store(result.at(*head, index), code.load(new.at(*head, index - start), row))
            for index in () if self.is_in_place else code.loop(end, arguments["rows"]):
                rest = code.load(past.at(*head, index), row) if self.keeps_rest else code.constant(0, row)
                code.store(result.at(*head, index), rest)
