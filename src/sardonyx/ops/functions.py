"""Operators whose meaning is a function body: a model's own functions, and those of the standard."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import onnx

from sardonyx.errors import ModelError
from sardonyx.graph.builder import Builder, Value
from sardonyx.graph.from_proto import ProtoReader
from sardonyx.graph.ir import Function, Node
from sardonyx.graph.opsets import NEWEST
from sardonyx.graph.to_proto import write_node, write_type
from sardonyx.graph.types import Unknown
from sardonyx.ops.operator import Operator
from sardonyx.ops.schema import Schema, spell


def define_function(function: Function) -> type[Operator]:
    """The definition of a model's local function."""

    class LocalFunction(Operator):
        op_type = function.name
        domain = function.domain

        def __init__(self, node: Node) -> None:
            # The attributes are for the body alone, and the function replaces any schema of the same name.
            self.node, self.schema, self.is_outdated = node, None, False
            self.attributes = {**function.defaults, **node.attributes}
            for what, given, formal in (
                ("inputs", node.inputs, function.body.inputs),
                ("outputs", node.outputs, function.body.outputs),
            ):
                if len(given) > len(formal):
                    raise ModelError(f"it has {len(given)} {what}, but the function has {len(formal)}")

        def decompose(self, b: Builder, *inputs: Value | None) -> tuple[Value, ...]:
            return tuple(b.inline(function.body, inputs, self.attributes))

    return LocalFunction


class StandardFunction(Operator):
    """An operator that decomposes into the function body which its schema gives."""

    def decompose(self, *builder_and_inputs: Any, **context: Any) -> Any:
        b, *inputs = builder_and_inputs
        assert self.schema is not None
        if self.schema.source.has_context_dependent_function:  # type: ignore[attr-defined]
            if any(each is not None and spell(each.type) is None for each in inputs):
                raise Unknown("element type")
            types = (b"" if each is None else write_type(each.type).SerializeToString() for each in inputs)
            function = _body(self.schema, write_node(self.node).SerializeToString(), tuple(types))
        else:
            function = _body(self.schema)
        return tuple(b.inline(function.body, inputs, self.attributes))


@lru_cache(maxsize=256)
def _body(schema: Schema, node: bytes | None = None, input_types: tuple[bytes, ...] = ()) -> Function:
    source: Any = schema.source
    if node is None:
        data = source.get_function_with_opset_version(max(source.function_opset_versions))
    else:
        version = max(source.context_dependent_function_opset_versions)
        data = source.get_context_dependent_function_with_opset_version(version, node, list(input_types))
    if not data:
        raise Unknown("the standard gives no function body for these inputs")
    return ProtoReader(NEWEST).function(onnx.FunctionProto.FromString(data))
