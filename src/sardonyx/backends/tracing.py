"""Running a graph one node at a time, on any device, and printing what happens."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np

from sardonyx.backends.protocol import Device, Executable, StepReport
from sardonyx.ir.graph import Graph, Node
from sardonyx.ir.types import type_of


class Tracer(Executable):
    """Prints each node before it runs, so the last line shows where a run failed. Level 2 adds the values."""

    def __init__(self, device: Device, graph: Graph, level: int) -> None:
        self._graph, self._level, self._whole = graph, level, device.compile(graph)
        self._parts = [(node, part := _alone(node, graph), device.compile(part)) for node in graph.nodes]

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        graph = self._graph
        values = dict(zip((*graph.inputs, *graph.captures), inputs, strict=True))
        self._show(values)
        for node, part, executable in self._parts:
            print(f"{', '.join(map(repr, part.outputs))} = {node.op_type}({', '.join(map(repr, node.inputs))})")
            results = dict(zip(part.outputs, executable.run([values[name] for name in part.inputs]), strict=True))
            self._show(results)
            values |= results
        return [copy.deepcopy(values[name] if name in values else graph.initializers[name]) for name in graph.outputs]

    def plan(self, inputs: Sequence[Any]) -> list[StepReport]:
        return self._whole.plan(inputs)

    def explain(self, inputs: Sequence[Any]) -> str:
        return self._whole.explain(inputs)

    def profile(self, inputs: Sequence[Any]) -> list[StepReport]:
        return self._whole.profile(inputs)

    def _show(self, values: dict[str, Any]) -> None:
        for name, value in values.items() if self._level > 1 else ():
            is_array = isinstance(value, np.ndarray)
            elements = np.array2string(value.reshape(-1), 200, threshold=8, separator=", ") if is_array else ""
            print(f"  {name!r}: {type_of(value)} {elements}".rstrip())


def _alone(node: Node, graph: Graph) -> Graph:
    reads = dict.fromkeys(node.reads)
    initializers = {name: graph.initializers[name] for name in reads if name in graph.initializers}
    inputs = tuple(name for name in reads if name not in initializers)
    return Graph([node], inputs, tuple(filter(None, node.outputs)), initializers)
