"""Arrays from `TensorProto`s: inline, sparse, or mapped from an external file."""

from __future__ import annotations

import math
import mmap
from pathlib import Path

import numpy as np
import onnx

from sardonyx.errors import ModelError
from sardonyx.graph import dtypes
from sardonyx.graph.dtypes import Array


class TensorReader:
    """Reads the tensors of one model as read-only arrays. External data must lie inside `folder`."""

    def __init__(self, folder: Path | None = None) -> None:
        self.folder = folder
        self._maps: dict[Path, mmap.mmap | bytes] = {}

    def dense(self, tensor: onnx.TensorProto) -> Array:
        if any(dim < 0 for dim in tensor.dims):
            raise ModelError(f"tensor {tensor.name!r} has a negative dimension: {list(tensor.dims)}")
        dtype = dtypes.from_code(tensor.data_type)
        try:
            if tensor.data_location == onnx.TensorProto.EXTERNAL:
                array = decode(tensor, self._external_bytes(tensor))
            else:
                array = onnx.numpy_helper.to_array(tensor)
        except ModelError:
            raise
        except (ValueError, TypeError, OverflowError) as error:
            raise ModelError(
                f"the data of tensor {tensor.name!r} does not fit {dtype}{list(tensor.dims)}: {error}"
            ) from error
        array.flags.writeable = False
        return array

    def sparse(self, tensor: onnx.SparseTensorProto) -> Array:
        values, indices = self.dense(tensor.values), self.dense(tensor.indices)
        shape = tuple(tensor.dims)
        try:
            array = np.full(shape, "" if values.dtype == object else 0, values.dtype)
            flat = indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), shape)
            array.reshape(-1)[flat] = values
        except (ValueError, IndexError, TypeError) as error:
            raise ModelError(f"sparse tensor {tensor.values.name!r} is malformed: {error}") from error
        array.flags.writeable = False
        return array

    def _external_bytes(self, tensor: onnx.TensorProto) -> memoryview:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = entries.get("location", "")
        where = f"external data {location!r} of tensor {tensor.name!r}"
        if self.folder is None:
            raise ModelError(f"{where} cannot be found from a model in memory: pass the model's path")
        path = (self.folder / location).resolve()
        if not path.is_relative_to(self.folder.resolve()):
            raise ModelError(f"{where} lies outside the model's folder")
        if not path.is_file():
            raise ModelError(f"{where} is missing from {self.folder}")
        if path not in self._maps:
            with path.open("rb") as file:
                empty = path.stat().st_size == 0
                self._maps[path] = b"" if empty else mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        data = memoryview(self._maps[path])
        start = int(entries.get("offset", 0))
        stop = start + int(entries["length"]) if "length" in entries else len(data)
        if not 0 <= start <= stop <= len(data):
            raise ModelError(f"{where} needs bytes {start} to {stop}, but the file has {len(data)}")
        return data[start:stop]


def decode(tensor: onnx.TensorProto, data: memoryview) -> Array:
    """The array whose raw bytes are `data`. It shares their memory unless elements are smaller than a byte."""
    dtype = dtypes.from_code(tensor.data_type)
    if dtype.itemsize == 1 and dtype.kind not in "biu":
        inline = onnx.TensorProto(data_type=tensor.data_type, dims=tensor.dims, raw_data=bytes(data))
        return onnx.numpy_helper.to_array(inline)
    return np.frombuffer(data, dtype, math.prod(tensor.dims)).reshape(tuple(tensor.dims))
