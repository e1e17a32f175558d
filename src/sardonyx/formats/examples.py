"""Training examples from a file."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from sardonyx.errors import InputError
from sardonyx.formats.reading import read_values


def read_examples(path: Path, inputs: Sequence[str], target: str | None = None) -> tuple[dict[str, Any], Any]:
    """The feeds and the targets in a file of named arrays.

    Unless `target` names them, the targets are the one array that is no input, if there is one. For a model
    with a single input, the arrays may also be called x and y.
    """
    if path.suffix.lower() not in (".npz", ".safetensors"):
        raise InputError(f"training data is an .npz or .safetensors file of named arrays, unlike {str(path)!r}")
    arrays = read_values(path, {})
    holds = f"{str(path)!r} holds {list(arrays)}"
    if len(inputs) == 1 and inputs[0] not in arrays and (stand_in := arrays.keys() & {"x", "X"}):
        arrays[inputs[0]] = arrays.pop(max(stand_in))
    if missing := [name for name in inputs if name not in arrays]:
        raise InputError(f"{holds}, but the model needs {missing}")
    others = [name for name in arrays if name not in inputs]
    if target is not None and target not in arrays:
        raise InputError(f"{holds}, but no targets named {target!r}")
    if target is None and len(others) > 1:
        raise InputError(f"{holds}: say with --target which of {others} are the targets")
    target = target or next(iter(others), None)
    return {name: arrays[name] for name in inputs}, None if target is None else arrays[target]
