"""Turning what a user feeds into the value that an input's declared type asks for."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import ml_dtypes
import numpy as np

from sardonyx.errors import InputError
from sardonyx.formats.tables.frames import is_frame, matrix_of
from sardonyx.ir import dtypes
from sardonyx.ir.dtypes import FLOAT64, STRING, Array, DType
from sardonyx.ir.types import UNKNOWN, MapType, OptionalType, SequenceType, TensorType, ValueType, static


def conform(name: str, value: Any, declared: ValueType) -> Any:
    """`value` as the input `name` needs it. Arrays come out aligned, C-contiguous and in native byte order."""
    match declared:
        case TensorType() if type(value) is np.ndarray and value.dtype is declared.dtype is not STRING:
            _check_shape(name, value.shape, declared)  # A decoder's many caches come this way for every token.
            return value if value.flags.c_contiguous and value.flags.aligned else value.copy()
        case OptionalType(content):
            return None if value is None else conform(name, value, content)
        case SequenceType(item):
            if not isinstance(value, list | tuple):
                raise InputError(f"input {name!r} is a {declared}: feed a list, not {type(value).__name__}")
            # Exporters declare one item's shape for sequences whose items differ.
            item = item.with_shape(None) if isinstance(item, TensorType) else item
            return [conform(f"{name}[{index}]", each, item) for index, each in enumerate(value)]
        case MapType(_, item):
            if not isinstance(value, dict):
                raise InputError(f"input {name!r} is a {declared}: feed a dict, not {type(value).__name__}")
            return {key: _map_item(f"{name}[{key!r}]", each, item) for key, each in value.items()}
    if declared == UNKNOWN and _is_container(value):
        return value
    if declared.dtype is not None and type(value) is not np.ndarray and is_frame(value):
        value = matrix_of(value, declared.dtype)
    array = as_array(name, value)
    if declared.dtype is not None and array.dtype != declared.dtype:
        array = _convert(name, array, declared.dtype)
    _check_shape(name, array.shape, declared)
    return array if array.flags.c_contiguous and array.flags.aligned else array.copy()


def placeholder(name: str, given: Any, declared: ValueType) -> Any:
    """As `conform`, but `given` may also be a `TensorType` or a shape. The array for that takes no memory."""
    if not isinstance(declared, TensorType):
        return conform(name, given, declared)
    if _is_shape(given, declared):
        given = TensorType(declared.dtype, given)
    elif isinstance(given, np.ndarray) and given.dtype is declared.dtype:
        given = TensorType(given.dtype, given.shape)
    if not isinstance(given, TensorType):
        return conform(name, given, declared)
    given = given if declared.dtype is None else given.with_dtype(declared.dtype)
    if not is_static(given):
        raise InputError(f"input {name!r} needs an element type and sizes, but is described as {given}")
    _check_shape(name, shape := tuple(map(static, given.dims)), declared)
    try:
        return np.broadcast_to(np.empty((), given.dtype), shape)
    except ValueError as error:
        raise InputError(f"input {name!r} cannot have the shape {list(shape)}: {error}") from error


def is_static(value_type: ValueType | None) -> bool:
    """Whether it is a tensor whose element type and sizes are all known."""
    if not isinstance(value_type, TensorType) or value_type.dtype is None or value_type.shape is None:
        return False
    return all(isinstance(size, int) for size in value_type.shape)


def _is_shape(given: Any, declared: TensorType) -> bool:
    """A tuple of integers is a shape, unless it fits only as the elements of a vector."""
    if type(given) is not tuple or not all(type(each) is int for each in given):
        return False
    is_vector = declared.shape is not None and declared.rank == 1
    return not is_vector or (len(given) == 1 and declared.shape != (1,))


def _map_item(name: str, value: Any, declared: ValueType) -> Any:
    """A map's tensors are single numbers or strings, whatever shape is declared. They keep their element type."""
    if not isinstance(declared, TensorType):
        return conform(name, value, declared)
    return value if declared.dtype is None else conform(name, value, declared.with_shape(None))[()]


def _is_container(value: Any) -> bool:
    is_sequence = isinstance(value, list) and all(isinstance(item, np.ndarray | dict) for item in value)
    return is_sequence or value is None or isinstance(value, dict)


def _check_shape(name: str, shape: tuple[int, ...], declared: TensorType) -> None:
    if declared.shape is None:
        return
    pairs = zip(shape, declared.shape, strict=False)
    if len(shape) != declared.rank or any(size != dim for size, dim in pairs if isinstance(dim, int)):
        raise InputError(f"input {name!r} must be {declared}, but has shape {list(shape)}")


def as_array(name: str, value: Any) -> Array:
    """`value` as an array of its own element type, in native byte order."""
    if type(value) is not np.ndarray and isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        raise InputError(f"input {name!r} has masked elements, which ONNX cannot express: fill them in")
    try:
        array = _read(value)
    except (ValueError, TypeError, BufferError, RuntimeError) as error:
        raise InputError(f"input {name!r} cannot be read as an array: {error}") from error
    if array.dtype.kind in "USTO":
        return _as_strings(name, array.astype(STRING, copy=False))
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def _read(value: Any) -> Array:
    if hasattr(value, "__dlpack__"):
        if not isinstance(value, np.ndarray) and str(getattr(value, "dtype", None)) == "torch.bfloat16":
            # PyTorch will not hand NumPy this type, but float32 holds each of its values exactly.
            return np.asarray(value.float()).astype(ml_dtypes.bfloat16)
        # DLPack comes second: through it, NumPy knows no bfloat16, and PyTorch drops a pending negation.
        with suppress(TypeError):
            if hasattr(value, "__array__"):
                return np.asarray(value)
        return np.from_dlpack(value)
    array = np.asarray(value)
    if isinstance(value, list | tuple | str | bytes):
        if array.dtype.kind in "US":  # NumPy has spelled out any numbers among them, and dropped trailing NULs.
            return np.array(value, STRING)
        if array.dtype == FLOAT64 and array.max(initial=0) >= 2**63:  # It also rounds a mix of int64 and uint64.
            exact = np.array(value, object)
            if all(type(each) is int and each >= 0 for each in exact.flat):
                return exact.astype(np.uint64)
    return array


def _as_strings(name: str, array: Array) -> Array:
    """NumPy also makes an array of objects from whatever it cannot read as numbers."""
    if all(isinstance(each, str) for each in array.flat):
        return array
    for each in array.flat:
        if not isinstance(each, str | bytes):
            raise InputError(f"input {name!r} holds {each!r:.80}, which fits no element type of its tensor")
    try:
        texts = [each.decode() if isinstance(each, bytes) else each for each in array.flat]
    except UnicodeDecodeError as error:
        raise InputError(f"input {name!r} holds {error.object!r:.80}, which is not UTF-8") from error
    return np.array(texts, STRING).reshape(array.shape)


def _convert(name: str, array: Array, dtype: DType) -> Array:
    """Floats may be rounded to another float type; any other conversion must keep every value."""
    refusal = f"input {name!r} must be {TensorType(dtype, array.shape)}, but is {array.dtype}"
    is_real = dtypes.is_float(array.dtype) or array.dtype.kind == "f"
    rounds = (is_real and dtypes.is_float(dtype)) or array.dtype.kind == dtype.kind == "c"
    if array.size and not (rounds or (dtypes.is_integer(array.dtype) and dtype != STRING)):
        raise InputError(refusal)
    with np.errstate(all="ignore"):
        converted = array.astype(dtype)
        if rounds:
            lost = np.isfinite(array) & ~np.isfinite(converted)
        else:
            lost = (converted.astype(array.dtype) != array) | ((array < 0) != (converted.real < 0))
    if lost.any():
        raise InputError(f"{refusal}, and its value {array[lost].flat[0]} does not fit")
    return converted
