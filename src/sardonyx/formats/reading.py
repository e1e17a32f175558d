"""Values from files. No format is read through pickle."""

from __future__ import annotations

import difflib
import json
import math
import re
import tokenize
import zipfile
import zlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import onnx
import safetensors
from google.protobuf.message import DecodeError

from sardonyx.errors import InputError
from sardonyx.formats.feeds import conform
from sardonyx.formats.pictures import files_under, has_picture_suffix
from sardonyx.formats.tables.files import TABLE_FORMATS, is_table_file, open_table, without_repeats
from sardonyx.formats.tables.inputs import TableInputs
from sardonyx.formats.tensors import TensorReader
from sardonyx.ir import dtypes
from sardonyx.ir.graph import Graph
from sardonyx.ir.types import UNKNOWN, MapType, OptionalType, SequenceType, TensorType, ValueType

FORMATS = f".npz, .npy, .pb, .safetensors, .json, a folder of ONNX test data, or a table: {TABLE_FORMATS}"

_SMALL_FLOATS = {
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E4M3FNUZ": ml_dtypes.float8_e4m3fnuz,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "F8_E5M2FNUZ": ml_dtypes.float8_e5m2fnuz,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
}
_MALFORMED = (
    ValueError,
    TypeError,
    EOFError,
    OverflowError,
    MemoryError,
    RuntimeError,  # Nesting too deep, and archives that are encrypted or compressed in an unknown way.
    tokenize.TokenError,  # A damaged header of an .npy file.
    DecodeError,
    zipfile.BadZipFile,
    zlib.error,
    safetensors.SafetensorError,
)


def required_inputs(graph: Graph) -> dict[str, ValueType]:
    """The declared type of each input that has no initializer."""
    return {name: graph.types.get(name, UNKNOWN) for name in graph.inputs if name not in graph.initializers}


def read_feeds(graph: Graph, sources: Iterable[str]) -> dict[str, Any]:
    """The feeds in `sources`, each a path or NAME=PATH, in their declared types.

    Values without a name go to the inputs in order.
    """
    inputs, known = required_inputs(graph), graph.defined
    feeds: dict[str, Any] = {}
    for source in sources:
        name, path = split_source(source, known)
        if is_table_file(path):
            unfed = [each for each in inputs if each not in feeds]
            values = _read_table(path, TableInputs(graph, [name] if name else unfed))
        elif name is None:
            values = read_values(path, inputs, taken=feeds)
        else:
            values = read_values(path, {name: graph.types.get(name, UNKNOWN)}, alone=True)
        for name, value in values.items():
            if name not in known:
                nearest = difflib.get_close_matches(name, inputs, 1) or inputs
                raise InputError(
                    f"{source!r} gives {name!r}, which the model lacks; it has {', '.join(map(repr, nearest))}"
                )
            if name in feeds:
                raise InputError(f"input {name!r} is given twice, the second time by {source!r}")
            feeds[name] = conform(name, value, graph.types.get(name, UNKNOWN) if name in graph.inputs else UNKNOWN)
    return feeds


def read_values(
    path: Path, expected: Mapping[str, ValueType], taken: Iterable[str] = (), alone: bool = False
) -> dict[str, Any]:
    """The values in a file or a test-data folder, by name.

    `expected` names and types the values that a format does not; a lone value goes to the first that is not
    `taken`. With `alone`, the file holds just that value, whatever it calls it.
    """
    free = next((name for name in expected if name not in taken), None)
    try:
        values = _read_folder(path, expected) if path.is_dir() else _read_file(path, expected, free)
    except OSError as error:
        raise InputError(f"cannot read {str(path)!r}: {error.strerror or error}") from error
    except _MALFORMED as error:
        raise InputError(f"cannot read {str(path)!r}: {error}") from error
    if not alone and "" not in values:
        return values
    if free is None:
        raise InputError(f"{str(path)!r} holds a value without a name, and every input already has one")
    if free not in values and len(values) != 1:
        raise InputError(f"{str(path)!r} holds {len(values)} values, and none is named {free!r}")
    return {free: values[free] if free in values else next(iter(values.values()))}


def holds_examples(source: str) -> bool:
    """Whether a [NAME=]PATH is a table, a picture or a folder of pictures, and so can be read in batches."""
    path = Path(source)
    if path.is_dir():
        is_test_data = any(path.glob("*.pb")) or (path / "test_data_set_0").is_dir()
        return not is_test_data and any(map(has_picture_suffix, files_under(path)))
    return is_table_file(path) or has_picture_suffix(path)


def split_source(source: str, known: frozenset[str]) -> tuple[str | None, Path]:
    """The parts of [NAME=]PATH. Both may hold "=", so the names of the model and the files that exist decide."""
    if "=" not in source or Path(source).exists():
        return None, Path(source)
    name = max((name for name in known if source.startswith(f"{name}=")), key=len, default=source.split("=")[0])
    return name, Path(source[len(name) + 1 :]).expanduser()


def _read_table(path: Path, inputs: TableInputs) -> dict[str, Any]:
    with open_table(path, inputs.names) as table:
        columns = inputs.match(table.header)
        return concatenated([inputs.of_rows(rows, columns) for rows in table.batches(4096)])


def concatenated(batches: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """The rows of all batches, by name."""
    try:
        return {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}
    except ValueError as error:
        raise InputError(f"the rows do not all have one shape: {error}") from error


def _read_file(path: Path, expected: Mapping[str, ValueType], free: str | None) -> dict[str, Any]:
    """A value that has no name is under ""."""
    match path.suffix.lower():
        case ".npy" | ".npz":
            return _read_numpy(path)
        case ".safetensors":
            return _read_safetensors(path)
        case ".pb":
            name, value = _read_proto(path, expected.get(free or "", UNKNOWN))
            return {name if name in expected else "": value}
        case ".json":
            return _read_json(path, expected)
    path.stat()
    raise ValueError(f"its format is not known; use {FORMATS}")


def _read_numpy(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        if not file.peek(8).startswith((b"\x93NUMPY", b"PK")):  # NumPy would advise unpickling it.
            raise ValueError("it is empty, damaged or not one of NumPy's files")
        loaded = np.load(file, allow_pickle=False)
        values = {"": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    for name, value in values.items():
        if not isinstance(value, np.ndarray):
            raise ValueError(f"its member {name!r} is not an array")
    return values


def _read_safetensors(path: Path) -> dict[str, Any]:
    """The library's NumPy loader lacks the 8-bit floats, so those are made from their bytes."""
    with safetensors.safe_open(path, "numpy") as file:
        names = file.keys()
        kinds = {name: file.get_slice(name).get_dtype() for name in names}
        for name, kind in kinds.items():
            if kind.startswith(("F4", "F6", "F8")) and kind not in _SMALL_FLOATS:
                raise ValueError(f"the element type {kind} of {name!r} is not supported")
        values = {name: file.get_tensor(name) for name, kind in kinds.items() if kind not in _SMALL_FLOATS}
    if len(values) < len(kinds):
        for name, entry in safetensors.deserialize(path.read_bytes()):  # type: ignore[no-untyped-call]
            if name not in values:
                values[name] = np.frombuffer(entry["data"], _SMALL_FLOATS[kinds[name]]).reshape(entry["shape"])
    return values


def _read_folder(folder: Path, expected: Mapping[str, ValueType]) -> dict[str, Any]:
    if (folder / "test_data_set_0").is_dir():
        folder /= "test_data_set_0"
    numbered = {int(found[1]): path for path in folder.iterdir() if (found := re.match(r"input_(\d+)\.pb$", path.name))}
    if not numbered:
        raise ValueError("it has no input_0.pb")
    names, values = list(expected), {}
    for index, path in sorted(numbered.items()):
        by_position = names[index] if index < len(names) else path.stem
        name, value = _read_proto(path, expected.get(by_position, UNKNOWN))
        name = name if name in expected or (name and index >= len(names)) else by_position
        if name in values:
            raise ValueError(f"two of its files are for input {name!r}")
        values[name] = value
    return values


def _read_proto(path: Path, declared: ValueType) -> tuple[str, Any]:
    """The bytes do not say which message they are, so the declared type has to."""
    data = path.read_bytes()
    if isinstance(declared, SequenceType):
        sequence = onnx.SequenceProto.FromString(data)
        return sequence.name, onnx.numpy_helper.to_list(sequence)
    if isinstance(declared, OptionalType):
        optional = onnx.OptionalProto.FromString(data)
        return optional.name, onnx.numpy_helper.to_optional(optional)
    if isinstance(declared, MapType):
        mapping = onnx.MapProto.FromString(data)
        return mapping.name, onnx.numpy_helper.to_dict(mapping)
    tensor = onnx.TensorProto.FromString(data)
    return tensor.name, TensorReader(path).dense(tensor)


def _read_json(path: Path, expected: Mapping[str, ValueType]) -> dict[str, Any]:
    try:
        document = json.loads(path.read_bytes(), object_pairs_hook=without_repeats, parse_float=_finite)
    except json.JSONDecodeError as error:
        if not error.doc.strip():
            raise ValueError("it is empty") from error
        nearby = error.doc[max(error.pos - 10, 0) : error.pos + 20]
        place = f"line {error.lineno}, column {error.colno}, near {nearby!r}"
        raise ValueError(f"it is not valid JSON at {place}: {error.msg}") from error
    if not isinstance(document, dict) or _is_spelled_out(document):
        return {"": _from_json(path.name, document, UNKNOWN)}
    if isinstance(document.get("inputs"), dict) and "inputs" not in expected:
        document = document["inputs"]
    return {name: _from_json(name, value, expected.get(name, UNKNOWN)) for name, value in document.items()}


def _finite(text: str) -> float:
    if math.isinf(number := float(text)):
        raise ValueError(f"the number {text:.40} is too large for any element type")
    return number


def _is_spelled_out(value: Any) -> bool:
    return isinstance(value, dict) and value.keys() == {"dtype", "shape", "values"}


def _from_json(name: str, value: Any, declared: ValueType) -> Any:
    """Nested lists are left for `conform`; {"dtype", "shape", "values"} says exactly which tensor is meant."""
    if _is_spelled_out(value):
        dtype = dtypes.STRING if value["dtype"] == "string" else np.dtype(value["dtype"])
        items = np.array(value["values"], object).ravel().tolist()
        if dtypes.is_float(dtype):  # JSON has no NaN or infinity, so these come as strings.
            elements = np.array([float(each) for each in items])
        else:
            is_exact = dtype.kind in "cO" or (dtype.kind in "iu" and all(type(each) is int for each in items))
            elements = np.array(items, dtype if is_exact else None)
        return conform(name, elements.reshape(value["shape"]), TensorType(dtype))
    if isinstance(value, list) and any(map(_is_spelled_out, value)):
        return [_from_json(name, item, UNKNOWN) for item in value]
    if isinstance(declared, TensorType) and declared.dtype is not None and declared.dtype != dtypes.STRING:
        for element in np.array(value, object).flat:
            if element is None or isinstance(element, str):
                raise ValueError(f"{name!r} must hold numbers, but holds {json.dumps(element):.40}")
    if isinstance(value, dict) and isinstance(declared, MapType) and declared.key != dtypes.STRING:
        return {int(key): item for key, item in value.items()}
    return value
