"""From a file or bytes to a `ModelProto`, or to an error that says what the content is instead."""

from __future__ import annotations

import codecs
import itertools
import os
import re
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
_NOT_MODELS = {
    rb"\Z": "is empty",
    rb"(?i)<(!doctype|html|head|body|\?xml|!--)": "is a web page, not an ONNX model: download the raw file",
    rb"version https://git-lfs": "is a Git LFS pointer, not the model itself: run `git lfs pull`",
    rb"PK\x03\x04": "is a zip archive, as PyTorch's and Keras's checkpoints are, not an ONNX model",
    rb"\x1f\x8b": "is compressed with gzip: unpack it first",
    rb"\x93NUMPY": "is a NumPy array, not an ONNX model",
    rb'\{\s*"': "is JSON; a model must be binary or in ONNX's own text form",
    rb"ir_version:": "is in protobuf's text format; a model must be binary or in ONNX's own text form",
    rb"GGUF": "is a GGUF file, not an ONNX model",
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
    head = data[:_HEAD_BYTES].removeprefix(codecs.BOM_UTF8).lstrip()
    for pattern, complaint in _NOT_MODELS.items():
        if re.match(pattern, head):
            raise ModelError(f"{where} {complaint}")
    return head.startswith((b"<", b"#", codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))


def _parse_text(data: bytes, where: str) -> onnx.ModelProto:
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = data.decode("utf-16" if is_wide else "utf-8-sig")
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
    except (DecodeError, UnicodeDecodeError) as error:
        raise ModelError(f"cannot parse {where}: it is truncated, damaged or not an ONNX model ({error})") from error


def _with_graph(proto: onnx.ModelProto, where: str) -> onnx.ModelProto:
    if not proto.HasField("graph"):
        raise ModelError(f"there is no graph in {where}: it is truncated or not an ONNX model")
    return proto
