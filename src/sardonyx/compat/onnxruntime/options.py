"""The settings of a session and of a run."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any, Self

import numpy as np

from sardonyx.compat.onnxruntime.enums import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    OrtExecutionProviderDevicePolicy,
)
from sardonyx.compat.onnxruntime.errors import Fail
from sardonyx.compat.onnxruntime.providers import check_providers
from sardonyx.compat.onnxruntime.values import OrtValue
from sardonyx.ir.dtypes import Array


class _Settings:
    """The public class attributes of a subclass are its settings. A new value must have the type of the default."""

    log_severity_level = -1
    log_verbosity_level = 0
    logid = ""

    def __init__(self) -> None:
        self._entries: dict[str, str] = {}

    def __setattr__(self, name: str, value: Any) -> None:
        is_user_subclass = type(self).__module__ != __name__  # Only that may have public attributes of its own.
        if not name.startswith("_") and (hasattr(type(self), name) or not is_user_subclass):
            kind = type(getattr(self, name))  # A misspelt setting is an AttributeError.
            if kind in (int, bool) and isinstance(value, Integral | np.bool_):
                value = kind(value)
            elif not isinstance(value, kind):
                raise TypeError(f"{name} must be of type {kind.__name__}, not {value!r}")
        super().__setattr__(name, value)

    def _add_entry(self, key: str, value: str) -> None:
        if not (isinstance(key, str) and isinstance(value, str)):
            raise TypeError(f"the key and the value of an entry must be strings, not {key!r} and {value!r}")
        self._entries[key] = value

    def _entry(self, key: str) -> str:
        if key not in self._entries:
            raise RuntimeError(f"these {type(self).__name__} have no entry {key!r}")
        return self._entries[key]


@dataclass
class ModelEdits:
    """What a session changes in the model before it runs it."""

    sizes_by_name: dict[str, int] = field(default_factory=dict)
    sizes_by_denotation: dict[str, int] = field(default_factory=dict)
    initializers: dict[str, Array] = field(default_factory=dict)
    external_initializers: dict[str, Array] = field(default_factory=dict)
    #: The bytes of external data files, by location.
    files: dict[str, Array] = field(default_factory=dict)
    #: Inputs that are to take any shape.
    shapeless_inputs: set[str] = field(default_factory=set)

    def __bool__(self) -> bool:
        return any(vars(self).values())


class SessionOptions(_Settings):
    """Threads, profiling, `optimized_model_filepath` and the `add_` methods take effect. The rest is only stored."""

    enable_cpu_mem_arena = True
    enable_mem_pattern = True
    enable_mem_reuse = True
    enable_profiling = False
    execution_mode = ExecutionMode.ORT_SEQUENTIAL
    execution_order = ExecutionOrder.DEFAULT
    graph_optimization_level = GraphOptimizationLevel.ORT_ENABLE_ALL
    inter_op_num_threads = 0
    intra_op_num_threads = 0
    optimized_model_filepath = ""
    profile_file_prefix = "onnxruntime_profile_"
    use_deterministic_compute = False
    use_per_session_threads = True

    def __init__(self) -> None:
        super().__init__()
        self._edits = ModelEdits()
        self._has_providers = False
        self._load_is_canceled = False

    def __copy__(self) -> Self:
        """A copy that later changes do not reach. Arrays are shared."""
        twin = object.__new__(type(self))
        edits = ModelEdits(*map(copy.copy, vars(self._edits).values()))
        vars(twin).update(vars(self), _entries=dict(self._entries), _edits=edits)
        return twin

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._add_entry(key, value)

    def get_session_config_entry(self, key: str) -> str:
        return self._entry(key)

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        self._edits.sizes_by_name[name] = size

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> None:
        self._edits.sizes_by_denotation[denotation.lower()] = size

    def add_initializer(self, name: str, value: OrtValue) -> None:
        """`value` replaces the model's initializer of this name, if it has one."""
        _add_once(self._edits.initializers, name, value.numpy())

    def add_external_initializers(self, names: Sequence[str], values: Sequence[OrtValue]) -> None:
        """`values` replace initializers whose data lies outside the model. That data is not read."""
        if len(names) != len(values):
            raise RuntimeError(f"there are {len(names)} names for {len(values)} initializers")
        for name, value in zip(names, values, strict=True):
            _add_once(self._edits.external_initializers, name, value.numpy())

    def add_external_initializers_from_files_in_memory(
        self, names: Sequence[str], buffers: Sequence[Any], lengths: Sequence[int]
    ) -> None:
        """`buffers` stand in for the model's external data files of these names."""
        if not len(names) == len(buffers) == len(lengths):
            raise RuntimeError("each file needs a name, a buffer and a length")
        for name, buffer, length in zip(names, buffers, lengths, strict=True):
            _add_once(self._edits.files, name, np.frombuffer(buffer, np.uint8, length))

    def add_provider(self, provider_name: str, provider_options: Mapping[str, str]) -> None:
        check_providers([(provider_name, dict(provider_options))], None, strict=True)
        self._has_providers = True

    def set_provider_selection_policy(self, policy: OrtExecutionProviderDevicePolicy) -> None:
        """Every policy selects the CPU."""
        self._has_providers = True

    def has_providers(self) -> bool:
        return self._has_providers

    def set_load_cancellation_flag(self, value: bool) -> None:
        self._load_is_canceled = value

    def register_custom_ops_library(self, path: str) -> None:
        raise Fail(f"Sardonyx cannot load {path!r}, or any library of ONNX Runtime's operators: see sx.Operator")


class RunOptions(_Settings):
    only_execute_path_to_fetches = False
    #: Set it from any thread to stop the runs that use these options.
    terminate = False

    def add_run_config_entry(self, key: str, value: str) -> None:
        self._add_entry(key, value)

    def get_run_config_entry(self, key: str) -> str:
        return self._entry(key)


def _add_once(arrays: dict[str, Array], name: str, array: Array) -> None:
    if name in arrays:
        raise RuntimeError(f"{name!r} has been added already")
    arrays[name] = array
