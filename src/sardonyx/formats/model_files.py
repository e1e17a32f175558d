"""Writing a model and its external data, without harm to the models that share its folder."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import onnx

from sardonyx.errors import InputError, ModelError, WriteError
from sardonyx.formats.atomic import check_writable, replacing_together, write_file
from sardonyx.formats.container import LARGEST_PROTO, ModelContainer, raw_bytes
from sardonyx.formats.external_data import is_external, location_of, point_to, resolved, tensors_in
from sardonyx.formats.parsing import parse_file
from sardonyx.formats.tensors import TensorReader

#: External tensors start at page boundaries, so that other runtimes can map them into memory.
_PAGE = 4096


def write_model(path: Path, model: ModelContainer, external: bool | None = None) -> None:
    """Write `model`. Its large tensors go to `NAME.data` if `external` says so; by default, above 2 GB.

    The previous model stays whole until the new one is, so the data gets a numbered name if that one is in use.
    """
    check_writable(path)
    size = model.size()
    if external is None:
        external = size > LARGEST_PROTO
    elif not external and size > LARGEST_PROTO:
        raise InputError(f"the model has {size:,} bytes, but one ONNX file ends at 2 GB: allow external_data")
    previous = _previous_data(path)
    # Reading every file in the folder is needless if a model in one file replaces another, or nothing.
    in_use, is_complete = _data_of_neighbours(path) if external or previous != set() else (set(), True)
    if resolved(path) in in_use:
        raise WriteError(f"cannot write {str(path)!r}: it holds the external data of a model beside it")
    unused = (previous or set()) - in_use - _named_by(model.proto, path) if is_complete else set()
    if external:
        names = (path.with_name(f"{path.name}{f'.{serial}' if serial else ''}.data") for serial in itertools.count())
        # A neighbour whose data is missing must not find ours in its place.
        data_path = next(each for each in names if not os.path.lexists(each) and resolved(each) not in in_use)
        _write_with_data(path, data_path, model.copy())
    else:
        write_file(path, model.inline().SerializeToString())
    for each in unused:
        if _is_named_after(each, path):
            with suppress(OSError):
                each.unlink()


def rewrite_model(path: Path, proto: onnx.ModelProto, origin: Path) -> None:
    """Write a `proto` that came from the file `origin`. Its external data is copied if `path` could not reach it."""
    container = ModelContainer(proto)
    folder, data = resolved(path.parent), _named_by(proto, origin)
    if resolved(path) in data:
        raise WriteError(f"cannot write {str(path)!r}: it holds the model's external data")
    if folder != resolved(origin.parent) or not all(each.is_relative_to(folder) for each in data):
        container = container.copy()
        container.gather(TensorReader(origin))
    write_model(path, container)


def data_files(model: Path) -> set[Path]:
    """The resolved paths of the external data that the file `model` names. No large weight is read."""
    return _named_by(parse_file(model, "skip").proto, model)


def _named_by(proto: onnx.ModelProto, path: Path) -> set[Path]:
    locations = {location_of(tensor) for tensor in tensors_in(proto) if is_external(tensor)}
    return {resolved(path.parent / each) for each in locations}


def _write_with_data(path: Path, data_path: Path, model: ModelContainer) -> None:
    try:
        with replacing_together([data_path, path]) as (new_data, new_model):
            with new_data.open("wb") as file:
                for tensor, array in model.held():
                    file.write(bytes(-file.tell() % _PAGE))
                    point_to(tensor, data_path.name, file.tell(), file.write(raw_bytes(array)))
            new_model.write_bytes(model.serialized())
    except WriteError:  # Not after Ctrl-C, which may come once the new model is in place.
        with suppress(OSError):
            data_path.unlink()
        raise


def _previous_data(path: Path) -> set[Path] | None:
    """The data of the model that writing to `path` ends, or None if the file there is no model."""
    try:
        data = data_files(path) if os.path.exists(path) else set()
    except ModelError:
        return None
    return set() if path.is_symlink() else data  # A link's target lives on, and keeps its data.


def _is_named_after(data: Path, model: Path) -> bool:
    """Data of any other name may have another use, as a `model.safetensors` has."""
    matches = re.fullmatch(rf"{re.escape(model.name)}(\.\d+)?\.data", data.name)
    return bool(matches) and data.parent == resolved(model.parent)


def _data_of_neighbours(path: Path) -> tuple[set[Path], bool]:
    """The data that the other files in the folder name, whatever they are called, and whether all could be read."""
    data: set[Path] = set()
    is_complete = os.access(path.parent, os.R_OK)
    for other in _other_files(path) if is_complete else ():
        try:
            data |= _data_named_in(other)
        except OSError:
            is_complete = False
        except ModelError as error:  # It is no model, unless it could not be read at all.
            is_complete &= not isinstance(error.__cause__, OSError)
    return data, is_complete


def _data_named_in(file: Path) -> set[Path]:
    """Sardonyx does not parse models in JSON or protobuf's text format, so there any quoted name counts."""
    if onnx.serialization.registry.get_format_from_file_extension(file.suffix) not in ("json", "textproto"):
        return data_files(file)
    names = set(re.findall(rb'"([^"\n\0]+\.data)"', file.read_bytes()))
    return {resolved(file.parent / os.fsdecode(name)) for name in names}


def _other_files(path: Path) -> Iterator[Path]:
    """A link to `path` is not another file: it will lead to the new model."""
    own = resolved(path.parent) / path.name
    for other in own.parent.iterdir():
        if os.path.isfile(other) and own not in (other, resolved(other)):
            yield other
