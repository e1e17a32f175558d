"""Arrays from `TensorProto`s: inline, sparse or external."""

from __future__ import annotations

import math
import re
import sys
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx

from sardonyx.errors import LimitError, ModelError
from sardonyx.formats.external_data import DataFiles, is_external, location_of
from sardonyx.host import available_memory
from sardonyx.ir import dtypes
from sardonyx.ir.dtypes import Array, DType
from sardonyx.ir.graph import SourceFile


class TensorReader:
    """Reads the tensors of one model as read-only arrays.

    External data is found from `origin`, which is the model's file, or else among `arrays`, by
    its location.
    """

    def __init__(self, origin: Path | None = None, arrays: Mapping[str, Array] | None = None) -> None:
        self.origin = origin
        self._data = None if origin is None else DataFiles(origin)
        self._arrays = arrays or {}

    @property
    def files(self) -> tuple[SourceFile, ...]:
        """The data files that have been read."""
        return tuple(self._data.files.values()) if self._data else ()

    def dense(self, tensor: onnx.TensorProto, raw_data: Array | None = None) -> Array:
        """`raw_data` stands in for the tensor's own field, if that was read apart."""
        shape = tensor.dims[:]
        if min(shape, default=0) < 0:
            raise ModelError(f"tensor {tensor.name!r} has a negative dimension: {list(tensor.dims)}")
        dtype = dtypes.from_code(tensor.data_type)
        if math.prod(filter(None, shape)) * dtype.itemsize > sys.maxsize:
            raise ModelError(f"the element count of tensor {tensor.name!r} overflows: {list(tensor.dims)}")
        try:
            if is_external(tensor):
                array = self._external(tensor)
            elif raw_data is not None:
                array = _decode(tensor, raw_data)
            elif dtype.kind in "fiu" and dtype.itemsize > 1 and tensor.HasField("raw_data"):  # Much quicker than onnx.
                array = np.frombuffer(tensor.raw_data, dtype).reshape(shape)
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

    def _external(self, tensor: onnx.TensorProto) -> Array:
        location = location_of(tensor)
        if location in self._arrays:
            return self._arrays[location].view()
        if self._data is None:
            raise ModelError(
                f"external data {location!r} of tensor {tensor.name!r} cannot be found from a model in memory: "
                "pass the model's path"
            )
        return _decode(tensor, self._data.read(tensor, byte_count(tensor)))


def byte_count(tensor: onnx.TensorProto) -> int:
    """How long the raw data of a tensor of this type and shape is."""
    return -(-math.prod(tensor.dims) * element_bits(dtypes.from_code(tensor.data_type)) // 8)


def element_bits(dtype: DType) -> int:
    """In a file, that is. In an array, each element has at least a byte of its own."""
    packed = re.search(r"(?:int|float)([246])(?!\d)", dtype.name)
    return int(packed[1]) if packed else 8 * dtype.itemsize


def _decode(tensor: onnx.TensorProto, data: Array) -> Array:
    """The array whose raw bytes are `data`. It shares their memory unless elements are smaller than a byte."""
    dtype = dtypes.from_code(tensor.data_type)
    if len(data) != byte_count(tensor):
        raise ValueError(f"it has {len(data):,} bytes, and needs {byte_count(tensor):,}")
    if element_bits(dtype) < 8:
        inline = onnx.TensorProto(data_type=tensor.data_type, dims=tensor.dims, raw_data=data.tobytes())
        return onnx.numpy_helper.to_array(inline)
    return np.frombuffer(data.data, dtype, math.prod(tensor.dims)).reshape(tuple(tensor.dims))
