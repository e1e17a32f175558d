"""Losses. Each is a total and a count of terms, so that unequal batches add up to the mean of their union."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np
from google.protobuf.message import Message

from sardonyx.errors import InputError
from sardonyx.formats.load import Source
from sardonyx.ir import dims, dtypes
from sardonyx.ir.builder import Builder, Value
from sardonyx.ir.dtypes import INT64, Array
from sardonyx.ir.types import TensorType
from sardonyx.training.logits import logits_of
from sardonyx.training.targets import find_class_axis, fitted_shape, is_distribution, label_shape
from sardonyx.transforms.autodiff.loading import load_checked
from sardonyx.transforms.autodiff.portable import make_portable
from sardonyx.transforms.inference import Inference

LossSource: TypeAlias = Source | Callable[[Value, Value], Value] | None


class Loss(ABC):
    #: Whether a step must be given a target.
    needs_target = True

    def prepare(self, output: Callable[[], Value], shape: Sequence[dims.Dim] | None, target: Array) -> None:
        """Settle what the first batch decides. `output` builds the model's output, which has `shape` in that batch."""
        return

    def scores(self, output: Value) -> Value:
        """What the loss judges: the model's output, or the logits from which it makes that."""
        return output

    def target_type(self, output: TensorType, target: Array) -> TensorType:
        """The type in which targets such as this one enter the graph."""
        dtype = output.dtype if dtypes.is_float(target.dtype) and output.dtype is not None else target.dtype
        return TensorType(dtype, tuple(dims.unknown("the target") for _ in target.shape))

    @abstractmethod
    def build(self, b: Builder, output: Value, target: Value | None) -> tuple[Value, Value | None]:
        """The sum of the terms and their number; or a value whose mean is the loss, and None."""

    def check(self, output: TensorType, target: Array) -> None:
        """Raise `InputError` if the target is why the loss was not finite."""
        return

    def hits(self, output: Array, target: Array) -> int | None:
        """How many labels the output predicts, if the target holds labels."""
        return None


class _Pointwise(Loss):
    def __init__(self, terms: Callable[[Builder, Value, Value], Value]) -> None:
        self._terms = terms

    def target_type(self, output: TensorType, target: Array) -> TensorType:
        return TensorType(output.dtype or dtypes.FLOAT32, fitted_shape(output.shape, target))

    def build(self, b: Builder, output: Value, target: Value | None) -> tuple[Value, Value]:
        assert target is not None
        terms = self._terms(b, output, _shaped(b, b.CastLike(target, output), output))
        return b.ReduceSum(terms, keepdims=0), b.Size(terms)


class _BinaryCrossEntropy(_Pointwise):
    def __init__(self) -> None:
        super().__init__(lambda b, x, target: b.Softplus(x) - x * target)

    def scores(self, output: Value) -> Value:
        logits = logits_of(output)
        if logits.activation == "softmax":
            raise InputError(
                "bce_with_logits is for independent labels, but the model ends in a softmax: use cross_entropy, "
                "or name the softmax's input as `output`"
            )
        return logits.value


class _CrossEntropy(Loss):
    def __init__(self, ignore_index: int, class_axis: int | None) -> None:
        self._ignored, self._given_axis = ignore_index, class_axis
        #: The axis of the classes, counted from the end.
        self._axis = -1

    def prepare(self, output: Callable[[], Value], shape: Sequence[dims.Dim] | None, target: Array) -> None:
        if shape is None:
            self._axis = -1 if self._given_axis is None else self._given_axis
            return
        if self._given_axis is not None:
            if not -len(shape) <= self._given_axis < len(shape):
                raise InputError(f"class_axis is {self._given_axis}, but the output has {len(shape)} axes")
            self._axis = self._given_axis % len(shape) - len(shape)
        else:
            self._axis = find_class_axis(output(), shape, target) if len(shape) > 1 else -1
        # A lone axis may be that of the examples. Then the target has an entry for each, and is no distribution.
        is_batch = (
            len(shape) == 1
            and target.size > 1
            and not (is_distribution(target, -1) and isinstance(output().dims[0], int))
        )
        if not shape or shape[self._axis] == 1 or is_batch:
            raise InputError(
                f"the model gives one number for each example (the output is {list(shape)}), so cross_entropy has no "
                'classes to choose among: use loss="bce_with_logits" for yes or no, or "mse" for a quantity'
            )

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
        if target.dtype != INT64:
            probabilities = self._classes_last(_shaped(b, b.CastLike(target, output), output))
            rows = b.ReduceSum(logarithms * probabilities, [-1], keepdims=0)
            return -b.ReduceSum(rows, keepdims=0), b.Size(rows)
        labels = _shaped(b, target, b.ReduceSum(logits, [-1], keepdims=0))
        classes = b.Squeeze(b.size(logits, -1), [0])
        # A comparison in place of a gather keeps both passes in one loop over the row, with no scatter.
        is_label = b.Equal(b.Unsqueeze(labels, [-1]), b.Range(0, classes, 1))
        rows = b.ReduceSum(b.Where(is_label, logarithms, 0.0), [-1], keepdims=0)
        # A label out of range makes the loss NaN, which stops the update; `check` then says why.
        rows = b.Where((labels >= 0) & (labels < classes), -rows, np.nan)
        counts = ~b.Equal(labels, self._ignored)
        return b.ReduceSum(b.Where(counts, rows, 0.0), keepdims=0), b.ReduceSum(b.CastLike(counts, rows), keepdims=0)

    def hits(self, output: Array, target: Array) -> int | None:
        if target.dtype != INT64:
            return None
        return int(np.sum((output.argmax(self._axis).ravel() == target.ravel()) & (target.ravel() != self._ignored)))

    def check(self, output: TensorType, target: Array) -> None:
        if target.dtype != INT64:
            return
        labels = target[target != self._ignored]
        if target.size and not labels.size:
            raise InputError(f"every label of the batch is the ignore index, {self._ignored}, so it has no mean loss")
        classes = output.dims[self._axis] if output.shape else None
        wrong = labels[(labels < 0) | (labels >= (classes if isinstance(classes, int) else np.inf))]
        if wrong.size:
            raise InputError(f"label {wrong[0]} is out of range: the output has {classes} classes")

    def _classes_last(self, x: Value) -> Value:
        if self._axis == -1:
            return x
        if x.tensor.shape is None:
            raise InputError("the rank of the output is not known, so its classes must lie on the last axis")
        axis = self._axis % x.rank
        return x.builder.Transpose(x, perm=[*range(axis), *range(axis + 1, x.rank), axis])


class _Custom(Loss):
    def __init__(self, function: Callable[[Value, Value], Value], declared: TensorType | None = None) -> None:
        self._function = function
        self._declared = declared
        self.needs_target = False

    def target_type(self, output: TensorType, target: Array) -> TensorType:
        found = super().target_type(output, target)
        return found if self._declared is None else found.with_dtype(self._declared.dtype or found.dtype)

    def build(self, b: Builder, output: Value, target: Value | None) -> tuple[Value, None]:
        try:
            result = self._function(output, target)  # type: ignore[arg-type]
        except (TypeError, AttributeError) as error:
            if target is not None:
                raise
            raise InputError(f"the loss seems to need a target; without one it raised: {error}") from error
        if not isinstance(result, Value) or not (result.tensor.dtype is None or dtypes.is_float(result.dtype)):
            raise InputError(f"a loss must give one floating-point graph value, not {result!r}")
        return result, None


class _OwnOutput(Loss):
    """The model computes its loss itself, from labels among its inputs."""

    needs_target = False

    def target_type(self, output: TensorType, target: Array) -> TensorType:
        raise InputError("the loss is an output of the model, so labels go in the feeds and there is no target")

    def build(self, b: Builder, output: Value, target: Value | None) -> tuple[Value, None]:
        return output, None


def _squared_error(b: Builder, x: Value, target: Value) -> Value:
    error = x - target
    return error * error


def _absolute_error(b: Builder, x: Value, target: Value) -> Value:
    return b.Abs(x - target)


NAMES = ("cross_entropy", "mse", "l1", "bce_with_logits")


def find_loss(loss: LossSource, ignore_index: int, class_axis: int | None) -> Loss:
    name = loss if isinstance(loss, str) else None
    if name == "cross_entropy":
        return _CrossEntropy(ignore_index, class_axis)
    if class_axis is not None:
        raise InputError("class_axis applies only to the loss cross_entropy")
    if name == "bce_with_logits":
        return _BinaryCrossEntropy()
    if name in ("mse", "l1"):
        return _Pointwise(_squared_error if name == "mse" else _absolute_error)
    if loss is None:
        return _OwnOutput()
    if callable(loss):
        return _Custom(loss)
    if not isinstance(loss, str | os.PathLike | bytes | Message):
        raise InputError(f"loss must be a name, a function or an ONNX graph, not {loss!r:.80}")
    if isinstance(loss, str) and not os.path.exists(loss):
        raise InputError(f"loss {loss!r} is not one of {', '.join(NAMES)}, an output of the model, or a file")
    return _from_graph(loss)


def _from_graph(source: Source) -> Loss:
    model, registry = load_checked(source)
    graph = model.graph
    inputs = [name for name in graph.inputs if name not in graph.initializers]
    if len(inputs) not in (1, 2) or not graph.outputs:
        raise InputError(f"a loss graph takes the model's output and a target and gives the loss, but takes {inputs}")
    if model.functions:  # The trained model's registry does not know them.
        graph, _ = make_portable(graph, Inference(registry), model.opsets)

    def inline(output: Value, target: Value | None) -> Value:
        given = dict(zip(inputs, (output, target), strict=False))
        return output.builder.inline(graph, [given.get(name) for name in graph.inputs])[0]

    declared = graph.types.get(inputs[-1])
    loss = _Custom(inline, declared if isinstance(declared, TensorType) else None)
    loss.needs_target = len(inputs) == 2
    return loss


def _shaped(b: Builder, target: Value, like: Value) -> Value:
    """Reshaping, unlike broadcasting, fails on a target of the wrong size."""
    same = like.tensor.shape is not None and target.tensor.shape == like.tensor.shape
    return target if same else b.Reshape(target, b.shape(like), allowzero=1)
