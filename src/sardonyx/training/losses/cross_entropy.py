"""Cross-entropy, against labels or against probabilities."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np

from sardonyx.errors import InputError
from sardonyx.ir import dims, dtypes
from sardonyx.ir.builder import Builder, Value
from sardonyx.ir.dtypes import INT64, Array, DType
from sardonyx.ir.types import TensorType
from sardonyx.training.losses.base import Hits, Loss, Objective, label_hits, shaped
from sardonyx.training.losses.logits import logits_of
from sardonyx.training.losses.targets import checked_axis, find_class_axis, fitted_shape, is_distribution, label_shape
from sardonyx.training.losses.vocabulary import OutputLayer, in_chunks, output_layer
from sardonyx.training.network import Forward, Network

#: From this many classes on, the logits of a frozen output layer are computed in chunks.
_LARGE_VOCABULARY = 4096


class CrossEntropy(Loss):
    """As in PyTorch, a label counts by its class's weight, in the total and in the number of terms."""

    def __init__(self, ignore_index: int, class_axis: int | None, weights: Array | None, smoothing: float) -> None:
        self._ignored, self._given_axis = ignore_index, class_axis
        self._weights, self._smoothing = weights, smoothing
        #: The axis of the classes, counted from the end.
        self._axis = -1
        self._classes: dims.Dim | None = None

    def prepare(self, network: Network, shape: Sequence[dims.Dim] | None, target: Array) -> None:
        if shape is None:
            self._axis = -1 if self._given_axis is None else self._given_axis
            return
        if self._given_axis is not None:
            self._axis = checked_axis(self._given_axis, len(shape))
        else:
            self._axis = (
                find_class_axis(network.forward(training=False).output, shape, target) if len(shape) > 1 else -1
            )
        # A lone axis may be that of the examples. Then the target has an entry for each, and is no distribution.
        is_batch = (
            len(shape) == 1
            and target.size > 1
            and not (is_distribution(target, -1) and isinstance(network.output_type.dims[0], int))
        )
        if not shape or shape[self._axis] == 1 or is_batch:
            raise InputError(
                f"the model gives one number for each example (the output is {list(shape)}), so cross_entropy has no "
                'classes to choose among: use loss="bce_with_logits" for yes or no, or "mse" for a quantity'
            )
        self._classes = shape[self._axis]
        if self._weights is not None and dims.equal(self._classes, len(self._weights)) is False:
            raise InputError(f"there are {len(self._weights)} class_weights, but {self._classes} classes")

    def objective(self, forward: Forward, target: Value | None, dtype: DType) -> Objective:
        assert target is not None
        b, logits = forward.b, self.scores(forward.output)
        has_labels_for_tokens = target.dtype == INT64 and target.rank == 2 and self._axis == -1
        layer = output_layer(forward, logits) if has_labels_for_tokens and isinstance(self._classes, int) else None
        if layer is None or not self._wants_chunks(layer):
            return super().objective(forward, target, dtype)
        labels = b.Reshape(target, b.shape(logits, 0, 2), allowzero=1)
        return in_chunks(forward, layer, labels, self._ignored, partial(self.build, b), dtype)

    def _wants_chunks(self, layer: OutputLayer) -> bool:
        return not layer.trained and bool(dims.at_most(_LARGE_VOCABULARY, self._classes or 0))

    def scores(self, output: Value) -> Value:
        return logits_of(output).value

    def target_type(self, output: TensorType, target: Array) -> TensorType:
        if not dtypes.is_float(target.dtype):
            return TensorType(INT64, label_shape(output.shape, self._axis, target))
        shape = fitted_shape(output.shape, target)
        if output.shape is not None and not len(shape) == target.ndim <= output.rank:
            raise InputError(
                f"cross_entropy takes integer labels, or probabilities shaped like the output, which is {output}; "
                f"the target is {TensorType(target.dtype, target.shape)}"
            )
        return TensorType(output.dtype or dtypes.FLOAT32, shape)

    def build(self, b: Builder, output: Value, target: Value | None) -> tuple[Value, Value]:
        assert target is not None
        logits = self._classes_last(output)
        logarithms = b.LogSoftmax(logits, axis=-1)
        weights = None if self._weights is None else b.Reshape(b.like(self._weights, logits), b.size(logits, -1))
        if weights is not None:
            logarithms = logarithms * weights
        if target.dtype != INT64:
            probabilities = self._classes_last(shaped(b, b.CastLike(target, output), output))
            rows = smoothed(b.ReduceSum(logarithms * probabilities, [-1], keepdims=0), logarithms, self._smoothing)
            return -b.ReduceSum(rows, keepdims=0), b.Size(rows)
        labels = shaped(b, target, b.ReduceSum(logits, [-1], keepdims=0))
        rows = -smoothed(picked(logarithms, labels), logarithms, self._smoothing)
        # A label out of range makes the loss NaN, which stops the update; `check` then says why.
        rows = b.Where((labels >= 0) & (labels < b.Squeeze(b.size(logits, -1), [0])), rows, np.nan)
        is_counted = ~b.Equal(labels, self._ignored)
        counts = b.CastLike(is_counted, rows) if weights is None else b.Where(is_counted, picked(weights, labels), 0.0)
        return b.ReduceSum(b.Where(is_counted, rows, 0.0), keepdims=0), b.ReduceSum(counts, keepdims=0)

    def hits(self, scores: Array, target: Array) -> Hits | None:
        if target.dtype != INT64:
            return None
        predicted = scores[: target.size] if scores.dtype == INT64 else scores.argmax(self._axis)
        return label_hits(predicted, target, self._ignored)

    def check(self, scores: Array, target: Array) -> None:
        if target.dtype != INT64:
            return
        labels = target[target != self._ignored]
        if target.size and not labels.size:
            raise InputError(f"every label of the batch is the ignore index, {self._ignored}, so it has no mean loss")
        classes = self._classes if isinstance(self._classes, int) else scores.shape[self._axis]
        wrong = labels[(labels < 0) | (labels >= classes)]
        if wrong.size:
            raise InputError(f"label {wrong[0]} is out of range: the output has {classes} classes")
        if self._weights is not None and labels.size and not self._weights[labels].any():
            raise InputError("every label of the batch has a class weight of 0, so it has no mean loss")

    def _classes_last(self, x: Value) -> Value:
        if self._axis == -1:
            return x
        if x.tensor.shape is None:
            raise InputError("the rank of the output is not known, so its classes must lie on the last axis")
        axis = self._axis % x.rank
        return x.builder.Transpose(x, perm=[*range(axis), *range(axis + 1, x.rank), axis])


def picked(rows: Value, labels: Value) -> Value:
    """Each row's element at its label. Unlike a gather, a comparison keeps both passes in one loop over the row."""
    b = rows.builder
    is_label = b.Equal(b.Unsqueeze(labels, [-1]), b.Range(0, b.Squeeze(b.size(rows, -1), [0]), 1))
    return b.ReduceSum(b.Where(is_label, rows, 0.0), [-1], keepdims=0)


def smoothed(likelihoods: Value, logarithms: Value, smoothing: float) -> Value:
    """The log-likelihoods of targets that spread the share `smoothing` evenly over all classes."""
    if not smoothing:
        return likelihoods
    return likelihoods * (1 - smoothing) + logarithms.builder.ReduceMean(logarithms, [-1], keepdims=0) * smoothing
