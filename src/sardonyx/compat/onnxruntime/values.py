"""`OrtValue`: a value in the CPU's memory, which shares its elements with the array that it was made from."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np

from sardonyx.errors import ModelError
from sardonyx.formats.tensors import element_bits
from sardonyx.formats.to_proto import write_type
from sardonyx.ir import dtypes
from sardonyx.ir.dtypes import STRING, Array, DType
from sardonyx.ir.types import type_of
from sardonyx.shapes.interface import ValueInfo


class OrtValue:
    """Holds what a run takes or gives: an array, a list, a dict, or None for an empty optional."""

    def __init__(self, value: Any) -> None:
        self._value = value

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: Array, /, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        check_device(device_type)
        if not isinstance(numpy_obj, np.ndarray):
            raise TypeError(f"an OrtValue is made from a NumPy array, not {type(numpy_obj).__name__}")
        return cls(np.asarray(numpy_obj, _element_type(numpy_obj.dtype), order="C"))

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: Array, /, onnx_element_type: int) -> OrtValue:
        """Reads the bytes of `data` as elements of another type of the same size."""
        if (dtype := _element_type(onnx_element_type)).itemsize != data.itemsize:
            raise RuntimeError(f"elements of {data.dtype} cannot be read as {dtype}, whose size differs")
        return cls(np.asarray(data, order="C").view(dtype))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls,
        shape: Sequence[int],
        element_type: Any,
        device_type: str = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
        memory_info: object = None,
    ) -> OrtValue:
        check_device(device_type)
        return cls(np.zeros(shape, _element_type(element_type)))

    @classmethod
    def from_dlpack(cls, data: Any, /) -> OrtValue:
        """`data` has a `__dlpack__` method, or is the capsule that such a method returns."""
        source: Any = data if hasattr(data, "__dlpack__") else SimpleNamespace(__dlpack__=lambda **_: data)
        array = np.from_dlpack(source)
        if not array.flags.c_contiguous:
            raise RuntimeError("an OrtValue can share only the memory of a contiguous tensor")
        return cls(array)

    def numpy(self) -> Array:
        if not isinstance(self._value, np.ndarray):
            raise RuntimeError("this OrtValue holds no tensor")
        return self._value.view()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return self.numpy().__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.numpy().__dlpack_device__()

    def data_ptr(self) -> int:
        return self.numpy().ctypes.data

    def device_name(self) -> str:
        return "cpu"

    def shape(self) -> list[int]:
        return list(self.numpy().shape)

    def data_type(self) -> str | None:
        return ValueInfo.read("", write_type(type_of(self._value))).type

    def element_type(self) -> int:
        return dtypes.to_code(self.numpy().dtype)

    def tensor_size_in_bytes(self) -> int:
        return self.numpy().nbytes

    def has_value(self) -> bool:
        return self._value is not None

    def is_tensor(self) -> bool:
        return isinstance(self._value, np.ndarray)

    def is_sparse_tensor(self) -> bool:
        return False

    def is_tensor_sequence(self) -> bool:
        return isinstance(self._value, list) and all(isinstance(item, np.ndarray) for item in self._value)

    def update_inplace(self, data: Array | OrtValue) -> None:
        """Overwrites the elements with those of `data`, which must be as many and of the same type."""
        if not isinstance(data, np.ndarray | OrtValue):
            raise TypeError(f"the new elements must be a NumPy array or an OrtValue, not {type(data).__name__}")
        source, target = np.asarray(data), self.numpy()
        if (source.dtype, source.size) != (target.dtype, target.size):
            raise RuntimeError(f"{type_of(source)} cannot be copied into an OrtValue of {type_of(target)}")
        target[...] = source.reshape(target.shape)


@dataclass(frozen=True)
class OrtDevice:
    _id: int = 0

    @staticmethod
    def make(ort_device_name: str, device_id: int, vendor_id: int = -1) -> OrtDevice:
        check_device(ort_device_name)
        return OrtDevice(device_id)

    def device_id(self) -> int:
        return self._id

    def device_type(self) -> int:
        """ONNX Runtime's number for the CPU."""
        return 0


def copy_tensors(src: Sequence[OrtValue], dst: Sequence[OrtValue], stream: object = None) -> None:
    if len(src) != len(dst):
        raise RuntimeError(f"there are {len(src)} sources for {len(dst)} destinations")
    for source, target in zip(src, dst, strict=True):
        target.update_inplace(source)


def check_device(device_type: str) -> None:
    if device_type != "cpu":
        raise RuntimeError(f"Sardonyx keeps values on the device 'cpu' only, not on {device_type!r}")


def value_at(address: int, element_type: Any, shape: Sequence[int]) -> OrtValue:
    """A tensor in memory that the caller owns, and must keep alive."""
    dtype = _element_type(element_type)
    if min(shape, default=0) < 0:
        raise RuntimeError(f"a buffer cannot have the shape {list(shape)}")
    if not (size := math.prod(shape) * dtype.itemsize):
        return OrtValue(np.empty(shape, dtype))
    if not address:
        raise RuntimeError("the address of a buffer cannot be 0")
    return OrtValue(np.ndarray(shape, dtype, memoryview((ctypes.c_byte * size).from_address(address))))


def _element_type(given: Any) -> DType:
    """`given` is a NumPy type or a `TensorProto.DataType`. Its elements must lie in memory as in ONNX Runtime."""
    try:
        dtype = dtypes.from_code(given if isinstance(given, int) else dtypes.to_code(np.dtype(given)))
    except ModelError as error:
        raise RuntimeError(str(error)) from error
    if dtype == STRING or element_bits(dtype) < 8:
        raise RuntimeError(f"a buffer cannot hold {dtypes.onnx_name(dtype)} elements: feed an array to run() instead")
    return dtype
