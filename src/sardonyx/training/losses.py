"""Losses. Each is a total and a count of terms, so that unequal batches add up to the mean of their union."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TypeAlias

import numpy as np
from google.protobuf.message import Message

from sardonyx.errors import InputError
from sardonyx.formats.load import Source
from sardonyx.ir import dims, dtypes
from sardonyx.ir.builder import Builder, Value
from sardonyx.ir.dtypes import INT64, Array
from sardonyx.ir.types import TensorType
from sardonyx.transforms.autodiff.loading import load_checked
from sardonyx.transforms.autodiff.portable import make_portable
from sardonyx.transforms.inference import Inference

LossSource: TypeAlias = Source | Callable[[Value, Value], Value] | None


class Loss(ABC):
    #: Whether a step must be given a target.
    needs_target = True

    def target_type(self, output: TensorType, target: Array) -> TensorType:
        """The type in which targets such as this one enter the graph."""
        dtype = output.dtype if dtypes.is_float(target.dtype) and output.dtype is not None else target.dtype
        return TensorType(dtype, tuple(dims.unknown("the target") for _ in target.shape))

    @abstractmethod
    def build(self, b: Builder, output: Value, target: Value | None) -> tuple[Value, Value | None]:
        """The sum of the terms and their number; or a mean, and None if it is taken over the examples."""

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
        return TensorType(output.dtype or dtypes.FLOAT32, _fitted(output.shape, target))

    def build(self, b: Builder, output: Value, target: Value | None) -> tuple[Value, Value]:
        assert target is not None
        terms = self._terms(b, output, _shaped(b, b.CastLike(target, output), output))
        return b.ReduceSum(terms, keepdims=0), b.Size(terms)


class _CrossEntropy(Loss):
    def __init__(self, ignore_index: int) -> None:
        self._ignored = ignore_index

    def target_type(self, output: TensorType, target: Array) -> TensorType:
        if not dtypes.is_float(target.dtype):
            return TensorType(INT64, _fitted(None if output.shape is None else output.shape[:-1], target))
        if output.shape is not None and target.ndim != output.rank:
            raise InputError(
                f"cross_entropy takes integer labels, or probabilities shaped like the output, which is {output}; "
                f"the target is {TensorType(target.dtype, target.shape)}"
            )
        return TensorType(output.dtype or dtypes.FLOAT32, _fitted(output.shape, target))

    def build(self, b: Builder, output: Value, target: Value | None) -> tuple[Value, Value]:
        assert target is not None
        logarithms = b.LogSoftmax(output, axis=-1)
        if target.dtype != INT64:
            rows = b.ReduceSum(logarithms * _shaped(b, b.CastLike(target, output), output), [-1], keepdims=0)
            return -b.ReduceSum(rows, keepdims=0), b.Size(rows)
        labels = _shaped(b, target, b.ReduceSum(output, [-1], keepdims=0))
        classes = b.Squeeze(b.size(output, -1), [0])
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
        return int(np.sum((output.argmax(-1).ravel() == target.ravel()) & (target.ravel() != self._ignored)))

    def check(self, output: TensorType, target: Array) -> None:
        if target.dtype != INT64:
            return
        labels = target[target != self._ignored]
        if target.size and not labels.size:
            raise InputError(f"every label of the batch is the ignore index, {self._ignored}, so it has no mean loss")
        classes = output.dims[-1] if output.shape else None
        wrong = labels[(labels < 0) | (labels >= (classes if isinstance(classes, int) else np.inf))]
        if wrong.size:
            raise InputError(f"label {wrong[0]} is out of range: the last axis of the output has {classes} classes")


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
        return b.ReduceMean(result, keepdims=0), None


class _OwnOutput(Loss):
    """The model computes its loss itself, from labels among its inputs."""

    needs_target = False

    def target_type(self, output: TensorType, target: Array) -> TensorType:
        raise InputError("the loss is an output of the model, so labels go in the feeds and there is no target")

    def build(self, b: Builder, output: Value, target: Value | None) -> tuple[Value, None]:
        return b.ReduceMean(output, keepdims=0), None


def _squared_error(b: Builder, x: Value, target: Value) -> Value:
    error = x - target
    return error * error


def _absolute_error(b: Builder, x: Value, target: Value) -> Value:
    return b.Abs(x - target)


def _binary_cross_entropy(b: Builder, x: Value, target: Value) -> Value:
    return b.Softplus(x) - x * target


_POINTWISE: dict[str, Callable[[Builder, Value, Value], Value]] = {
    "mse": _squared_error,
    "l1": _absolute_error,
    "bce_with_logits": _binary_cross_entropy,
}
NAMES = ("cross_entropy", *_POINTWISE)


def find_loss(loss: LossSource, ignore_index: int) -> Loss:
    if loss is None:
        return _OwnOutput()
    if isinstance(loss, str) and loss in NAMES:
        return _CrossEntropy(ignore_index) if loss == "cross_entropy" else _Pointwise(_POINTWISE[loss])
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


def _fitted(shape: dims.Shape | None, target: Array) -> dims.Shape:
    """The shape that the target must have. A last axis of length 1 may be left out, or added."""
    if shape is None:
        return tuple(dims.unknown("the target") for _ in target.shape)
    if target.ndim == len(shape) - 1 and shape[-1] == 1:
        return shape[:-1]
    return (*shape, 1) if target.ndim == len(shape) + 1 else shape


def _shaped(b: Builder, target: Value, like: Value) -> Value:
    """Reshaping, unlike broadcasting, fails on a target of the wrong size."""
    same = like.tensor.shape is not None and target.tensor.shape == like.tensor.shape
    return target if same else b.Reshape(target, b.shape(like), allowzero=1)
