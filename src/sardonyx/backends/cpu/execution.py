"""Running a program on inputs of particular shapes."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from itertools import starmap
from operator import itemgetter
from typing import TYPE_CHECKING, Any

import numpy as np

from sardonyx.backends.cpu.plan.steps import Fallback
from sardonyx.backends.cpu.runtime import arena
from sardonyx.backends.cpu.runtime.program import Binding, Program, Stretch, native_runner
from sardonyx.backends.cpu.runtime.stopping import stoppable_runner
from sardonyx.backends.cpu.runtime.threads import WORKERS
from sardonyx.backends.cpu.schedule.calls import Call
from sardonyx.backends.cpu.variant import Variant
from sardonyx.backends.reference.interpreter import owned, read_only
from sardonyx.errors import LimitError
from sardonyx.ir.dtypes import Array

if TYPE_CHECKING:
    from sardonyx.backends.cpu.compiled import CompiledGraph

#: Surrounds each step of a run that is being watched.
Watcher = Callable[[Call | Fallback, Binding], AbstractContextManager[Any]]


class Fault(Exception):
    """The plan cannot vouch for this run: an index is out of range, say. The reference takes over."""


class Execution:
    def __init__(self, compiled: CompiledGraph, variant: Variant, sizes: Mapping[str, int]) -> None:
        self._device, self._variant, self._names = compiled.device, variant, compiled.names
        self._outputs, self._lends = compiled.graph.outputs, compiled.lends
        try:
            self._binding = variant.program.bind(sizes)
        except OverflowError as error:  # A size beyond 64 bits, or a stride that large which may never be taken.
            raise Fault from error
        self._arena_size = self._binding.arena_bytes
        self._fresh = [(self._binding.shape_of(tensor), tensor.dtype) for tensor in variant.fresh]
        self._updates = [
            (self._outputs.index(output), self._names.index(name)) for output, name in compiled.updates.items()
        ]
        compiled.device.runner.registry.limits.check_memory(
            self._arena_size + sum(math.prod(shape) * dtype.itemsize for shape, dtype in self._fresh), "the run"
        )
        stretches = [part for part in variant.program.parts if isinstance(part, Stretch)]
        self._runners = {each.position: stoppable_runner(self._binding.work_of(each)) for each in stretches}
        self._late_updates = [
            (output, position)
            for output, position in self._updates
            if variant.delivered.get(self._outputs[output]) != position
        ]
        is_one_call = (
            len(variant.program.parts) == len(stretches) == 1
            and len(variant.readable) == len(self._names)
            and sorted(self._outputs) == sorted(variant.delivered)
            and not (variant.rest or self._late_updates)
        )
        #: If one native call does everything: that call, and what picks the outputs from the run's arrays.
        self._native = self._runners[stretches[0].position] if is_one_call else None
        self._pick = _picker([1 + variant.delivered[name] for name in self._outputs] if is_one_call else [])

    def run(self, inputs: Sequence[Any], watcher: Watcher | None, held: Sequence[Array] = ()) -> list[Any]:
        """`held` are further inputs, which are known to be C-contiguous arrays."""
        if WORKERS.threads < self._device.threads:  # After a fork.
            WORKERS.grow(self._device.threads)
        try:
            fresh = [*starmap(np.empty, self._fresh)]
        except (MemoryError, ValueError) as error:
            raise LimitError(
                f"there is not enough memory for results of shapes {[shape for shape, _ in self._fresh]}"
            ) from error
        memory = arena.take(self._device.idle_arenas, self._arena_size)
        try:
            if self._native is None or watcher:
                return self._run_in_parts([*inputs, *held], memory, fresh, watcher)
            arrays = (memory, *[np.asarray(each, order="C") for each in inputs], *held, *fresh)
            if self._native(self._binding.start, arrays):
                raise Fault
            return [*self._pick(arrays)]
        finally:
            self._device.idle_arenas.append(memory)

    def _run_in_parts(
        self, inputs: Sequence[Any], memory: Array, fresh: list[Array], watcher: Watcher | None
    ) -> list[Any]:
        variant, binding = self._variant, self._stepwise if watcher else self._binding
        readable = {position: np.asarray(inputs[position], order="C") for position in variant.readable}
        arrays = (memory, *(readable.get(position, memory) for position in range(len(inputs))), *fresh)
        values = {name: read_only(value) for name, value in variant.constants.items()}
        values.update(zip(self._names, inputs if self._lends else map(read_only, inputs), strict=True))
        for part in binding.program.parts:
            step = part if isinstance(part, Fallback) else part.calls[0]
            with watcher(step, binding) if watcher else nullcontext():
                if isinstance(part, Fallback):
                    self._fall_back(part, binding, arrays, values)
                elif (native_runner() if watcher else self._runners[part.position])(
                    binding.start + part.position, arrays
                ):
                    raise Fault
        values.update((name, arrays[1 + position]) for name, position in variant.delivered.items())
        if rest := variant.rest:
            later = rest.run([values[name] for name in rest.names], tuple(binding.sizes.items()), watcher)
            values.update(zip(rest.graph.outputs, later, strict=True))
        results = [values[name] for name in self._outputs]
        if self._lends:
            return results
        results = owned(results)
        for output, position in self._late_updates:
            np.copyto(inputs[position], results[output])
        for output, position in self._updates:
            results[output] = inputs[position]
        return results

    def _fall_back(self, step: Fallback, binding: Binding, arrays: Sequence[Array], values: dict[str, Any]) -> None:
        views = {name: read_only(binding.view(tensor, arrays)) for name, tensor in step.inputs.items()}
        if step.may_keep_inputs:
            views = {name: view.copy() for name, view in views.items()}
        reads = {name: views[name] if name in views else values[name] for name in step.operator.node.reads}
        for name, result in self._device.runner.run(step.operator, reads).items():
            if name not in step.outputs:
                values[name] = _apart_from(views.values(), result)
                continue
            into = binding.view(step.outputs[name], arrays)
            if not isinstance(result, np.ndarray) or (result.shape, result.dtype) != (into.shape, into.dtype):
                raise Fault  # The shape rule was wrong, as a user's own may be.
            np.copyto(into, result)

    @cached_property
    def _stepwise(self) -> Binding:
        program = self._variant.program
        return Program(program.steps, program.arrays, self._device.target, program.threads, 1).bind(self._binding.sizes)


def _picker(positions: Sequence[int]) -> Callable[[tuple[Array, ...]], Iterable[Array]]:
    if len(positions) > 1:
        return itemgetter(*positions)
    return itemgetter(slice(positions[0], positions[0] + 1) if positions else slice(0))


def _apart_from(views: Iterable[Array], value: Any) -> Any:
    """`value`, copied if it lies in one of `views`, whose memory later steps may overwrite."""
    is_borrowed = isinstance(value, np.ndarray) and any(np.may_share_memory(value, view) for view in views)
    return value.copy() if is_borrowed else value
