"""float16. Kernels only move it and convert it: an operator computes in float32, and rounds its result once.

Where a result goes straight on to the next operator, fusion leaves of both conversions just that rounding.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from sardonyx.compiler.loop_ir.tensors import Tensor
from sardonyx.compiler.lowering.dispatch import Operands, lower
from sardonyx.compiler.lowering.emitter import Emitter, require
from sardonyx.ir import primitives
from sardonyx.ir.dtypes import FLOAT16, FLOAT32, FLOAT64, DType
from sardonyx.ir.scalar import Scalar
from sardonyx.ir.types import TensorType, ValueType

_MOVING = primitives.Reshaping | primitives.View | primitives.Lookup | primitives.Concatenation | primitives.Padding


def is_float16(value_type: ValueType | None) -> bool:
    return isinstance(value_type, TensorType) and value_type.dtype is not None and value_type.dtype == FLOAT16


def widened(value_type: ValueType | None) -> ValueType | None:
    if not (isinstance(value_type, TensorType) and is_float16(value_type)):
        return value_type
    return replace(
        value_type, dtype=FLOAT32, value=None if value_type.value is None else value_type.value.astype(FLOAT32)
    )


def lower_float16(primitive: primitives.Primitive, emitter: Emitter, operands: Operands) -> Sequence[Tensor | None]:
    """As `lower`, for a node with float16 among its types. `primitive` is that for their `widened` forms."""
    is_moving = isinstance(primitive, _MOVING) or (
        isinstance(primitive, primitives.Scatter) and primitive.combine is None
    )
    if is_moving and (first := operands.optional(0)) and first.dtype == operands.output.dtype:
        return lower(primitive, emitter, operands)
    require(emitter.capabilities.converts_float16, "float16, which this processor cannot convert")
    if _is_cast(primitive) and is_float16(operands.output) and operands[0].dtype == FLOAT64:
        return [_converted(emitter, operands[0], FLOAT16)]  # By way of float32, it would be rounded twice.

    def fetch(index: int) -> Tensor | None:
        tensor = operands.optional(index)
        require(tensor is None or tensor.dtype != FLOAT64, "float64 beside float16, which would be rounded twice")
        return _converted(emitter, tensor, FLOAT32) if tensor and tensor.dtype == FLOAT16 else tensor

    if isinstance(primitive, primitives.Map):
        primitive = primitives.Map(
            tuple(each.astype(FLOAT32) if each.dtype == FLOAT16 else each for each in primitive.results)
        )
    outputs = [each and each.with_dtype(FLOAT32) if is_float16(each) else each for each in operands.outputs]
    results = lower(primitive, emitter, Operands(fetch, operands.count, outputs))
    return [
        result and _converted(emitter, result, FLOAT16) if is_float16(output) else result
        for result, output in zip(results, operands.outputs, strict=False)
    ]


def _is_cast(primitive: primitives.Primitive) -> bool:
    match primitive:
        case primitives.Map((Scalar("cast", _, (Scalar("argument", detail=0),)),)):
            return True
    return False


def _converted(emitter: Emitter, tensor: Tensor, dtype: DType) -> Tensor:
    if dtype == FLOAT32 and (distinct := tensor.distinct()).is_constant:
        source = distinct.permuted(order := distinct.memory_order())
        wide = Tensor.derived("widen", np.asarray, [source], dtype, source.shape)
        return wide.permuted(np.argsort(order).tolist())._replace(shape=tensor.shape)
    return emitter.mapped(tensor, lambda each: each.astype(dtype))
