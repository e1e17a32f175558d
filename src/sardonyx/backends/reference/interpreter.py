"""Runs a graph node by node, on each operator's NumPy reference."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Mapping, Sequence
from itertools import starmap
from operator import setitem
from typing import Any

import numpy as np

from sardonyx.backends.protocol import Executable, StepReport
from sardonyx.backends.reference.nodes import NodeRunner
from sardonyx.ir.dtypes import Array
from sardonyx.ir.graph import Graph
from sardonyx.ops.operator import Operator
from sardonyx.ops.registry import Registry


class ReferenceDevice:
    def __init__(self, registry: Registry, *, check_types: bool = True) -> None:
        self.runner = NodeRunner(registry, self._compile_subgraph, check_types=check_types)

    def compile(self, graph: Graph, updates: Mapping[str, str] | None = None) -> Interpreter:
        return Interpreter(self, graph, updates or {})

    def _compile_subgraph(self, graph: Graph) -> Interpreter:
        # A subgraph's results stay inside the run. Copying them would copy a growing sequence in every iteration.
        return Interpreter(self, graph, {}, borrowed_outputs=True)


class Interpreter(Executable):
    def __init__(
        self, device: ReferenceDevice, graph: Graph, updates: Mapping[str, str], *, borrowed_outputs: bool = False
    ) -> None:
        """With `borrowed_outputs`, a result may be a read-only view of an input or a weight."""
        self._borrowed_outputs = borrowed_outputs
        self._device = device
        self._graph = graph
        self._updates = updates
        self._operators = [device.runner.registry.bind(node) for node in graph.nodes]
        #: The results of Constant nodes, of which exported models have hundreds.
        self._constants: dict[Operator, dict[str, Any]] = {}
        last_use = {name: index for index, node in enumerate(graph.nodes) for name in (*node.outputs, *node.reads)}
        self._expired: list[list[str]] = [[] for _ in graph.nodes]
        for name in last_use.keys() - {"", *graph.outputs}:
            self._expired[last_use[name]].append(name)

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        graph, runner = self._graph, self._device.runner
        given = dict(zip((*graph.inputs, *graph.captures), inputs, strict=True))
        values = {**graph.initializers, **{name: read_only(value) for name, value in given.items()}}
        for operator, expired in zip(self._operators, self._expired, strict=True):
            if (results := self._constants.get(operator)) is None:
                results = runner.run(operator, values)
                if (operator.domain, operator.op_type) == ("", "Constant"):
                    results = self._constants[operator] = {name: read_only(each) for name, each in results.items()}
            values.update(results)
            for name in expired:
                del values[name]
        if self._borrowed_outputs:
            return [values[name] for name in graph.outputs]
        results = dict(zip(graph.outputs, owned([values[name] for name in graph.outputs]), strict=True))
        copy_updates([(given[target], results[output]) for output, target in self._updates.items()])
        results.update((output, given[target]) for output, target in self._updates.items())
        return [results[name] for name in graph.outputs]

    def profile(self, inputs: Sequence[Any]) -> list[StepReport]:
        graph, reports = self._graph, []
        values = {**graph.initializers, **dict(zip((*graph.inputs, *graph.captures), inputs, strict=True))}
        for operator in self._operators:
            node, start = operator.node, time.perf_counter()
            values.update(self._device.runner.run(operator, values))
            seconds = time.perf_counter() - start
            touched = sum(getattr(values[name], "nbytes", 0) for name in (*node.reads, *node.outputs) if name)
            reports.append(StepReport("reference", node.op_type, (), [node], bytes=touched, seconds=seconds))
        return reports

    def plan(self, inputs: Sequence[Any]) -> list[StepReport]:
        return [StepReport("reference", node.op_type, (), [node]) for node in self._graph.nodes]

    def explain(self, inputs: Sequence[Any]) -> str:
        steps = (f"{index:4}  reference  {node}" for index, node in enumerate(self._graph.nodes))
        return "\n".join((f"{len(self._operators)} steps on the reference device, no arena", *steps))


def copy_updates(pairs: Sequence[tuple[Array, Array]]) -> None:
    """Copies each second array over the first. No bytecode runs in between, so Ctrl-C finds all done or none."""
    deque(starmap(setitem, [(old, ..., new) for old, new in pairs]), maxlen=0)


def read_only(value: Any) -> Any:
    """A view that no operator can write through, and that `owned` knows to be borrowed."""
    if isinstance(value, list):
        return [read_only(item) for item in value]
    if isinstance(value, np.ndarray) and value.flags.writeable:
        value = value.view()
        value.flags.writeable = False
    return value


def owned(values: Sequence[Any], seen: set[int] | None = None) -> list[Any]:
    """`values` as C-contiguous arrays that share memory with no input, no weight and not with each other."""
    seen = set() if seen is None else seen
    results = []
    for value in values:
        if isinstance(value, list):
            value = owned(value, seen)
        elif isinstance(value, np.ndarray):
            memory = id(value if value.base is None else value.base)
            if memory in seen or not (value.flags.writeable and value.flags.c_contiguous):
                value = value.copy()
            seen.add(memory)
        results.append(value)
    return results
