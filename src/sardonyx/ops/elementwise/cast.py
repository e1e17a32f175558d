"""Operators that change the element type."""

from __future__ import annotations

import math

import numpy as np
import onnx

from sardonyx import scalar
from sardonyx.errors import ModelError, ShapeError
from sardonyx.ir import dims, dtypes
from sardonyx.ir.builder import Builder, Value
from sardonyx.ir.dtypes import BOOL, STRING, Array, DType
from sardonyx.ir.narrow import BYTE_CODED, NARROW_FLOATS, UINT8
from sardonyx.ir.primitives import Map, Reshaping
from sardonyx.ir.scalar import bitcast
from sardonyx.ir.types import TensorType
from sardonyx.ops.elementwise.byte_codes import decode, encode
from sardonyx.ops.elementwise.conversion import ROUND_MODES, bit_width, convert
from sardonyx.ops.elementwise.family import SIZE_TYPES
from sardonyx.ops.elementwise.truncation import truncate_scalar
from sardonyx.ops.operator import Backward, Operator
from sardonyx.ops.registry import register
from sardonyx.scalar import Scalar


class Conversion(Operator):
    """The base of Cast and CastLike, which differ only in where the target type comes from."""

    saturate: int = 1
    round_mode: str = "up"

    def validate(self) -> None:
        self.choice("round_mode", ROUND_MODES)

    def makes_nan_of_infinities(self, target: DType) -> bool:
        """Before opset 24, they did not saturate to these types."""
        return self.node.version < 24 and target.name.endswith("fnuz")

    def converted(self, x: Array, target: DType) -> Array:
        if self.makes_nan_of_infinities(target) and dtypes.is_float(x.dtype):
            x = np.where(np.isinf(x), np.nan, dtypes.widen(x))
        return convert(x, target, saturate=bool(self.saturate), round_mode=self.round_mode)

    def converted_type(self, x: TensorType, target: DType | None) -> TensorType:
        if target is None or x.value is None:
            return x.with_dtype(target)
        if not x.is_symbolic:
            if x.dtype == STRING:  # Parsing may fail, which is for the run to report.
                return x.with_dtype(target)
            return TensorType(target, x.shape, self.converted(x.value, target))
        if target in SIZE_TYPES:
            return TensorType(target, x.shape, x.value)
        if target == BOOL and None not in (is_zero := [dims.equal(each, 0) for each in x.elements()]):
            return TensorType(target, x.shape, ~np.array(is_zero, BOOL).reshape(x.value.shape))
        return x.with_dtype(target)

    def conversion(self, x: TensorType, target: DType) -> Map | Reshaping | None:
        if x.element == target:
            return Reshaping()
        return None if STRING in (x.element, target) else Map.of(lambda element: self.formula(element, target), x)

    def formula(self, x: Scalar, target: DType) -> Scalar:
        x = decode(x) if x.dtype in BYTE_CODED else x
        if target in BYTE_CODED:
            if self.makes_nan_of_infinities(target) and dtypes.is_float(x.dtype):
                x = scalar.where(abs(x).equals(math.inf), math.nan, x)
            return encode(x, target, saturate=bool(self.saturate), round_mode=self.round_mode)
        if dtypes.is_float(x.dtype) and dtypes.is_integer(target):
            return truncate_scalar(x.astype(dtypes.working(x.dtype)), target)
        return ~x.equals(0) if target == BOOL else x.astype(target)

    def gradient(self, b: Builder, back: Backward, x: Value, *_: Value) -> Value:
        """An integer input has a gradient only if it is quantized, and that gradient stays a float."""
        if x.tensor.dtype is None:
            return b.CastLike(back.grad, x)
        return b.cast(back.grad, x.dtype) if dtypes.is_float(x.dtype) and x.dtype.itemsize > 1 else back.grad


@register
class Cast(Conversion):
    since = 6
    to: int

    def validate(self) -> None:
        super().validate()
        if self.is_outdated:
            if str(self.to).upper() not in onnx.TensorProto.DataType.keys():  # noqa: SIM118
                raise ModelError(f"{self.to!r} is not an ONNX element type")
            self.to = onnx.TensorProto.DataType.Value(str(self.to).upper())
        self.target = dtypes.from_code(self.to)
        if self.target.kind == "c":
            raise ModelError(f"it cannot cast to {self.target}")

    def upgrade(self, b: Builder, x: Value) -> Value:
        return b.Cast(x, to=self.to)

    def reference(self, x: Array) -> Array:
        return self.converted(x, self.target)

    def infer(self, x: TensorType) -> TensorType:
        return self.converted_type(x, self.target)

    def lower(self, x: TensorType) -> Map | Reshaping | None:
        return self.conversion(x, self.target)


@register
class CastLike(Conversion):
    def reference(self, x: Array, like: Array) -> Array:
        return self.converted(x, like.dtype)

    def infer(self, x: TensorType, like: TensorType) -> TensorType:
        return self.converted_type(x, like.dtype)

    def lower(self, x: TensorType, like: TensorType) -> Map | Reshaping | None:
        return self.conversion(x, like.element)


@register
class BitCast(Operator):
    to: int

    def validate(self) -> None:
        self.target = dtypes.from_code(self.to)
        if self.target == STRING:
            raise ModelError("strings have no bit pattern")

    def check_width(self, source: DType) -> None:
        if bit_width(source) != bit_width(self.target):
            raise ShapeError(f"{source} has {bit_width(source)} bits, but {self.target} has {bit_width(self.target)}")

    def reference(self, x: Array) -> Array:
        self.check_width(x.dtype)
        # NumPy's booleans must be the bytes 0 and 1.
        return np.asarray(x.view(np.uint8) != 0) if self.target == BOOL else x.view(self.target)

    def infer(self, x: TensorType) -> TensorType:
        if x.dtype is not None:
            self.check_width(x.dtype)
        return x.with_dtype(self.target)

    def lower(self, x: TensorType) -> Map | None:
        if x.element.itemsize != self.target.itemsize or self.target in NARROW_FLOATS:
            return None  # Lowering takes 16-bit floats as float32, which has other bits.

        def formula(element: Scalar) -> Scalar:
            element = element.astype(UINT8) if element.dtype == BOOL else element
            return ~bitcast(element, UINT8).equals(0) if self.target == BOOL else bitcast(element, self.target)

        return Map.of(formula, x)
