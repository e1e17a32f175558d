"""Running a specialization on inputs of particular shapes."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import starmap
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from sardonyx.backends.cpu.codegen.arguments import Status
from sardonyx.backends.cpu.host_calls import HostCall, PlacedArray
from sardonyx.backends.cpu.loading import BoundTable, Launcher
from sardonyx.backends.cpu.specialization import Specialization
from sardonyx.backends.cpu.threads import WORKERS
from sardonyx.backends.protocol import StepReport
from sardonyx.backends.reference.interpreter import copy_updates, owned, read_only
from sardonyx.errors import LimitError
from sardonyx.ir import algebra
from sardonyx.ir.dims import CAPACITY
from sardonyx.ir.dtypes import Array
from sardonyx.limits import has_time_limit
from sardonyx.runtime.artifact import HostStep, StepDescription

if TYPE_CHECKING:
    from sardonyx.backends.cpu.device import CpuDevice
    from sardonyx.backends.cpu.executable import CpuExecutable


class Trap(NamedTuple):
    """Why compiled code gave no result. The reference repeats the run, and raises the error or gives the answer."""

    reason: str
    #: If a result did not fit, the capacity in bytes that was too small. The run is then repeated with a larger one.
    capacity: int = 0


class Binding:
    """It is made for each new shape, so whatever does not depend on shapes belongs in the `CallingConvention`."""

    def __init__(
        self, device: CpuDevice, specialization: Specialization, table: BoundTable, sizes: Mapping[str, int]
    ) -> None:
        self._device, self.specialization, self._table, self._sizes = device, specialization, table, sizes
        self._convention = convention = specialization.convention
        self._allocations = convention.allocations(table.words)
        self._sequence = [self._part(part) for part in specialization.artifact.sequence]
        self._bounded = [
            (name, PlacedArray.read(tensor, table.words), (slice(None),) * axis, PlacedArray.read(count, table.words))
            for name, tensor, axis, count in specialization.artifact.bounded
        ]
        #: The native call, if one does everything.
        self._launch = self._sequence[0] if convention.is_one_call and callable(self._sequence[0]) else None

    @property
    def memory_bytes(self) -> int:
        return self._table.arena_bytes + sum([math.prod(shape) * dtype.itemsize for shape, dtype in self._allocations])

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
                return self._trap(status)
            return [*self._convention.pick_outputs(arrays)]
        finally:
            device.arenas.give_back(arena)

    def plan(self) -> list[StepReport]:
        reports = [report for step in self.specialization.artifact.steps if (report := self._report(step))]
        if rest := self.specialization.artifact.rest:
            reason = "these nodes are compiled once a run has found their shapes"
            reports.append(StepReport("cpu", "graph break", (), rest.nodes, reason))
        return reports

    def _part(self, part: range | HostStep) -> Launcher | HostCall:
        if isinstance(part, range):
            return self._table.launcher(part)
        operator, constants = self.specialization.operators[part.node], self.specialization.constants
        return HostCall(part, operator, self._device.runner, self._table.words, constants)

    def _run_in_parts(
        self, inputs: Sequence[Any], arena: Array, fresh: list[Array], profile: list[StepReport] | None
    ) -> list[Any] | Trap:
        specialization, convention = self.specialization, self._convention
        slots = [arena] * (1 + len(inputs)) + fresh
        for position in specialization.artifact.readable:
            slots[1 + position] = np.asarray(inputs[position], order="C")
        arrays, values = tuple(slots), specialization.constants.copy()
        for name, position in convention.python_inputs:
            values[name] = inputs[position] if convention.borrowed_outputs else read_only(inputs[position])
        for part in self._sequence if profile is None else self._timed_steps(profile):
            if isinstance(part, HostCall):
                if mismatch := part.run(arrays, values):
                    return Trap(mismatch)
            elif status := part(arrays, has_time_limit()):
                return self._trap(status)
        for name, position in convention.delivered:
            values[name] = arrays[position]
        for name, tensor, outer, count in self._bounded:
            values[name] = tensor.among(arrays)[(*outer, slice(count.among(arrays).item()))].copy()
        if specialization.rest:
            self._run_rest(specialization.rest, values, profile)
        results = [*map(values.__getitem__, convention.outputs)]
        if convention.may_share_results:
            results = owned(results)
        if convention.updates:
            copy_updates([(inputs[position], results[output]) for output, position in convention.copied_updates])
            for output, position in convention.updates:
                results[output] = inputs[position]
        return results

    def _run_rest(self, rest: CpuExecutable, values: dict[str, Any], profile: list[StepReport] | None) -> None:
        """Runs the graph after a break. It inherits the sizes so far, and those that are measured."""
        sizes = dict(self._sizes)
        del sizes[CAPACITY]
        for name, source, symbols in self._convention.measured:
            values[name] = values[source]
            sizes.update((symbol, int(values[source].item(position))) for position, symbol in symbols)
        results = rest.run([values[name] for name in rest.names], tuple(sizes.items()), profile)
        values.update(zip(rest.graph.outputs, results, strict=True))

    def _trap(self, status: int) -> Trap:
        reason = f"a kernel met this: {Status(status).name.lower().replace('_', ' ')}"
        return Trap(reason, self._sizes[CAPACITY] if status == Status.CAPACITY_EXCEEDED else 0)

    def _timed_steps(self, profile: list[StepReport]) -> Iterator[Launcher | HostCall]:
        """Yields the steps one at a time, and times each until the caller asks for the next."""
        artifact = self.specialization.artifact
        descriptions = iter(artifact.steps)
        for part, bound in zip(artifact.sequence, self._sequence, strict=True):
            for step in [self._part(range(each, each + 1)) for each in part] if isinstance(part, range) else [bound]:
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
