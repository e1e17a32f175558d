"""float16 and bfloat16. Kernels only move and convert them: an operator computes in float32, and rounds once.

Where a result goes straight on to the next operator, fusion leaves of both conversions just that rounding.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from sardonyx.compiler.loop_ir.tensors import Tensor
from sardonyx.compiler.lowering.dispatch import lower
from sardonyx.compiler.lowering.emitter import Emitter, require
from sardonyx.compiler.lowering.operands import Operands
from sardonyx.ir import primitives
from sardonyx.ir.dtypes import FLOAT16, FLOAT32, FLOAT64, DType
from sardonyx.ir.narrow import NARROW_FLOATS
from sardonyx.ir.routines.attention import Attention, CacheUpdate
from sardonyx.ir.scalar import Scalar
from sardonyx.ir.types import TensorType, ValueType

_MOVING = (
    primitives.Reshaping
    | primitives.View
    | primitives.Lookup
    | primitives.Concatenation
    | primitives.Padding
    | CacheUpdate
)


def is_narrow_float(value_type: ValueType | None) -> bool:
    return isinstance(value_type, TensorType) and value_type.dtype is not None and value_type.dtype in NARROW_FLOATS


def widened(value_type: ValueType | None) -> ValueType | None:
    if not (isinstance(value_type, TensorType) and is_narrow_float(value_type)):
        return value_type
    return replace(
        value_type, dtype=FLOAT32, value=None if value_type.value is None else value_type.value.astype(FLOAT32)
    )


def lower_narrow_floats(
    primitive: primitives.Primitive, emitter: Emitter, operands: Operands
) -> Sequence[Tensor | None]:
    """As `lower`, for a node with a narrow float among its types. `primitive` is that for their `widened` forms."""
    is_moving = isinstance(primitive, _MOVING) or (
        isinstance(primitive, primitives.Scatter) and primitive.combine is None
    )
    if is_moving and (first := operands.optional(0)) and first.dtype == operands.output.dtype:
        return lower(primitive, emitter, operands)
    if isinstance(primitive, Attention):  # Only its keys and values can be narrow, and it reads those as they are.
        return lower(primitive, emitter, operands)
    if _is_cast(primitive) and is_narrow_float(operands.output) and operands[0].dtype == FLOAT64:
        return [_converted(emitter, operands[0], operands.output.element)]  # Through float32 it would round twice.

    def fetch(index: int) -> Tensor | None:
        tensor = operands.optional(index)
        require(
            tensor is None or tensor.dtype != FLOAT64, "float64 beside a narrow float, which would be rounded twice"
        )
        return _converted(emitter, tensor, FLOAT32) if tensor and tensor.dtype in NARROW_FLOATS else tensor

    if isinstance(primitive, primitives.Map):
        quantizes = any(each.operation == "quantize" for each in primitive.results)
        require(not quantizes, "a quantization, whose quotient must be rounded to the narrow type first")
        primitive = primitives.Map(
            tuple(each.astype(FLOAT32) if each.dtype in NARROW_FLOATS else each for each in primitive.results)
        )
    outputs = [each and each.with_dtype(FLOAT32) if is_narrow_float(each) else each for each in operands.outputs]
    results = lower(primitive, emitter, Operands(fetch, operands.count, outputs))
    return [
        _converted(emitter, result, output.element) if result and output and is_narrow_float(output) else result
        for result, output in zip(results, operands.outputs, strict=False)
    ]


def _is_cast(primitive: primitives.Primitive) -> bool:
    match primitive:
        case primitives.Map((Scalar("cast", _, (Scalar("argument", detail=0),)),)):
            return True
    return False


def widened_weight(tensor: Tensor) -> Tensor:
    """A constant as float32. GEMMs and lookups read the narrow elements instead, and then it is never evaluated."""
    if not tensor.covers_buffer():
        source = tensor.distinct().permuted(order := tensor.memory_order())
        copy = Tensor.derived("copy", np.asarray, [source], tensor.dtype, source.shape)
        tensor = copy.permuted(np.argsort(order).tolist())._replace(shape=tensor.shape)
    whole = Tensor(tensor.buffer, (tensor.buffer.size,), (1,))
    wide = Tensor.derived("widen", np.asarray, [whole], FLOAT32, whole.shape).buffer
    wide.narrow = tensor.buffer
    return tensor._replace(buffer=wide)


def _converted(emitter: Emitter, tensor: Tensor, dtype: DType) -> Tensor:
    can_convert = emitter.capabilities.converts_float16 or FLOAT16 not in (tensor.dtype, dtype)
    require(can_convert, "float16, which this processor cannot convert")
    if dtype == FLOAT32 and tensor.distinct().is_constant:
        return widened_weight(tensor)
    return emitter.mapped(tensor, lambda each: each.astype(dtype))
