"""Adapters without their model, as PEFT stores them: a safetensors file, and in a folder also its settings."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from sardonyx.errors import InputError, WriteError
from sardonyx.formats.atomic import write_file
from sardonyx.ir import dtypes
from sardonyx.training.checkpoint import FORMAT, opened, write_safetensors
from sardonyx.training.network import Network

_TENSORS, _SETTINGS = "adapter_model.safetensors", "adapter_config.json"
_PREFIX = "base_model.model."


def write_adapters(path: Path, network: Network) -> None:
    """Write all that the network trains. A `path` that does not end in .safetensors is a folder."""
    if (adapters := network.adapters) is None:
        raise InputError("the trainer has no adapters: give it lora=sx.LoRA(...)")
    lora = adapters.lora
    settings = json.dumps(
        {
            "peft_type": "LORA",
            "r": int(lora.rank),
            "lora_alpha": float(lora.alpha or 0),
            "target_modules": adapters.modules,
        },
        indent=2,
    )
    if path.suffix != ".safetensors":
        try:
            path.mkdir(exist_ok=True)
        except OSError as error:
            raise WriteError(f"cannot write {str(path)!r}: {error.strerror}") from error
        write_file(path / _SETTINGS, settings.encode())
        path /= _TENSORS
    arrays = {_PREFIX + name: array for name, array in (network.weights | network.statistics).items()}
    write_safetensors(path, arrays, {"format": "pt", _SETTINGS: settings})


def holds_adapters(path: Path) -> bool:
    """Whether `path` is something other than a checkpoint."""
    if path.is_dir():
        return True
    with opened(path) as file:
        return (file.metadata() or {}).get("format") != FORMAT


def read_adapters(path: Path, network: Network) -> None:
    """Give the network these values. Its model may be another export of the one that they were trained on."""
    path = path / _TENSORS if path.is_dir() else path
    own = network.weights | network.statistics
    with opened(path, "adapters") as file:
        if network.adapters is None:
            raise InputError("it is no checkpoint, and the trainer has no adapters")
        _check_scale(_settings(path, file.metadata() or {}), network.adapters.lora.scale)
        arrays = {key.removeprefix(_PREFIX): file.get_tensor(key) for key in sorted(file.keys())}
        if not arrays:
            raise InputError("it is empty")
        for name, array in arrays.items():
            if name not in own:
                raise InputError(f"it holds {name!r}, which this trainer lacks: give it the same LoRA targets")
            if array.shape != own[name].shape or not dtypes.is_float(array.dtype):
                raise InputError(
                    f"its {name!r} is {array.dtype}{list(array.shape)}, not {list(own[name].shape)} floats"
                )
        for name, array in arrays.items():
            np.copyto(own[name], array.astype(own[name].dtype))


def _settings(path: Path, metadata: Mapping[str, str]) -> str | bytes:
    if _SETTINGS in metadata:
        return metadata[_SETTINGS]
    if not path.with_name(_SETTINGS).is_file():
        raise InputError(f"it is no checkpoint, and has no {_SETTINGS} beside it to give the adapters' alpha")
    return path.with_name(_SETTINGS).read_bytes()


def _check_scale(text: str | bytes, scale: float) -> None:
    try:
        settings = json.loads(text)
        found = settings["lora_alpha"] / settings["r"] ** (0.5 if settings.get("use_rslora") else 1)
    except (ValueError, LookupError, TypeError, ArithmeticError) as error:
        raise InputError(f"its settings give no r and lora_alpha: {error}") from error
    if settings.get("alpha_pattern"):
        raise InputError("its modules have alphas of their own, which sx.LoRA cannot give")
    if not math.isclose(found, scale):
        raise InputError(f"its adapters have alpha / rank = {found:g}, but this trainer's have {scale:g}")
