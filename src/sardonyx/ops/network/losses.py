"""Classification losses on [batch, class, ...] scores and integer labels."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from sardonyx.errors import RunError
from sardonyx.ir import dtypes
from sardonyx.ir.builder import Builder, Value
from sardonyx.ir.dtypes import INT64, Array
from sardonyx.ir.types import TensorType
from sardonyx.ops.building import positions, widened
from sardonyx.ops.checks import agreed_shape, check_inputs, check_least_rank
from sardonyx.ops.network.softmax import log_softmax
from sardonyx.ops.operator import Backward, Operator
from sardonyx.ops.registry import register
from sardonyx.ops.statistics.arrays import without_overflow
from sardonyx.ops.statistics.graphs import Reducer, divided_sum


@dataclass(frozen=True)
class _Targets:
    """The labels and what follows from them, each with an axis of length 1 in the place of the classes."""

    #: An ignored label is replaced by class 0.
    labels: Value
    ignored: Value | None
    #: The weight of each sample: its class's weight, or 1; 0 if it is ignored.
    weights: Value

    def masked(self, x: Value) -> Value:
        """`x`, with zeros for the ignored samples even where it is infinite."""
        return x if self.ignored is None else x.builder.Where(self.ignored, 0.0, x)

    def losses(self, log_probabilities: Value) -> Value:
        """The loss of each sample, before it is weighted."""
        return self.masked(-log_probabilities.builder.GatherElements(log_probabilities, self.labels, axis=1))


class ClassLoss(Operator):
    ignore_index: int | None
    reduction: str

    def validate(self) -> None:
        self.choice("reduction", ("none", "sum", "mean"))

    def infer(
        self, scores: TensorType, labels: TensorType, weights: TensorType | None = None
    ) -> tuple[TensorType, ...]:
        shape = labels.shape
        if scores.shape is not None:
            check_least_rank(scores.shape, 2, "the input")
            shape = agreed_shape(labels, (scores.dims[0], *scores.dims[2:]), "the labels")
        if weights is not None:
            agreed_shape(weights, (self.unknown() if scores.shape is None else scores.dims[1],), "the weights")
        return scores.with_shape(shape if self.reduction == "none" else ()), scores.plain()

    def loss_array(self, log_probabilities: Array, labels: Array, weights: Array | None) -> Array:
        check_inputs(self, log_probabilities, labels, weights)
        counted = np.full(labels.shape, True) if self.ignore_index is None else labels != self.ignore_index
        batch, *places = np.nonzero(counted)
        labels, classes = labels[counted], log_probabilities.shape[1]
        if (outside := labels[(labels < 0) | (labels >= classes)]).size:
            raise RunError(f"label {outside[0]} is out of range for {classes} classes")
        losses = -dtypes.widen(log_probabilities[batch, labels, *places])
        factors = np.ones_like(losses) if weights is None else dtypes.widen(weights)[labels]
        if self.reduction == "none":
            result = np.zeros(counted.shape, losses.dtype)
            result[counted] = losses * factors
            return result
        divisor = factors.sum() if self.reduction == "mean" else 1
        return without_overflow(lambda terms: (terms * factors).sum() / divisor, losses)

    def targets(self, b: Builder, scores: Value, labels: Value, weights: Value | None) -> _Targets:
        labels = b.Unsqueeze(b.cast(labels, INT64), [1])
        ignored = None if self.ignore_index is None else b.Equal(labels, self.ignore_index)
        # A gather would count a negative label from the end. Moving it out of range makes it an error.
        labels = b.Where(labels < 0, labels - b.size(scores, 1), labels)
        if ignored is not None:
            labels = b.Where(ignored, 0, labels)
        if weights is None:
            factors = b.Expand(b.constant(1, dtypes.working(scores.dtype)), b.shape(labels))
        else:
            factors = b.Gather(widened(b, weights), labels)
        return _Targets(labels, ignored, factors if ignored is None else b.Where(ignored, 0.0, factors))

    def loss(self, b: Builder, log_probabilities: Value, targets: _Targets) -> Value:
        losses = targets.losses(log_probabilities) * targets.weights
        if self.reduction == "none":
            return b.Squeeze(losses, [1])
        everything = Reducer(lambda op_type, x: b.op(op_type, x, keepdims=0))
        if self.reduction == "sum":
            return everything.sum(losses)
        return divided_sum(b, losses, everything, lambda total: b.cast(everything.sum(targets.weights), total.dtype))

    def share(self, b: Builder, back: Backward, targets: _Targets) -> Value:
        """The gradient of each sample's weighted loss."""
        grad = widened(b, back.grad)
        if self.reduction == "none":
            return b.Unsqueeze(grad, [1])
        return grad / b.ReduceSum(targets.weights, keepdims=0) if self.reduction == "mean" else grad

    def weights_gradient(self, b: Builder, back: Backward, log_probabilities: Value, targets: _Targets) -> Value:
        losses = targets.losses(log_probabilities)
        if self.reduction == "mean":  # A weight is in the divisor too.
            losses = losses - widened(b, back.output)
        is_label = b.Equal(positions(b, log_probabilities, 1), targets.labels)
        by_class = b.Where(is_label, targets.masked(losses * self.share(b, back, targets)), 0.0)
        return b.cast(b.ReduceSum(by_class, [0, *range(2, log_probabilities.rank)], keepdims=0), back.output.dtype)


@register
class NegativeLogLikelihoodLoss(ClassLoss):
    def reference(self, x: Array, labels: Array, weights: Array | None = None) -> Array:
        return self.loss_array(x, labels, weights).astype(x.dtype, copy=False)

    def decompose(self, b: Builder, x: Value, labels: Value, weights: Value | None = None) -> Value:
        return b.cast(self.loss(b, widened(b, x), self.targets(b, x, labels, weights)), x.dtype)

    def gradient(
        self, b: Builder, back: Backward, x: Value, labels: Value, weights: Value | None = None
    ) -> tuple[Value | None, ...]:
        targets = self.targets(b, x, labels, weights)
        factor = targets.masked(-self.share(b, back, targets) * targets.weights)
        to_x = b.cast(b.Where(b.Equal(positions(b, x, 1), targets.labels), factor, 0.0), x.dtype)
        return (to_x,) if weights is None else (to_x, None, self.weights_gradient(b, back, widened(b, x), targets))


@register
class SoftmaxCrossEntropyLoss(ClassLoss):
    def reference(self, scores: Array, labels: Array, weights: Array | None = None) -> tuple[Array, Array]:
        log_probabilities = log_softmax(scores, 1)
        loss = self.loss_array(log_probabilities, labels, weights)
        return loss.astype(scores.dtype, copy=False), log_probabilities.astype(scores.dtype, copy=False)

    def decompose(self, b: Builder, scores: Value, labels: Value, weights: Value | None = None) -> tuple[Value, Value]:
        log_probabilities = b.LogSoftmax(widened(b, scores), axis=1)
        loss = self.loss(b, log_probabilities, self.targets(b, scores, labels, weights))
        return b.cast(loss, scores.dtype), b.cast(log_probabilities, scores.dtype)

    def gradient(
        self, b: Builder, back: Backward, scores: Value, labels: Value, weights: Value | None = None
    ) -> tuple[Value | None, ...]:
        targets, wide = self.targets(b, scores, labels, weights), widened(b, scores)
        probabilities = b.Softmax(wide, axis=1)
        one_hot = b.cast(b.Equal(positions(b, scores, 1), targets.labels), wide.dtype)
        to_scores = targets.masked((probabilities - one_hot) * (self.share(b, back, targets) * targets.weights))
        if len(back.grads) > 1 and back.grads[1] is not None:
            of_logarithms = widened(b, back.grads[1])
            to_scores = to_scores + (of_logarithms - probabilities * b.ReduceSum(of_logarithms, [1]))
        to_scores = b.cast(to_scores, scores.dtype)
        if weights is None:
            return (to_scores,)
        return to_scores, None, self.weights_gradient(b, back, b.LogSoftmax(wide, axis=1), targets)
