"""Execution providers. There is one, the CPU, and a request for another falls back to it."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

Providers: TypeAlias = Sequence[str | tuple[str, dict[Any, Any]]] | None
ProviderOptions: TypeAlias = Sequence[dict[Any, Any]] | None

CPU = "CPUExecutionProvider"
#: Libraries look a name up among these to tell a misspelt provider from one that is not available.
_ELSEWHERE = (
    "Tensorrt CUDA MIGraphX OpenVINO Dnnl VitisAI QNN Nnapi VSINPU Js CoreML Dml Rknpu WebNN WebGpu Xnnpack CANN Azure"
)


def get_available_providers() -> list[str]:
    return [CPU]


def get_all_providers() -> list[str]:
    return [*(f"{name}ExecutionProvider" for name in _ELSEWHERE.split()), CPU]


def get_device() -> str:
    return "CPU"


def check_providers(providers: Providers, options: ProviderOptions, *, strict: bool) -> None:
    """Warns of each provider that is not available, and of malformed arguments unless `strict` refuses those."""
    try:
        # Programs filter this warning by its first words, which are therefore ONNX Runtime's.
        problems = [
            f"Specified provider {name!r} is not in available provider names"
            for name in _names(providers, options)
            if name != CPU
        ]
    except ValueError as error:
        if strict:
            raise
        problems = [str(error)]
    for problem in problems:
        warnings.warn(f"{problem}. Sardonyx uses {CPU}.", stacklevel=3)


def _names(providers: Providers, options: ProviderOptions) -> Iterator[str]:
    if not isinstance(providers, Sequence | None):
        raise ValueError(f"providers must be a list, not {providers!r}")
    entries: Sequence[object] = [providers] if isinstance(providers, str) else providers or []
    if entries and options:
        if not isinstance(options, Sequence) or len(options) != len(entries):
            raise ValueError("provider_options must be a list with one dict for each provider")
        entries = [*zip(entries, options, strict=True)]
    for entry in entries:
        match entry:
            case str(name) | (str(name), dict()):
                yield name
            case _:
                raise ValueError(f"a provider is a name, or a name and a dict of options, not {entry!r}")
