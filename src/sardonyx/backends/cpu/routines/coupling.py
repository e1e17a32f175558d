"""The kernel of pairwise coupling: coordinate descent on p'Qp, a row at a time, with Qp kept up to date."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from sardonyx.backends.cpu.codegen.arguments import TASK, WORD, ArgumentBuffer
from sardonyx.backends.cpu.codegen.builder import BIT, CACHE_LINE, DOUBLE, IRValue, Module
from sardonyx.backends.cpu.codegen.tasks import split_block
from sardonyx.backends.cpu.routines import schedule_routine
from sardonyx.backends.cpu.routines.arrays import IRArray
from sardonyx.backends.cpu.schedule.blocking import loop_blocks
from sardonyx.backends.cpu.schedule.calls import KernelCall, address, scratch_memory
from sardonyx.backends.cpu.schedule.context import Context
from sardonyx.compiler.loop_ir.steps import RoutineStep
from sardonyx.ir.routines.coupling import Coupling

#: Operations for each entry of Q, over the few passes that a row usually takes.
_COST = 50


@schedule_routine.register
def _schedule(routine: Coupling, step: RoutineStep, context: Context) -> list[KernelCall]:
    source, result = filter(None, (*step.inputs, *step.outputs))
    rows, classes = result.shape
    blocks = context.blocks(loop_blocks, rows, 1, classes * classes * _COST, 0, 0)
    scratch, scratch_bytes = scratch_memory(), (classes + 1) * classes * WORD + 2 * CACHE_LINE
    arguments = CouplingArguments(
        address(source), address(result), classes, rows, blocks.rows, address(scratch), scratch_bytes
    )
    call = KernelCall(
        CouplingTask(routine),
        blocks.tasks,
        arguments,
        step.reads(),
        step.writes(),
        kind=routine.name,
        sizes=result.shape,
        nodes=step.nodes,
        operations=rows * classes * classes * _COST,
        scratch={scratch.buffer: scratch_bytes * context.machine.threads},
    )
    return [call]


class CouplingArguments(NamedTuple):
    source: Any
    result: Any
    classes: Any
    #: The rows in all, and in each task.
    rows: Any
    row_block: Any
    #: Each thread's share of this memory holds Qp and Q.
    scratch: Any
    scratch_bytes: Any


@dataclass(frozen=True)
class CouplingTask:
    rule: Coupling

    def write(self, module: Module, name: str) -> None:
        code, (buffer, frame, task, thread, _) = module.function(name, TASK)
        arguments = ArgumentBuffer(buffer, frame, CouplingArguments._fields)
        classes, scratch = arguments["classes"], arguments.address("scratch") + thread * arguments["scratch_bytes"]
        slope, quadratic = (
            IRArray(scratch, DOUBLE, classes),
            IRArray(scratch + classes * WORD, DOUBLE, classes * classes),
        )
        pairs = classes * (classes - 1) // 2
        for row in code.loop(*split_block(task, arguments["rows"], arguments["row_block"])[1:]):
            _fill_quadratic(
                quadratic, IRArray(arguments.address("source") + row * pairs * WORD, DOUBLE, pairs), classes
            )
            self._descend(
                quadratic, IRArray(arguments.address("result") + row * classes * WORD, DOUBLE, classes), slope
            )

    def _descend(self, quadratic: IRArray, estimate: IRArray, slope: IRArray) -> None:
        code, classes = estimate.code, estimate.length
        for i in estimate.positions():
            estimate[i] = 1 / classes.convert("sitofp", DOUBLE)
        for i in slope.positions():
            slope[i] = estimate.fold(0, lambda total, j: total + quadratic[i * classes + j] * estimate[j])  # noqa: B023

        def value() -> IRValue:
            return estimate.fold(0, lambda total, i: total + estimate[i] * slope[i])

        def is_unsettled() -> IRValue:
            level, is_settled = value(), code.variable(code.constant(1, BIT))
            for i in slope.positions():
                is_settled.value &= code.intrinsic("fabs", slope[i] - level) < self.rule.tolerance
            return ~is_settled.value

        passes = code.variable(0)
        with code.repeat_while(lambda: is_unsettled() & (passes.value < self.rule.max_passes)):
            passes.value += 1
            for i in estimate.positions():
                step = (value() - slope[i]) / quadratic[i * classes + i]
                estimate[i] += step
                scale = 1 / (1 + step)
                for j in estimate.positions():
                    slope[j] = (slope[j] + step * quadratic[i * classes + j]) * scale
                    estimate[j] *= scale


def _fill_quadratic(quadratic: IRArray, first_wins: IRArray, classes: IRValue) -> None:
    code = classes.code
    pair = code.variable(0)
    for i in code.loop(0, classes):
        quadratic[i * classes + i] = code.constant(0, DOUBLE)
    for i in code.loop(0, classes):
        for j in code.loop(i + 1, classes):
            wins = first_wins[pair.value]
            loses = 1 - wins
            quadratic[i * classes + j] = quadratic[j * classes + i] = -(wins * loses)
            quadratic[i * classes + i] += loses * loses
            quadratic[j * classes + j] += wins * wins
            pair.value += 1
