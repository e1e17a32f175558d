"""Reading a model's file so that each large weight is copied once, from the disk into its own array.

Parsing the whole file would hold its bytes, the proto's copy and the arrays all at once. So this walks protobuf's
wire format down to `graph.initializer.raw_data`, and leaves everything else to protobuf. The file is read and
not mapped, because people overwrite a model that is in use.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from io import BufferedReader

import onnx
from google.protobuf.message import DecodeError

from sardonyx.formats.alignment import weight_bytes
from sardonyx.ir.dtypes import Array

#: Smaller messages are not worth looking into.
LARGE = 16 << 10
_VARINT, _DELIMITED = 0, 2
_FIXED_WIDTHS = {1: 8, 5: 4}


class SplitModel:
    """A model's proto without its large weights, and their bytes by position among the graph's initializers.

    With `skip_weights`, those bytes are not read at all.
    """

    def __init__(self, file: BufferedReader, size: int, *, skip_weights: bool = False) -> None:
        self._skip_weights = skip_weights
        self.weights: dict[int, Array] = {}
        self._file = file
        self._initializers = 0
        self.proto = onnx.ModelProto.FromString(self._message(size, onnx.ModelProto.GRAPH_FIELD_NUMBER, self._graph))

    def _graph(self, size: int) -> bytes:
        return self._message(size, onnx.GraphProto.INITIALIZER_FIELD_NUMBER, self._tensor)

    def _tensor(self, size: int) -> bytes:
        self._initializers += 1
        if size < LARGE:
            return self._file.read(size)
        return self._message(size, onnx.TensorProto.RAW_DATA_FIELD_NUMBER, self._raw_data)

    def _raw_data(self, size: int) -> bytes:
        if self._skip_weights:
            self._file.seek(size, os.SEEK_CUR)
            return b""
        data = self.weights[self._initializers - 1] = weight_bytes(size)
        if self._file.readinto(data.data) != size:
            raise DecodeError("it got shorter while it was being read")
        return b""

    def _message(self, size: int, number: int, rewrite: Callable[[int], bytes]) -> bytes:
        """The next `size` bytes, with the content of each field `number` replaced by what `rewrite` reads."""
        pieces = []
        end = self._file.tell() + size
        while self._file.tell() < end:
            if number == onnx.GraphProto.INITIALIZER_FIELD_NUMBER and (run := self._small_fields(end, number)):
                pieces.append(run)
                continue
            key = self._varint()
            if not key >> 3:
                raise DecodeError("it has a field numbered 0")
            pieces.append(_encode(key))
            kind = key & 7
            if kind == _VARINT:
                pieces.append(_encode(self._varint()))
            elif kind in _FIXED_WIDTHS:
                pieces.append(self._file.read(_FIXED_WIDTHS[kind]))
            elif kind == _DELIMITED:
                length = self._varint()
                if (missing := self._file.tell() + length - end) > 0:
                    raise DecodeError(f"a field runs {missing:,} bytes past its end")
                content = rewrite(length) if key >> 3 == number else self._file.read(length)
                pieces += (_encode(len(content)), content)
            else:
                raise DecodeError(f"it has a field of wire type {kind}")
        if self._file.tell() != end:
            raise DecodeError("a field runs past its end")
        return b"".join(pieces)

    def _small_fields(self, end: int, number: int) -> bytes:
        """The short delimited fields that come next in the file's buffer, unchanged. A graph has thousands."""
        data, position = self._file.peek()[: end - self._file.tell()], 0
        while position + 3 <= len(data):
            key, low, high = data[position : position + 3]
            after = position + (2 + low if low < 128 else 3 + (low - 128) + (high << 7))
            if key & 135 != _DELIMITED or key < 8 or (low & high) >= 128 or after > len(data):
                break
            self._initializers += key >> 3 == number
            position = after
        return self._file.read(position)

    def _varint(self) -> int:
        number = 0
        for shift in range(0, 70, 7):
            if not (byte := self._file.read(1)):
                break
            number |= (byte[0] & 127) << shift
            if byte[0] < 128:
                return number
        raise DecodeError("a number in it has no end")


def _encode(number: int) -> bytes:
    return bytes((number,)) if number < 128 else bytes((number & 127 | 128,)) + _encode(number >> 7)
