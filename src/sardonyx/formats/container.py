"""A model in memory that may exceed protobuf's 2 GB."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import onnx
from google.protobuf.message import EncodeError

from sardonyx.errors import LimitError
from sardonyx.formats.external_data import is_external, location_of, point_to, tensors_in
from sardonyx.formats.tensors import TensorReader, byte_count, element_bits
from sardonyx.ir import dtypes
from sardonyx.ir.dtypes import Array

#: Protocol buffers end at 2 GiB.
LARGEST_PROTO = 2**31 - 2**20
#: Tensors below this size stay in the proto, where shape inference can read them.
SMALL_BYTES = 1024
_DATA_FIELDS = ("raw_data", "float_data", "double_data", "int32_data", "int64_data", "uint64_data", "string_data")


@dataclass(frozen=True, eq=False)
class ModelContainer:
    """A proto whose large tensors are marked as external, and their arrays by location. Arrays are never copied."""

    proto: onnx.ModelProto
    arrays: dict[str, Array] = field(default_factory=dict)

    def put(self, tensor: onnx.TensorProto, array: Array) -> None:
        """Make `array` the value of `tensor`, which is a part of the proto."""
        clear_data(tensor)
        tensor.data_type = dtypes.to_code(array.dtype)
        tensor.dims[:] = array.shape
        if array.dtype == dtypes.STRING:
            tensor.string_data.extend(onnx.numpy_helper.from_array(array).string_data)
        elif array.nbytes < SMALL_BYTES:
            tensor.raw_data = bytes(raw_bytes(array))
        else:
            self.arrays[location := f"#{id(array)}"] = array
            point_to(tensor, location, 0, byte_count(tensor))

    def gather(self, reader: TensorReader) -> None:
        """Read the data that still lies in files."""
        for tensor in tensors_in(self.proto):
            if is_external(tensor) and location_of(tensor) not in self.arrays:
                self.put(tensor, reader.dense(tensor))

    def held(self) -> Iterator[tuple[onnx.TensorProto, Array]]:
        """The tensors whose data is among the arrays, each with its array."""
        for tensor in tensors_in(self.proto) if self.arrays else ():
            if is_external(tensor) and (array := self.arrays.get(location_of(tensor))) is not None:
                yield tensor, array

    def size(self) -> int:
        """In bytes, as one proto."""
        return len(self.serialized()) + sum(byte_count(tensor) for tensor, _ in self.held())

    def serialized(self) -> bytes:
        """The proto, without the arrays."""
        try:
            return self.proto.SerializeToString()
        except EncodeError as error:
            raise LimitError("even without its tensors' raw data, the model exceeds protobuf's 2 GB") from error

    def copy(self) -> ModelContainer:
        """A proto never frees the data that is cleared from it, but its copy leaves that behind."""
        return ModelContainer(onnx.ModelProto.FromString(self.serialized()), dict(self.arrays))

    def inline(self) -> onnx.ModelProto:
        """A copy of the proto with all the data inside. Above 2 GB it can be used, but not serialized."""
        whole = self.copy()
        for tensor, array in whole.held():
            clear_data(tensor)
            tensor.raw_data = bytes(raw_bytes(array))
        return whole.proto


def clear_data(tensor: onnx.TensorProto) -> None:
    for name in (*_DATA_FIELDS, "external_data", "data_location"):
        tensor.ClearField(name)


def raw_bytes(array: Array) -> memoryview:
    """`array` as ONNX stores it. Elements smaller than a byte are packed; others are not copied."""
    if element_bits(array.dtype) < 8:
        return memoryview(onnx.numpy_helper.from_array(array).raw_data)
    return np.ravel(array).view(np.uint8).data
