"""A plan as text, for `explain`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from sardonyx.backends.protocol import StepReport

if TYPE_CHECKING:
    from sardonyx.backends.cpu.device import CpuDevice


def explanation(device: CpuDevice, reports: Sequence[StepReport]) -> str:
    fallbacks = sum(report.device != "cpu" for report in reports)
    arena_bytes = max((report.arena_bytes for report in reports), default=0)
    processor = device.options.target
    target = f"{processor.cpu}, {processor.vector_bytes * 8}-bit vectors, {device.threads} threads"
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
