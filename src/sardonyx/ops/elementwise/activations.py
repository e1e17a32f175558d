"""Smooth activations: the sigmoid, and those that gate their input with a curve like it."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np

from sardonyx import scalar
from sardonyx.errors import ShapeError
from sardonyx.ir import dims
from sardonyx.ir.builder import Builder, Value
from sardonyx.ir.dims import Shape
from sardonyx.ir.dtypes import Array
from sardonyx.ir.types import TensorType
from sardonyx.ops.elementwise.error_function import erf
from sardonyx.ops.elementwise.family import Elementwise, Unary
from sardonyx.ops.elementwise.saturation import tanh
from sardonyx.ops.operator import Backward
from sardonyx.ops.registry import register
from sardonyx.scalar import Scalar

_GELU_SCALE, _GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715


def sigmoid(x: Array) -> Any:
    """Where the exponential overflows, its infinity gives the right limit."""
    return 1 / (1 + np.exp(-x))


def softplus(x: Array) -> Any:
    return np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x)))


@register
class Sigmoid(Unary):
    since = 6
    evaluate = staticmethod(sigmoid)

    def formula(self, x: Scalar) -> Scalar:
        return 1 / (1 + scalar.exp(-x))

    def derivative(self, b: Builder, x: Value, y: Value) -> Value:
        return y * (1 - y)


@register
class Softplus(Unary):
    evaluate = staticmethod(softplus)

    def formula(self, x: Scalar) -> Scalar:
        return scalar.maximum(x, 0) + scalar.log1p(scalar.exp(-abs(x)))

    def derivative(self, b: Builder, x: Value, y: Value) -> Value:
        return b.Sigmoid(x)


@register
class Softsign(Unary):
    def evaluate(self, x: Any) -> Any:
        return x / (1 + abs(x))

    formula = evaluate

    def derivative(self, b: Builder, x: Value, y: Value) -> Value:
        return (1 + b.Abs(x)) ** -2


@register
class Mish(Unary):
    def evaluate(self, x: Array) -> Any:
        return x * np.tanh(softplus(x))

    def formula(self, x: Scalar) -> Scalar:
        # tanh(log(1 + e)) is a ratio of polynomials in e. From x = 20 on it is 1, even in float64.
        exponential = scalar.exp(scalar.minimum(x, 20))
        numerator = exponential * (exponential + 2)
        return x * (numerator / (numerator + 2))

    def derivative(self, b: Builder, x: Value, y: Value) -> Value:
        gate = b.Tanh(b.Softplus(x))
        return gate + x * b.Sigmoid(x) * (1 - gate * gate)


@register
class Swish(Unary):
    alpha: float

    def evaluate(self, x: Array) -> Any:
        return x * sigmoid(self.alpha * x)

    def formula(self, x: Scalar) -> Scalar:
        return x / (1 + scalar.exp(-self.alpha * x))

    def derivative(self, b: Builder, x: Value, y: Value) -> Value:
        scaled = self.alpha * x
        gate = b.Sigmoid(scaled)
        return gate * (1 + scaled * (1 - gate))


@register
class Gelu(Unary):
    approximate: str

    def validate(self) -> None:
        self.choice("approximate", ("none", "tanh"))

    def curve(self, x: Any, erf: Any, tanh: Any) -> Any:
        """GELU's S-curve, from -1 to 1. `x` is an array, a `Scalar` or a `Value`, with `erf` and `tanh` to match."""
        if self.approximate == "none":
            return erf(x * math.sqrt(0.5))
        return tanh(x * (_GELU_SCALE + _GELU_SCALE * _GELU_CUBIC * (x * x)))

    def evaluate(self, x: Array) -> Any:
        return 0.5 * x * (1 + self.curve(x, erf, tanh))

    def formula(self, x: Scalar) -> Any:
        return 0.5 * x * (1 + self.curve(x, scalar.erf, scalar.tanh))

    def derivative(self, b: Builder, x: Value, y: Value) -> Value:
        curve: Value = self.curve(x, b.Erf, b.Tanh)
        if self.approximate == "none":
            slope = b.Exp(-0.5 * (x * x))
        else:
            slope = (1 - curve * curve) * (1 + 3 * _GELU_CUBIC * (x * x))
        return 0.5 * (1 + curve + _GELU_SCALE * x * slope)


class Gated(Elementwise):
    """An activation of the first input, times the second, which must have the same shape."""

    broadcasts = False
    activation_type: type[Unary]

    def validate(self) -> None:
        gate = self.activation_type.op_type
        node = replace(self.node, op_type=gate, inputs=self.node.inputs[:1], attributes=self.attributes)
        self.activation: Any = self.activation_type(node)

    def output_shape(self, *inputs: TensorType) -> Shape | None:
        gate, value = (each.shape for each in inputs)
        if gate is None or value is None:
            return value if gate is None else gate
        if len(gate) != len(value):
            raise ShapeError(f"the inputs must have one shape, but have {list(gate)} and {list(value)}")
        return tuple(map(dims.agree, gate, value))

    def evaluate(self, gate: Array, value: Array) -> Any:
        self.output_shape(TensorType(None, gate.shape), TensorType(None, value.shape))
        return self.activation.evaluate(gate) * value

    def formula(self, gate: Scalar, value: Scalar) -> Any:
        return self.activation.formula(gate) * value

    def gradient(self, b: Builder, back: Backward, gate: Value, value: Value) -> tuple[Value, Value]:
        activated = b.op(self.activation.op_type, gate, **self.attributes)
        return back.grad * value * self.activation.derivative(b, gate, activated), back.grad * activated


@register
class SwiGLU(Gated):
    activation_type = Swish


@register
class GeGLU(Gated):
    activation_type = Gelu
