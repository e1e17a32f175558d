"""The operators that every kind of attention is rewritten or decomposed into, for which devices have kernels."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from sardonyx.ir import dims, dtypes
from sardonyx.ir.builder import Builder, Value
from sardonyx.ir.dims import Dim
from sardonyx.ir.routines.attention import Attention, AttentionGradient, CacheUpdate, ZeroRows
from sardonyx.ir.types import TensorType, Unknown, static
from sardonyx.ops.attention.heads import per_batch
from sardonyx.ops.attention.scores import Scores
from sardonyx.ops.building import along, count_up, indices_along, reshape
from sardonyx.ops.operator import Backward, Operator
from sardonyx.ops.registry import register
from sardonyx.ops.statistics.graphs import DOMAIN


def attend(
    b: Builder,
    query: Value,
    key: Value,
    value: Value,
    bias: Value | None = None,
    offsets: Value | None = None,
    ends: Value | None = None,
    sinks: Value | None = None,
    **attributes: Any,
) -> Value:
    return b.op("Attend", query, key, value, bias, offsets, ends, sinks, domain=DOMAIN, **attributes)


def update_cache(b: Builder, past: Value | None, new: Value, starts: Value, rows: Value) -> Value:
    return b.op("UpdateCache", past, new, starts, rows, domain=DOMAIN)


@register
class Attend(Operator):
    """The `Attention` routine, on inputs whose shapes are known to fit.

    Offsets and ends are vectors of int64. Keys and values may be narrower floats than the queries.
    """

    domain = DOMAIN
    #: By default, 1 / sqrt(head size).
    scale: float | None = None
    softcap: float = 0.0
    before: int | None = None
    after: int | None = None
    zero_rows: ZeroRows = "none"

    def infer(self, query: TensorType, key: TensorType, value: TensorType, *rest: TensorType | None) -> TensorType:
        return query.with_shape((*query.dims[:3], value.dims[3]))

    def lower(self, query: TensorType, *rest: TensorType | None) -> Attention:
        scale = 1 / math.sqrt(static(query.dims[3]) or 1) if self.scale is None else self.scale
        return Attention(scale, self.softcap, self.before, self.after, self.zero_rows)

    def operations(self, inputs: Sequence[TensorType], outputs: Sequence[TensorType]) -> Dim:
        return 2 * inputs[1].dims[2] * (inputs[0].size + outputs[0].size)

    def decompose(
        self,
        b: Builder,
        query: Value,
        key: Value,
        value: Value,
        bias: Value | None = None,
        offsets: Value | None = None,
        ends: Value | None = None,
        sinks: Value | None = None,
    ) -> Value:
        key, value = b.cast(key, query.dtype), b.cast(value, query.dtype)
        scores = Scores(b, query, key, self.scale)
        scores.cap(self.softcap)
        scores.mask(bias, offsets, ends, self.before, self.after)
        if sinks is None:
            scores.softmax(self.zero_rows)
        else:
            scores.softmax_with_sink(b.Unsqueeze(sinks, [1, 2]))
        return scores.mix(value)

    def gradient(
        self, b: Builder, back: Backward, query: Value, key: Value, value: Value, *rest: Value | None
    ) -> tuple[Value, ...]:
        """Other forms are differentiated through their decomposition, which keeps the weights."""
        bias, offsets, ends, sinks = (*rest, *[None] * 4)[:4]
        is_float32 = all(each.dtype == dtypes.FLOAT32 for each in (query, key, value))
        if not is_float32 or self.softcap > 0 or sinks is not None or any(back.needed[3:]):
            raise Unknown("attention without a routine for its gradient")
        inputs, attributes = (query, key, value, bias, offsets, ends, None, back.grad), self.attributes
        attributes = {**attributes, "scale": self.lower(query.tensor).scale}
        query_grad, *grads = b.multi("AttendGradient", *inputs, outputs=3, domain=DOMAIN, **attributes)
        if not dims.equal(query.dims[1], key.dims[1]):
            groups = b.shape(key, 0, 2), b.size(query, 1) / b.size(key, 1)
            grads = [b.ReduceSum(reshape(b, each, *groups, b.shape(each, 2)), [2], keepdims=0) for each in grads]
        return query_grad, *grads


@register
class AttendGradient(Operator):
    """The `AttentionGradient` routine."""

    domain = DOMAIN
    scale: float
    before: int | None = None
    after: int | None = None
    zero_rows: ZeroRows = "none"

    def infer(
        self, query: TensorType, key: TensorType, value: TensorType, *rest: TensorType | None
    ) -> tuple[TensorType, ...]:
        return query.plain(), *(each.with_shape((*query.dims[:2], *each.dims[2:])) for each in (key, value))

    def lower(self, *inputs: TensorType | None) -> AttentionGradient:
        return AttentionGradient(Attention(self.scale, 0, self.before, self.after, self.zero_rows))

    def decompose(
        self,
        b: Builder,
        query: Value,
        key: Value,
        value: Value,
        bias: Value | None,
        offsets: Value | None,
        ends: Value | None,
        sinks: None,
        grad: Value,
    ) -> tuple[Value, ...]:
        scores = Scores(b, query, key, self.scale)
        scores.mask(bias, offsets, ends, self.before, self.after)
        scores.softmax(self.zero_rows)
        weights, slopes = scores.read(), Scores(b, grad, value, 1.0).read()
        slopes = weights * (slopes - b.ReduceSum(weights * slopes, [-1])) * self.scale
        scores.write(slopes)
        slopes, weights = (b.Transpose(each, perm=[0, 1, 3, 2]) for each in (slopes, weights))
        return scores.mix(key), slopes @ query, weights @ grad


@register
class DotProductAttention(Operator):
    """Softmax(scale * q @ k + mask) @ v, for operands of any shapes that those operators take."""

    domain = DOMAIN
    scale: float
    #: The axis of the Softmax, and whether that covers all later axes too, as it did before opset 13.
    axis: int
    flattens: int
    zero_rows: ZeroRows

    def decompose(self, b: Builder, q: Value, k: Value, v: Value, mask: Value | None = None) -> Value:
        if self.fits(q.tensor, k.tensor, v.tensor, None if mask is None else mask.tensor):
            query, columns, value = (each if each.rank == 4 else b.Unsqueeze(each, [1]) for each in (q, k, v))
            bias = b.Unsqueeze(mask, [1]) if mask is not None and mask.rank == q.rank == 3 else mask
            key = b.Transpose(columns, perm=[0, 1, 3, 2])
            output = attend(b, query, key, value, bias, scale=self.scale, zero_rows=self.zero_rows)
            return output if q.rank == 4 else b.Squeeze(output, [1])
        scores = q @ k if self.scale == 1 else (q @ k) * self.scale
        scores = scores if mask is None else scores + mask
        if self.flattens and self.axis != -1:
            weights = b.Reshape(b.Softmax(b.Flatten(scores, axis=self.axis), axis=-1), b.shape(scores), allowzero=1)
        else:
            weights = b.Softmax(scores, axis=self.axis)
        return (b.Where(b.IsNaN(weights), 0.0, weights) if self.zero_rows == "nan" else weights) @ v

    def fits(self, q: TensorType, k: TensorType, v: TensorType, mask: TensorType | None) -> bool:
        """Whether this is float32 attention over one or two batch axes, along which only the mask broadcasts."""
        if any(each.shape is None or each.dtype != dtypes.FLOAT32 for each in (q, k, v, mask or q)):
            return False
        if not (q.rank == k.rank == v.rank and q.rank in (3, 4) and self.axis in (-1, q.rank - 1)):
            return False
        scores, given = (*q.dims[:-1], k.dims[-1]), () if mask is None else mask.dims
        pairs = zip((*q.dims[:-2], q.dims[-1], *v.dims[:-1]), (*k.dims[:-1], *q.dims[:-2], k.dims[-1]), strict=True)
        return (
            all(dims.equal(*pair) for pair in pairs)
            and len(given) <= q.rank
            and all(own == 1 or dims.equal(own, size) for own, size in zip(given[::-1], scores[::-1], strict=False))
        )


@register
class UpdateCache(Operator):
    """The `CacheUpdate` routine. The result is as long as the past, or has `rows` rows if that is more."""

    domain = DOMAIN

    def infer(self, past: TensorType | None, new: TensorType, starts: TensorType, rows: TensorType) -> TensorType:
        count = self.unknown() if rows.value is None else rows.elements()[0]
        count = count if past is None or past.shape is None else dims.maximum(count, past.dims[2])
        return new.with_shape((*new.dims[:2], count, new.dims[3]))

    def lower(self, *inputs: TensorType | None) -> CacheUpdate:
        return CacheUpdate()

    def decompose(self, b: Builder, past: Value | None, new: Value, starts: Value, rows: Value) -> Value:
        if past is None:
            return b.Pad(new, [0, rows - b.size(new, 2)], None, [2])
        rows, starts = b.Max(rows, b.size(past, 2)), per_batch(b, starts)
        grown = b.Pad(past, [0, rows - b.size(past, 2)], None, [2])
        # Unused rows of a buffer may hold anything, and a weight of zero would not hide a NaN.
        kept = b.Where(count_up(b, b.Squeeze(rows, [0]), 1) < starts, grown, b.like(0, new))
        places = starts + along(b, indices_along(b, new, 2), 1)
        return b.ScatterElements(kept, b.Expand(places, b.shape(new)), new, axis=2)
