"""From whatever the user has, a path, bytes or a proto, to a validated model in memory."""

from __future__ import annotations

import difflib
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import onnx

from sardonyx.errors import InputError, ModelError
from sardonyx.formats.container import SMALL_BYTES, ModelContainer
from sardonyx.formats.from_proto import ProtoReader, read_opsets
from sardonyx.formats.parsing import parse_bytes, parse_file
from sardonyx.formats.source_files import check_unchanged, is_regular
from sardonyx.formats.tensors import TensorReader, byte_count
from sardonyx.ir.dtypes import Array
from sardonyx.ir.graph import Graph, Link, Model, SourceFile
from sardonyx.ir.opsets import NEWEST, check_opsets

ModelSource: TypeAlias = str | os.PathLike[str] | bytes | onnx.ModelProto
Source: TypeAlias = ModelSource | ModelContainer | onnx.GraphProto | onnx.FunctionProto | onnx.NodeProto


def load(
    source: Source, opsets: Mapping[str, int] | None = None, functions: Iterable[onnx.FunctionProto] = ()
) -> Model:
    """The model in `source`. A graph or a node has no opsets of its own: it gets `opsets`, or the newest."""
    if not isinstance(opsets, Mapping | None):
        raise InputError(f"opsets must be a dict of versions by domain, such as {{'': 21}}, not {opsets!r:.80}")
    tensors = TensorReader(path_of(source))
    weights: Mapping[int, Array] = {}
    file = None
    if isinstance(source, str | os.PathLike):
        source, weights, file = parse_file(source, "apart")
    elif isinstance(source, ModelContainer):
        tensors = TensorReader(arrays=source.arrays)
        source = source.proto
    if not isinstance(source, onnx.GraphProto | onnx.FunctionProto | onnx.NodeProto):
        source = read_proto(source)
        functions = (*source.functions, *functions)
    own = NEWEST if isinstance(source, onnx.GraphProto | onnx.NodeProto) else read_opsets(source.opset_import)
    reader = ProtoReader({**own, **(opsets or {})}, tensors)
    check_opsets(reader.opsets)

    defaults: Mapping[str, Any] = {}
    if isinstance(source, onnx.NodeProto):
        node = reader.node(source)
        graph = Graph([node], tuple(dict.fromkeys(node.reads)), tuple(filter(None, node.outputs)))
    elif isinstance(source, onnx.FunctionProto):
        whole = reader.function(source)
        graph, defaults = whole.body, whole.defaults
    else:
        graph = reader.graph(source.graph if isinstance(source, onnx.ModelProto) else source, weights)
    definitions = [reader.function(function) for function in functions]
    metadata = {entry.key: entry.value for entry in source.metadata_props}
    return Model(graph, reader.opsets, definitions, defaults, _files_read(file, tensors), metadata)


def read_container(source: ModelSource) -> ModelContainer:
    """A copy of the proto in `source` with all its data, so that it depends on no file."""
    file, tensors = None, TensorReader(path_of(source))
    if isinstance(source, str | os.PathLike):
        proto, _, file = parse_file(source)
    else:
        proto = onnx.ModelProto()
        proto.CopyFrom(read_proto(source))
    container = ModelContainer(proto)
    container.gather(tensors)
    for tensor in proto.graph.initializer:
        if tensor.HasField("raw_data") and byte_count(tensor) >= SMALL_BYTES:
            container.put(tensor, tensors.dense(tensor))
    _files_read(file, tensors)
    return container.copy()


def _files_read(model: SourceFile | None, tensors: TensorReader) -> tuple[SourceFile, ...]:
    """Refuses a model that was saved again between the reading of one of its files and the next."""
    files = (model, *tensors.files) if model and is_regular(model) else ()
    if tensors.files:
        check_unchanged(files)
    return files


def check_closed(graph: Graph) -> None:
    """Refuse a top-level graph that reads a value which nothing defines."""
    for name in graph.captures:
        reader = next((str(node) for node in graph.nodes if name in node.reads), "the graph's output list")
        raise ModelError(f"{reader} reads {name!r}, which no node, input or initializer defines")


def check_assigned_once(graph: Graph) -> None:
    """Refuse a node that writes to an input or an initializer: readers could mean either value."""
    for each in graph.walk():
        given = {*each.inputs, *each.initializers} - {""}
        for node in each.nodes:
            for name in given.intersection(node.outputs):
                raise ModelError(f"{node} computes {name!r}, which is already an input or an initializer")


def check_names(graph: Graph, names: Iterable[str]) -> None:
    """Refuse a name, given by the user, that is not one of the graph's values."""
    for name in names:
        if not isinstance(name, str) or name not in graph.defined:
            raise InputError(f"the model has no value named {name!r}{_hint(name, graph.defined)}")


def check_attributes(graph: Graph, declared: Iterable[str], given: Mapping[str, Any]) -> None:
    """Refuse an attribute, given by the user, that is not `declared` and to which no node links."""
    if not isinstance(given, Mapping):
        raise InputError(f"attributes must be a dict by name, not {given!r:.80}")
    values = (value for each in graph.walk() for node in each.nodes for value in node.attributes.values())
    known = {*declared, *(value.name for value in values if isinstance(value, Link))}
    for name in given:
        if name not in known:
            hint = _hint(name, known) or f"; it has {sorted(known) or 'none'}"
            raise InputError(f"the model has no attribute named {name!r}{hint}")


def _hint(name: str, known: Iterable[str]) -> str:
    nearest = difflib.get_close_matches(str(name), known, 1)
    return f"; did you mean {nearest[0]!r}?" if nearest else ""


def path_of(source: Source) -> Path | None:
    return Path(source) if isinstance(source, str | os.PathLike) else None


def read_proto(source: ModelSource) -> onnx.ModelProto:
    """The proto in `source`, binary or ONNX text, without its external data. A proto is returned as it is."""
    if isinstance(source, onnx.ModelProto):
        return source
    if isinstance(source, bytes | bytearray | memoryview):
        return parse_bytes(bytes(source), "the given data")
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"a model is a path, bytes or a ModelProto, not {type(source).__name__}")
    return parse_file(source).proto
