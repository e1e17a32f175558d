"""Losses with one term for each element of the output."""

from __future__ import annotations

from collections.abc import Callable

from sardonyx.errors import InputError
from sardonyx.ir import dtypes
from sardonyx.ir.builder import Builder, Value
from sardonyx.ir.dtypes import Array
from sardonyx.ir.types import TensorType
from sardonyx.training.losses.base import Loss, shaped
from sardonyx.training.losses.logits import logits_of
from sardonyx.training.losses.targets import fitted_shape


class Pointwise(Loss):
    def __init__(self, terms: Callable[[Builder, Value, Value], Value]) -> None:
        self._terms = terms

    def target_type(self, output: TensorType, target: Array) -> TensorType:
        return TensorType(output.dtype or dtypes.FLOAT32, fitted_shape(output.shape, target))

    def build(self, b: Builder, output: Value, target: Value | None) -> tuple[Value, Value]:
        assert target is not None
        terms = self._terms(b, output, shaped(b, b.CastLike(target, output), output))
        return b.ReduceSum(terms, keepdims=0), b.Size(terms)


class BinaryCrossEntropy(Pointwise):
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


def squared_error(b: Builder, x: Value, target: Value) -> Value:
    error = x - target
    return error * error


def absolute_error(b: Builder, x: Value, target: Value) -> Value:
    return b.Abs(x - target)
