"""The files in which a model keeps tensors outside its proto: where they may lie, and reading them."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path
from weakref import WeakValueDictionary

import onnx
from google.protobuf.message import Message

from sardonyx.errors import LimitError, ModelError
from sardonyx.formats.alignment import weight_bytes
from sardonyx.formats.source_files import open_source
from sardonyx.host import available_memory
from sardonyx.ir.dtypes import Array
from sardonyx.ir.graph import SourceFile

#: As many links in a row as Linux follows.
_MOST_LINKS = 40


def is_external(tensor: onnx.TensorProto) -> bool:
    return tensor.data_location == onnx.TensorProto.EXTERNAL


def location_of(tensor: onnx.TensorProto) -> str:
    location = _entries(tensor).get("location", "")
    if not isinstance(location, str) or "\0" in location:  # Protobuf gives bytes for a string that is not UTF-8.
        raise ModelError(f"the external data of tensor {tensor.name!r} has the damaged path {location!r:.80}")
    return location


def point_to(tensor: onnx.TensorProto, location: str, offset: int, length: int) -> None:
    tensor.data_location = onnx.TensorProto.EXTERNAL
    tensor.ClearField("external_data")
    for key, value in (("location", location), ("offset", offset), ("length", length)):
        tensor.external_data.add(key=key, value=str(value))


def tensors_in(message: Message) -> Iterator[onnx.TensorProto]:
    """Every tensor in a proto, at any depth."""
    if isinstance(message, onnx.TensorProto):
        yield message
    elif not isinstance(message, onnx.ValueInfoProto):  # There are many of these, and none holds a tensor.
        for field, value in message.ListFields():
            if field.message_type:
                for each in [value] if isinstance(value, Message) else value:
                    yield from tensors_in(each)


def resolved(path: Path) -> Path:
    """`Path.resolve`, which would raise for a loop of links."""
    return Path(os.path.realpath(path))


class DataFiles:
    """Reads a model's external data. `origin` is the model's file.

    The data is copied and not mapped, because people overwrite a model that is in use.
    """

    def __init__(self, origin: Path) -> None:
        self._origin = origin
        self.folder = origin.parent
        #: The files read so far, by their resolved paths.
        self.files: dict[Path, SourceFile] = {}
        self._paths: dict[str, Path] = {}
        #: Tied weights name the same bytes, and share them in memory too.
        self._ranges: WeakValueDictionary[tuple[Path, int, int], Array] = WeakValueDictionary()
        self._total = 0

    def read(self, tensor: onnx.TensorProto, size: int) -> Array:
        """The bytes of `tensor`, whose type and shape need `size` of them."""
        entries, location = _entries(tensor), location_of(tensor)
        where = f"external data {location!r} of tensor {tensor.name!r}"
        start = int(entries.get("offset", 0))
        if (length := int(entries.get("length", size))) != size:
            raise ValueError(f"its external data has a length of {length:,} bytes, and needs {size:,}")
        try:
            if location not in self._paths:
                self._paths[location] = self._find(location, where)
            key = self._paths[location], start, size
            if (data := self._ranges.get(key)) is None:
                data = self._ranges[key] = self._read_range(*key, where)
        except OSError as error:
            raise ModelError(f"cannot read {where}: {error.strerror}") from error
        return data

    def _read_range(self, path: Path, start: int, size: int, where: str) -> Array:
        with open_source(path, self.files.get(path)) as (file, source):
            self.files[path] = source
            if not 0 <= start <= source.status.st_size - size:
                stop, end = start + size, source.status.st_size
                raise ModelError(f"{where} needs bytes {start} to {stop}, but the file has {end}")
            self._total += size
            if self._total > available_memory():
                raise LimitError(f"with {where}, the weights need more than {available_memory():,} bytes of memory")
            data = weight_bytes(size)
            file.seek(start)
            if file.readinto(data.data) != size:
                raise ModelError(f"{where} changed while the model was being read: load it again")
        return data

    def _find(self, location: str, where: str) -> Path:
        """As in ONNX Runtime, the data must resolve into the model's folder or that of the file which it links to."""
        if os.path.isabs(location):
            raise ModelError(f"{where} is an absolute path, which could lie outside the model's folder")
        path = resolved(self.folder / location)
        climbs = os.pardir in Path(os.path.normpath(location)).parts
        if not (path.is_relative_to(resolved(self.folder)) or (not climbs and self._is_linked_with_model(path))):
            raise ModelError(f"{where} lies outside the model's folder")
        if not path.is_file():
            raise ModelError(f"{where} is missing from {resolved(self.folder)}")
        return path

    def _is_linked_with_model(self, data: Path) -> bool:
        model = _link_chain(self._origin)
        if data.is_relative_to(model[-1].parent):
            return True
        # In Hugging Face's cache, a file in REPOSITORY/snapshots/ links to one in REPOSITORY/blobs/. That may link on
        # to CACHE/blobs/ab/abcdef, so a model and its data need not end in one folder.
        repositories = (each.parent for step in model for each in step.parents if each.name == "snapshots")
        return any(data.parent in (each / "blobs", each.parent / "blobs" / data.name[:2]) for each in repositories)


def _link_chain(path: Path) -> list[Path]:
    """`path` and each file that it leads to in turn, with their folders resolved. The last is fully resolved."""
    chain = [resolved(path.parent) / path.name]
    while os.path.islink(chain[-1]) and len(chain) <= _MOST_LINKS:
        target = chain[-1].parent / chain[-1].readlink()
        chain.append(resolved(target.parent) / target.name)
    return [*chain, resolved(path)]


def _entries(tensor: onnx.TensorProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in tensor.external_data}
