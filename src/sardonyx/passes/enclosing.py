"""Moving the outer constants that subgraphs read into those subgraphs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from sardonyx.graph.ir import Graph, Node


def enclose_constants(node: Node, constants: Mapping[str, Any]) -> Node:
    """`node`, with those of `constants` that its subgraphs capture as their own initializers."""

    def enclosed(graph: Graph) -> Graph:
        known = {name: constants[name] for name in graph.captures if isinstance(constants.get(name), np.ndarray)}
        return replace(graph, initializers={**graph.initializers, **known})

    attributes = {key: enclosed(value) if isinstance(value, Graph) else value for key, value in node.attributes.items()}
    return replace(node, attributes=attributes)
