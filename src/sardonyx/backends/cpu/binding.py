"""Running a specialization on inputs of particular shapes."""

from __future__ import annotations

import math
import operator
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import starmap
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from sardonyx.backends.cpu.codegen.arguments import Status
from sardonyx.backends.cpu.loading import BoundTable, Launcher
from sardonyx.backends.cpu.specialization import Specialization
from sardonyx.backends.cpu.threads import WORKERS
from sardonyx.backends.protocol import StepReport
from sardonyx.backends.reference.interpreter import copy_updates, owned, read_only
from sardonyx.errors import LimitError
from sardonyx.ir import algebra
from sardonyx.ir.constants import Constant
from sardonyx.ir.dtypes import Array, DType
from sardonyx.ir.types import type_of
from sardonyx.limits import has_time_limit
from sardonyx.runtime.artifact import HostStep, Placement, StepDescription

if TYPE_CHECKING:
    from sardonyx.backends.cpu.executable import CpuExecutable


class Trap(NamedTuple):
    """Why compiled code gave no result. The reference repeats the run, and raises the error or gives the answer."""

    reason: str


class _View(NamedTuple):
    """A `Placement` with its offset, shape and strides read from the table."""

    shape: list[int]
    dtype: DType
    memory: int | Array
    offset: int
    strides: list[int]


class Binding:
    def __init__(
        self, executable: CpuExecutable, specialization: Specialization, table: BoundTable, sizes: Mapping[str, int]
    ) -> None:
        self._device, self._names, self._outputs = executable.device, executable.names, executable.graph.outputs
        self._borrowed_outputs = executable.borrowed_outputs
        self.specialization, self._table, self._sizes = specialization, table, sizes
        self._artifact = artifact = specialization.artifact
        self._views: dict[Placement, _View] = {}
        self._allocations = [(tuple(self._view(each).shape), each.dtype) for each in artifact.allocations]
        self._updates = [
            (self._outputs.index(output), self._names.index(name)) for output, name in executable.updates.items()
        ]
        #: The in-place updates that kernels do not write directly. Python copies them, all or none.
        self._copied_updates = [
            (output, position)
            for output, position in self._updates
            if artifact.delivered.get(self._outputs[output]) != 1 + position
        ]
        self._sequence = [part if isinstance(part, HostStep) else table.launcher(part) for part in artifact.sequence]
        is_one_call = (
            len(self._sequence) == 1
            and len(artifact.readable) == len(self._names)
            and sorted(self._outputs) == sorted(artifact.delivered)
            and not (artifact.rest or self._copied_updates)
        )
        #: If one native call does everything: that call, and what picks the outputs from the arrays.
        self._launch = self._sequence[0] if is_one_call and callable(self._sequence[0]) else None
        self._pick = _picker([artifact.delivered[name] for name in self._outputs] if is_one_call else [])

    @property
    def memory_bytes(self) -> int:
        return self._table.arena_bytes + sum(math.prod(shape) * dtype.itemsize for shape, dtype in self._allocations)

    def run(
        self, inputs: Sequence[Any], held: Sequence[Array] = (), profile: list[StepReport] | None = None
    ) -> list[Any] | Trap:
        """`held` are further inputs, which are C-contiguous arrays. `profile` gets a timed report for each step."""
        device = self._device
        if WORKERS.threads < device.threads:  # After a fork.
            WORKERS.grow(device.threads)
        try:
            fresh = [*starmap(np.empty, self._allocations)]
        except (MemoryError, ValueError) as error:
            shapes = [shape for shape, _ in self._allocations]
            raise LimitError(f"there is not enough memory for results of shapes {shapes}") from error
        arena = device.arenas.take(self._table.arena_bytes)
        try:
            if self._launch is None or profile is not None:
                return self._run_in_parts([*inputs, *held], arena, fresh, profile)
            arrays = (arena, *[np.asarray(each, order="C") for each in inputs], *held, *fresh)
            if status := self._launch(arrays, has_time_limit()):
                return _trap(status)
            return [*self._pick(arrays)]
        finally:
            device.arenas.give_back(arena)

    def plan(self) -> list[StepReport]:
        reports = [report for step in self._artifact.steps if (report := self._report(step))]
        if rest := self._artifact.rest:
            reason = "these nodes are compiled once a run has found their shapes"
            reports.append(StepReport("cpu", "graph break", (), rest.nodes, reason))
        return reports

    def _run_in_parts(
        self, inputs: Sequence[Any], arena: Array, fresh: list[Array], profile: list[StepReport] | None
    ) -> list[Any] | Trap:
        artifact = self._artifact
        readable = {position: np.asarray(inputs[position], order="C") for position in artifact.readable}
        arrays = (arena, *(readable.get(position, arena) for position in range(len(inputs))), *fresh)
        values = dict(self.specialization.constants)
        values.update(zip(self._names, inputs if self._borrowed_outputs else map(read_only, inputs), strict=True))
        for part in self._sequence if profile is None else self._timed_steps(profile):
            if isinstance(part, HostStep):
                if trap := self._run_on_host(part, arrays, values):
                    return trap
            elif status := part(arrays, has_time_limit()):
                return _trap(status)
        values.update((name, arrays[position]) for name, position in artifact.delivered.items())
        if rest := self.specialization.rest:
            later = rest.run([values[name] for name in rest.names], tuple(self._sizes.items()), profile)
            values.update(zip(rest.graph.outputs, later, strict=True))
        results = [values[name] for name in self._outputs]
        if self._borrowed_outputs:
            return results
        results = owned(results)
        copy_updates([(inputs[position], results[output]) for output, position in self._copied_updates])
        for output, position in self._updates:
            results[output] = inputs[position]
        return results

    def _timed_steps(self, profile: list[StepReport]) -> Iterator[Launcher | HostStep]:
        """Yields the steps one at a time, and times each until the caller asks for the next."""
        descriptions = iter(self._artifact.steps)
        for part in self._artifact.sequence:
            for step in (
                [part] if isinstance(part, HostStep) else [self._table.launcher(range(each, each + 1)) for each in part]
            ):
                start = time.perf_counter()
                yield step
                seconds = time.perf_counter() - start
                if report := self._report(next(descriptions)):
                    profile.append(replace(report, seconds=seconds))

    def _report(self, step: StepDescription) -> StepReport | None:
        if step.tasks is not None and not self._table.words[step.tasks]:
            return None
        operations, touched, *sizes = (
            algebra.evaluate(each, self._sizes) for each in (step.operations, step.bytes, *step.sizes)
        )
        device = "reference" if step.reason else "cpu"
        return StepReport(
            device, step.kind, tuple(sizes), step.nodes, step.reason, operations, touched, self._table.arena_bytes
        )

    def _run_on_host(self, step: HostStep, arrays: Sequence[Array], values: dict[str, Any]) -> Trap | None:
        views = {name: read_only(self._array(placement, arrays)) for name, placement in step.inputs.items()}
        if step.may_keep_inputs:
            views = {name: view.copy() for name, view in views.items()}
        reads = {name: views[name] if name in views else values[name] for name in step.node.reads}
        for name, result in self._device.runner.run(self.specialization.operators[step.node], reads).items():
            if name not in step.outputs:
                values[name] = _without_aliasing(views.values(), result)
                continue
            into = self._array(step.outputs[name], arrays)
            if not isinstance(result, np.ndarray) or (result.shape, result.dtype) != (into.shape, into.dtype):
                return Trap(f"{step.node} gives {type_of(result)}, but its shape rule says {type_of(into)}")
            np.copyto(into, result)
        return None

    def _array(self, placement: Placement, arrays: Sequence[Array]) -> Array:
        shape, dtype, memory, offset, strides = self._view(placement)
        if 0 in shape:
            return np.empty(shape, dtype)
        return np.ndarray(shape, dtype, arrays[memory] if isinstance(memory, int) else memory, offset, strides)

    def _view(self, placement: Placement) -> _View:
        if (view := self._views.get(placement)) is None:
            dtype, rank, position, where = placement
            offset, *numbers = self._table.words[position : position + 1 + 2 * rank].tolist()
            memory = self._table.words if where is None else where
            memory = np.asarray(memory.evaluate(), order="C") if isinstance(memory, Constant) else memory
            view = self._views[placement] = _View(numbers[:rank], dtype, memory, offset, numbers[rank:])
        return view


def _trap(status: int) -> Trap:
    return Trap(f"a kernel met this: {Status(status).name.lower().replace('_', ' ')}")


def _picker(positions: Sequence[int]) -> Callable[[tuple[Array, ...]], Iterable[Array]]:
    if len(positions) > 1:
        return operator.itemgetter(*positions)
    return operator.itemgetter(slice(positions[0], positions[0] + 1) if positions else slice(0))


def _without_aliasing(views: Iterable[Array], value: Any) -> Any:
    """`value`, copied if it aliases one of `views`, whose memory later steps may overwrite."""
    is_borrowed = isinstance(value, np.ndarray) and any(np.may_share_memory(value, view) for view in views)
    return value.copy() if is_borrowed else value
