"""float16. Kernels only move it and convert it: an operator computes in float32, and rounds its result once.

Where a result goes straight on to the next operator, fusion leaves of both conversions just that rounding.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from sardonyx.backends.cpu.plan.emitter import Emitter, require
from sardonyx.backends.cpu.plan.lowering import Operands, lower
from sardonyx.backends.cpu.plan.tensors import Tensor
from sardonyx.ir import primitives
from sardonyx.ir.dtypes import FLOAT16, FLOAT32, FLOAT64, DType
from sardonyx.ir.types import TensorType, ValueType

_MOVING = primitives.Reshaping | primitives.View | primitives.Lookup | primitives.Concatenation | primitives.Padding


def is_half(value_type: ValueType | None) -> bool:
    return isinstance(value_type, TensorType) and value_type.dtype is not None and value_type.dtype == FLOAT16


def widened(value_type: ValueType | None) -> ValueType | None:
    if not (isinstance(value_type, TensorType) and is_half(value_type)):
        return value_type
    return replace(
        value_type, dtype=FLOAT32, value=None if value_type.value is None else value_type.value.astype(FLOAT32)
    )


def lower_halves(kind: primitives.Primitive, emitter: Emitter, operands: Operands) -> Sequence[Tensor | None]:
    """As `lower`, for a node with float16 among its types. `kind` is that for their `widened` forms."""
    is_moving = isinstance(kind, _MOVING) or (isinstance(kind, primitives.Scatter) and kind.combine is None)
    if is_moving and (first := operands.optional(0)) and first.dtype == operands.output.dtype:
        return lower(kind, emitter, operands)
    require(emitter.target.converts_halves, "float16, which this processor cannot convert")

    def fetch(index: int) -> Tensor | None:
        tensor = operands.optional(index)
        require(tensor is None or tensor.dtype != FLOAT64, "float64 beside float16, which would be rounded twice")
        return _converted(emitter, tensor, FLOAT32) if tensor and tensor.dtype == FLOAT16 else tensor

    if isinstance(kind, primitives.Map):
        kind = primitives.Map(tuple(each.astype(FLOAT32) if each.dtype == FLOAT16 else each for each in kind.results))
    outputs = [each and each.with_dtype(FLOAT32) if is_half(each) else each for each in operands.outputs]
    results = lower(kind, emitter, Operands(fetch, operands.count, outputs))
    return [
        result and _converted(emitter, result, FLOAT16) if is_half(output) else result
        for result, output in zip(results, operands.outputs, strict=False)
    ]


def _converted(emitter: Emitter, tensor: Tensor, dtype: DType) -> Tensor:
    if dtype == FLOAT32 and (known := tensor.distinct().array) is not None:
        return Tensor.of_array(known.astype(dtype))._replace(shape=tensor.shape)
    return emitter.mapped(tensor, lambda each: each.astype(dtype))
