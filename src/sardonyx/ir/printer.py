"""Graphs as text, a line for each node."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from sardonyx.ir.constants import Initializers
from sardonyx.ir.graph import Graph
from sardonyx.ir.types import UNKNOWN, TensorType, type_of


def format_graph(graph: Graph) -> str:
    return "\n".join(_lines(graph))


def _lines(graph: Graph) -> Iterator[str]:
    for name in graph.inputs:
        yield f"input {name}: {graph.types.get(name, UNKNOWN)}"
    for name, constant in Initializers.of(graph.initializers).constants.items():
        yield f"constant {name}: {TensorType(constant.dtype, constant.shape)}"
    for node in graph.nodes:
        shown = {key: value for key, value in node.attributes.items() if not isinstance(value, Graph)}
        attributes = ", ".join(f"{key}={_attribute(value)}" for key, value in shown.items())
        operation = f"{node.op_type}<{attributes}>" if attributes else node.op_type
        yield f"{', '.join(node.outputs)} = {operation}({', '.join(node.inputs)})"
        for key in node.attributes.keys() - shown.keys():
            yield f"  {key}:"
            yield from (f"    {line}" for line in _lines(node.attributes[key]))
    yield f"return {', '.join(graph.outputs)}"


def _attribute(value: Any) -> str:
    return str(type_of(value)) if isinstance(value, np.ndarray) else f"{value!r:.60}"
