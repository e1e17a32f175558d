"""A profile in Chrome's trace format."""

from __future__ import annotations

import itertools
import json
from collections.abc import Sequence
from pathlib import Path

from sardonyx.backends.protocol import StepReport
from sardonyx.formats.atomic import write_file


def write_trace(path: Path, steps: Sequence[StepReport]) -> None:
    starts = itertools.accumulate((step.seconds for step in steps), initial=0.0)
    events = [
        {
            "name": step.description,
            "cat": step.device,
            "ph": "X",
            "ts": start * 1e6,
            "dur": step.seconds * 1e6,
            "pid": 0,
            "tid": 0,
            "args": {"nodes": list(map(str, step.nodes)), "operations": step.operations, "bytes": step.bytes},
        }
        for step, start in zip(steps, starts, strict=False)
    ]
    write_file(path, json.dumps({"traceEvents": events}).encode())
