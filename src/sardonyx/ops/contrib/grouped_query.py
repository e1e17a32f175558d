"""The attention of optimized decoder models such as Llama, Qwen, Phi and Gemma."""

from __future__ import annotations

from typing import ClassVar, Generic, NamedTuple, TypeVar

from sardonyx.errors import ModelError, ShapeError
from sardonyx.ir import dims, dtypes
from sardonyx.ir.builder import Builder, Value
from sardonyx.ir.types import TensorType
from sardonyx.ops.attention.fused import attend, update_cache
from sardonyx.ops.attention.heads import merge_heads, per_batch, split_heads
from sardonyx.ops.attention.rotary import check_pairs, rotate
from sardonyx.ops.attention.scores import pad_keys
from sardonyx.ops.building import along, indices_along, reshape
from sardonyx.ops.checks import require_positive, require_together
from sardonyx.ops.composite import Sizes, bounded, rank_of
from sardonyx.ops.contrib.base import Contrib
from sardonyx.ops.registry import register

T = TypeVar("T", TensorType, Value)
_TOKENS = ("batch", "sequence")


class _Inputs(NamedTuple, Generic[T]):
    query: T
    key: T | None
    value: T | None
    past_key: T | None
    past_value: T | None
    seqlens_k: T
    total_sequence_length: T
    cos_cache: T | None = None
    sin_cache: T | None = None
    position_ids: T | None = None
    attention_bias: T | None = None
    head_sink: T | None = None
    k_scale: T | None = None
    v_scale: T | None = None
    q_norm_weight: T | None = None
    k_norm_weight: T | None = None
    query_seqlens: T | None = None


@register
class GroupQueryAttention(Contrib):
    """Attention over a cache that each entry of the batch fills to its own length, `seqlens_k` + 1.

    The cache is either as long as the past, and grows to `total_sequence_length`, or a longer buffer that keeps
    its size. Its unused rows come out as zeros. Without `key` and `value`, `query` holds all three side by side.

    With `sliding_window_cache` the buffer holds only the latest positions, from its first row on.
    """

    input_names = _Inputs._fields
    optional_inputs = (*input_names[1:5], *input_names[7:])
    narrow_inputs = (3, 4)  # Converting a cache would copy all of it for each token.
    unsupported_inputs = ("k_scale", "v_scale")
    integer_inputs = ("seqlens_k", "total_sequence_length", "position_ids", "query_seqlens")
    output_names = ("output", "present_key", "present_value", "output_qk")
    fixed_attributes: ClassVar = {
        "k_quant_type": "NONE",
        "v_quant_type": "NONE",
        "kv_cache_bit_width": 0,
        "qk_output": 0,
    }
    num_heads: int
    kv_num_heads: int
    scale: float = 0.0
    softcap: float = 0.0
    causal: int = 1
    local_window_size: int = -1
    sliding_window_cache: int = 0
    smooth_softmax: int = -1
    do_rotary: int = 0
    rotary_interleaved: int = 0
    qk_norm_epsilon: float = 9.999999974752427e-07  # 1e-6 as float32.
    q_norm_epsilon: float | None = None
    k_norm_epsilon: float | None = None

    def validate(self) -> None:
        super().validate()
        require_positive(self, "num_heads", "kv_num_heads")
        if self.num_heads % self.kv_num_heads:
            raise ModelError(f"{self.num_heads} heads cannot share {self.kv_num_heads} key heads evenly")
        if self.local_window_size != -1 and (self.local_window_size <= 0 or not self.causal):
            raise ModelError(f"local_window_size is {self.local_window_size}: it must be -1, or positive and causal")
        if self.sliding_window_cache and self.local_window_size <= 0:
            raise ModelError("sliding_window_cache needs a positive local_window_size")
        if self.wants(3):
            raise self.refusal("the output 'output_qk'")

    def match_inputs(self, given: _Inputs[TensorType]) -> Sizes:
        require_together(key=given.key, value=given.value)
        require_together(past_key=given.past_key, past_value=given.past_value)
        require_together(q_norm_weight=given.q_norm_weight, k_norm_weight=given.k_norm_weight)
        sizes, groups = Sizes(self), self.kv_num_heads
        sizes.match("query", given.query, *_TOKENS, "width")
        sizes["head size"] = sizes.divide("width", self.num_heads + (2 * groups if given.key is None else 0))
        for name in ("key", "value"):
            sizes.match(name, getattr(given, name), *_TOKENS, groups * sizes["head size"])
            sizes.match(f"past_{name}", getattr(given, f"past_{name}"), "batch", groups, "past", "head size")
        for name in ("q_norm_weight", "k_norm_weight"):
            sizes.match(name, getattr(given, name), "head size")
        # Only the sizes of these are fixed: files give them with and without further axes of length 1.
        for name, size in (("seqlens_k", "batch"), ("query_seqlens", "batch"), ("total_sequence_length", 1)):
            if rank_of(counts := getattr(given, name)) is not None:
                sizes.match(name, counts.with_shape([counts.size]), size)
        sizes.match("head_sink", given.head_sink, self.num_heads)
        if self.do_rotary:
            if given.cos_cache is None or given.sin_cache is None:
                raise ModelError("do_rotary needs cos_cache and sin_cache")
            sizes.match("cos_cache", given.cos_cache, "positions", "pairs")
            sizes.match("sin_cache", given.sin_cache, "positions", "pairs")
            sizes.match("position_ids", given.position_ids, *_TOKENS)
            check_pairs(sizes)
        return sizes

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        given = _Inputs(*inputs)
        sizes, total = self.match_inputs(given), given.total_sequence_length
        rows = self.unknown() if total.value is None else total.elements()[0]
        if dims.at_most(sizes["sequence"], rows) is False:
            raise ShapeError(f"total_sequence_length is {rows}, but this step alone has {sizes['sequence']} tokens")
        sizes.match_broadcast("attention_bias", given.attention_bias, "batch", self.num_heads, "sequence", rows)
        if self.sliding_window_cache:
            rows = 0 if given.past_key is None else sizes["past"]
            if dims.at_most(self.local_window_size, rows) is False:
                raise ShapeError(f"a cache of {rows} rows cannot hold a sliding window of {self.local_window_size}")
        elif given.past_key is not None:
            rows = dims.maximum(rows, sizes["past"])
        present = given.query.with_shape(sizes.shape("batch", self.kv_num_heads, rows, "head size"))
        output = given.query.with_shape(sizes.shape(*_TOKENS, self.num_heads * sizes["head size"]))
        return output, present, present

    def build(self, b: Builder, *inputs: Value) -> tuple[Value, ...]:
        given = _Inputs(*inputs)
        query, key, value = self.split_inputs(b, given)
        total = reshape(b, b.cast(given.total_sequence_length, dtypes.INT64), 1)
        starts, ends = self.span(b, given, total)
        if self.do_rotary:
            query, key = self.rotate(b, given, [query, key], along(b, starts, 1) + indices_along(b, query, 2), total)
        if given.past_key is not None and given.past_value is not None:
            key, value = b.cast(key, given.past_key.dtype), b.cast(value, given.past_value.dtype)
        bias = None if given.attention_bias is None else b.Expand(given.attention_bias, total)
        if self.sliding_window_cache:
            return self.slide(b, given, query, [key, value], bias, starts, ends)
        key = update_cache(b, given.past_key, key, starts, total)
        value = update_cache(b, given.past_value, value, starts, total)
        bias = None if bias is None else pad_keys(b, bias, key, 0)
        return self.attend(b, given, query, key, value, bias, starts, ends), key, value

    def attend(
        self,
        b: Builder,
        given: _Inputs[Value],
        query: Value,
        key: Value,
        value: Value,
        bias: Value | None,
        starts: Value,
        ends: Value,
    ) -> Value:
        sinks = given.head_sink
        if sinks is None and self.smooth_softmax == 1:
            sinks = b.like([0] * self.num_heads, query)
        has_window = self.local_window_size > 0  # It may hold nothing but padding.
        output = attend(
            b,
            query,
            key,
            value,
            bias,
            starts,
            ends,
            sinks,
            scale=self.scale or None,
            softcap=self.softcap,
            before=self.local_window_size - 1 if has_window else None,
            after=0 if self.causal else None,
            zero_rows="hidden" if has_window else "none",
        )
        return merge_heads(b, output)

    def slide(
        self, b: Builder, given: _Inputs[Value], query: Value, new: list[Value], bias: Value | None, *span: Value
    ) -> tuple[Value, ...]:
        """Appends the new rows to a longer copy of the windowed cache, attends to that, and then evicts."""
        assert given.past_key is not None and given.past_value is not None
        capacity, (starts, ends) = b.size(given.past_key, 2), span
        staged_rows, evicted_at_once = capacity + b.size(query, 2), capacity - (self.local_window_size - 1)
        # The position that the first row holds, before this step and after it.
        old, first = (
            (b.Max(each - capacity, 0) + evicted_at_once - 1) / evicted_at_once * evicted_at_once for each in span
        )
        pasts = given.past_key, given.past_value
        key, value = (update_cache(b, *each, starts - old, staged_rows) for each in zip(pasts, new, strict=True))
        if bias is not None:
            columns = b.Min(per_batch(b, old) + indices_along(b, key, 2), b.size(bias, -1) - 1)
            bias = b.Expand(bias, [b.size(query, 0), 1, 1, 1])
            bias = b.GatherElements(bias, b.Expand(columns, [b.shape(bias, 0, 3), staged_rows]), axis=3)
        output = self.attend(b, given, query, key, value, bias, starts - old, ends - old)
        rows = along(b, indices_along(b, given.past_key, 2), 1)
        places = b.Expand(b.Min(rows + per_batch(b, first - old), staged_rows - 1), b.shape(given.past_key))
        is_used = rows < per_batch(b, ends - first)
        return output, *(b.Where(is_used, b.GatherElements(each, places, axis=2), 0.0) for each in (key, value))

    def split_inputs(self, b: Builder, given: _Inputs[Value]) -> list[Value]:
        """Queries, keys and values as [batch, heads, sequence, size], normalized if weights are given."""
        counts = self.num_heads, self.kv_num_heads, self.kv_num_heads
        if given.key is None or given.value is None:
            parts = b.multi("Split", split_heads(b, given.query, sum(counts)), counts, outputs=3, axis=1)
        else:
            parts = [split_heads(b, *each) for each in zip((given.query, given.key, given.value), counts, strict=True)]
        norms = (given.q_norm_weight, self.q_norm_epsilon), (given.k_norm_weight, self.k_norm_epsilon)
        for at, (weight, epsilon) in enumerate(norms):
            if weight is not None:
                stash_type = dtypes.to_code(weight.dtype)
                epsilon = epsilon or self.qk_norm_epsilon
                parts[at] = b.RMSNormalization(parts[at], weight, epsilon=epsilon, stash_type=stash_type)
        return parts

    def span(self, b: Builder, given: _Inputs[Value], total: Value) -> tuple[Value, Value]:
        """For each entry of the batch, how many tokens the cache holds before this step and after it."""
        batch, length = b.size(given.query, 0), b.size(given.query, 1)
        ends = bounded(b, "seqlens_k", reshape(b, given.seqlens_k, batch), total - 1) + 1
        if given.query_seqlens is None:
            starts = b.Max(ends - length, 0)  # A first prompt may be padded on the right.
        else:
            starts = ends - bounded(b, "query_seqlens", reshape(b, given.query_seqlens, batch), length)
        rows = b.constant([0], dtypes.INT64) if given.past_key is None else b.size(given.past_key, 2)
        return bounded(b, "the past that seqlens_k implies", starts, total if self.sliding_window_cache else rows), ends

    def rotate(self, b: Builder, given: _Inputs[Value], parts: list[Value], ids: Value, total: Value) -> list[Value]:
        if given.position_ids is not None and given.query_seqlens is None:
            # A first prompt counts up from the first of the given positions.
            first = b.Slice(given.position_ids, [0, 0], [1, 1])
            ids = b.Where(b.Equal(b.size(ids, 1), total), first + ids, given.position_ids)
        elif given.position_ids is not None:
            ids = given.position_ids
        cos, sin = b.Gather(given.cos_cache, ids), b.Gather(given.sin_cache, ids)
        return [rotate(b, part, cos, sin, interleaved=bool(self.rotary_interleaved)) for part in parts]
