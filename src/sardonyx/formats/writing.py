"""Values to files, in the formats that `reading` reads."""

from __future__ import annotations

import json
import math
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import safetensors
import safetensors.numpy
from google.protobuf.message import EncodeError

from sardonyx.errors import Error, InputError, WriteError
from sardonyx.formats.atomic import replacing, replacing_together
from sardonyx.formats.reading import FORMATS
from sardonyx.formats.tables.results import columns_of, is_result_file, writing_table
from sardonyx.ir import dtypes
from sardonyx.ir.dtypes import Array
from sardonyx.ir.types import type_of


def write_values(path: Path, values: Mapping[str, Any], stem: str = "output") -> None:
    """Write in the format that the suffix names. With none, `path` is a folder of `stem`_0.pb and so on."""
    try:
        if path.is_dir() or not path.suffix:
            path.mkdir(parents=True, exist_ok=True)
            _write_folder(path, values, stem)
        elif is_result_file(path):
            with writing_table(path) as append:
                append(columns_of(values))
        else:
            with replacing(path) as temporary:
                _write_file(temporary, path.suffix.lower(), values)
    except Error:
        raise
    except OSError as error:
        raise WriteError(f"cannot write {str(path)!r}: {error.strerror or error}") from error
    except EncodeError as error:
        raise InputError(f"cannot write {str(path)!r}: a .pb file ends at 2 GB; use .npz or .safetensors") from error
    except (ValueError, TypeError, safetensors.SafetensorError) as error:
        raise InputError(f"cannot write {str(path)!r}: {error}") from error


def to_json(value: Any) -> Any:
    """`value` in strict JSON, which has no NaN or infinity: these become strings."""
    if isinstance(value, np.ndarray):
        name = "string" if value.dtype == dtypes.STRING else value.dtype.name
        return {"dtype": name, "shape": list(value.shape), "values": to_json(value.ravel().tolist())}
    if isinstance(value, np.generic):
        return to_json(value.item())
    if isinstance(value, list | tuple):
        return [to_json(item) for item in value]
    if isinstance(value, dict):
        return {str(key): to_json(item) for key, item in value.items()}
    if isinstance(value, complex) or (isinstance(value, float) and not math.isfinite(value)):
        return str(value)
    return value


def _write_folder(folder: Path, values: Mapping[str, Any], stem: str) -> None:
    if values:
        with replacing_together([folder / f"{stem}_{index}.pb" for index in range(len(values))]) as temporaries:
            for temporary, (name, value) in zip(temporaries, values.items(), strict=True):
                temporary.write_bytes(_serialize(name, value))


def _write_file(path: Path, suffix: str, values: Mapping[str, Any]) -> None:
    if suffix in (".npy", ".pb") and len(values) != 1:
        raise ValueError(f"{suffix} holds one value, but there are {len(values)}; use .npz or a folder")
    match suffix:
        case ".pb":
            path.write_bytes(_serialize(*next(iter(values.items()))))
        case ".npy":
            with path.open("wb") as file:
                np.save(file, _for_numpy(*next(iter(values.items()))), allow_pickle=False)
        case ".npz":
            _write_archive(path, {name: _for_numpy(name, value) for name, value in values.items()})
        case ".safetensors":
            safetensors.numpy.save_file({name: _tensor(name, value) for name, value in values.items()}, path)
        case ".json":
            path.write_text(json.dumps({name: to_json(value) for name, value in values.items()}), "utf-8")
        case _:
            raise ValueError(f"its format is not known; use {FORMATS}")


def _write_archive(path: Path, arrays: Mapping[str, Array]) -> None:
    """`np.savez` takes names as keywords, so it cannot store one called "file"."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)


def _serialize(name: str, value: Any) -> bytes:
    if isinstance(value, list):
        return bytes(onnx.numpy_helper.from_list(value, name).SerializeToString())
    if isinstance(value, dict):
        return bytes(onnx.numpy_helper.from_dict(value, name).SerializeToString())
    if value is None:
        return bytes(onnx.numpy_helper.from_optional(None, name).SerializeToString())
    return bytes(onnx.numpy_helper.from_array(value, name).SerializeToString())


def _tensor(name: str, value: Any) -> Array:
    if not isinstance(value, np.ndarray):
        raise ValueError(f"{name!r} is a {type_of(value)}, which this format cannot hold; use .json or a folder")
    return np.asarray(value, order="C")


def _for_numpy(name: str, value: Any) -> Array:
    array = _tensor(name, value)
    if array.dtype == dtypes.STRING:
        return array.astype(str)
    if array.dtype.isbuiltin == 2:  # NumPy would store the types of ml_dtypes as nameless bytes.
        raise ValueError(f"{name!r} is {array.dtype}, which this format cannot hold; use .json or a folder")
    return array
