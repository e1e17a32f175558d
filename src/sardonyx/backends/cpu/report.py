"""What a run did, step by step, for `explain` and for profiles."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from sardonyx.backends.cpu.execution import Watcher
from sardonyx.backends.cpu.plan.steps import Fallback
from sardonyx.backends.cpu.runtime.program import Binding
from sardonyx.backends.cpu.schedule.calls import Call
from sardonyx.backends.protocol import StepReport

if TYPE_CHECKING:
    from sardonyx.backends.cpu.device import CpuDevice


def watch_steps(reports: list[StepReport]) -> Watcher:
    @contextmanager
    def watch(step: Call | Fallback, binding: Binding) -> Iterator[None]:
        start = time.perf_counter()
        yield
        seconds = time.perf_counter() - start
        if isinstance(step, Call) and not binding.value_of(step.tasks):
            return
        if isinstance(step, Fallback):
            device, description, operations = "reference", f"falls back: {step.reason}", 0
        else:
            sizes = "x".join(str(binding.value_of(size)) for size in step.sizes)
            device, description, operations = "cpu", f"{step.title} {sizes}", binding.value_of(step.operations)
        touched = sum(binding.value_of(each.size) * each.dtype.itemsize for each in {*step.reads(), *step.writes()})
        nodes = list(dict.fromkeys(step.nodes))
        reports.append(StepReport(device, description, nodes, operations, touched, binding.arena_bytes, seconds))

    return watch


def explanation(device: CpuDevice, reports: Sequence[StepReport]) -> str:
    fallbacks = sum(report.device != "cpu" for report in reports)
    arena_bytes = max((report.arena_bytes for report in reports), default=0)
    target = f"{device.target.cpu}, {device.target.vector_bytes * 8}-bit vectors, {device.threads} threads"
    summary = f"{len(reports)} steps on {target}; " + (
        f"{fallbacks} run on the reference" if fallbacks else "all compiled"
    )
    lines = [f"{summary}; arena of {arena_bytes:,} bytes"]
    for index, report in enumerate(reports):
        nodes = ", ".join(
            f"{node.op_type} {node.name or next(filter(None, node.outputs), '')!r}" for node in report.nodes
        )
        lines.append(f"{index:4}  {report.device:9}  {report.description:28}  {nodes}".rstrip())
    return "\n".join(lines)
