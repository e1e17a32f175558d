"""Lowering of attention and of cache updates: putting their operands into the layouts that the kernels read."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from sardonyx import scalar
from sardonyx.compiler.loop_ir.steps import RoutineStep
from sardonyx.compiler.loop_ir.tensors import Tensor, nominal
from sardonyx.compiler.lowering.emitter import Emitter, broadcast, require
from sardonyx.compiler.lowering.operands import Operands
from sardonyx.compiler.lowering.routines import lower_routine
from sardonyx.ir import dims
from sardonyx.ir.dims import Dim
from sardonyx.ir.dtypes import BOOL, FLOAT16, FLOAT32, INT64
from sardonyx.ir.narrow import NARROW_FLOATS
from sardonyx.ir.routines.attention import Attention, AttentionGradient, CacheUpdate

#: Kernels are unrolled over a head's features, and transpose them four at a time. They count keys in 32 bits.
_MAX_HEAD_SIZE, _MAX_KEYS = 512, 1 << 29
_POSITIONS_OUTERMOST, _QUERIES_INNERMOST = (0, 2, 1, 3), (0, 1, 3, 2)


@lower_routine.register
def _attention(routine: Attention, emitter: Emitter, operands: Operands) -> Sequence[Tensor | None]:
    routine, inputs = _prepared(routine, emitter, operands, may_decode=True)
    result = Tensor.fresh(FLOAT32, (*operands[0].shape[:3], operands[2].shape[3]), _POSITIONS_OUTERMOST)
    emitter.steps.append(RoutineStep(routine, inputs, [result]))
    return [result]


@lower_routine.register
def _gradient(routine: AttentionGradient, emitter: Emitter, operands: Operands) -> Sequence[Tensor | None]:
    forward, inputs = _prepared(routine.forward, emitter, operands, may_decode=False)
    (batch, heads, queries, size), keys, value_size = operands[0].shape, operands[1].shape[2], operands[2].shape[3]
    gradient = _with_whole_rows(emitter, broadcast(operands[7], (batch, heads, queries, value_size)))
    shapes = (queries, size), (keys, size), (keys, value_size)
    results = [Tensor.fresh(FLOAT32, (batch, heads, *shape), _POSITIONS_OUTERMOST) for shape in shapes]
    emitter.steps.append(RoutineStep(AttentionGradient(forward), [*inputs, gradient], results))
    return results


def _prepared(
    routine: Attention, emitter: Emitter, operands: Operands, *, may_decode: bool
) -> tuple[Attention, Sequence[Tensor | None]]:
    """The routine and its inputs, as the kernels take them."""
    query, key, value = (operands[index] for index in range(3))
    (batch, heads, queries, size), (_, key_heads, keys, _), value_size = query.shape, key.shape, value.shape[3]
    require(query.dtype == FLOAT32 == operands.output.dtype, "attention that is not in float32")
    require(key.dtype == value.dtype and key.dtype in (FLOAT32, *NARROW_FLOATS), "the types of the keys and values")
    require(
        key.dtype != FLOAT16 or emitter.capabilities.converts_float16, "float16, which this processor cannot convert"
    )
    require(
        all(isinstance(each, int) and each % 4 == 0 and each <= _MAX_HEAD_SIZE for each in (size, value_size)),
        "the size of a head",
    )
    require(isinstance(heads, int) and isinstance(key_heads, int) and not heads % key_heads, "the numbers of heads")
    require(dims.at_most(keys + queries, _MAX_KEYS), "the number of keys")
    # Where the keys are as few as the queries, the choice matters too little for a guard.
    may_decode = may_decode and (keys != queries or isinstance(queries, int))
    is_decoding = may_decode and not dims.at_most(emitter.tuning.min_tiled_queries, queries)
    query = _with_whole_rows(emitter, query)
    if key.dtype != FLOAT32 and not is_decoding:
        key, value = (emitter.mapped(each, lambda element: element.astype(FLOAT32)) for each in (key, value))
    key, value = (
        _with_whole_rows(
            emitter, broadcast(each, (batch, key_heads, keys, features)), reads=1 if is_decoding else queries
        )
        for each, features in ((key, size), (value, value_size))
    )
    bias = operands.optional(3)
    bias = None if bias is None or _changes_nothing(bias) else bias
    if bias:
        if bias.dtype == BOOL:
            routine, bias = replace(routine, bias_hides=True), _as_bias(emitter, bias)
        require(bias.dtype == FLOAT32, "the type of a bias")
        bias = _bias_in_vectors(emitter, broadcast(bias, (batch, heads, queries, keys)), is_decoding=is_decoding)
    offsets, ends, sinks = (
        broadcast(each, (length,)) if (each := operands.optional(index)) else None
        for index, length in ((4, batch), (5, batch), (6, heads))
    )
    require(all(each.dtype == INT64 for each in (offsets, ends) if each), "the type of the lengths")
    require(sinks is None or sinks.dtype == FLOAT32, "the type of the sinks")
    return replace(routine, is_decoding=is_decoding), (query, key, value, bias, offsets, ends, sinks)


@lower_routine.register
def _cache_update(routine: CacheUpdate, emitter: Emitter, operands: Operands) -> Sequence[Tensor | None]:
    past, new, starts = operands.optional(0), operands[1], operands[2]
    batch, heads, _, size = shape = operands.output.dims
    require(isinstance(size, int) and size <= _MAX_HEAD_SIZE and starts.dtype == INT64, "the size of a row")
    if past := past if past and 0 not in past.shape else None:
        require(past.dtype == new.dtype and dims.at_most(past.shape[2], shape[2]), "the past")
        past = _with_whole_rows(emitter, broadcast(past, (batch, heads, past.shape[2], size)))
    new = _with_whole_rows(emitter, broadcast(new, (batch, heads, new.shape[2], size)))
    result = Tensor.fresh(new.dtype, shape)
    emitter.steps.append(RoutineStep(routine, [past, new, broadcast(starts, (batch,))], [result]))
    return [result]


def _with_whole_rows(emitter: Emitter, tensor: Tensor, reads: Dim = 1) -> Tensor:
    """The tensor, or a copy in which a row's features are contiguous, and a head's rows adjacent.

    Rows that lie far apart evict each other from the caches. That is worth a copy if each is read many times.
    """
    *_, (rows, row_stride), (size, stride) = tensor.axes
    is_aliased = nominal(reads) > 1 and nominal(row_stride) % emitter.tuning.aliasing_stride == 0
    is_slow = rows != 1 and row_stride != size and (is_aliased or nominal(reads) >= emitter.tuning.min_copied_queries)
    if (stride == 1 or size == 1) and not is_slow:
        return tensor
    distinct = tensor.with_axes([*tensor.distinct().axes[:2], *tensor.axes[2:]])
    return emitter.shared_copy(distinct, range(4))._replace(shape=tensor.shape)


def _changes_nothing(bias: Tensor) -> bool:
    """Exporters write a mask even where the caller gave none."""
    distinct, neutral = bias.distinct(), True if bias.dtype == BOOL else 0
    return distinct.is_constant and bool((distinct.evaluate() == neutral).all())


def _as_bias(emitter: Emitter, mask: Tensor) -> Tensor:
    seen, hidden = (scalar.constant(each, FLOAT32) for each in (0, -math.inf))
    return emitter.shared(("bias", mask), lambda: emitter.mapped(mask, lambda each: scalar.where(each, seen, hidden)))


def _bias_in_vectors(emitter: Emitter, bias: Tensor, *, is_decoding: bool) -> Tensor:
    """A vector of scores runs along the keys when decoding, and otherwise along the queries. So must the bias."""
    axis, order = (3, range(4)) if is_decoding else (2, _QUERIES_INNERMOST)
    if bias.strides[axis] in (0, 1):
        return bias
    return emitter.shared_copy(bias.distinct(), order)._replace(shape=bias.shape)
