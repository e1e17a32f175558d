"""Operators that take each element from one of their inputs. Max, Min and Clip propagate NaN."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import reduce
from typing import Any, ClassVar

import numpy as np

from sardonyx import scalar
from sardonyx.ir import dims
from sardonyx.ir.builder import Builder, Value
from sardonyx.ir.dims import Dim
from sardonyx.ir.dtypes import Array, DType
from sardonyx.ir.primitives import Map
from sardonyx.ir.types import TensorType
from sardonyx.ops.checks import check_one_element
from sardonyx.ops.elementwise.family import Elementwise
from sardonyx.ops.operator import Backward
from sardonyx.ops.registry import register
from sardonyx.scalar import Scalar


@register
class Where(Elementwise):
    moves = slice(1, 3)
    formula = staticmethod(scalar.where)

    def output_dtype(self, *given: DType | None) -> DType | None:
        return given[1]

    def reference(self, condition: Array, if_true: Array, if_false: Array) -> Array:
        return np.where(condition, if_true, if_false)

    def gradient(self, b: Builder, back: Backward, condition: Value, *sides: Value) -> tuple[Value | None, ...]:
        return None, b.Where(condition, back.grad, 0.0), b.Where(condition, 0.0, back.grad)


class Extremum(Elementwise):
    since = 6
    #: The name of the function of two operands, which is the same for arrays, scalars and dimensions.
    function: ClassVar[str]
    #: Whether the first value is further from the extremum than the second.
    loses: Callable[[Value, Value], Value]

    def evaluate(self, *inputs: Array) -> Any:
        return reduce(getattr(np, self.function), inputs)

    def formula(self, *inputs: Scalar) -> Scalar:
        return reduce(getattr(scalar, self.function), inputs)

    def on_sizes(self, *inputs: Dim) -> Dim:
        return reduce(getattr(dims, self.function), inputs)

    def gradient(self, b: Builder, back: Backward, *inputs: Value) -> tuple[Value, ...]:
        """Inputs that tie share the gradient evenly."""
        losers = [self.loses(each, back.output) for each in inputs]
        zero, one = b.like(0, back.output), b.like(1, back.output)
        share = back.grad / b.Sum(*(b.Where(lost, zero, one) for lost in losers))
        return tuple(b.Where(lost, zero, share) for lost in losers)


@register
class Max(Extremum):
    function = "maximum"
    loses = staticmethod(operator.lt)


@register
class Min(Extremum):
    function = "minimum"
    loses = staticmethod(operator.gt)


@register
class Clip(Elementwise):
    """`Min(high, Max(x, low))`. An absent bound changes nothing, not even an infinity."""

    since = 11
    promoted: ClassVar = {"min": 1, "max": 2}

    def reference(self, x: Array, low: Array | None = None, high: Array | None = None) -> Any:
        for bound in (low, high):
            check_one_element(None if bound is None else bound.shape, "a bound")
        return _clip(np, x, *(None if bound is None else bound.reshape(()) for bound in (low, high)))

    def infer(self, x: TensorType, low: TensorType | None = None, high: TensorType | None = None) -> TensorType:
        bounds = [bound for bound in (low, high) if bound is not None]
        for bound in bounds:
            check_one_element(bound.shape, "a bound")
        if x.shape is None or any(bound.shape != () for bound in bounds):
            return x.plain()
        return self.with_sizes(x.plain(), [x, *bounds])

    def on_sizes(self, x: Dim, *bounds: Dim) -> Any:
        given = iter(bounds)
        return _clip(dims, x, *(next(given) if name else None for name in self.node.inputs[1:]))

    def lower(self, x: TensorType, *bounds: TensorType | None) -> Map | None:
        if any(bound is not None and bound.rank > x.rank for bound in bounds):
            return None
        return Map.of(lambda *operands: _clip(scalar, *operands), x, *bounds)

    def gradient(
        self, b: Builder, back: Backward, x: Value, low: Value | None = None, high: Value | None = None
    ) -> tuple[Value | None, ...]:
        """An element that lies exactly on a bound keeps its gradient."""
        grad, to_low, to_high = back.grad, None, None
        if high is not None:
            is_over = (x if low is None else b.Max(x, low)) > high
            grad, to_high = b.Where(is_over, 0.0, grad), b.Where(is_over, grad, 0.0)
        if low is not None:
            is_under = x < low
            grad, to_low = b.Where(is_under, 0.0, grad), b.Where(is_under, grad, 0.0)
        return grad, to_low, to_high


def _clip(functions: Any, x: Any, low: Any = None, high: Any = None) -> Any:
    """`functions` is the module whose `maximum` and `minimum` suit the operands."""
    x = x if low is None else functions.maximum(x, low)
    return x if high is None else functions.minimum(x, high)
