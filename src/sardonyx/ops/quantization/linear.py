"""Between real numbers and quantized ones: real = (quantized - zero_point) * scale.

Gradients pass straight through the rounding and the saturation, and cross quantized tensors as floats.
"""

from __future__ import annotations

from sardonyx.errors import ModelError, ShapeError
from sardonyx.ir import dims, dtypes
from sardonyx.ir.builder import Builder, Value
from sardonyx.ir.dtypes import FLOAT32, FLOAT64, INT32, DType
from sardonyx.ir.narrow import INT8, UINT8, quantize
from sardonyx.ir.primitives import Map
from sardonyx.ir.scalar import argument, constant
from sardonyx.ir.types import TensorType, normalize_axis
from sardonyx.ops.building import along, indices_along
from sardonyx.ops.checks import agreed_shape
from sardonyx.ops.elementwise.conversion import limits
from sardonyx.ops.operator import Backward, Operator
from sardonyx.ops.registry import register


def is_single(parameter: TensorType) -> bool:
    """Whether a scale or a zero point is one number for the whole tensor. Exporters also give those shape [1]."""
    return all(dims.equal(dim, 1) for dim in parameter.dims)


def as_scalar(b: Builder, parameter: Value) -> Value:
    return b.Reshape(parameter, []) if parameter.rank else parameter


class LinearQuantization(Operator):
    """Aligns scales and zero points with the data: per tensor, per axis, or per block along an axis."""

    axis: int = 1
    block_size: int = 0
    output_dtype: int = 0

    def validate(self) -> None:
        if self.block_size < 0:
            raise ModelError(f"block_size must not be negative, but is {self.block_size}")

    def check(self, x: TensorType, scale: TensorType, zero_point: TensorType | None) -> None:
        for name, parameter in (("the scale", scale), ("the zero point", zero_point)):
            if parameter is None or parameter.shape is None or x.shape is None:
                continue
            if all(dims.equal(dim, 1) is not False for dim in parameter.dims):
                continue
            axis = self.data_axis(x.rank)
            length = x.dims[axis]
            if self.block_size:
                blocks = dims.ceil_divide(length, self.block_size)
                agreed_shape(parameter, (*x.dims[:axis], blocks, *x.dims[axis + 1 :]), name)
            else:
                agreed_shape(parameter, (length,), name)

    def data_axis(self, rank: int) -> int:
        return 0 if rank == 1 else normalize_axis(self.axis, rank)

    def spread(self, b: Builder, parameter: Value, x: Value, dtype: DType) -> Value:
        """`parameter` as `dtype`, in a shape that broadcasts against `x`."""
        parameter = b.cast(parameter, dtype)
        if is_single(parameter.tensor) or not x.rank:
            return as_scalar(b, parameter)
        axis = self.data_axis(x.rank)
        if self.block_size:
            return b.Gather(parameter, self.blocks(b, x), axis=axis)
        return along(b, parameter, x.rank - 1 - axis)

    def collect(self, b: Builder, grad: Value, parameter: Value) -> Value:
        """The adjoint of `spread`."""
        if is_single(parameter.tensor) or not grad.rank:
            return b.Reshape(b.ReduceSum(grad), b.shape(parameter))
        axis = self.data_axis(grad.rank)
        if self.block_size:
            places = b.Expand(along(b, self.blocks(b, grad), grad.rank - 1 - axis), b.shape(grad))
            zeros = b.Expand(b.like(0, grad), b.shape(parameter))
            return b.ScatterElements(zeros, places, grad, axis=axis, reduction="add")
        others = [each for each in range(grad.rank) if each != axis]
        sums = b.ReduceSum(grad, others, keepdims=0) if others else grad
        if dims.equal(parameter.tensor.size, 1) is False:
            return sums
        # The vector may yet turn out to be one number that serves the whole axis.
        return b.ReduceSum(b.Reshape(sums, [b.shape(parameter), -1]), [1], keepdims=0)

    def blocks(self, b: Builder, x: Value) -> Value:
        """For each index along the axis, the number of its block."""
        return indices_along(b, x, self.data_axis(x.rank)) / self.block_size


@register
class QuantizeLinear(LinearQuantization):
    precision: int = 0
    saturate: int = 1

    def infer(self, x: TensorType, scale: TensorType, zero_point: TensorType | None = None) -> TensorType:
        self.check(x, scale, zero_point)
        if not self.output_dtype:
            return x.with_dtype(UINT8 if zero_point is None else zero_point.dtype)
        dtype = dtypes.from_code(self.output_dtype)
        if zero_point is not None and zero_point.dtype is not None and zero_point.dtype != dtype:
            raise ShapeError(f"output_dtype is {dtype}, but the zero point is {zero_point.dtype}")
        return x.with_dtype(dtype)

    def division_type(self, scale: DType) -> DType:
        if self.precision:
            return dtypes.from_code(self.precision)
        if scale == INT32:  # Only float64 holds every such scale.
            return FLOAT64
        return FLOAT32 if scale.itemsize == 1 else scale

    def lower(self, x: TensorType, scale: TensorType, zero_point: TensorType | None = None) -> Map | None:
        """From float32 to bytes with one scale, as for activations. All else is decomposed."""
        target = self.infer(x, scale, zero_point).element
        if target not in (INT8, UINT8) or not x.element == scale.element == self.division_type(FLOAT32) == FLOAT32:
            return None
        if not all(each is None or (is_single(each) and each.rank <= x.rank) for each in (scale, zero_point)):
            return None
        zero = constant(0, target) if zero_point is None else argument(2, target)
        return Map((quantize(argument(0, FLOAT32) / argument(1, FLOAT32), zero),))

    def decompose(self, b: Builder, x: Value, scale: Value, zero_point: Value | None = None) -> Value:
        target = self.infer(x.tensor, scale.tensor, None if zero_point is None else zero_point.tensor).element
        precision = self.division_type(scale.dtype)
        y = b.cast(b.cast(x, precision) / self.spread(b, scale, x, precision), dtypes.working(precision))
        if dtypes.is_integer(target):
            y = b.Round(y)
        if zero_point is not None:
            y = y + self.spread(b, zero_point, x, y.dtype)
        if dtypes.is_integer(target):
            low, high = float(limits(target).min), float(limits(target).max)
            # Not Clip: a NaN must become some number, and ONNX Runtime makes it the lowest.
            y = b.Min(b.Where(y > low, y, low), high)
        return b.Cast(y, to=dtypes.to_code(target), saturate=self.saturate)

    def gradient(self, b: Builder, back: Backward, x: Value, scale: Value, *_: Value) -> tuple[Value, Value | None]:
        step = self.spread(b, scale, x, back.grad.dtype)
        grad = back.grad / step
        return grad, self.collect(b, -grad * b.cast(x, grad.dtype) / step, scale) if back.needed[1] else None


@register
class DequantizeLinear(LinearQuantization):
    def infer(self, x: TensorType, scale: TensorType, zero_point: TensorType | None = None) -> TensorType:
        self.check(x, scale, zero_point)
        dtype = dtypes.from_code(self.output_dtype) if self.output_dtype else scale.dtype
        if dtype is not None and not (dtypes.is_float(dtype) and dtype.itemsize in (2, 4)):
            raise ModelError(f"the output cannot be {dtype}; set output_dtype to float, float16 or bfloat16")
        return x.with_dtype(FLOAT32 if self.node.version < 19 else dtype)

    def centred(self, b: Builder, x: Value, zero_point: Value | None) -> Value:
        real = b.cast(x, FLOAT32)
        return real if zero_point is None else real - self.spread(b, zero_point, x, FLOAT32)

    def decompose(self, b: Builder, x: Value, scale: Value, zero_point: Value | None = None) -> Value:
        target = self.infer(x.tensor, scale.tensor, None if zero_point is None else zero_point.tensor).element
        return b.cast(self.centred(b, x, zero_point) * self.spread(b, scale, x, FLOAT32), target)

    def gradient(
        self, b: Builder, back: Backward, x: Value, scale: Value, zero_point: Value | None = None
    ) -> tuple[Value, Value | None]:
        grad = b.cast(back.grad, FLOAT32)
        to_scale = self.collect(b, grad * self.centred(b, x, zero_point), scale) if back.needed[1] else None
        return grad * self.spread(b, scale, x, FLOAT32), to_scale


@register
class DynamicQuantizeLinear(Operator):
    """Each step rounds to float32 in ONNX Runtime's order, so that the results agree to the bit."""

    def infer(self, x: TensorType) -> tuple[TensorType, ...]:
        return x.with_dtype(UINT8), TensorType(FLOAT32, ()), TensorType(UINT8, ())

    def decompose(self, b: Builder, x: Value) -> tuple[Value, Value, Value]:
        low, high = b.Min(b.ReduceMin(x, keepdims=0), 0.0), b.Max(b.ReduceMax(x, keepdims=0), 0.0)
        scale = b.Where(b.Equal(low, high), 1.0, (high - low) / 255)
        zero_point = b.QuantizeLinear(-low, scale)
        return b.QuantizeLinear(x, scale, zero_point), scale, zero_point

    def gradient(self, b: Builder, back: Backward, x: Value) -> Value | None:
        """The straight-through estimator, which treats the scale as a constant."""
        grad, scale = back.grads[0], back.outputs[1]
        assert scale is not None
        return None if grad is None else grad / scale
