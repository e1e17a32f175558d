"""Reading a model's last nodes: the logits before its closing activation, and the axis that holds its classes."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import numpy as np

from sardonyx.ir import dims, dtypes
from sardonyx.ir.builder import Value
from sardonyx.ir.graph import Graph, Node
from sardonyx.ops.control.backward import write_body
from sardonyx.training.parameters.stored import producers_in

#: Operators that pick or move the elements of their first input, and so commute with an activation.
_MOVING = ("Flatten", "Gather", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze")
#: Operators that leave a probability as it is, apart from rounding it or keeping it away from zero.
_ROUNDING = ("Cast", "CastLike", "Clip", "DequantizeLinear", "Identity", "QuantizeLinear")
_AVERAGING = ("AveragePool", "GlobalAveragePool", "Mean", "ReduceMean", "Resize", "Upsample")
_BROADCASTING = ("Expand", "Identity", "Reshape", "Unsqueeze")
#: How many nodes back from the output to look.
_DEPTH = 32


@dataclass(frozen=True)
class Logits:
    #: Shaped like the value that the activation made of it.
    value: Value
    activation: Literal["softmax", "sigmoid"] | None = None
    #: The axis of a softmax, counted from the end; None if it is not known.
    axis: int | None = None
    #: Whether the model goes on to take the logarithm of the probabilities.
    is_logarithm: bool = False


def logits_of(output: Value) -> Logits:
    """What the model's closing Softmax, LogSoftmax or Sigmoid is applied to; without one, `output` itself.

    Nodes that rearrange the probabilities are repeated on the logits, in the builder of `output`.
    """
    return _Tail(output).logits(output, _DEPTH) or Logits(output)


def feature_axis(output: Value) -> int | None:
    """The axis, counted from the end, along which the last layer's units lie: a convolution's channels, say."""
    return _Tail(output).feature_axis(output, set())


class _Tail:
    def __init__(self, output: Value) -> None:
        self._b = output.builder
        self._producers = producers_in(self._b.nodes)

    def logits(self, value: Value, depth: int) -> Logits | None:
        node = self._producers.get(value.name)
        if node is None or node.domain or not node.inputs or not depth:
            return None
        if node.op_type == "If":
            return self._branches(node, node.outputs.index(value.name))
        if found := self._softmax(node) or self._log_softmax(node) or self._sigmoid(node) or self._pair(node, depth):
            return found
        source = self._inputs(node)[0]
        is_nudged = node.op_type == "Add" and any(0 < (self._number(each) or 0) < 1e-3 for each in node.inputs)
        if is_nudged:
            source = next((each for each in self._inputs(node) if each.constant is None), source)
        elif node.op_type not in (*_MOVING, *_ROUNDING, *_AVERAGING, "Log", "Exp"):
            return None
        if (inner := self.logits(source, depth - 1)) is None:
            return None
        if node.op_type in ("Log", "Exp"):
            takes_logarithm = node.op_type == "Log"
            return None if inner.is_logarithm == takes_logarithm else replace(inner, is_logarithm=takes_logarithm)
        if node.op_type in _MOVING:
            moved = replace(node, inputs=(inner.value.name, *node.inputs[1:]), outputs=(self._b.fresh_name("logits"),))
            self._b.add(moved)
            return replace(inner, value=self._b.value(moved.outputs[0]), axis=self._axis_after(node, inner.axis))
        if node.op_type in _AVERAGING:
            return None if inner.is_logarithm else self._inverted(value, inner, self._axis_after(node, inner.axis))
        return inner

    def feature_axis(self, value: Value, seen: set[str]) -> int | None:
        node, rank = self._producers.get(value.name), _rank(value)
        if node is None or rank is None or value.name in seen or len(seen) > _DEPTH:
            return None
        seen.add(value.name)
        inputs = self._inputs(node)
        if "Conv" in node.op_type:
            return 1 - rank
        if "MatMul" in node.op_type or "Gemm" in node.op_type:
            is_layer = node.op_type not in ("MatMul", "FusedMatMul") or _rank(inputs[1]) == 2
            return -1 if is_layer else -2 if _rank(inputs[0]) == 2 else None
        if node.op_type in _MOVING or node.op_type.startswith("Reduce"):
            return self._axis_after(node, self.feature_axis(inputs[0], seen))
        if node.op_type == "Einsum" or node.subgraphs:
            return None
        axes = (self.feature_axis(each, seen) for each in inputs if _rank(each) == rank)
        return next((axis for axis in axes if axis is not None), None)

    def _branches(self, node: Node, index: int) -> Logits | None:
        """If both branches end in the same activation, a second If gives their logits."""
        b, found = self._b, list[Logits]()

        def write(branch: Graph) -> list[Value]:
            found.append(logits_of(b.inline(branch, [])[index]))
            return [found[-1].value]

        branches = {
            name: write_body(b, [], partial(write, node.attributes[name])) for name in ("then_branch", "else_branch")
        }
        first, second = found
        if first.activation is None or replace(first, value=second.value) != second:
            return None
        return replace(first, value=b.If(b.value(node.inputs[0]), **branches))

    def _softmax(self, node: Node) -> Logits | None:
        """Softmax, LogSoftmax, or exp(x) / sum(exp(x))."""
        if node.op_type in ("Softmax", "LogSoftmax"):
            x = self._inputs(node)[0]
            return Logits(x, "softmax", _softmax_axis(node, x), is_logarithm=node.op_type == "LogSoftmax")
        for numerator, denominator in self._quotients(node):
            exponent, total = self._operand(numerator, "Exp"), self._reduction(denominator, "ReduceSum")
            if exponent and total and self._operand(total.inputs[0], "Exp") == exponent:
                return Logits(self._b.value(exponent), "softmax", self._reduced_axis(total))
        return None

    def _log_softmax(self, node: Node) -> Logits | None:
        """x - logsumexp(x), or x - log(sum(exp(x)))."""
        if node.op_type != "Sub":
            return None
        x, subtracted = node.inputs
        total = self._reduction(subtracted, "ReduceLogSumExp")
        source = total and total.inputs[0]
        if logarithm := self._reduction(subtracted, "Log"):
            total = self._reduction(logarithm.inputs[0], "ReduceSum")
            source = total and self._operand(total.inputs[0], "Exp")
        if total is None or source != x:
            return None
        return Logits(self._b.value(x), "softmax", self._reduced_axis(total), is_logarithm=True)

    def _sigmoid(self, node: Node) -> Logits | None:
        """Sigmoid, 1 / (1 + exp(-x)), or exp(x) / (1 + exp(x))."""
        if node.op_type == "Sigmoid":
            return Logits(self._inputs(node)[0], "sigmoid")
        for numerator, denominator in self._quotients(node):
            total = self._producers.get(denominator)
            for one, other in _both_orders(total, "Add"):
                if self._number(one) == 1 and (exponent := self._operand(other, "Exp")):
                    if not numerator or self._number(numerator) == 1:
                        return Logits(-self._b.value(exponent), "sigmoid")
                    if self._operand(numerator, "Exp") == exponent:
                        return Logits(self._b.value(exponent), "sigmoid")
        for one, other in _both_orders(node, "Mul"):  # PyTorch writes 1 / x as reciprocal(x) * 1.
            if self._number(one) == 1 and (reciprocal := self._producers.get(other)):
                return self._sigmoid(reciprocal)
        return None

    def _pair(self, node: Node, depth: int) -> Logits | None:
        """The two classes (1 - p, p) of a sigmoid p are the softmax of (0, x)."""
        if node.op_type != "Concat" or len(node.inputs) != 2:
            return None
        rest, p = self._producers.get(node.inputs[0]), self._inputs(node)[1]
        if not (rest and rest.op_type == "Sub" and self._number(rest.inputs[0]) == 1 and rest.inputs[1] == p.name):
            return None
        inner, axis = self.logits(p, depth - 1), node.attributes["axis"]
        if inner is None or inner.activation != "sigmoid":
            return None
        both = self._b.Concat(self._b.full_like(inner.value, 0), inner.value, axis=axis)
        return Logits(both, "softmax", _from_the_end(axis, both))

    def _inverted(self, probabilities: Value, inner: Logits, axis: int | None) -> Logits:
        """A mean of probabilities has no logits in the graph, so they are computed from it."""
        b = self._b
        p = b.cast(probabilities, dtypes.working(probabilities.tensor.dtype or dtypes.FLOAT32))
        logarithm = b.Log(p + 1e-30)
        value = logarithm if inner.activation == "softmax" else logarithm - b.Log(b.Relu(1 - p) + 1e-7)
        return replace(inner, value=value, axis=axis)

    def _quotients(self, node: Node) -> list[tuple[str, str]]:
        """The ways to read the node as a numerator, which is "" for 1, over a denominator."""
        if node.op_type in ("Div", "Reciprocal"):
            return [(node.inputs[0] if node.op_type == "Div" else "", node.inputs[-1])]
        pairs = ((factor, self._operand(other, "Reciprocal")) for factor, other in _both_orders(node, "Mul"))
        return [(factor, divisor) for factor, divisor in pairs if divisor]

    def _reduction(self, name: str, op_type: str) -> Node | None:
        """The node of this type that gives the value, however its result was broadcast."""
        while (node := self._producers.get(name)) and node.op_type in _BROADCASTING:
            name = node.inputs[0]
        return node if node and node.op_type == op_type else None

    def _reduced_axis(self, node: Node) -> int | None:
        x, *rest = self._inputs(node)
        given = rest[0].constant if rest else node.attributes.get("axes")
        axes = [] if given is None else np.ravel(given).tolist()
        return _from_the_end(axes[0], x) if len(axes) == 1 else None

    def _axis_after(self, node: Node, axis: int | None) -> int | None:
        """Where an axis of the node's first input lies in its result. Both are counted from the end."""
        before, after = (getattr(self._b.types.get(each[0]), "shape", None) for each in (node.inputs, node.outputs))
        if axis is None or before is None or after is None:
            return None
        if node.op_type == "Transpose":
            perm = [each % len(before) for each in node.attributes.get("perm") or reversed(range(len(before)))]
            return perm.index(axis + len(before)) - len(after)
        if node.op_type == "Gather":
            gathered = node.attributes.get("axis", 0) % len(before) - len(before)
            if gathered == axis and len(after) != len(before):
                return None
            return axis if axis >= gathered else axis + len(before) - len(after)
        if node.op_type not in _MOVING or node.op_type == "Slice":
            places = [place for place in range(-len(after), 0) if after[place] == before[axis]]
            return axis if len(after) == len(before) else places[0] if len(places) == 1 else None
        # A reshape keeps an axis if it keeps the number of elements before it, or after it.
        for place in range(-len(after), 0):
            sides = (before[:axis], after[:place]), (before[axis:][1:], after[place:][1:])
            if after[place] == before[axis] and any(dims.product(a) == dims.product(b) for a, b in sides):
                return place
        return None

    def _inputs(self, node: Node) -> list[Value]:
        return [self._b.value(name) for name in node.inputs if name]

    def _operand(self, name: str, op_type: str) -> str | None:
        """The input of the node that gives the value, if that node is of this type."""
        node = self._producers.get(name)
        return node.inputs[0] if node and node.op_type == op_type else None

    def _number(self, name: str) -> float | None:
        constant = self._b.value(name).constant
        return float(constant.item()) if constant is not None and constant.size == 1 else None


def _both_orders(node: Node | None, op_type: str) -> list[tuple[str, ...]]:
    return [node.inputs, node.inputs[::-1]] if node and node.op_type == op_type else []


def _softmax_axis(node: Node, x: Value) -> int | None:
    """Before opset 13, a softmax runs over all the axes from `axis` on."""
    axis = _from_the_end(node.attributes.get("axis", -1 if node.version >= 13 else 1), x)
    if node.version >= 13 or axis is None or axis == -1:
        return axis
    long = [place for place in range(axis, 0) if x.tensor.shape is None or x.dims[place] != 1]
    return long[0] if len(long) == 1 else None


def _from_the_end(axis: int, value: Value) -> int | None:
    rank = _rank(value)
    return axis if axis < 0 else None if rank is None else axis - rank


def _rank(value: Value) -> int | None:
    shape = getattr(value.type, "shape", None)
    return None if shape is None else len(shape)
