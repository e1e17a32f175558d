"""From a plan to a program: fusing, deciding where the outputs go, and scheduling."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from sardonyx.backends.cpu.plan.fusion import fuse, without_dead_work
from sardonyx.backends.cpu.plan.planner import Plan
from sardonyx.backends.cpu.plan.steps import Fallback, Step
from sardonyx.backends.cpu.plan.tensors import Buffer, Tensor
from sardonyx.backends.cpu.plan.traffic import hoist_reductions, spare_stores
from sardonyx.backends.cpu.plan.turns import side_by_side
from sardonyx.backends.cpu.plan.updates import split_off_updates, update_in_place
from sardonyx.backends.cpu.runtime.program import Program
from sardonyx.backends.cpu.schedule.calls import Call
from sardonyx.backends.cpu.signature import Signature

if TYPE_CHECKING:
    from sardonyx.backends.cpu.compiled import CompiledGraph


@dataclass(frozen=True)
class Variant:
    """One plan for a graph, ready to be bound to sizes."""

    signature: Signature
    program: Program
    #: The arrays that each run allocates. They follow the inputs.
    fresh: Sequence[Tensor]
    #: For the values that kernels deliver, their position among all those arrays.
    delivered: Mapping[str, int]
    #: The positions of the inputs that kernels can read.
    readable: Sequence[int]
    constants: Mapping[str, Any]
    rest: CompiledGraph | None


def build_variant(compiled: CompiledGraph, plan: Plan, signature: Signature) -> Variant:
    device, replaces = compiled.device, _replacements(compiled, plan)
    steps, in_place = _fused(plan, replaces)
    fresh = [tensor for tensor in plan.outputs.values() if tensor.buffer not in in_place]
    arrays = {tensor.buffer: position for position, tensor in plan.inputs.items()}
    arrays |= {buffer: arrays[replaces[buffer]] for buffer in in_place}
    arrays |= {tensor.buffer: position for position, tensor in enumerate(fresh, len(compiled.names))}
    calls = device.scheduler.schedule(steps)
    _finish_once_begun(calls, in_place)
    device.weights.replace_originals(compiled.graph.initializers)
    return Variant(
        signature=signature,
        program=Program(calls, arrays, device.target, device.threads),
        fresh=fresh,
        delivered={name: arrays[tensor.buffer] for name, tensor in plan.outputs.items()},
        readable=list(plan.inputs),
        constants=plan.constants,
        rest=compiled.next_stage(plan.rest) if plan.rest else None,
    )


def _replacements(compiled: CompiledGraph, plan: Plan) -> dict[Buffer, Buffer]:
    """For each output that could be written over the input which it updates, that input."""
    replaces = {}
    for output, name in () if plan.rest else compiled.updates.items():
        new, old = plan.outputs.get(output), plan.inputs.get(compiled.names.index(name))
        if new and old and (old.dtype, old.shape) == (new.dtype, new.shape):
            replaces[new.buffer] = old.buffer
    return replaces


def _fused(plan: Plan, replaces: Mapping[Buffer, Buffer]) -> tuple[list[Step], set[Buffer]]:
    """The steps, and those of the outputs that they write in place."""
    kept = {tensor.buffer for tensor in plan.outputs.values()}
    others, updates = split_off_updates(plan.steps, replaces) if replaces else (plan.steps, [])
    others = fuse(others, kept.union(*(step.reads() for step in updates)))
    steps = [*side_by_side(hoist_reductions(others)), *fuse(updates, kept)]
    spare_stores(steps, kept)
    steps = without_dead_work(steps, kept)
    return update_in_place(steps, replaces) if replaces else (steps, set())


def _finish_once_begun(calls: Sequence[Call | Fallback], in_place: Collection[Buffer]) -> None:
    """Ctrl-C must not leave some weights updated and others not."""
    for call in itertools.dropwhile(lambda call: not any(each in in_place for each in call.writes()), calls):
        assert isinstance(call, Call)
        call.may_stop = False
