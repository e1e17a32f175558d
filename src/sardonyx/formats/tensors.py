"""Arrays from `TensorProto`s: inline, sparse, or mapped from an external file."""

from __future__ import annotations

import math
import mmap
import os
import re
import sys
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import Message

from sardonyx.errors import LimitError, ModelError
from sardonyx.host import available_memory
from sardonyx.ir import dtypes
from sardonyx.ir.dtypes import Array

#: A map keeps its file open. Some exporters write a file for each tensor, more than a process may have open.
_MOST_MAPS = 64


class TensorReader:
    """Reads the tensors of one model as read-only arrays. External data must lie inside `folder`."""

    def __init__(self, folder: Path | None = None) -> None:
        self.folder = folder
        self._files: dict[str, mmap.mmap | bytes] = {}

    def dense(self, tensor: onnx.TensorProto, raw_data: Array | None = None) -> Array:
        """`raw_data` stands in for the tensor's own field, if that was read apart."""
        if any(dim < 0 for dim in tensor.dims):
            raise ModelError(f"tensor {tensor.name!r} has a negative dimension: {list(tensor.dims)}")
        dtype = dtypes.from_code(tensor.data_type)
        if math.prod(filter(None, tensor.dims)) * dtype.itemsize > sys.maxsize:
            raise ModelError(f"the element count of tensor {tensor.name!r} overflows: {list(tensor.dims)}")
        try:
            if tensor.data_location == onnx.TensorProto.EXTERNAL:
                array = decode(tensor, self._external_bytes(tensor))
            elif raw_data is not None:
                array = decode(tensor, raw_data.data)
                if len(raw_data) > _byte_count(tensor):
                    raise ValueError(f"it has {len(raw_data):,} bytes, and needs {_byte_count(tensor):,}")
            else:
                array = onnx.numpy_helper.to_array(tensor)
        except ModelError:
            raise
        except (ValueError, TypeError, OverflowError) as error:
            raise ModelError(
                f"the data of tensor {tensor.name!r} does not fit {dtype}{list(tensor.dims)}: {error}"
            ) from error
        if dtype == dtypes.BOOL and array.view(np.uint8).max(initial=0) > 1:  # Kernels count on 0 and 1.
            array = array.view(np.uint8).astype(bool)
        array.flags.writeable = False
        return array

    def sparse(self, tensor: onnx.SparseTensorProto) -> Array:
        values, indices = self.dense(tensor.values), self.dense(tensor.indices)
        shape = tuple(tensor.dims)
        try:
            if math.prod(shape) * values.dtype.itemsize > available_memory():
                raise MemoryError
            array = np.full(shape, "", object) if values.dtype == object else np.zeros(shape, values.dtype)
            flat = indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), shape)
            if flat.shape != values.shape or flat.min(initial=0) < 0:
                raise ValueError("it needs one index that is not negative for each value")
            array.reshape(-1)[flat] = values
        except MemoryError as error:
            raise LimitError(f"sparse tensor {tensor.values.name!r} of shape {list(shape)} is too big") from error
        except (ValueError, IndexError, TypeError) as error:
            raise ModelError(f"sparse tensor {tensor.values.name!r} is malformed: {error}") from error
        array.flags.writeable = False
        return array

    def bring_inline(self, message: Message) -> None:
        """Copy the external data of every tensor in a proto, at any depth, into that tensor."""
        if not isinstance(message, onnx.TensorProto):
            for field, value in message.ListFields():
                if field.message_type:
                    for each in [value] if isinstance(value, Message) else value:
                        self.bring_inline(each)
        elif message.data_location == onnx.TensorProto.EXTERNAL:
            message.raw_data = bytes(self._external_bytes(message))
            message.ClearField("data_location")
            message.ClearField("external_data")

    def _external_bytes(self, tensor: onnx.TensorProto) -> memoryview:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = entries.get("location", "")
        where = f"external data {location!r} of tensor {tensor.name!r}"
        if self.folder is None:
            raise ModelError(f"{where} cannot be found from a model in memory: pass the model's path")
        if location not in self._files:
            try:
                self._files[location] = _content(self.folder, location, where, may_map=len(self._files) < _MOST_MAPS)
            except OSError as error:
                raise ModelError(f"cannot read {where}: {error.strerror}") from error
        data = memoryview(self._files[location])
        start = int(entries.get("offset", 0))
        stop = start + int(entries["length"]) if "length" in entries else start + _byte_count(tensor)
        if not 0 <= start <= stop <= len(data):
            raise ModelError(f"{where} needs bytes {start} to {stop}, but the file has {len(data)}")
        return data[start:stop]


def _content(folder: Path, location: str, where: str, *, may_map: bool) -> mmap.mmap | bytes:
    folder = Path(os.path.realpath(folder))
    path = Path(os.path.realpath(folder / location))
    if not (path.is_relative_to(folder) or _is_cached_blob(folder, location, path)):
        raise ModelError(f"{where} lies outside the model's folder")
    if not path.is_file():
        raise ModelError(f"{where} is missing from {folder}")
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if may_map and path.stat().st_size else file.read()


def _is_cached_blob(folder: Path, location: str, target: Path) -> bool:
    """In Hugging Face's cache, every file under `repository/snapshots/` is a link into `repository/blobs/`."""
    link = folder / location
    return Path(os.path.realpath(link.parent)).is_relative_to(folder) and any(
        each.name == "snapshots" and target.parent == each.parent / "blobs" for each in folder.parents
    )


def _byte_count(tensor: onnx.TensorProto) -> int:
    dtype = dtypes.from_code(tensor.data_type)
    packed = re.search(r"(?:int|float)([246])(?!\d)", dtype.name)
    return -(-math.prod(tensor.dims) * (int(packed[1]) if packed else 8 * dtype.itemsize) // 8)


def decode(tensor: onnx.TensorProto, data: memoryview) -> Array:
    """The array whose raw bytes are `data`. It shares their memory unless elements are smaller than a byte."""
    dtype = dtypes.from_code(tensor.data_type)
    if len(data) < _byte_count(tensor):
        raise ValueError(f"it has {len(data):,} bytes, and needs {_byte_count(tensor):,}")
    if dtype.itemsize == 1 and dtype.kind not in "biu":
        inline = onnx.TensorProto(data_type=tensor.data_type, dims=tensor.dims, raw_data=bytes(data))
        return onnx.numpy_helper.to_array(inline)
    array = np.frombuffer(data, dtype, math.prod(tensor.dims)).reshape(tuple(tensor.dims))
    return array if array.flags.aligned else array.copy()
