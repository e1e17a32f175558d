"""Runs one node with NumPy. Other devices use this for the nodes that they cannot compile."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from sardonyx.backends.protocol import Executable
from sardonyx.backends.reference.memory import check_memory
from sardonyx.bounded import BoundedDict
from sardonyx.errors import Error, LimitError, RunError, UnsupportedError
from sardonyx.ir.graph import Graph, Node
from sardonyx.ir.types import UNKNOWN, SequenceType, TensorType, ValueType, type_of
from sardonyx.limits import check_time
from sardonyx.ops.operator import Operator
from sardonyx.ops.registry import Registry
from sardonyx.ops.schema import Schema
from sardonyx.transforms.inference import Inference, TypedBuilder

_ARRAY_OVERHEAD = 128


class NodeRunner:
    def __init__(
        self, registry: Registry, compile_graph: Callable[[Graph], Executable], *, check_types: bool = True
    ) -> None:
        """`compile_graph` prepares subgraphs, so that a loop's body runs on the device that owns the loop."""
        self.registry = registry
        self.inference = Inference(registry)
        self._compile = compile_graph
        self._check_types = check_types
        #: Bounded, because decompositions make new subgraphs at every run.
        self._subgraphs: BoundedDict[Graph, Executable] = BoundedDict(1024)

    def run(self, operator: Operator, values: Mapping[str, Any]) -> dict[str, Any]:
        """The outputs of the operator's node, by name. Any failure names the node and its inputs."""
        node = operator.node
        inputs = [values[name] if name else None for name in node.inputs]
        try:
            if self._check_types and operator.schema:
                _check_types(operator.schema, *map(_kind_of, inputs))
            with np.errstate(all="ignore"):
                return self.run_unchecked(operator, values)
        except RecursionError:
            raise
        except Exception as error:
            given = ", ".join(f"{name!r}: {type_of(values[name])}" for name in node.inputs if name)
            reason = str(error) or type(error).__name__
            message = f"{node}: {reason}" + (f" (its inputs are {given})" if given else "")
            if isinstance(error, Error):
                error.args = (message,)
                raise
            raise (LimitError if isinstance(error, MemoryError) else RunError)(message) from error

    def run_unchecked(self, operator: Operator, values: Mapping[str, Any]) -> dict[str, Any]:
        node = operator.node
        check_time()
        if operator.has("reference"):
            inputs = [values[name] if name else None for name in node.inputs]
            check_memory(self.inference, operator, inputs, values)
            context = {"scope": _Scope(self, values)} if node.subgraphs else {}
            results = operator.compute(inputs, **context)
        elif operator.can_expand:
            b = _EagerBuilder(self, {name: values[name] for name in node.reads})
            built = operator.expand(b, [b.value(name) if name else None for name in node.inputs])
            results = tuple(None if value is None else b.constants[value.name] for value in built)
        else:
            raise UnsupportedError(f"{operator.op_type} has neither a reference nor a decomposition")
        return {name: result for name, result in zip(node.outputs, results, strict=True) if name}

    def executable(self, graph: Graph) -> Executable:
        if (executable := self._subgraphs.get(graph)) is None:
            executable = self._subgraphs[graph] = self._compile(graph)
        return executable


def _kind_of(value: Any) -> Any:
    return value.dtype if isinstance(value, np.ndarray) else type(value)


@lru_cache(maxsize=4096, typed=True)
def _check_types(schema: Schema, *kinds: Any) -> None:
    others = {list: SequenceType(UNKNOWN)}
    schema.check_types([TensorType(kind) if isinstance(kind, np.dtype) else others.get(kind) for kind in kinds])


@dataclass
class _Scope:
    runner: NodeRunner
    values: Mapping[str, Any]
    kept_bytes: int = 0

    def run(self, graph: Graph, inputs: Sequence[Any]) -> list[Any]:
        check_time()
        defaults = [graph.initializers[name] for name in graph.inputs[len(inputs) :]]
        captured = [self.values[name] for name in graph.captures]
        return self.runner.executable(graph).run([*inputs, *defaults, *captured])

    def keep(self, values: Sequence[Any]) -> None:
        self.kept_bytes += sum(getattr(value, "nbytes", 0) + _ARRAY_OVERHEAD for value in values)
        self.runner.registry.limits.check_memory(2 * self.kept_bytes, "its scan outputs, once stacked,")

    def infer(self, graph: Graph, inputs: Sequence[ValueType]) -> list[ValueType]:
        outer = {name: type_of(self.values[name]) for name in graph.captures}
        types = ChainMap(self.runner.inference.graph(graph, inputs, outer), outer)
        return [types[name] for name in graph.outputs]


class _EagerBuilder(TypedBuilder):
    """Computes each node as it is added, so that to a decomposition every value is a constant."""

    def __init__(self, runner: NodeRunner, values: Mapping[str, Any]) -> None:
        super().__init__(runner.inference, {name: type_of(value) for name, value in values.items()})
        self.constants.update(values)
        self._runner = runner

    def add(self, node: Node) -> None:
        if len(self.constants.maps) > 1:  # Inside a subgraph, nodes are recorded for later.
            super().add(node)
            return
        results = self._runner.run_unchecked(self._runner.registry.bind(node), self.constants)
        self.constants.update(results)
        self.types.update((name, type_of(value)) for name, value in results.items())
