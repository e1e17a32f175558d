"""From a file or bytes to a `ModelProto`, or to an error that says what the content is instead."""

from __future__ import annotations

import itertools
import os
import re
import string
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Literal, NamedTuple

import onnx
import onnx.parser
from google.protobuf.message import DecodeError

from sardonyx.errors import ModelError
from sardonyx.formats.source_files import open_source
from sardonyx.formats.wire import LARGE, SplitModel
from sardonyx.ir.dtypes import Array
from sardonyx.ir.graph import SourceFile

_HEAD_BYTES = 256
#: What is often mistaken for a model: binary files by their first bytes, and text by how it starts.
_OTHER_BINARIES = {
    b"PK\x03\x04": "is a zip archive, as PyTorch's and Keras's checkpoints are, not an ONNX model",
    b"\x1f\x8b": "is compressed with gzip: unpack it first",
    b"\x93NUMPY": "is a NumPy array, not an ONNX model",
    b"GGUF": "is a GGUF file, not an ONNX model",
}
_OTHER_TEXTS = {
    r"\Z": "is empty",
    r"(?i)<(!doctype|html|head|body|\?xml|!--)": "is a web page, not an ONNX model: download the raw file",
    r"version https://git-lfs": "is a Git LFS pointer, not the model itself: run `git lfs pull`",
    r'\{\s*"': "is JSON; a model must be binary or in ONNX's own text form",
    r"ir_version:": "is in protobuf's text format; a model must be binary or in ONNX's own text form",
}
#: onnx's text parser recurses in native code. Protobuf would not accept a model this deep in any case.
_MOST_BRACKETS = 200


class ParsedFile(NamedTuple):
    proto: onnx.ModelProto
    #: The bytes of the initializers that were read apart from the proto, by position.
    weights: Mapping[int, Array]
    source: SourceFile


def parse_file(path: str | os.PathLike[str], weights: Literal["inline", "apart", "skip"] = "inline") -> ParsedFile:
    """`weights` says what becomes of the bytes of large initializers in a binary file."""
    where = repr(os.fspath(path))
    try:
        with open_source(path) as (file, source):
            size = source.status.st_size
            if weights == "inline" or size < LARGE or _is_text(file.peek(_HEAD_BYTES), where):
                return ParsedFile(parse_bytes(file.read(), where), {}, source)
            with _parsing(where):
                model = SplitModel(file, size, skip_weights=weights == "skip")
            return ParsedFile(_with_graph(model.proto, where), model.weights, source)
    except OSError as error:
        raise ModelError(f"cannot read {where}: {error.strerror}") from error


def parse_bytes(data: bytes, where: str) -> onnx.ModelProto:
    is_text = _is_text(data, where)
    with _parsing(where):
        return _with_graph(_parse_text(data, where) if is_text else onnx.ModelProto.FromString(data), where)


def _is_text(data: bytes, where: str) -> bool:
    """Whether the model is ONNX text. Refuses what is often mistaken for a model."""
    head = data[:_HEAD_BYTES].decode("utf-8-sig", "replace").lstrip(string.whitespace)
    for signature, complaint in _OTHER_BINARIES.items():
        if data.startswith(signature):
            raise ModelError(f"{where} {complaint}")
    for pattern, complaint in _OTHER_TEXTS.items():
        if re.match(pattern, head):
            raise ModelError(f"{where} {complaint}")
    return head.startswith(("<", "#"))


def _parse_text(data: bytes, where: str) -> onnx.ModelProto:
    text = data.decode("utf-8-sig")
    if "\0" in text:  # onnx's parser would stop there.
        raise ModelError(f"{where} holds NUL characters: save it as UTF-8 text")
    steps = (1 if bracket in "({" else -1 for bracket in re.findall(r'"(?:\\.|[^"\\])*"|#.*|([(){}])', text) if bracket)
    if max(itertools.accumulate(steps), default=0) > _MOST_BRACKETS:
        raise ModelError(f"{where} nests brackets more than {_MOST_BRACKETS} deep")
    try:
        return onnx.parser.parse_model(text)
    except (onnx.parser.ParseError, ValueError, IndexError, RuntimeError) as error:
        reason = error.args[0].decode(errors="replace") if isinstance(error.args[0], bytes) else str(error)
        raise ModelError(f"cannot parse {where} as ONNX text: {' '.join(reason.split()):.400}") from error


@contextmanager
def _parsing(where: str) -> Iterator[None]:
    try:
        yield
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ModelError(f"cannot parse {where}: line {line} is not UTF-8; save the file as UTF-8") from error
    except DecodeError as error:
        reason = "it is truncated, damaged or not an ONNX model, which is binary or else text saved as UTF-8"
        raise ModelError(f"cannot parse {where}: {reason} ({error})") from error


def _with_graph(proto: onnx.ModelProto, where: str) -> onnx.ModelProto:
    if not proto.HasField("graph"):
        raise ModelError(f"there is no graph in {where}: it is truncated or not an ONNX model")
    return proto
