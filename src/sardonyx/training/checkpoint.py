"""Checkpoints: the trainer's arrays as safetensors, and its counters as JSON in that file's metadata."""

from __future__ import annotations

import itertools
import json
import os
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from sardonyx.errors import InputError, WriteError
from sardonyx.formats.atomic import replacing
from sardonyx.ir import dtypes
from sardonyx.ir.dtypes import Array
from sardonyx.training.learner import Learner
from sardonyx.training.migration import Migration, split_key
from sardonyx.training.network import Inheritance, Network
from sardonyx.training.state import Best, Counters, History

FORMAT = "sardonyx-checkpoint"
VERSION = 3
_FROZEN, _BEST = "frozen/", "best/"


def save_checkpoint(path: Path, learner: Learner) -> None:
    state, network = learner.state, learner.network
    metadata = {
        "format": FORMAT,
        "format_version": str(VERSION),
        "optimizer": type(learner.optimizer).__name__,
        "counters": json.dumps(asdict(state.counters)),
        "history": json.dumps(asdict(state.history)),
        "fingerprint": network.fingerprint,
        "untied": json.dumps(sorted(network.inheritance.untied)),
    }
    arrays = state.arrays(accumulators=bool(state.counters.pending))
    arrays |= {_FROZEN + name: array for name, array in network.inheritance.frozen.items()}
    if network.adapters:
        metadata["lora_scale"] = json.dumps(network.adapters.lora.scale)
    if best := state.best:
        metadata["best"] = json.dumps({"epoch": best.epoch, "loss": best.loss, "accuracy": best.accuracy})
        arrays |= {_BEST + name: array for name, array in best.arrays.items()}
    write_safetensors(path, arrays, metadata)


def write_safetensors(path: Path, arrays: dict[str, Array], metadata: dict[str, str]) -> None:
    with replacing(path) as temporary:
        try:
            safetensors.numpy.save_file(arrays, temporary, metadata)
        except safetensors.SafetensorError as error:
            raise OSError(str(error)) from error


def load_checkpoint(path: Path, learner: Learner, rebuild: Callable[[Inheritance], Learner]) -> Learner:
    """The learner that holds the checkpoint's state: `learner`, or one from `rebuild` if the network must change.

    `learner` is touched only once the whole file is known to fit it.
    """
    with opened(path) as file:
        metadata = file.metadata() or {}
        version = _version(metadata)
        _check_optimizer(metadata, type(learner.optimizer).__name__)
        counters, history = _read_counters(metadata)
        keys = set(file.keys())

        def read_frozen(key: str, name: str) -> Array:
            if (own := learner.network.parameters.tensors.get(name)) is None:
                raise InputError(f"it holds {key!r}, which this trainer lacks")
            _check_array(file, key, dtypes.working(own.dtype).itemsize, own.shape)
            return np.array(file.get_tensor(key))

        if version == 1:
            migration = Migration(learner.network, keys)
            learner = rebuild(migration.inheritance(read_frozen))
            arrays = learner.state.arrays(accumulators=bool(counters.pending))
            sources, extra = migration.sources(arrays), migration.foreign_keys(arrays)
        else:
            frozen = {key.removeprefix(_FROZEN): key for key in sorted(keys) if key.startswith(_FROZEN)}
            untied = _read_untied(metadata)
            if frozen or untied or learner.network.inheritance or (version == 2 and learner.network.nested):
                learner = rebuild(Inheritance(untied, {name: read_frozen(key, name) for name, key in frozen.items()}))
            arrays = learner.state.arrays(accumulators=bool(counters.pending))
            # Version 2 did not train the weights inside bodies.
            untrained = learner.network.nested if version == 2 else ()
            sources = {key: key for key in arrays if split_key(key)[1] not in untrained}
            extra = keys - sources.keys() - set(frozen.values())

        state = learner.state
        kept = state.weights | state.statistics if "best" in metadata else {}
        needed = {key: arrays[name] for name, key in sources.items()} | {_BEST + name: kept[name] for name in kept}
        for key, array in needed.items():
            if key not in keys:
                raise InputError(
                    f"it lacks {key!r}, so it belongs to another model, choice of weights or optimizer. "
                    "To begin a new run from its weights, use load_weights"
                )
            _check_array(file, key, array.itemsize, array.shape)
        for key in sorted(extra - needed.keys()):
            raise InputError(f"it holds {key!r}, which this trainer lacks")
        if version > 1:
            _check_base(metadata, learner.network, {split_key(key)[1] for key in (*sources, *frozen.values())})
        best = _read_best(metadata, {name: np.array(file.get_tensor(_BEST + name)) for name in kept}) if kept else None
        if counters.pending >= (learner.accumulate if learner.group.size == 1 else 1):
            raise InputError(
                f"it was saved between two updates, so it needs one process and accumulate > {counters.pending}"
            )
        state.clear_accumulators()
        for name, key in sources.items():
            np.copyto(arrays[name], file.get_tensor(key))
    state.counters, state.history, state.best = counters, history, best
    return learner


def load_weights(path: Path, network: Network) -> None:
    """Give the network the weights of a checkpoint, which may hold only some of those that the network trains."""
    own = network.weights | network.statistics
    with opened(path) as file:
        metadata, keys = file.metadata() or {}, sorted(file.keys())
        version = _version(metadata)
        groups = ("best",) if "best" in metadata else ("weights", "statistics", "frozen")
        held = {name: key for key in keys for group, _, name in [key.partition("/")] if group in groups}
        sources = {
            name: key for name in own if (key := held.get(network.parameters.origin(name) if version == 1 else name))
        }
        for name, key in held.items():
            if key not in sources.values():
                raise InputError(f"it holds {name!r}, which this trainer does not train")
        for name, key in sources.items():
            _check_array(file, key, own[name].itemsize, own[name].shape)
        if version > 1:
            _check_base(metadata, network, sources)
        for name, key in sources.items():
            np.copyto(own[name], file.get_tensor(key))


@contextmanager
def opened(path: Path, what: str = "checkpoint") -> Iterator[Any]:
    try:
        if path.is_dir():
            raise InputError("it is a folder, and a checkpoint is one file")
        with safetensors.safe_open(path, "numpy") as file:
            yield file
    except (OSError, safetensors.SafetensorError, InputError) as error:
        raise InputError(f"cannot load {what} {str(path)!r}: {error}") from error


def _version(metadata: Mapping[str, str]) -> int:
    if metadata.get("format") != FORMAT:
        raise InputError("it is a safetensors file, but no checkpoint of a Sardonyx trainer")
    if (version := metadata.get("format_version", "")) not in map(str, range(1, VERSION + 1)):
        raise InputError(f"it has format version {version}, but this release reads versions up to {VERSION}")
    return int(version)


def _check_optimizer(metadata: Mapping[str, str], optimizer: str) -> None:
    if (written := metadata.get("optimizer")) is None:
        raise InputError(f"it lacks the metadata of format version {metadata['format_version']}")
    if written != optimizer:
        raise InputError(f"it holds the state of {written}, but the trainer uses {optimizer}")


def _read_counters(metadata: Mapping[str, str]) -> tuple[Counters, History]:
    with _reading_metadata():
        counters, history = Counters(**json.loads(metadata["counters"])), History(**json.loads(metadata["history"]))
        for field in fields(counters):
            value = getattr(counters, field.name)
            kinds = {"int": (int,), "float": (int, float), "str": (str,)}[str(field.type)]
            if type(value) not in kinds or (field.type == "int" and value < 0):
                raise ValueError(f"{field.name} is {value!r}")
        return counters, History(*(list(map(float, each)) for each in asdict(history).values()))


def _read_best(metadata: Mapping[str, str], arrays: dict[str, Array]) -> Best:
    with _reading_metadata():
        best = json.loads(metadata["best"])
        accuracy = None if best["accuracy"] is None else float(best["accuracy"])
        return Best(int(best["epoch"]), float(best["loss"]), accuracy, arrays)


def _read_untied(metadata: Mapping[str, str]) -> frozenset[str]:
    with _reading_metadata():
        return frozenset(map(str, json.loads(metadata["untied"])))


@contextmanager
def _reading_metadata() -> Iterator[None]:
    try:
        yield
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"its metadata is damaged: {error}") from error


def _check_array(file: Any, key: str, itemsize: int, shape: tuple[int, ...]) -> None:
    entry = file.get_slice(key)
    found, needed = f"{entry.get_dtype()}{entry.get_shape()}", f"F{itemsize * 8}{list(shape)}"
    if found != needed:
        raise InputError(f"its {key!r} is {found}, but this model's is {needed}")


def _check_base(metadata: Mapping[str, str], network: Network, held: Collection[str]) -> None:
    """Refuse a checkpoint, which holds the tensors `held`, if the rest of the model is not that of its run."""
    if network.adapters and "lora_scale" in metadata:
        scale = json.dumps(network.adapters.lora.scale)
        if metadata["lora_scale"] != scale:
            raise InputError(
                f"its adapters have alpha / rank = {metadata['lora_scale']}, but this trainer's have {scale}"
            )
    if metadata.get("fingerprint") != network.fingerprint_without(held, _version(metadata)):
        raise InputError(
            "it was trained on a different base model: the frozen weights, which a checkpoint does not hold, are not "
            "the same. Give the trainer the model that the run began with"
        )


def set_aside(path: Path) -> None:
    """Keeps another run's checkpoint, if there is one at `path`, under the first free numbered name."""
    if path.is_file():
        names = (path.with_suffix(f".{number}{path.suffix}") for number in itertools.count(1))
        try:
            kept = path.rename(next(name for name in names if not os.path.lexists(name)))
        except OSError as error:
            raise WriteError(f"{str(path)!r} holds an earlier run, and cannot be renamed: {error.strerror}") from error
        warnings.warn(f"{str(path)!r} held an earlier run, which is now {kept.name!r}", stacklevel=1)
