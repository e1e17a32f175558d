"""From an optimized plan to an artifact: scheduling, laying out the table, compiling kernels and packing weights."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence

from sardonyx.backends.cpu import jit
from sardonyx.backends.cpu.codegen.runner import Command, CommandList, TableHead
from sardonyx.backends.cpu.loading import LoadedImage
from sardonyx.backends.cpu.schedule.calls import KernelCall
from sardonyx.backends.cpu.schedule.context import Context
from sardonyx.backends.cpu.schedule.scheduler import schedule
from sardonyx.backends.cpu.table import TableBuilder
from sardonyx.backends.cpu.target import Target
from sardonyx.compiler.loop_ir.plan import Plan
from sardonyx.compiler.loop_ir.steps import Fallback
from sardonyx.ir.dtypes import Array
from sardonyx.ir.types import ValueType
from sardonyx.limits import has_time_limit
from sardonyx.runtime.arena import allocate
from sardonyx.runtime.artifact import Artifact, BoundedResult, HostStep, StepDescription
from sardonyx.runtime.guards import Signature
from sardonyx.runtime.sizes import SizeBuilder
from sardonyx.runtime.weight_store import WeightStore


def link(
    plan: Plan, names: Sequence[str], types: Sequence[ValueType], context: Context, store: WeightStore
) -> Artifact:
    """`names` and `types` describe all inputs, including those that no kernel reads."""
    steps = schedule([*plan.steps, *plan.update_steps], context)
    arrays = {plan.inputs[name].buffer: position for position, name in enumerate(names) if name in plan.inputs}
    readable = list(arrays.values())
    overwritten = plan.output_buffers & arrays.keys()
    fresh = [tensor for tensor in plan.outputs.values() if tensor.buffer not in overwritten]
    arrays.update((tensor.buffer, position) for position, tensor in enumerate(fresh, len(names)))

    table = TableBuilder(context.sizes, arrays)
    commands, may_stop = [], True
    clock = itertools.count()
    for step in steps:
        _reserve(table, step, clock)
        if isinstance(step, KernelCall):
            may_stop &= overwritten.isdisjoint(step.outputs)  # Ctrl-C must not leave only some weights updated.
            commands.append(step.command(may_stop=may_stop))
    table.reserve(next(clock), plan.bounded_buffers, {})
    task_counts = iter(_add_commands(table, commands, context.machine.threads))
    if context.machine.threads > 1:  # Meanwhile, this thread packs the weights.
        jit.compile_in_background(table.kernels, context.target)
    sequence = list(_sequence(steps, table))
    allocations = [table.add_placement(tensor) for tensor in fresh]
    bounded = [
        BoundedResult(name, table.add_placement(tensor), axis, table.add_placement(count))
        for name, (tensor, axis, count) in plan.bounded.items()
    ]
    return Artifact(
        signature=Signature(types, list(context.example.guards)),
        image=table.finish(context.target, context.machine.threads, store.keep, len(names) + len(fresh)),
        sequence=sequence,
        readable=readable,
        allocations=allocations,
        delivered={name: 1 + arrays[tensor.buffer] for name, tensor in plan.outputs.items()},
        constants=plan.constants,
        bounded=bounded,
        rest=plan.rest,
        measured=plan.measured,
        unpackings=context.unpackings,
        steps=[_description(step, task_counts) for step in steps],
    )


def standalone(call: KernelCall, target: Target, threads: int) -> Callable[..., None]:
    """A function that runs one call of static sizes, on arrays for its inputs and outputs."""
    buffers = (*call.inputs, *call.outputs)
    builder = TableBuilder(SizeBuilder(), {buffer: index for index, buffer in enumerate(buffers)})
    _add_commands(builder, [call.command()], threads)
    table = LoadedImage(builder.finish(target, threads, WeightStore().keep, len(buffers))).bind({})
    assert table is not None
    launch = table.launcher(range(1))

    def run(*arrays: Array) -> None:
        launch((allocate(table.arena_bytes), *arrays), has_time_limit())

    return run


def _reserve(table: TableBuilder, step: KernelCall | Fallback, clock: Iterator[int]) -> None:
    """Extends the live ranges of the step's buffers. The calls inside a loop or a branch count as steps."""
    buffers = (*step.reads(), *step.writes())
    if not (isinstance(step, KernelCall) and step.nested):
        table.reserve(next(clock), buffers, step.scratch if isinstance(step, KernelCall) else {})
        return
    lasting = [*step.lasting, *filter(table.is_reserved, buffers)]
    table.reserve(next(clock), lasting, {})
    for call in step.nested:
        _reserve(table, call, clock)
    table.reserve(next(clock), lasting, {})


def _add_commands(table: TableBuilder, commands: Sequence[Command], threads: int) -> list[int]:
    """Writes the head of the table and its commands, and returns the position of each command's number of tasks."""
    head = table.add(TableHead(0, CommandList(threads, tuple(commands), len(commands))))
    command_list = table.follow(head, TableHead._fields.index("command_list"))
    first = table.follow(command_list, CommandList._fields.index("commands"))
    return [table.follow(first, index) + Command._fields.index("tasks") for index in range(len(commands))]


def _sequence(steps: Sequence[KernelCall | Fallback], table: TableBuilder) -> Iterator[range | HostStep]:
    first = end = 0
    for step in steps:
        if isinstance(step, KernelCall):
            end += 1
            continue
        if first < end:
            yield range(first, first := end)
        inputs, outputs = (
            {name: table.add_placement(each) for name, each in side.items()} for side in (step.inputs, step.outputs)
        )
        yield HostStep(step.operator.node, inputs, outputs, step.may_keep_inputs, step.map_outputs)
    if first < end:
        yield range(first, end)


def _description(step: KernelCall | Fallback, task_counts: Iterator[int]) -> StepDescription:
    touched = sum(buffer.size * buffer.dtype.itemsize for buffer in {*step.reads(), *step.writes()})
    if isinstance(step, Fallback):
        return StepDescription("fallback", (), step.nodes, 0, touched, None, step.reason)
    nodes = list(dict.fromkeys(step.nodes))
    return StepDescription(step.kind, step.sizes, nodes, step.operations, touched, next(task_counts))
