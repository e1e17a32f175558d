"""In-place writes: a new value takes the memory of the old one that it replaces.

That spares a for loop the copy to its state in each iteration, and an optimizer a second pass over its weights. Both
follow one rule, `_write_in_place`. Where it does not hold, the new value is copied over the old one.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from sardonyx.compiler.loop_ir.plan import Plan
from sardonyx.compiler.loop_ir.steps import LoopNest, RoutineStep, Step, Store, load
from sardonyx.compiler.loop_ir.tensors import Buffer, Tensor
from sardonyx.compiler.loop_ir.uses import Uses
from sardonyx.compiler.options import Tuning
from sardonyx.ir.primitives import Routine


def update_caches_in_place(plan: Plan, tuning: Tuning) -> None:
    """A routine that changes a few rows of an input, whose result is to replace that input, writes just those rows.

    It cannot wait until the end of the run, as other updates do. But a run that fails has changed only those rows.
    """
    if not plan.updates:
        return
    uses = Uses(plan.steps)
    for new, old in [*plan.updates.items()]:
        match uses.writers[new]:
            case [RoutineStep(Routine(may_overwrite_input=True), [Tensor() as source, *_], [result]) as step]:
                is_alone = (
                    uses.readers[old] == [step] and result == source._replace(buffer=new) and source.buffer is old
                )
                if is_alone and all(isinstance(each, LoopNest | RoutineStep) for each in uses.readers[new]):
                    for each in {step, *uses.readers[new]}:
                        _redirect(each, new, old)
                    plan.outputs = {name: _moved(new, old, tensor) for name, tensor in plan.outputs.items()}
                    del plan.updates[new]


def _redirect(step: Step, old: Buffer, new: Buffer) -> None:
    view = partial(_moved, old, new)
    if isinstance(step, RoutineStep):
        step.inputs, step.outputs = ([each and view(each) for each in side] for side in (step.inputs, step.outputs))
    elif isinstance(step, LoopNest):
        step.stores = step.rewritten(view, {})
        step.gemm = step.gemm and replace(step.gemm, a=view(step.gemm.a), b=view(step.gemm.b))


def _moved(old: Buffer, new: Buffer, tensor: Tensor) -> Tensor:
    return tensor._replace(buffer=new) if tensor.buffer is old else tensor


def split_off_updates(plan: Plan, tuning: Tuning) -> None:
    """Moves the maps that serve only to compute `plan.updates` to `plan.update_steps`.

    Fused into a GEMM's epilogue, an update could not wait until the last reader of the old weights has run.
    """
    others: list[Step] = []
    copied: set[Buffer] = set()
    read_by_others: set[Buffer] = set()
    for step in reversed(plan.steps) if plan.updates else ():
        written = set(step.writes())
        is_copy = not written.isdisjoint(plan.updates)
        if _is_map(step) and (is_copy or written & copied) and not written & read_by_others:
            plan.update_steps.append(step)
            copied.update(step.reads() if is_copy else ())
        else:
            others.append(step)
            read_by_others.update(step.reads())
    if plan.updates:
        plan.steps = others[::-1]
        plan.update_steps.reverse()


def carry_states_in_place(plan: Plan, tuning: Tuning) -> None:
    for loop in plan.for_loops():
        for copy in [step for step in loop.latch if isinstance(step, LoopNest) and step.is_map]:
            state, (new,) = copy.stores[0].tensor, (tensor for _, tensor in copy.loads())
            others = [step for step in (*loop.body, *loop.latch) if step is not copy]
            if _write_in_place(new.buffer, state.buffer, Uses(others)):
                loop.latch.remove(copy)


def update_inputs_in_place(plan: Plan, tuning: Tuning) -> None:
    """The loops that write inputs go last and cannot trap, so a run that fails leaves every input as it was."""
    if not plan.updates:
        return
    steps = [*plan.steps, *plan.update_steps]
    uses = Uses(steps)
    last = dict.fromkeys(
        step
        for step in steps
        if isinstance(step, LoopNest)
        and step.is_map
        and not step.can_trap()
        and not any(uses.readers[buffer] for buffer in step.writes())
        and not plan.updates.keys().isdisjoint(step.writes())
    )
    plan.steps, plan.update_steps = [step for step in steps if step not in last], [*last]
    uses = Uses([*plan.steps, *plan.update_steps])
    in_place = {
        new: old
        for new, old in plan.updates.items()
        if last.keys() & uses.writers[new] and _write_in_place(new, old, uses)
    }
    for name, tensor in plan.outputs.items():
        if old := plan.updates.get(tensor.buffer):
            plan.outputs[name] = tensor._replace(buffer=old)
            if tensor.buffer not in in_place and 0 not in tensor.shape:
                plan.update_steps.append(LoopNest(tensor.shape, [Store(plan.outputs[name], load(tensor))]))
    overwritten = set(in_place.values())
    for loop in last:
        # A gradient that is looked up in a table is sparse, and rows that never had one mostly keep their state.
        if any(expression.operands for expression, _ in loop.loads()):
            loop.stores = [store._replace(if_changed=store.tensor.buffer in overwritten) for store in loop.stores]


def _write_in_place(new: Buffer, old: Buffer, uses: Uses) -> bool:
    """Redirects the store to `new` into `old`, which has the same layout, if no step could notice.

    That needs a map as the only writer of `new`, and no reader of it. Every reader of `old` must have run before, or be
    that map itself and read each element just where it writes.
    """
    writer = uses.writers[new][0] if len(uses.writers[new]) == 1 else None
    if uses.readers[new] or not (isinstance(writer, LoopNest) and writer.is_map):
        return False
    index = writer.writes().index(new)
    target = writer.stores[index].tensor._replace(buffer=old)
    if any(uses.position[reader] > uses.position[writer] for reader in uses.readers[old]) or any(
        tensor.buffer is old and (tensor != target or load.operands) for load, tensor in writer.loads()
    ):
        return False
    writer.stores[index] = writer.stores[index]._replace(tensor=target)
    return True


def _is_map(step: Step) -> bool:
    return isinstance(step, LoopNest) and step.is_map
