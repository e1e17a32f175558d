"""Converts the arguments of `ReferenceEvaluator` to protos and classes."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import onnx
from google.protobuf.message import DecodeError

from sardonyx.compat.reference._errors import error, onnx_classes
from sardonyx.compat.reference.op_run import OpRun
from sardonyx.errors import ModelError
from sardonyx.formats.container import ModelContainer
from sardonyx.formats.load import path_of, read_proto
from sardonyx.formats.tensors import TensorReader
from sardonyx.ir.opsets import NEWEST


def proto_of(source: Any) -> Any:
    """The proto in a file or in bytes, with its external data; anything else as it is."""
    if not isinstance(source, str | bytes | os.PathLike):
        return source
    try:
        model = read_proto(source)
    except ModelError as cause:
        raise error(
            type(cause.__cause__) if isinstance(cause.__cause__, OSError) else DecodeError, str(cause)
        ) from cause
    if (path := path_of(source)) is None:
        return model
    container = ModelContainer(model)
    try:
        container.gather(TensorReader(path))
    except ModelError as cause:
        raise error(onnx.checker.ValidationError, f"cannot read the external data of {source!r}: {cause}") from cause
    return container.inline() if container.arrays else model


def opsets_of(proto: Any, given: dict[str, int] | None) -> dict[str, int]:
    match proto:
        case onnx.ModelProto() | onnx.FunctionProto():
            if given is not None:
                raise error(ValueError, f"opsets must be None for a {type(proto).__name__}, which has its own")
            return {entry.domain: entry.version for entry in proto.opset_import}
        case onnx.GraphProto():
            if not isinstance(given, dict):
                raise error(TypeError, "opsets must be a dictionary for a GraphProto")
            return given
        case onnx.NodeProto():
            return {proto.domain: 1 if proto.domain else NEWEST[""]}
    raise error(TypeError, f"a model, graph, function or node is expected, not {type(proto).__name__}")


def classes_by_name(new_ops: Iterable[Any]) -> dict[tuple[str, str], Any]:
    """The user's operators by domain and name. Of two with the same, the first counts."""
    found: dict[tuple[str, str], Any] = {}
    for each in new_ops:
        if (domain := getattr(each, "op_domain", None)) is None:
            raise error(AttributeError, f"{each!r} in new_ops must define the attribute 'op_domain'")
        if not (isinstance(each, type) and issubclass(each, (OpRun, *onnx_classes("OpRun")))):
            raise error(TypeError, f"{each!r} in new_ops must be a subclass of OpRun")
        found.setdefault((domain, each.__name__), each)
    return found


def function_key(domain: str, name: str, overload: str) -> tuple[str, ...]:
    return (domain, name, overload) if overload else (domain, name)


def callees_first(functions: Sequence[Any]) -> list[tuple[tuple[str, ...], Any]]:
    """Functions, as protos or evaluators, with their keys. Each comes after those that it calls."""
    pending = {}
    for each in functions:
        proto = getattr(each, "proto_", each)
        if not isinstance(proto, onnx.FunctionProto):
            raise error(TypeError, f"a function is a FunctionProto or an evaluator of one, not {type(each).__name__}")
        pending[function_key(proto.domain, proto.name, proto.overload)] = each
    ordered = []

    def visit(key: tuple[str, ...]) -> None:
        if (function := pending.pop(key, None)) is not None:
            for node in _all_nodes(function.node) if isinstance(function, onnx.FunctionProto) else ():
                visit(function_key(node.domain, node.op_type, node.overload))
            ordered.append((key, function))

    for key in list(pending):
        visit(key)
    return ordered


def _all_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        for attribute in node.attribute:
            yield from _all_nodes(attribute.g.node)
