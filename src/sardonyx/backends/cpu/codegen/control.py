"""The kernels of loops and branches. Each runs command lists, as the runner does."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from sardonyx.backends.cpu.codegen.arguments import TASK, ArgumentBuffer, Status, end_run, should_stop
from sardonyx.backends.cpu.codegen.builder import I8, IRValue, Module
from sardonyx.backends.cpu.codegen.runner import CommandList, run_commands, write_work


class ForLoopArguments(NamedTuple):
    """One `ForLoop`: its trip count, the addresses of its counter and of its condition (or 0), and a `CommandList`."""

    iterations: Any
    counter: Any
    condition: Any
    body: Any


@dataclass(frozen=True)
class ForLoopKernel:
    """Each task runs one for loop. If there is only one task, the pool is free for the commands of its body."""

    def write(self, module: Module, name: str) -> None:
        work = write_work(module, f"{name}.work")
        code, (buffer, frame, task, *_) = module.function(name, TASK)
        arguments = ArgumentBuffer(buffer, frame).nested(task, ForLoopArguments._fields)
        has_condition = arguments["condition"].differs(0)

        def leave_unless_running() -> None:
            with code.when(has_condition), code.when(~_is_true(arguments, "condition")):
                code.ret()

        for iteration in code.loop(0, arguments["iterations"]):
            leave_unless_running()
            code.store(arguments.address("counter"), iteration)
            body = arguments.nested("body", CommandList._fields)
            run_commands(code, body, code.constant(0), body["length"], work)
            with code.when(should_stop(frame)):
                code.ret()
        leave_unless_running()
        with code.when(has_condition):
            end_run(frame, Status.CAPACITY_EXCEEDED)


class BranchArguments(NamedTuple):
    """The address of a boolean, and a `CommandList` for each of its values."""

    condition: Any
    if_true: Any
    if_false: Any


@dataclass(frozen=True)
class BranchKernel:
    def write(self, module: Module, name: str) -> None:
        work = write_work(module, f"{name}.work")
        code, (buffer, frame, *_) = module.function(name, TASK)
        arguments = ArgumentBuffer(buffer, frame, BranchArguments._fields)
        field = code.select(
            _is_true(arguments, "condition"), *map(BranchArguments._fields.index, ("if_true", "if_false"))
        )
        taken = arguments.nested(field, CommandList._fields)
        run_commands(code, taken, code.constant(0), taken["length"], work)


def _is_true(arguments: ArgumentBuffer, field: str) -> IRValue:
    return arguments.start.code.load(arguments.address(field), I8).differs(0)
