"""Settings and facts of the whole process."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from typing import Any

from sardonyx.compat.onnxruntime.enums import OrtAllocatorType, OrtMemType
from sardonyx.ops.elementwise.random import seed_process

#: The release of ONNX Runtime whose interface this package follows. Libraries compare it with their minimum.
VERSION = "1.32.0"
_LEVELS = (logging.DEBUG, logging.INFO, logging.WARNING, logging.ERROR, logging.CRITICAL)
_global_threads = 0


def get_version_string() -> str:
    return VERSION


def get_build_info() -> str:
    return f"Sardonyx, as a drop-in for ONNX Runtime {VERSION}"


def set_default_logger_severity(severity: int) -> None:
    """Sets the level of the `sardonyx` logger, from 0 (verbose) to 4 (fatal)."""
    if severity not in range(len(_LEVELS)):
        raise RuntimeError(f"the severity must be from 0 to {len(_LEVELS) - 1}, not {severity!r}")
    logging.getLogger("sardonyx").setLevel(_LEVELS[severity])


def set_default_logger_verbosity(verbosity: int) -> None:
    """Has no effect: Sardonyx has one verbose level."""


def enable_telemetry_events() -> None:
    """Has no effect: Sardonyx has no telemetry."""


def disable_telemetry_events() -> None:
    """Has no effect: Sardonyx has no telemetry."""


def preload_dlls(cuda: bool = True, cudnn: bool = True, msvc: bool = True, directory: str | None = None) -> None:
    """Has no effect: Sardonyx needs none of these libraries."""


def has_collective_ops() -> bool:
    return False


def set_seed(seed: int) -> None:
    """Makes the draws of random operators that have no seed of their own repeatable."""
    seed_process(seed)


def set_global_thread_pool_sizes(intra_op_num_threads: int = 0, inter_op_num_threads: int = 0) -> None:
    """Sets the threads of later sessions whose `use_per_session_threads` is false."""
    global _global_threads
    _global_threads = intra_op_num_threads


def global_threads() -> int:
    return _global_threads


@dataclass(frozen=True)
class OrtMemoryInfo:
    name: str
    allocator_type: OrtAllocatorType
    device_id: int
    mem_type: OrtMemType


class OrtArenaCfg:
    def __init__(self, *settings: Any) -> None:
        self.settings = settings


def create_and_register_allocator(memory_info: OrtMemoryInfo, arena_cfg: OrtArenaCfg | None = None) -> None:
    """Has no effect: Sardonyx plans its own arenas."""
