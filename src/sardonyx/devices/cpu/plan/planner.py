"""The walk over a graph that decides what becomes of each node.

In order of preference a node is folded to a constant, known from shapes alone, lowered to loops, expanded into
other nodes, or left to the reference. What depends on a shape that only the data can tell is put off: it forms
a second graph, which is planned once that shape is known.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from sardonyx.devices.cpu.codegen.elements import STORED
from sardonyx.devices.cpu.plan.emitter import Emitter
from sardonyx.devices.cpu.plan.lowering import Operands, lower
from sardonyx.devices.cpu.plan.recurrence import repeat
from sardonyx.devices.cpu.plan.steps import Fallback, Step, load
from sardonyx.devices.cpu.plan.tensors import Buffer, Tensor
from sardonyx.devices.cpu.target import Target
from sardonyx.devices.reference.nodes import NodeRunner
from sardonyx.errors import Error
from sardonyx.graph import algebra, dims
from sardonyx.graph.builder import Value
from sardonyx.graph.dims import Dim
from sardonyx.graph.ir import Graph, Node
from sardonyx.graph.opsets import NEWEST
from sardonyx.graph.types import UNKNOWN, TensorType, Unknown, ValueType, type_of
from sardonyx.limits import check_time
from sardonyx.ops.kinds import Recurrence
from sardonyx.ops.operator import Operator
from sardonyx.passes.enclosing import enclose
from sardonyx.passes.inference import TypedBuilder

#: What a rule raises on absurd sizes or constants: its own refusal, or NumPy's.
_REFUSALS = (Error, OverflowError, ValueError)


@dataclass
class Plan:
    steps: list[Step]
    #: By position among the graph's inputs and captures.
    inputs: dict[int, Tensor]
    #: The values that leave in arrays of their own: for the caller, or for `rest`.
    outputs: dict[str, Tensor]
    #: The constants that Python needs: for a fallback, or because they are outputs.
    constants: dict[str, Any]
    rest: Graph | None


class Planner:
    def __init__(
        self,
        graph: Graph,
        types: Mapping[str, ValueType],
        runner: NodeRunner,
        target: Target,
        sizes: Mapping[str, int],
        may_defer: bool,
    ) -> None:
        """`types` are those of the inputs and captures, in order, and `sizes` give all their symbols a value."""
        self._graph, self._runner, self._sizes, self._may_defer = graph, runner, sizes, may_defer
        self._builder = TypedBuilder(runner.inference, taken=(*graph.defined, *graph.captures))
        self._types, self._constants = self._builder.types.maps[0], self._builder.constants.maps[0]
        self._emitter = Emitter(target, lambda dim: algebra.evaluate(dim, sizes))
        self._tensors: dict[str, Tensor] = {}
        self._steps: list[Step] = []
        self._settled_dims: dict[Dim, Dim | None] = {}
        #: Values whose shapes only the run can tell, and values that are computed from those.
        self._unshaped: set[str] = set()
        self._postponed: set[str] = set()
        self._postponed_nodes: list[Node] = []

        for name in graph.initializers.keys() - types.keys():
            self._define(name, graph.initializers[name])
        self._inputs: dict[int, Tensor] = {}
        for index, (name, value_type) in enumerate(types.items()):
            self._types[name] = (settled := self._settle(value_type)) or value_type
            if settled and settled.dtype in STORED:
                self._inputs[index] = self._tensors[name] = Tensor.fresh(settled.element, settled.dims)
        self._input_names = set(types)

    def plan(self) -> Plan:
        for node in self._graph.nodes:
            self._visit(node, is_typed=False)
        rest = self._rest()
        leaving = [name for name in self._graph.outputs if name not in self._postponed]
        leaving += [name for name in (rest.inputs if rest else ()) if name not in self._input_names]
        outputs = {}
        for name in dict.fromkeys(leaving):
            if name in self._tensors and name not in self._constants:
                source = self._tensor(name)
                outputs[name] = Tensor.fresh(source.dtype, source.shape)
                if 0 not in source.shape:
                    self._emitter.write(outputs[name], load(source))
        self._commit(None)
        wanted = {
            *leaving,
            *(name for step in self._steps if isinstance(step, Fallback) for name in step.nodes[0].reads),
        }
        constants = {name: self._constants[name] for name in wanted if name in self._constants}
        return Plan(self._steps, self._inputs, outputs, constants, rest)

    def _visit(self, node: Node, *, is_typed: bool) -> None:
        check_time()
        reads = node.reads
        if not self._postponed.isdisjoint(reads):
            return self._postpone(node)
        operator = self._runner.registry.bind(node)
        if all(name in self._constants for name in reads) and self._fold(operator):
            return None
        names = [name for name in node.outputs if name]
        try:
            if not is_typed:
                self._types.update(self._runner.inference.operator(operator, self._types))
        except _REFUSALS as error:  # The reference has the last word, on the real values.
            self._types.update(dict.fromkeys(names, UNKNOWN))
            return self._fall_back(operator, str(error))
        outputs = {name: self._settle(self._types[name]) for name in names}
        self._types.update((name, settled) for name, settled in outputs.items() if settled)
        if all(settled and settled.value is not None for settled in outputs.values()) and self._note_values(outputs):
            return None
        if self._may_defer and not self._unshaped.isdisjoint(reads) and (operator.has("lower") or operator.can_expand):
            return self._postpone(node)
        try:
            return self._compile(operator, outputs)
        except Unknown as reason:
            return self._fall_back(operator, str(reason))

    def _compile(self, operator: Operator, outputs: Mapping[str, TensorType | None]) -> None:
        obstacle = next(filter(None, map(_obstacle, outputs.values())), None)
        reason = obstacle or "it has no lowering"
        if not obstacle and operator.has("lower"):
            try:
                if self._lower(operator, outputs):
                    return
            except (Unknown, *_REFUSALS) as error:
                self._emitter.loops.clear()
                reason = f"no kernel, because of {error}"
        if not operator.can_expand or (obstacle and operator.has("reference")):
            raise Unknown(reason)
        try:
            self._expand(operator)
        except Unknown as error:
            raise Unknown(reason if operator.has("lower") else f"no decomposition, because of {error}") from error

    def _lower(self, operator: Operator, outputs: Mapping[str, TensorType | None]) -> bool:
        node = operator.node
        kind = operator.lower(*(self._types[name] if name else None for name in node.inputs))
        if kind is None:
            return False

        def fetch(index: int) -> Tensor | None:
            return self._tensor(node.inputs[index]) if index < len(node.inputs) and node.inputs[index] else None

        operands = Operands(fetch, len(node.inputs), [outputs.get(name) for name in node.outputs])
        if isinstance(kind, Recurrence):
            inputs = [operands[index] for index in range(operands.count)]
            results: Sequence[Tensor | None] = repeat(self._emitter, kind, inputs, operands.outputs, self._plan_body)
        else:
            results = lower(kind, self._emitter, operands)
        self._tensors.update((name, tensor) for name, tensor in zip(node.outputs, results, strict=False) if tensor)
        self._commit(node)
        return True

    def _plan_body(self, body: Graph, inputs: Sequence[Tensor]) -> tuple[list[Step], list[Tensor]]:
        b, outer = self._builder, (self._steps, self._emitter, self._may_defer)
        given = [b.declare(TensorType(tensor.dtype, tensor.shape)) for tensor in inputs]
        self._tensors.update(zip((value.name for value in given), inputs, strict=True))
        self._steps, self._emitter, self._may_defer = [], self._emitter.sibling(), False
        try:
            results = self._visit_built(lambda: b.inline(body, given), body.name)
            if any(isinstance(step, Fallback) for step in self._steps):
                raise Unknown("a node in its body")
            return self._steps, [self._tensor(result.name) for result in results if result is not None]
        finally:
            self._steps, self._emitter, self._may_defer = outer

    def _visit_built(self, build: Callable[[], Sequence[Value | None]], name: str) -> Sequence[Value | None]:
        """Visits the nodes that `build` adds, under `name`, and returns what it returns."""
        nodes: list[Node] = []
        self._builder.nodes = nodes
        try:
            results = build()
        except _REFUSALS as error:
            raise Unknown(str(error)) from error
        for node in nodes:
            node.name = name
            self._visit(node, is_typed=True)
        return results

    def _expand(self, operator: Operator) -> None:
        node, b = operator.node, self._builder
        first_step, inputs = len(self._steps), [b.value(name) if name else None for name in node.inputs]
        results = self._visit_built(lambda: operator.expand(b, inputs), node.name or next(filter(None, node.outputs)))
        for step in self._steps[first_step:]:
            if not isinstance(step, Fallback):
                step.nodes[:] = [node]
        for name, result in zip(node.outputs, results, strict=True):
            if name and result is not None:
                self._visit(
                    Node("Identity", (result.name,), (name,), version=NEWEST[""], name=node.name), is_typed=False
                )

    def _fold(self, operator: Operator) -> bool:
        if self._runner.registry.is_random(operator.node):
            return False
        try:
            results = self._runner.run(operator, self._constants)
        except Error:
            return False  # It may lie on a path that never runs. If it does run, it fails then.
        for name, value in results.items():
            self._define(name, value)
        return True

    def _note_values(self, outputs: Mapping[str, TensorType | None]) -> bool:
        """Takes outputs whose elements inference knows, if it knows them in terms of this plan's symbols."""
        symbolic = {name: each for name, each in outputs.items() if each and each.is_symbolic}
        if not all(each.dtype in STORED and all(map(self._is_known, each.elements())) for each in symbolic.values()):
            return False
        for name, each in outputs.items():
            assert each is not None
            if name in symbolic:
                layout = Tensor.fresh(each.element, each.dims)
                self._tensors[name] = layout._replace(buffer=Buffer(each.element, each.size, symbolic=each.elements()))
            else:
                self._define(name, each.value)
        return True

    def _fall_back(self, operator: Operator, reason: str) -> None:
        node = operator.node
        if node.subgraphs:  # So that outer weights are packed once, and outer sizes are symbolic from the first run.
            operator = self._runner.registry.bind(node := enclose(node, self._constants, self._types))
        inputs = {
            name: self._tensors[name] for name in node.reads if name in self._tensors and name not in self._constants
        }
        outputs = {}
        for name in filter(None, node.outputs):
            settled = self._settle(self._types[name])
            if settled and settled.dtype in STORED:
                outputs[name] = self._tensors[name] = Tensor.fresh(settled.element, settled.dims)
            elif not settled and isinstance(self._types[name], TensorType):
                self._unshaped.add(name)
        may_keep_inputs = not all(isinstance(self._types[name], TensorType) for name in node.outputs if name)
        self._steps.append(Fallback(operator, inputs, outputs, reason, may_keep_inputs))

    def _postpone(self, node: Node) -> None:
        self._postponed_nodes.append(node)
        self._postponed.update(filter(None, node.outputs))

    def _rest(self) -> Graph | None:
        if not self._postponed_nodes:
            return None
        read = dict.fromkeys(
            name for node in self._postponed_nodes for name in node.reads if name not in self._postponed
        )
        inputs = tuple(name for name in read if name not in self._constants)
        outputs = tuple(name for name in dict.fromkeys(self._graph.outputs) if name in self._postponed)
        initializers = {name: self._constants[name] for name in read if name in self._constants}
        return Graph(self._postponed_nodes, inputs, outputs, initializers, {name: self._types[name] for name in inputs})

    def _commit(self, node: Node | None) -> None:
        for loop in self._emitter.loops:
            if node and not isinstance(loop, Fallback):
                loop.nodes.append(node)
        self._steps += self._emitter.loops
        self._emitter.loops.clear()

    def _define(self, name: str, value: Any) -> None:
        self._constants[name], self._types[name] = value, type_of(value)

    def _tensor(self, name: str) -> Tensor:
        if name not in self._tensors:
            value = self._constants.get(name)
            if not isinstance(value, np.ndarray) or value.dtype not in STORED:
                raise Unknown(f"an input that is {self._types[name]}")
            self._tensors[name] = Tensor.of_array(value)
        return self._tensors[name]

    def _settle(self, value_type: ValueType) -> TensorType | None:
        """A tensor's type, if this plan knows it in full, with 0 for each dimension that is guarded to be 0."""
        if not isinstance(value_type, TensorType) or value_type.dtype is None or value_type.shape is None:
            return None
        shape = []
        for dim in value_type.shape:
            if not isinstance(dim, int) and dim not in self._settled_dims:
                is_positive = dims.at_most(1, dim) if self._is_known(dim) else None
                self._settled_dims[dim] = (
                    dim if is_positive else 0 if is_positive is False and dims.equal(dim, 0) else None
                )
            if (settled := self._settled_dims.get(dim, dim)) is None:
                return None
            shape.append(settled)
        return value_type if value_type.shape == tuple(shape) else replace(value_type, shape=tuple(shape))

    def _is_known(self, dim: Dim) -> bool:
        return all(symbol.text in self._sizes for symbol in algebra.symbols(dim))


def _obstacle(output: TensorType | None) -> str | None:
    """Why no kernel can write such an output, if none can."""
    if output is None:
        return "the shape of its output depends on data, or it is no tensor"
    if output.dtype not in STORED:
        return f"there are no kernels for {output.dtype}"
    return "its output is empty" if 0 in output.dims else None
