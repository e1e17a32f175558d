"""The walk over a graph that decides what becomes of each node.

In order of preference a node is folded to a constant, known from shapes alone, lowered to loops, expanded into
other nodes, or left to the reference. What depends on a shape that only the data can tell is put off.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sardonyx.backends.cpu.codegen.elements import STORED
from sardonyx.backends.cpu.plan.emitter import Emitter
from sardonyx.backends.cpu.plan.halves import is_half, lower_halves, widened
from sardonyx.backends.cpu.plan.lowering import Operands, lower
from sardonyx.backends.cpu.plan.postponed import Postponed
from sardonyx.backends.cpu.plan.recurrence import repeat
from sardonyx.backends.cpu.plan.steps import Fallback, Repeat, Selection, Step, load
from sardonyx.backends.cpu.plan.tensors import Tensor
from sardonyx.backends.cpu.plan.values import Values
from sardonyx.backends.cpu.target import Target
from sardonyx.backends.reference.nodes import NodeRunner
from sardonyx.errors import Error
from sardonyx.ir import algebra
from sardonyx.ir.builder import Value
from sardonyx.ir.graph import Graph, Node
from sardonyx.ir.opsets import NEWEST
from sardonyx.ir.primitives import Recurrence
from sardonyx.ir.types import UNKNOWN, TensorType, Unknown, ValueType
from sardonyx.limits import check_time
from sardonyx.ops.operator import Operator
from sardonyx.transforms.enclosing import enclose
from sardonyx.transforms.inference import TypedBuilder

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
        self._graph, self._runner, self._may_defer = graph, runner, may_defer
        self._builder = TypedBuilder(runner.inference, taken=(*graph.defined, *graph.captures))
        self._values, self._postponed = Values(self._builder, sizes), Postponed()
        self._emitter = Emitter(target, lambda dim: algebra.evaluate(dim, sizes))
        self._steps: list[Step] = []

        for name in graph.initializers.keys() - types.keys():
            self._values.define(name, graph.initializers[name])
        self._values.types.update(types)
        self._inputs = {index: tensor for index, name in enumerate(types) if (tensor := self._values.allocate(name))}
        self._input_names = set(types)

    def plan(self) -> Plan:
        wanted = set(self._graph.outputs)
        for node in self._graph.nodes:
            self._emitter.is_delivering = not wanted.isdisjoint(node.outputs)
            self._visit(node, is_typed=False)
        rest = self._postponed.graph(self._graph.outputs, self._values)
        leaving = [name for name in self._graph.outputs if name not in self._postponed.outputs]
        leaving += [name for name in (rest.inputs if rest else ()) if name not in self._input_names]
        outputs = self._deliver([name for name in dict.fromkeys(leaving) if self._values.is_computed(name)])
        needed = {
            *leaving,
            *(name for step in self._steps if isinstance(step, Fallback) for name in step.nodes[0].reads),
        }
        constants = {name: self._values.constants[name] for name in needed if name in self._values.constants}
        return Plan(self._steps, self._inputs, outputs, constants, rest)

    def _deliver(self, names: Sequence[str]) -> dict[str, Tensor]:
        """Each value is copied to an array of its own, and fusion has its producer write it there.

        That fails for one that several steps fill, such as a growing cache of keys, or that no loop makes. Its buffer
        is then the array itself.
        """
        writers = Counter(buffer for step in self._steps for buffer in step.writes())
        writers.update(
            buffer for step in self._steps if isinstance(step, Repeat | Selection) for buffer in step.writes()
        )
        outputs = {}
        for name in names:
            source = self._values.tensor(name)
            outputs[name] = into = Tensor.fresh(source.dtype, source.shape)
            is_laid_out = source.covers_buffer() and source.strides == into.strides
            if is_laid_out and writers.pop(source.buffer, 0) > 1:
                outputs[name] = source
            elif 0 not in source.shape:
                self._emitter.write(into, load(source))
        self._commit(None)
        return outputs

    def _visit(self, node: Node, *, is_typed: bool) -> None:
        check_time()
        reads = node.reads
        if not self._postponed.outputs.isdisjoint(reads):
            return self._postponed.add(node)
        operator = self._runner.registry.bind(node)
        if all(name in self._values.constants for name in reads) and self._fold(operator):
            return None
        names = [name for name in node.outputs if name]
        try:
            if not is_typed:
                self._values.types.update(self._runner.inference.operator(operator, self._values.types))
        except _REFUSALS as error:  # The reference has the last word, on the real values.
            self._values.types.update(dict.fromkeys(names, UNKNOWN))
            return self._fall_back(operator, str(error))
        outputs = {name: self._values.settle(name) for name in names}
        if self._values.take_from_types(outputs):
            return None
        waits = self._may_defer and not self._postponed.unshaped.isdisjoint(reads)
        if waits and (operator.has("lower") or operator.can_expand):
            return self._postponed.add(node)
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
                self._emitter.discard()
                reason = f"no kernel, because of {error}"
        if not operator.can_expand or (obstacle and operator.has("reference")):
            raise Unknown(reason)
        try:
            self._expand(operator)
        except Unknown as error:
            raise Unknown(reason if operator.has("lower") else f"no decomposition, because of {error}") from error

    def _lower(self, operator: Operator, outputs: Mapping[str, TensorType | None]) -> bool:
        node = operator.node
        types = [self._values.types[name] if name else None for name in node.inputs]
        has_halves = any(map(is_half, (*types, *outputs.values())))
        kind = operator.lower(*(map(widened, types) if has_halves else types))
        if kind is None:
            return False

        def fetch(index: int) -> Tensor | None:
            return self._values.tensor(node.inputs[index]) if index < len(node.inputs) and node.inputs[index] else None

        operands = Operands(fetch, len(node.inputs), [outputs.get(name) for name in node.outputs])
        if isinstance(kind, Recurrence):
            inputs = [operands[index] for index in range(operands.count)]
            results: Sequence[Tensor | None] = repeat(self._emitter, kind, inputs, operands.outputs, self._plan_body)
        else:
            results = (lower_halves if has_halves else lower)(kind, self._emitter, operands)
        self._values.tensors.update(
            (name, tensor) for name, tensor in zip(node.outputs, results, strict=False) if tensor
        )
        self._commit(node)
        return True

    def _plan_body(self, body: Graph, inputs: Sequence[Tensor]) -> tuple[list[Step], list[Tensor]]:
        b, outer = self._builder, (self._steps, self._emitter, self._may_defer)
        given = [b.declare(TensorType(tensor.dtype, tensor.shape)) for tensor in inputs]
        self._values.tensors.update(zip((value.name for value in given), inputs, strict=True))
        self._steps, self._emitter, self._may_defer = [], self._emitter.sibling(), False
        try:
            results = self._visit_built(lambda: b.inline(body, given), body.name)
            if any(isinstance(step, Fallback) for step in self._steps):
                raise Unknown("a node in its body")
            return self._steps, [self._values.tensor(result.name) for result in results if result is not None]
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
            results = self._runner.run(operator, self._values.constants)
        except Error:
            return False  # It may lie on a path that never runs. If it does run, it fails then.
        for name, value in results.items():
            self._values.define(name, value)
        return True

    def _fall_back(self, operator: Operator, reason: str) -> None:
        node = operator.node
        if node.subgraphs:  # So that outer weights are packed once, and outer sizes are symbolic from the first run.
            operator = self._runner.registry.bind(node := enclose(node, self._values.constants, self._values.types))
        inputs = {name: self._values.tensor(name) for name in node.reads if self._values.is_computed(name)}
        outputs = {}
        for name in filter(None, node.outputs):
            if tensor := self._values.allocate(name):
                outputs[name] = tensor
            elif isinstance(self._values.types[name], TensorType) and not self._values.settle(name):
                self._postponed.unshaped.add(name)
        may_keep_inputs = not all(isinstance(self._values.types[name], TensorType) for name in node.outputs if name)
        self._steps.append(Fallback(operator, inputs, outputs, reason, may_keep_inputs))

    def _commit(self, node: Node | None) -> None:
        for loop in self._emitter.loops:
            if node and not isinstance(loop, Fallback):
                loop.nodes.append(node)
        self._steps += self._emitter.loops
        self._emitter.loops.clear()


def _obstacle(output: TensorType | None) -> str | None:
    """Why no kernel can write such an output, if none can."""
    if output is None:
        return "the shape of its output depends on data, or it is no tensor"
    if output.dtype not in STORED:
        return f"there are no kernels for {output.dtype}"
    return "its output is empty" if 0 in output.dims else None
