"""Writing the user's own model again, with new weights."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np
import onnx

from sardonyx.errors import InputError, UnsupportedError
from sardonyx.formats.atomic import check_writable, replacing
from sardonyx.formats.tensors import TensorReader
from sardonyx.ir.dtypes import Array
from sardonyx.ir.graph import Graph
from sardonyx.training.weights import stored_tensors

#: Protocol buffers end at 2 GiB.
_LARGEST_FILE = 2**31 - 2**20
#: Tensors below this size stay in the model's file, where shape inference can read them.
_SMALL_BYTES = 1024
#: External tensors start at page boundaries, so that they can be mapped into memory.
_PAGE = 4096

_DATA_FIELDS = ("raw_data", "float_data", "double_data", "int32_data", "int64_data", "uint64_data", "external_data")


class Template:
    """The model without its large tensors, which the trainer holds anyway, and without those that it changes."""

    def __init__(self, source: onnx.ModelProto, folder: Path | None, graph: Graph, changing: Iterable[str]) -> None:
        changing = set(changing)
        for sparse in source.graph.sparse_initializer:
            if sparse.values.name in changing:
                raise UnsupportedError(
                    f"{sparse.values.name!r} is stored as a sparse tensor: leave it out of trainable"
                )
        self._frozen = {
            name: array
            for name, array in stored_tensors(graph).items()
            if name not in changing and array.nbytes >= _SMALL_BYTES and array.dtype != object
        }
        proto = onnx.ModelProto()
        proto.CopyFrom(source)
        for name, tensor in _stored(proto):
            if name in changing or name in self._frozen:
                _empty(tensor)
        TensorReader(folder).bring_inline(proto)  # The new file may lie in another folder.
        self._skeleton = proto.SerializeToString()

    def write(self, path: Path, changed: Mapping[str, Array], external: bool | None) -> None:
        check_writable(path)
        proto = onnx.ModelProto.FromString(self._skeleton)
        arrays = {**self._frozen, **changed}
        gaps = [(tensor, arrays[name]) for name, tensor in _stored(proto) if name in arrays]
        size = len(self._skeleton) + sum(array.nbytes for _, array in gaps)
        if external is None:
            external = size > _LARGEST_FILE
        elif not external and size > _LARGEST_FILE:
            raise InputError(f"the model has {size:,} bytes, but one ONNX file ends at 2 GB: allow external_data")
        data_path = _write_external(path, [gap for gap in gaps if gap[1].nbytes >= _SMALL_BYTES]) if external else None
        try:
            for tensor, array in gaps:
                if not tensor.external_data:
                    tensor.raw_data = _raw(array)
            with replacing(path) as temporary:
                temporary.write_bytes(proto.SerializeToString())
        except BaseException:
            if data_path:
                data_path.unlink()
            raise
        if data_path:
            for other in path.parent.iterdir():
                if other != data_path and re.fullmatch(rf"{re.escape(path.name)}(\.\d+)?\.data", other.name):
                    other.unlink()


def _write_external(path: Path, gaps: Iterable[tuple[onnx.TensorProto, Array]]) -> Path:
    """The data gets a name that is not in use: the previous model must stay whole until the new one is."""
    names = (f"{path.name}{f'.{serial}' if serial else ''}.data" for serial in itertools.count())
    data_path = next(each for each in map(path.with_name, names) if not each.exists())
    with replacing(data_path) as temporary, temporary.open("wb") as file:
        for tensor, array in gaps:
            file.write(bytes(-file.tell() % _PAGE))
            offset = file.tell()
            # Elements smaller than a byte must be packed; the rest is written without a copy.
            length = file.write(_raw(array) if array.itemsize == 1 else np.ravel(array).view(np.uint8).data)
            tensor.data_location = onnx.TensorProto.EXTERNAL
            for key, value in (("location", data_path.name), ("offset", offset), ("length", length)):
                tensor.external_data.add(key=key, value=str(value))
    return data_path


def _raw(array: Array) -> bytes:
    return onnx.numpy_helper.from_array(array).raw_data


def _empty(tensor: onnx.TensorProto) -> None:
    for field in (*_DATA_FIELDS, "data_location"):
        tensor.ClearField(field)


def _stored(proto: onnx.ModelProto) -> Iterator[tuple[str, onnx.TensorProto]]:
    """The places of `stored_tensors` in the proto."""
    yield from ((tensor.name, tensor) for tensor in proto.graph.initializer)
    for node in proto.graph.node:
        if node.op_type == "Constant" and node.domain in ("", "ai.onnx"):
            yield from ((node.output[0], attribute.t) for attribute in node.attribute if attribute.name == "value")
