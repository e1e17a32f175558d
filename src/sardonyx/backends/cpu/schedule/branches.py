"""Schedules a branch: one call, which runs the calls of one side."""

from __future__ import annotations

from dataclasses import replace

from sardonyx.backends.cpu.codegen.control import BranchArguments, BranchKernel
from sardonyx.backends.cpu.schedule.calls import KernelCall, address, command_list
from sardonyx.backends.cpu.schedule.context import Context, ScheduleBlock
from sardonyx.compiler.loop_ir.steps import Branch


def branch_call(branch: Branch, schedule: ScheduleBlock, context: Context) -> KernelCall:
    # What one side packs is there only if that side has run.
    sides = [schedule(steps, replace(context, packed=dict(context.packed))) for steps in branch.sides]
    calls = [call for side in sides for call in side]
    return KernelCall(
        BranchKernel(),
        1,
        BranchArguments(address(branch.condition), *(command_list(side, context.machine.threads) for side in sides)),
        [branch.condition.buffer, *(buffer for call in calls for buffer in call.inputs)],
        [buffer for call in calls for buffer in call.outputs],
        kind="if",
        sizes=tuple(map(len, sides)),
        nodes=branch.nodes,
        scratch={buffer: size for call in calls for buffer, size in call.scratch.items()},
        nested=calls,
        lasting=[branch.condition.buffer],
    )
