"""A profile in Chrome's trace format."""

from __future__ import annotations

import itertools
import json
from collections.abc import Sequence
from pathlib import Path

from sardonyx.devices.protocol import StepReport
from sardonyx.errors import InputError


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
    try:
        path.write_text(json.dumps({"traceEvents": events}))
    except OSError as error:
        raise InputError(f"cannot write {str(path)!r}: {error.strerror}") from error
