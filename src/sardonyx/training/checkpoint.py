"""Checkpoints: the trainer's arrays as safetensors, and its counters as JSON in that file's metadata."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from sardonyx.errors import InputError
from sardonyx.formats.atomic import replacing
from sardonyx.ir.dtypes import Array
from sardonyx.training.state import Counters, History, State

FORMAT = "sardonyx-checkpoint"
VERSION = 1


def save_checkpoint(path: Path, state: State, optimizer: str) -> None:
    metadata = {
        "format": FORMAT,
        "format_version": str(VERSION),
        "optimizer": optimizer,
        "counters": json.dumps(asdict(state.counters)),
        "history": json.dumps(asdict(state.history)),
    }
    with replacing(path) as temporary:
        try:
            safetensors.numpy.save_file(state.arrays(accumulators=bool(state.counters.pending)), temporary, metadata)
        except safetensors.SafetensorError as error:
            raise OSError(str(error)) from error


def load_checkpoint(path: Path, state: State, optimizer: str, most_pending: int) -> None:
    """The state is touched only once the whole file is known to fit it.

    `most_pending` is how many batches' gradients the trainer can hold without making an update.
    """
    try:
        if path.is_dir():
            raise InputError("it is a folder, and a checkpoint is one file")
        with safetensors.safe_open(path, "numpy") as file:
            counters, history = _read_metadata(file.metadata() or {}, optimizer)
            arrays = state.arrays(accumulators=bool(counters.pending))
            _check_arrays(file, arrays)
            if counters.pending > most_pending:
                raise InputError(
                    f"it was saved between two updates, so it needs one process and accumulate > {counters.pending}"
                )
            state.clear_accumulators()
            for name, array in arrays.items():
                np.copyto(array, file.get_tensor(name))
    except (OSError, safetensors.SafetensorError, InputError) as error:
        raise InputError(f"cannot load checkpoint {str(path)!r}: {error}") from error
    state.counters, state.history = counters, history


def _read_metadata(metadata: Mapping[str, str], optimizer: str) -> tuple[Counters, History]:
    if metadata.get("format") != FORMAT:
        raise InputError("it is a safetensors file, but no checkpoint of a Sardonyx trainer")
    if (version := metadata.get("format_version")) != str(VERSION):
        raise InputError(f"it has format version {version}, but this release reads version {VERSION}")
    if (written := metadata.get("optimizer")) != optimizer:
        raise InputError(f"it holds the state of {written}, but the trainer uses {optimizer}")
    try:
        counters, history = Counters(**json.loads(metadata["counters"])), History(**json.loads(metadata["history"]))
        for field in fields(counters):
            value = getattr(counters, field.name)
            kinds = {"int": (int,), "float": (int, float), "str": (str,)}[str(field.type)]
            if type(value) not in kinds or (field.type == "int" and value < 0):
                raise ValueError(f"{field.name} is {value!r}")
        return counters, History(*(list(map(float, each)) for each in asdict(history).values()))
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"its metadata is damaged: {error}") from error


def _check_arrays(file: Any, arrays: Mapping[str, Array]) -> None:
    stored = set(file.keys())
    for name, array in arrays.items():
        if name not in stored:
            raise InputError(f"it lacks {name!r}, so it belongs to another model, choice of weights or optimizer")
        entry = file.get_slice(name)
        found, needed = f"{entry.get_dtype()}{entry.get_shape()}", f"F{array.itemsize * 8}{list(array.shape)}"
        if found != needed:
            raise InputError(f"its {name!r} is {found}, but this model's is {needed}")
    for name in sorted(stored - arrays.keys()):
        raise InputError(f"it holds {name!r}, which this trainer lacks")
