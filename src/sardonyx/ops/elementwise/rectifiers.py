"""Piecewise activations. At a kink the gradient is the one that PyTorch takes."""

from __future__ import annotations

from typing import Any

import numpy as np

from sardonyx import scalar
from sardonyx.ir import dims, dtypes
from sardonyx.ir.builder import Builder, Value
from sardonyx.ir.dims import Dim, Shape
from sardonyx.ir.dtypes import FLOAT64, Array, DType
from sardonyx.ir.types import TensorType
from sardonyx.ops.checks import check_broadcasts_to
from sardonyx.ops.elementwise.family import Elementwise, Unary, aligned
from sardonyx.ops.elementwise.truncation import truncate_array, truncate_scalar
from sardonyx.ops.operator import Backward
from sardonyx.ops.registry import register
from sardonyx.scalar import Scalar


@register
class Relu(Unary):
    since = 6

    def evaluate(self, x: Array) -> Any:
        return np.maximum(0, x)  # In this order x86 keeps a negative zero, as compiled code and ONNX Runtime do.

    def formula(self, x: Scalar) -> Scalar:
        return scalar.maximum(x, 0)

    def on_sizes(self, x: Dim) -> Dim:
        return dims.maximum(x, 0)

    def gradient(self, b: Builder, back: Backward, x: Value) -> Value:
        # Test the output and not the input, so that fusion need not store the input.
        return b.Where(back.output <= 0, 0.0, back.grad)


@register
class LeakyRelu(Unary):
    since = 6
    alpha: float

    def evaluate(self, x: Array) -> Array:
        return np.where(x < 0, self.alpha * x, x)

    def formula(self, x: Scalar) -> Scalar:
        return scalar.where(x < 0, self.alpha * x, x)

    def gradient(self, b: Builder, back: Backward, x: Value) -> Value:
        return b.Where(x > 0, back.grad, self.alpha * back.grad)


@register
class PRelu(Elementwise):
    since = 7

    def upgrade(self, b: Builder, x: Value, slope: Value) -> Value:
        """Before opset 7, a vector of slopes applies to the channels, unless only the last axis has its length."""
        shape = x.tensor.shape
        if slope.tensor.shape is not None and slope.rank == 1:
            length = slope.dims[0]
            if shape is None or (len(shape) > 2 and length != 1 and dims.equal(length, shape[1]) is not False):
                slope = aligned(b, slope, x, 1)
        return b.PRelu(x, slope)

    def output_shape(self, *inputs: TensorType) -> Shape | None:
        shape, slope = (each.shape for each in inputs)
        if shape is not None:
            check_broadcasts_to(slope, shape, "the slope")
        return shape

    def evaluate(self, x: Array, slope: Array) -> Array:
        self.output_shape(TensorType(None, x.shape), TensorType(None, slope.shape))
        return np.where(x < 0, slope * x, x)

    def formula(self, x: Scalar, slope: Scalar) -> Scalar:
        return scalar.where(x < 0, slope * x, x)

    def gradient(self, b: Builder, back: Backward, x: Value, slope: Value) -> tuple[Value, Value]:
        is_positive = x > 0
        return b.Where(is_positive, back.grad, slope * back.grad), b.Where(is_positive, 0.0, x * back.grad)


@register
class ThresholdedRelu(Unary):
    alpha: float

    def evaluate(self, x: Array) -> Array:
        return np.where(x > self.alpha, x, 0)

    def formula(self, x: Scalar) -> Scalar:
        return scalar.where(x > self.alpha, x, 0)

    def gradient(self, b: Builder, back: Backward, x: Value) -> Value:
        return b.Where(x > self.alpha, back.grad, 0.0)


@register
class Shrink(Unary):
    bias: float
    lambd: float

    def evaluate(self, x: Array) -> Array:
        if dtypes.is_integer(x.dtype) and self.bias.is_integer():
            bias = self._whole_bias(x.dtype)
            return np.where(x < -self.lambd, x + bias, np.where(x > self.lambd, x - bias, 0))
        real = x if dtypes.is_float(x.dtype) else x.astype(FLOAT64)
        shrunk = np.where(real < -self.lambd, real + self.bias, np.where(real > self.lambd, real - self.bias, 0))
        return shrunk if dtypes.is_float(x.dtype) else truncate_array(shrunk, x.dtype)

    def formula(self, x: Scalar) -> Scalar:
        real = x if dtypes.is_float(x.dtype) else x.astype(FLOAT64)
        is_whole = dtypes.is_integer(x.dtype) and self.bias.is_integer()
        value, bias = (x, self._whole_bias(x.dtype).item()) if is_whole else (real, self.bias)
        shrunk = scalar.where(real < -self.lambd, value + bias, scalar.where(real > self.lambd, value - bias, 0))
        return shrunk if shrunk.dtype == x.dtype else truncate_scalar(shrunk, x.dtype)

    def _whole_bias(self, dtype: DType) -> Array:
        """Integer arithmetic keeps large integers exact."""
        return np.asarray(self.bias).astype(np.int64).astype(dtype)

    def gradient(self, b: Builder, back: Backward, x: Value) -> Value:
        return b.Where(b.Abs(x) > self.lambd, back.grad, 0.0)


class ExponentialUnit(Unary):
    """`gamma * x` above zero, and `gamma * alpha * (exp(x / width) - 1)` below."""

    alpha: float
    gamma: float = 1.0

    @property
    def width(self) -> float:
        return 1.0

    def evaluate(self, x: Array) -> Array:
        return self.gamma * np.where(x > 0, x, self.alpha * np.expm1(x / self.width))

    def formula(self, x: Scalar) -> Scalar:
        return self.gamma * scalar.where(x > 0, x, self.alpha * scalar.expm1(x / self.width))

    def derivative(self, b: Builder, x: Value, y: Value) -> Value:
        is_positive = x > 0
        # An overflow in the branch that Where discards would still put NaN into the second derivative.
        below = self.gamma * self.alpha / self.width * b.Exp(b.Where(is_positive, 0.0, x) / self.width)
        return b.Where(is_positive, self.gamma, below)


@register
class Elu(ExponentialUnit):
    since = 6


@register
class Selu(ExponentialUnit):
    since = 6


@register
class Celu(ExponentialUnit):
    @property
    def width(self) -> float:
        return self.alpha


@register
class HardSigmoid(Unary):
    since = 6
    alpha: float
    beta: float

    def evaluate(self, x: Array) -> Any:
        return np.clip(self.alpha * x + self.beta, 0, 1)

    def formula(self, x: Scalar) -> Scalar:
        return scalar.minimum(scalar.maximum(self.alpha * x + self.beta, 0), 1)

    def gradient(self, b: Builder, back: Backward, x: Value) -> Value:
        return b.Where((back.output > 0) & (back.output < 1), self.alpha * back.grad, 0.0)


@register
class HardSwish(Unary):
    def evaluate(self, x: Array) -> Any:
        return x * np.clip(x / 6 + 0.5, 0, 1)

    def formula(self, x: Scalar) -> Scalar:
        return x * scalar.minimum(scalar.maximum(x * (1 / 6) + 0.5, 0), 1)

    def gradient(self, b: Builder, back: Backward, x: Value) -> Value:
        return b.Where(x <= -3, 0.0, b.Where(x < 3, back.grad * (x * (1 / 3) + 0.5), back.grad))
