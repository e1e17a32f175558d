"""Operators that make a tensor from attributes and sizes."""

from __future__ import annotations

import math
from functools import cached_property

import numpy as np

from sardonyx import scalar
from sardonyx.errors import ModelError, ShapeError
from sardonyx.ir import dims, dtypes
from sardonyx.ir.builder import Builder, Value
from sardonyx.ir.dims import Dim
from sardonyx.ir.dtypes import FLOAT32, INT64, STRING, Array, DType
from sardonyx.ir.primitives import Map
from sardonyx.ir.types import SMALL, TensorType, ValueType, type_of
from sardonyx.ops.building import indices_along
from sardonyx.ops.checks import check_one_element, check_rank
from sardonyx.ops.operator import Backward, Operator
from sardonyx.ops.registry import register
from sardonyx.ops.tensor.parameters import entries, require_sizes

_LITERAL_TYPES: dict[str, DType] = {"value_int": INT64, "value_float": FLOAT32, "value_string": STRING}


@register
class Constant(Operator):
    def validate(self) -> None:
        if len(self.given) != 1:
            raise ModelError(f"exactly one attribute must give the value, but it has {self.given}")

    @property
    def given(self) -> list[str]:
        return [name for name in self.node.attributes if "value" in name]

    @cached_property
    def array(self) -> Array:
        """The value. A tensor attribute is shared, never copied."""
        (name,) = self.given
        return np.asanyarray(self.attributes[name], _LITERAL_TYPES.get(name.removesuffix("s")))

    def reference(self) -> Array:
        shared = self.array.view()
        shared.flags.writeable = False
        return shared

    def infer(self) -> ValueType:
        return type_of(self.array)

    def gradient(self, b: Builder, back: Backward) -> None:
        return None


@register
class ConstantOfShape(Operator):
    grows = True
    value: Array = np.zeros(1, FLOAT32)

    def validate(self) -> None:
        if isinstance(self.value, np.ndarray) and self.value.size != 1:
            raise ModelError(f"value must have one element, but has shape {list(self.value.shape)}")

    def reference(self, shape: Array) -> Array:
        sizes = require_sizes(shape.reshape(-1).tolist(), "the shape")
        return np.full(sizes, self.value.reshape(()), self.value.dtype)  # type: ignore[type-var]

    def infer(self, shape: TensorType) -> TensorType:
        check_rank(shape.shape, 1, "the shape")
        if shape.shape is None or not isinstance(shape.size, int):
            return TensorType(self.value.dtype)
        return TensorType(self.value.dtype, require_sizes(entries(self, shape), "the shape"))

    def lower(self, shape: TensorType) -> Map:
        return Map((scalar.constant(self.value.item(), self.value.dtype),))

    def gradient(self, b: Builder, back: Backward, shape: Value) -> None:
        return None


@register
class Range(Operator):
    grows = True
    stash_type: int = 1

    def reference(self, start: Array, limit: Array, delta: Array) -> Array:
        count = _count(start.item(), limit.item(), delta.item())
        assert isinstance(count, int)
        is_narrow = dtypes.working(start.dtype) != start.dtype
        dtype = dtypes.from_code(self.stash_type) if is_narrow else start.dtype
        first, step = (each.reshape(()).astype(dtype) for each in (start, delta))
        values: Array = first + np.arange(count).astype(dtype) * step
        return values.astype(start.dtype, copy=False)

    def infer(self, start: TensorType, limit: TensorType, delta: TensorType) -> TensorType:
        bounds = start, limit, delta
        for name, each in zip(("start", "limit", "delta"), bounds, strict=True):
            check_one_element(each.shape, name)
        dtype = next((each.dtype for each in bounds if each.dtype is not None), None)
        if start.value is None or limit.value is None or delta.constant is None:
            return TensorType(dtype, (self.unknown(),))
        first, step = start.value.item(), delta.constant.item()
        count = _count(first, limit.value.item(), step)
        if start.is_symbolic and isinstance(count, int) and count <= SMALL:
            return TensorType.holding([first + index * step for index in range(count)], dtype)
        return TensorType(dtype, (count,))

    def lower(self, start: TensorType, limit: TensorType, delta: TensorType) -> Map:
        return Map.of(lambda first, _, step: first + scalar.position(0).astype(step.dtype) * step, start, limit, delta)

    def gradient(
        self, b: Builder, back: Backward, start: Value, limit: Value, delta: Value
    ) -> tuple[Value, None, Value]:
        steps = b.CastLike(indices_along(b, back.grad, 0), back.grad)
        return b.ReduceSum(back.grad, keepdims=0), None, b.ReduceSum(back.grad * steps, keepdims=0)


def _count(start: Dim | float, limit: Dim | float, delta: float) -> Dim:
    """How many elements a range has. Integers are counted exactly."""
    if delta == 0:
        raise ShapeError("delta must not be 0")
    if isinstance(start, float) or isinstance(limit, float) or isinstance(delta, float):
        steps = (limit - start) / delta  # type: ignore[operator]
        if not math.isfinite(steps):
            raise ShapeError(f"the range from {start} to {limit} by {delta} has no finite length")
        return max(math.ceil(steps), 0)
    return dims.maximum(dims.ceil_divide(limit - start if delta > 0 else start - limit, abs(delta)), 0)
