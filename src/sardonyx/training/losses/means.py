"""Taking a loss that the model or the user's function computes apart into a total and a count of terms.

Batches can then be combined as one large batch would be, also where each has another number of unpadded tokens.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from sardonyx.ir import dtypes
from sardonyx.ir.builder import Value
from sardonyx.ir.dtypes import INT64, DType
from sardonyx.ir.graph import Node
from sardonyx.ops.gradients import is_continuous
from sardonyx.training.parameters.stored import producers_in

_KEEPING_THE_MEAN = ("Cast", "Flatten", "Identity", "ReduceMean", "Reshape", "Squeeze", "Unsqueeze")


class Ratio(NamedTuple):
    total: Value
    terms: Value


def mean_as_ratio(loss: Value, weights: Iterable[Value], dtype: DType) -> Ratio | None:
    """The mean of the elements of `loss`, as two scalars of `dtype`. None if the graph shows no count that can vary."""
    return _Means(loss, weights, dtype).split(loss)


class _Means:
    def __init__(self, loss: Value, weights: Iterable[Value], dtype: DType) -> None:
        self._b, self._dtype = loss.builder, dtype
        self._producers = producers_in(self._b.nodes)
        #: The values that have a gradient. A count has none.
        self._active = {weight.name for weight in weights}
        for node in self._b.nodes:
            if not self._active.isdisjoint(node.reads[:1] if node.op_type == "CastLike" else node.reads):
                self._active.update(name for name in node.outputs if name and is_continuous(self._b.value(name).type))

    def split(self, value: Value) -> Ratio | None:
        b, node = self._b, self._producers.get(value.name)
        if node and node.op_type in _KEEPING_THE_MEAN:
            return self.split(b.value(node.inputs[0]))
        if value.tensor.shape is None:
            return None
        if not isinstance(value.tensor.size, int):
            return Ratio(self._sum(value), b.cast(b.Size(value), self._dtype))
        if node is None or value.tensor.size != 1:
            return None
        if node.op_type in ("SoftmaxCrossEntropyLoss", "NegativeLogLikelihoodLoss"):
            return self._class_loss(node) if node.attributes.get("reduction", "mean") == "mean" else None
        inputs = [b.value(name) for name in node.inputs]
        if node.op_type == "Neg":
            inner = self.split(inputs[0])
            return inner and Ratio(-inner.total, inner.terms)
        if node.op_type == "Div":
            return self._quotient(*inputs)
        for first, second in (inputs, inputs[::-1]) if node.op_type in ("Add", "Mul") else ():
            if node.op_type == "Add" and (inner := self.split(first)):  # Such as a penalty on the weights.
                return Ratio(inner.total + self._sum(second) * inner.terms, inner.terms)
            if node.op_type == "Mul" and second.name not in self._active:
                return self._product(first, second)
        return None

    def _quotient(self, dividend: Value, divisor: Value) -> Ratio | None:
        if divisor.name in self._active:
            return None
        inner = self.split(dividend)
        if divisor.constant is not None:
            return inner and Ratio(inner.total / self._sum(divisor), inner.terms)
        if inner is None:
            return Ratio(self._sum(dividend), self._sum(divisor))
        return Ratio(inner.total, inner.terms * self._sum(divisor))

    def _product(self, value: Value, factor: Value) -> Ratio | None:
        if (node := self._producers.get(factor.name)) and node.op_type == "Reciprocal":
            return self._quotient(value, self._b.value(node.inputs[0]))
        inner = self.split(value)
        return inner and Ratio(inner.total * self._sum(factor), inner.terms)

    def _class_loss(self, node: Node) -> Ratio:
        """Its mean is over the labels that are not ignored, each counted by its class's weight."""
        b = self._b
        losses = b.fresh_name("losses")
        b.add(replace(node, outputs=(losses,), attributes={**node.attributes, "reduction": "none"}))
        labels, *class_weights = (b.value(name) for name in node.inputs[1:] if name)
        labels = b.cast(labels, INT64)
        ignored = node.attributes.get("ignore_index")
        is_counted = b.Equal(labels, labels) if ignored is None else ~b.Equal(labels, ignored)
        counts = b.cast(is_counted, self._dtype)
        if class_weights:
            counts = counts * b.cast(b.Gather(class_weights[0], b.Where(is_counted, labels, 0)), self._dtype)
        return Ratio(self._sum(b.value(losses)), self._sum(counts))

    def _sum(self, value: Value) -> Value:
        b, dtype = self._b, value.tensor.dtype
        wide = dtypes.working(dtype) if dtype is not None and dtypes.is_float(dtype) else self._dtype
        return b.cast(b.ReduceSum(b.cast(value, wide), keepdims=0), self._dtype)
