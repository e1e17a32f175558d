"""The walk over a graph that lowers each node to steps of the loop IR.

In order of preference, a node is a constant, is known from shapes alone, lowers to a primitive, expands into other
nodes, or falls back to the reference. Nodes that wait for a size which depends on data go after a graph break. The
nodes of a subgraph are visited like any others, under fresh names.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial

import numpy as np

from sardonyx.compiler.loop_ir.plan import Bounded, Plan
from sardonyx.compiler.loop_ir.steps import Branch, Fallback, ForLoop, RoutineStep, Step, load
from sardonyx.compiler.loop_ir.tensors import Tensor
from sardonyx.compiler.loop_ir.uses import Uses
from sardonyx.compiler.lowering.constant_nodes import Host, defer, fold
from sardonyx.compiler.lowering.control import Block, lower_if, lower_loop, lower_scan
from sardonyx.compiler.lowering.dispatch import lower
from sardonyx.compiler.lowering.emitter import Emitter, require
from sardonyx.compiler.lowering.fallbacks import fallback_step, gives_only_strings, has_nothing_to_do, obstacle
from sardonyx.compiler.lowering.graph_break import GraphBreak
from sardonyx.compiler.lowering.layout_hints import leaving_in_c_order
from sardonyx.compiler.lowering.narrow_floats import is_narrow_float, lower_narrow_floats, widened, widened_weight
from sardonyx.compiler.lowering.operands import Operands
from sardonyx.compiler.lowering.selections import lower_selection
from sardonyx.compiler.lowering.subgraphs import closed, inlined, slice_as_gather
from sardonyx.compiler.lowering.values import Values
from sardonyx.errors import ModelError, ShapeError, UnsupportedError
from sardonyx.ir import dims
from sardonyx.ir.constants import Initializers
from sardonyx.ir.dims import Dim
from sardonyx.ir.dtypes import BOOL, FLOAT32
from sardonyx.ir.graph import Graph, Node
from sardonyx.ir.opsets import NEWEST
from sardonyx.ir.primitives import Recurrence, Reshaping, View
from sardonyx.ir.types import UNKNOWN, TensorType, Unknown, ValueType
from sardonyx.limits import check_time
from sardonyx.ops.control.branch import If
from sardonyx.ops.control.loop import Loop
from sardonyx.ops.elementwise.cast import Cast
from sardonyx.ops.operator import Operator
from sardonyx.ops.tensor.selections import Selection
from sardonyx.transforms.inference import TypedBuilder

#: How a rule says that it cannot be applied: it lacks a fact, or the node is invalid, which the reference will explain.
#: Any other exception is a bug, and is not caught.
_REFUSALS = (Unknown, ModelError, ShapeError, UnsupportedError)
#: An If with so many nodes, whose condition is an input, selects one of two models, as in a merged decoder. Only the
#: one that is used is compiled.
_LARGE_IF = 64


class Planner:
    def __init__(
        self,
        graph: Graph,
        types: Sequence[ValueType],
        host: Host,
        emitter: Emitter,
        sizes: Mapping[str, int],
        may_break: bool,
        rewrite: Callable[[Graph], Graph],
    ) -> None:
        """`types` are those of the inputs and captures, and `sizes` give all their symbols a value.

        `graph` has been through `rewrite`, which is applied to the subgraphs of If and Loop as they are reached.
        """
        self._graph, self._host, self._emitter, self._may_break = graph, host, emitter, may_break
        self._builder = TypedBuilder(host.inference, taken=(*graph.defined, *graph.captures))
        self._values = Values(self._builder, emitter.capabilities.element_types, sizes)
        self._break = GraphBreak(self._values, sizes, self._builder.fresh_name)
        self._rewrite, self._wanted, self._is_repeated = rewrite, leaving_in_c_order(graph), False
        self._steps: list[Step] = []
        self._bounded: dict[str, Bounded] = {}

        self._given = dict(zip(graph.inputs, types, strict=True))
        for name, constant in Initializers.of(graph.initializers).constants.items():
            if name not in self._given:
                self._values.define(name, constant)
        self._values.types.update(self._given)
        self._inputs = {name: tensor for name in self._given if (tensor := self._values.allocate(name))}

    def plan(self, updates: Mapping[str, str]) -> Plan:
        """`updates` maps outputs to the inputs that they are to overwrite."""
        self._visit_all(self._graph.nodes)
        rest, measured = self._break.graph(self._graph.outputs), self._break.measured
        passed_on = [measured.get(name, name) for name in (rest.inputs if rest else ())]
        leaving = [name for name in self._graph.outputs if name not in self._break.late]
        leaving += [name for name in passed_on if name not in self._given]
        # An update that only Python can copy must not be parted from the others, so then Python copies them all.
        updates = {} if rest or not all(map(self._fits_over, updates, updates.values())) else updates
        outputs = self._deliver(
            [name for name in dict.fromkeys(leaving) if name in updates or self._values.is_computed(name)]
        )
        read = (name for step in self._steps if isinstance(step, Fallback) for name in step.operator.node.reads)
        constants = {name: self._values.constant(name) for name in (*leaving, *read) if self._values.is_constant(name)}
        overwrites = {outputs[output].buffer: self._inputs[name].buffer for output, name in updates.items()}
        return Plan(self._steps, self._inputs, outputs, constants, rest, overwrites, [], self._bounded, measured)

    def _fits_over(self, output: str, name: str) -> bool:
        new, old = self._values.settle(output), self._inputs.get(name)
        is_at_hand = self._values.is_computed(output) or self._values.is_constant(output)
        return bool(is_at_hand and new and old and (new.dtype, new.shape) == (old.dtype, old.shape))

    def _deliver(self, names: Sequence[str]) -> dict[str, Tensor]:
        """Copies each value to an array of its own. Fusion then has the producer write it there directly.

        Fusion cannot do that for a value that several steps fill, such as a concatenation, or that no loop nest
        makes. The buffer of such a value becomes the array itself.
        """
        writers = Uses(self._steps).writers
        outputs = {}
        for name in names:
            source = self._values.tensor(name)
            outputs[name] = into = Tensor.fresh(source.dtype, source.shape)
            own = writers.pop(source.buffer, []) if source.covers_buffer() and source.strides == into.strides else []
            if len(own) > 1 or any(isinstance(step, ForLoop | Branch | RoutineStep) for step in own):
                outputs[name] = source
            elif 0 not in source.shape:
                self._emitter.write(into, load(source))
        self._commit(None)
        return outputs

    def _visit_all(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            self._emitter.is_delivering = not self._wanted.isdisjoint(node.outputs)
            self._visit(node, is_typed=False)

    def _visit(self, node: Node, *, is_typed: bool) -> None:
        check_time()
        reads = node.reads
        if not self._break.late.isdisjoint(reads):
            return self._break.add(node)
        operator = self._host.registry.bind(node)
        if type(operator) is If and self._choose_branch(operator):
            return None
        is_constant = all(map(self._values.is_constant, reads)) and not self._host.registry.is_random(node)
        reads_weights = is_constant and any(map(self._values.is_weight, reads))
        if is_constant and not reads_weights and fold(operator, self._values, self._host):
            return None
        names = [name for name in node.outputs if name]
        self._break.settle_signs(node)
        try:
            if not (is_typed and all(map(self._values.settle, names))):  # Lowering may have found more shapes since.
                self._values.types.update(self._host.inference.operator(operator, self._values.types))
        except _REFUSALS as refusal:
            self._values.types.update(dict.fromkeys(names, UNKNOWN))
            return self._fall_back(operator, str(refusal))
        outputs = {name: self._values.settle(name) for name in names}
        if self._values.take_from_types(outputs, self._emitter):
            return self._commit(node)
        if reads_weights and self._fold_weights(operator, outputs):
            return None
        if (
            self._is_repeated
            and not all(outputs.values())
            and (gather := slice_as_gather(operator, self._values.types))
        ):
            return self._visit(gather, is_typed=False)
        return self._place(operator, outputs)

    def _place(self, operator: Operator, outputs: Mapping[str, TensorType | None]) -> None:
        """Compiles the node here, leaves it for after the graph break, or runs it on NumPy."""
        node, is_if = operator.node, type(operator) is If
        has_rule = operator.has("lower") or operator.can_expand or type(operator) in (If, Loop)
        may_wait = self._may_break and has_rule and not gives_only_strings(operator, self._values)
        if may_wait and not self._break.unshaped.isdisjoint(node.reads):
            return self._break.add(node)
        if may_wait and not (is_if or all(outputs.values())) and self._break.add_with_measured_inputs(node):
            return None
        reason = self._compile(operator, outputs)
        if reason is not None and not (may_wait and is_if and self._break.add_with_measured_inputs(node)):
            self._fall_back(operator, reason)
        return None

    def _choose_branch(self, operator: If) -> bool:
        """Plans only one branch, if the condition is constant, follows from shapes, or is best left to a guard."""
        node = operator.node
        condition = self._values.settle(node.inputs[0])
        if not condition or condition.dtype != BOOL or condition.size != 1:
            return False
        if condition.value is not None:
            branch = operator.branch(not dims.equal(condition.elements()[0], 0))
            self._visit_all(self._inlined(branch, [], node.outputs, rewrites=True))
            return True
        is_large = sum(len(each.nodes) for branch in node.subgraphs for each in branch.walk()) >= _LARGE_IF
        selects_model = is_large and self._may_break and node.inputs[0] in self._given
        return selects_model and self._break.add_with_measured_inputs(node)

    def _fold_weights(self, operator: Operator, outputs: Mapping[str, TensorType | None]) -> bool:
        if not defer(operator, outputs, self._values, self._host):
            return fold(operator, self._values, self._host)
        if operator.moves and operator.has("lower"):  # Kernels read a transposed or sliced weight through a view.
            self._lower(operator, outputs, only_views=True)
        elif type(operator) is Cast and is_narrow_float(self._values.types[operator.node.inputs[0]]):
            ((name, output),) = outputs.items()
            if output and output.dtype == FLOAT32:
                self._values.tensors[name] = widened_weight(self._values.tensor(operator.node.inputs[0]))
        return True

    def _compile(self, operator: Operator, outputs: Mapping[str, TensorType | None]) -> str | None:
        """Lowers or expands the node. The result is None, or the reason why neither can be done."""
        if any(each and isinstance(each.size, int) and each.size >= dims.UNREACHABLE for each in outputs.values()):
            return "its output is larger than any memory"
        if type(operator) in (If, Loop) or (isinstance(operator, Selection) and operator.has("lower")):
            return self._lower(operator, outputs)
        if has_nothing_to_do(operator, outputs, self._values):
            return None if all([*map(self._values.allocate, outputs)]) else "there are no kernels for its type"
        obstacles = [obstacle(each, self._emitter.capabilities) for each in outputs.values()]
        reason = next(filter(None, obstacles), None) or (
            self._lower(operator, outputs) if operator.has("lower") else "it has no lowering"
        )
        is_hopeless = all(obstacles) and operator.has("reference") and not isinstance(operator, Selection)
        if reason is None or not operator.can_expand or is_hopeless:
            return reason
        try:
            self._expand(operator)
        except _REFUSALS as refusal:
            return reason if operator.has("lower") else f"no decomposition, because of {refusal}"
        return None

    def _lower(
        self, operator: Operator, outputs: Mapping[str, TensorType | None], *, only_views: bool = False
    ) -> str | None:
        """Emits the node's steps. The result is None, or the reason why there are none."""
        node = operator.node
        types = [self._values.types[name] if name else None for name in node.inputs]
        has_narrow_floats = any(map(is_narrow_float, (*types, *outputs.values())))

        def fetch(index: int) -> Tensor | None:
            return self._values.tensor(node.inputs[index]) if index < len(node.inputs) and node.inputs[index] else None

        operands = Operands(fetch, len(node.inputs), [outputs.get(name) for name in node.outputs])
        try:
            results: Sequence[Tensor | Bounded | None]
            if type(operator) is If:
                require(all(outputs.values()), "branches that differ in shape")
                results = lower_if(self._emitter, operator, operands, partial(self._plan_block, is_repeated=False))
            elif type(operator) is Loop:
                results = lower_loop(self._emitter, operator, operands, partial(self._plan_block, is_counting=True))
            else:
                primitive = operator.lower(*(map(widened, types) if has_narrow_floats else types))
                if primitive is None or (only_views and not isinstance(primitive, View | Reshaping)):
                    return "it has no lowering"
                if isinstance(primitive, Recurrence):
                    results = lower_scan(self._emitter, primitive, operands, partial(self._plan_block, rewrites=False))
                elif isinstance(operator, Selection):
                    results = lower_selection(primitive, self._emitter, operands)
                else:
                    results = (lower_narrow_floats if has_narrow_floats else lower)(primitive, self._emitter, operands)
            named = {name: each for name, each in zip(node.outputs, results, strict=False) if name and each}
            is_shaped = all(isinstance(each, Tensor) for each in named.values())
            require(self._may_break or is_shaped, "a size that depends on data")
        except _REFUSALS as refusal:
            self._emitter.discard()
            return f"no kernel, because of {refusal}"
        self._define(named, outputs, operator)
        self._commit(node)
        return None

    def _define(
        self, results: Mapping[str, Tensor | Bounded], inferred: Mapping[str, TensorType | None], operator: Operator
    ) -> None:
        """Enters the results of a lowering, which may know more about their shapes than inference did."""
        count: Dim | None = None
        for name, result in results.items():
            if isinstance(result, Bounded):
                count, shape = count or operator.unknown(), list(result.tensor.shape)
                shape[result.axis] = count
                self._bounded[name], self._values.types[name] = result, TensorType(result.tensor.dtype, tuple(shape))
                self._break.late.add(name)
                continue
            self._values.tensors[name] = result
            if inferred[name] is None or operator.node.subgraphs:
                self._values.types[name] = TensorType(result.dtype, result.shape)

    def _plan_block(
        self,
        graph: Graph,
        inputs: Sequence[Tensor],
        *,
        is_repeated: bool = True,
        rewrites: bool = True,
        is_counting: bool = False,
    ) -> Block:
        """Plans a subgraph as steps of their own, among which there can be no fallback and no graph break.

        If it `is_counting`, its first input is the number of an iteration.
        """
        outer = self._steps, self._emitter, self._may_break, self._is_repeated
        self._steps, self._may_break, self._is_repeated = [], False, self._is_repeated or is_repeated
        self._emitter = self._emitter.for_loop_body() if self._is_repeated else _sibling(self._emitter)
        given = [self._builder.fresh_name("input") for _ in inputs]
        results = [self._builder.fresh_name(name) for name in graph.outputs]
        try:
            for name, tensor in zip(given, inputs, strict=True):
                self._values.place(name, tensor)
            if is_counting:  # As a symbol, so that inference can tell that i + 1 follows i.
                number = np.full([1] * len(inputs[0].shape), dims.unknown("an iteration"), object)
                self._values.types[given[0]] = TensorType.holding(number)
            for node in self._inlined(graph, given, results, rewrites=rewrites):
                first = len(self._steps)
                self._visit(node, is_typed=False)
                for step in self._steps[first:]:
                    if isinstance(step, Fallback):
                        raise Unknown(f"the {step.operator.op_type} in its body ({step.reason})")
            return Block(self._steps, [*map(self._values.tensor, results)])
        finally:
            self._steps, self._emitter, self._may_break, self._is_repeated = outer

    def _inlined(self, graph: Graph, inputs: Sequence[str], outputs: Sequence[str], *, rewrites: bool) -> list[Node]:
        if rewrites:
            graph, inputs = closed(graph, inputs, self._values)
            graph = self._rewrite(graph)
        return inlined(graph, inputs, outputs, self._values, self._builder.fresh_name)

    def _expand(self, operator: Operator) -> None:
        node, b = operator.node, self._builder
        first_step, inputs = len(self._steps), [b.value(name) if name else None for name in node.inputs]
        parts: list[Node] = []
        b.nodes = parts
        results = operator.expand(b, inputs)
        for part in parts:
            part.name = node.name or next(filter(None, node.outputs))
            self._visit(part, is_typed=True)
        for step in self._steps[first_step:]:
            if not isinstance(step, Fallback):
                step.nodes[:] = [node]
        for name, result in zip(node.outputs, results, strict=True):
            if name and result is not None:
                self._visit(
                    Node("Identity", (result.name,), (name,), version=NEWEST[""], name=node.name), is_typed=False
                )

    def _fall_back(self, operator: Operator, reason: str) -> None:
        self._steps.append(fallback_step(operator, reason, self._values, self._host.registry))
        self._break.note_unshaped(operator.node.outputs)

    def _commit(self, node: Node | None) -> None:
        """Takes over what the emitter has written for `node`."""
        for step in self._emitter.steps:
            if node and not isinstance(step, Fallback):
                step.nodes.append(node)
        self._steps += self._emitter.steps
        self._emitter.steps.clear()


def _sibling(emitter: Emitter) -> Emitter:
    """An emitter with the same settings, which shares no copies with `emitter`."""
    return Emitter(emitter.capabilities, emitter.tuning, may_round_to_bfloat16=emitter.may_round_to_bfloat16)
