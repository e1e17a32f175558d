"""The reverse pass: from the gradients of some values to those of the values that they depend on."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial

from sardonyx.errors import GradientError, ModelError, ShapeError
from sardonyx.ir import dims, dtypes
from sardonyx.ir.builder import Value
from sardonyx.ir.graph import Node
from sardonyx.ir.types import TensorType, Unknown, ValueType
from sardonyx.ops.attention.fused import Attend
from sardonyx.ops.gradients import add, is_continuous, zeros_like
from sardonyx.ops.operator import Backward, Operator
from sardonyx.transforms.autodiff.broadcasting import unbroadcast
from sardonyx.transforms.autodiff.recomputation import with_recomputation
from sardonyx.transforms.autodiff.recording import aside, expansion
from sardonyx.transforms.inference import TypedBuilder


def differentiate(
    b: TypedBuilder,
    outputs: Sequence[Value],
    grads: Sequence[Value | None],
    variables: Sequence[Value],
    *,
    recompute: bool = False,
) -> list[Value | None]:
    """The gradient of each variable, given those of `outputs`; None where it is zero whatever the data.

    The pass covers the nodes of the graph or subgraph that `b` is building, and adds the backward nodes after
    them. A forward node that has no rule of its own is replaced by its expansion, so nothing is computed twice,
    unless `recompute` asks for that in order to save memory.
    """
    reverse = _ReversePass(b, {variable.name for variable in variables})
    reverse.push(b.nodes)
    with aside(b) as backward:
        for output, grad in zip(outputs, grads, strict=True):
            if grad is not None and output.name in reverse.active:
                reverse.accumulate(output, grad)
        forward = reverse.run()
    if recompute:  # Attention's fused kernel serves the forward pass, and its expansion only the backward pass.
        forward = [reverse.fused.get(node.outputs[0], node) for node in forward]
        backward = with_recomputation(b, forward, backward, reverse.active)
    b.nodes[:] = forward + backward
    return [reverse.grads.get(variable.name) for variable in variables]


def gradients_of_sum(b: TypedBuilder, output: Value, variables: Sequence[Value]) -> list[Value]:
    """The gradient of the sum of the elements of `output`, for each variable."""
    for value in (output, *variables):
        if not (isinstance(value.type, TensorType) and is_continuous(value.type)):
            raise GradientError(f"{value.name!r} is {value.type}, but gradients need floating-point tensors")
    grads = differentiate(b, [output], [b.full_like(output, 1)], variables)
    return [zeros_like(value) if grad is None else grad for value, grad in zip(variables, grads, strict=True)]


class _ReversePass:
    def __init__(self, b: TypedBuilder, variables: set[str]) -> None:
        self.b = b
        #: The values that vary with the variables. Only these get a gradient.
        self.active = variables
        self.grads: dict[str, Value] = {}
        #: The attention nodes that were expanded, by their outputs.
        self.fused: dict[str, Node] = {}
        #: Forward nodes still to visit, each with the model's own node that it was expanded from.
        self._waiting: list[tuple[Node, Node]] = []

    def push(self, nodes: Iterable[Node], origin: Node | None = None) -> None:
        for node in nodes:
            self._waiting.append((node, origin or node))
            sources = [self.b.value(name).type for name in node.reads if name in self.active]
            if not sources:
                continue
            # Quantized numbers represent real ones, so gradients flow through them.
            quantized = node.op_type.endswith("QuantizeLinear") or not all(map(is_continuous, sources))
            for name in filter(None, node.outputs):
                value_type = self.b.value(name).type
                if is_continuous(value_type) or (quantized and _may_be_quantized(value_type)):
                    self.active.add(name)

    def run(self) -> list[Node]:
        """Visit every node, last first. The result is the forward nodes as they now stand."""
        visited = []
        while self._waiting:
            node, origin = self._waiting.pop()
            on_path = any(name in self.grads for name in node.outputs) and not self.active.isdisjoint(node.reads)
            try:
                replacement = self._visit(self.b.inference.registry.bind(node)) if on_path else None
            except (GradientError, ModelError, ShapeError, Unknown) as error:
                where = origin if node is origin else f"{origin} (at a {node.op_type} inside it)"
                reason = (
                    f"it needs something that is not known before the run: {error}"
                    if isinstance(error, Unknown)
                    else error
                )
                raise GradientError(f"no gradient through {where}: {reason}") from error
            if replacement is None:
                visited.append(node)
            else:
                self.push(replacement, origin)
        return visited[::-1]

    def accumulate(self, value: Value, grad: Value) -> None:
        grad = self._conform(grad, value)
        earlier = self.grads.get(value.name)
        self.grads[value.name] = grad if earlier is None else add(earlier, grad)

    def _visit(self, operator: Operator) -> list[Node] | None:
        """Apply the operator's rule, or else give the nodes to visit in its place."""
        if operator.has("gradient"):
            try:
                self._apply_rule(operator)
                return None
            except Unknown:
                if not operator.can_expand:
                    raise
        if not operator.can_expand:
            raise GradientError(f"{operator.op_type} has neither a gradient rule nor a decomposition")
        if isinstance(operator, Attend):
            self.fused[operator.node.outputs[0]] = operator.node
        return expansion(self.b, operator)

    def _apply_rule(self, operator: Operator) -> None:
        b, node = self.b, operator.node
        inputs, outputs = ([b.value(name) if name else None for name in each] for each in (node.inputs, node.outputs))
        sources = (*node.inputs, *node.captures)
        needed = [name in self.active for name in sources]
        if node.subgraphs and b.inference.registry.is_random(node):
            raise GradientError("its subgraph draws random numbers, which the backward pass cannot draw again")
        back = Backward(outputs, [self.grads.get(name) for name in node.outputs], needed, partial(differentiate, b))
        returned = operator.gradient(b, back, *inputs)
        for name, grad in zip(sources, returned if isinstance(returned, tuple) else (returned,), strict=False):
            if grad is not None and name in self.active:
                source = b.value(name)
                self.accumulate(source, unbroadcast(b, grad, source) if operator.broadcasts else grad)

    def _conform(self, grad: Value, value: Value) -> Value:
        """`grad` with the element type and exactly the shape of `value`, which rules may then rely on."""
        if not isinstance(value.type, TensorType):
            return grad
        dtype, shape = value.tensor.dtype, value.tensor.shape
        if dtype is not None:
            grad = self.b.cast(grad, dtype if dtypes.is_float(dtype) and dtype.itemsize > 1 else dtypes.FLOAT32)
        if shape is None or grad.tensor.shape == shape:
            return grad
        if grad.tensor.shape is not None and (grad.rank != len(shape) or False in map(dims.equal, grad.dims, shape)):
            raise ShapeError(f"the gradient of {value.name!r}, which is {value.type}, came out as {grad.type}")
        same = self.b.Identity(grad)
        return self.b.declare(grad.tensor.with_shape(shape), same.name)


def _may_be_quantized(value_type: ValueType) -> bool:
    """Sizes and indices are int64; quantized numbers and their sums are narrower."""
    return (
        isinstance(value_type, TensorType) and dtypes.is_integer(value_type.dtype) and value_type.element.itemsize < 8
    )
