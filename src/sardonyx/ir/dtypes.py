"""Element types. In memory they are NumPy dtypes, with `ml_dtypes` for the narrow ones; strings are objects."""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np
import onnx
from numpy.typing import NDArray

from sardonyx.errors import ModelError

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]

BOOL = np.dtype(np.bool_)
INT32 = np.dtype(np.int32)
INT64 = np.dtype(np.int64)
FLOAT16 = np.dtype(np.float16)
FLOAT32 = np.dtype(np.float32)
FLOAT64 = np.dtype(np.float64)
STRING = np.dtype(object)

_BY_CODE: dict[int, DType] = {
    code: np.dtype(onnx.helper.tensor_dtype_to_np_dtype(code)) for code in onnx.helper.get_all_tensor_dtypes()
}
_CODES = {dtype: code for code, dtype in _BY_CODE.items()}
_NAMES = {dtype: str(onnx.TensorProto.DataType.Name(code)).lower() for dtype, code in _CODES.items()}
_FLOATS = {dtype for dtype, name in _NAMES.items() if "float" in name or name == "double"}
_INTEGERS = {dtype for dtype, name in _NAMES.items() if "int" in name}


def from_code(code: int) -> DType:
    """The dtype for a `TensorProto.DataType`."""
    if code not in _BY_CODE:
        raise ModelError(f"{code} is not an ONNX element type")
    return _BY_CODE[code]


def to_code(dtype: DType) -> int:
    """The `TensorProto.DataType` for a dtype."""
    dtype = STRING if dtype.kind in "UST" else dtype
    if dtype not in _CODES:
        raise ModelError(f"ONNX has no element type for {dtype}")
    return _CODES[dtype]


def onnx_name(dtype: DType) -> str:
    """The name that operator schemas use: "float", "int64", "string"."""
    return _NAMES.get(dtype) or ("string" if dtype.kind in "UST" else str(dtype))


def is_float(dtype: DType | None) -> bool:
    return dtype in _FLOATS


def is_integer(dtype: DType | None) -> bool:
    return dtype in _INTEGERS


def working(dtype: DType) -> DType:
    """The type to compute in: float32 for the floats that are narrower, otherwise `dtype` itself."""
    return FLOAT32 if dtype in _FLOATS and dtype.itemsize < 4 else dtype


def widen(array: Array) -> Array:
    """`array` in its working type."""
    return array.astype(working(array.dtype), copy=False)
