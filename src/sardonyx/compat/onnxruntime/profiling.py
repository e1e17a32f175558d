"""A session's profile, as a file of trace events that Perfetto and chrome://tracing can show."""

from __future__ import annotations

import json
import os
import threading
import time
from collections.abc import Iterable
from datetime import datetime
from pathlib import Path
from typing import Any

from sardonyx.backends.protocol import StepReport
from sardonyx.compat.onnxruntime.providers import CPU
from sardonyx.formats.atomic import write_file


class TraceRecorder:
    """Times are in microseconds since the recorder was made."""

    def __init__(self, prefix: str) -> None:
        self.start_ns = time.time_ns()
        self._origin = time.perf_counter()
        self._path = f"{prefix}_{datetime.now():%Y-%m-%d_%H-%M-%S_%f}.json"
        self._events: list[dict[str, Any]] = []

    def now(self) -> float:
        return (time.perf_counter() - self._origin) * 1e6

    def add_span(self, name: str, start: float, end: float) -> None:
        self._add("Session", name, start, end, {})

    def add_steps(self, steps: Iterable[StepReport], start: float) -> None:
        """One event for each step, end to end. A step computes all the nodes that were fused into it."""
        for step in steps:
            end = start + step.seconds * 1e6
            names = [node.name or node.op_type for node in step.nodes] or [step.kind]
            operators = "+".join(dict.fromkeys(node.op_type for node in step.nodes)) or step.kind
            details = {"op_name": operators, "provider": CPU, "step": step.description, "nodes": names}
            self._add("Node", f"{names[0]}_kernel_time", start, end, details)
            start = end

    def write(self) -> str:
        write_file(Path(self._path), json.dumps(self._events).encode())
        return self._path

    def _add(self, category: str, name: str, start: float, end: float, details: dict[str, Any]) -> None:
        place = {"pid": os.getpid(), "tid": threading.get_native_id(), "ts": int(start), "dur": int(end) - int(start)}
        self._events.append({"cat": category, "name": name, "ph": "X", **place, "args": details})
