"""A model's own functions, as operators that decompose into their bodies."""

from __future__ import annotations

from sardonyx.errors import ModelError
from sardonyx.ir.builder import Builder, Value
from sardonyx.ir.graph import Function, Node
from sardonyx.ops.operator import Operator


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
