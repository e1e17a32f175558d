"""Attention with one key head for each query head, as in optimized BERT, GPT-2 and Whisper models."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

from sardonyx.errors import ModelError, ShapeError
from sardonyx.ir import dims, dtypes
from sardonyx.ir.builder import Builder, Value
from sardonyx.ir.dims import Dim
from sardonyx.ir.types import TensorType
from sardonyx.ops.attention.fused import attend
from sardonyx.ops.attention.heads import SWAP_HEADS_AND_SEQUENCE, append, merge_heads, per_batch, split_heads
from sardonyx.ops.attention.scores import Scores
from sardonyx.ops.building import indices_along, reshape
from sardonyx.ops.checks import require_positive, require_together
from sardonyx.ops.composite import Sizes, rank_of
from sardonyx.ops.contrib.base import Contrib
from sardonyx.ops.registry import register


class PaddedAttention(Contrib):
    """Attention that masks padding by adding `mask_filter_value` to its scores, not by setting them to -inf."""

    num_heads: int
    scale: float = 0.0
    unidirectional: int = 0
    mask_filter_value: float = -10000.0

    def validate(self) -> None:
        super().validate()
        require_positive(self, "num_heads")

    def match_masks(self, sizes: Sizes, mask: TensorType | None, bias: TensorType | None, total: Dim) -> None:
        sizes.match_broadcast("attention_bias", bias, "batch", self.num_heads, "queries", total)
        if mask is None or mask.shape is None:
            return
        if mask.rank == 4:
            raise self.refusal("a mask of rank 4")
        if mask.rank == 1:
            batch = sizes["batch"]
            if all(dims.equal(mask.size, size) is False for size in (batch, 2 * batch, 3 * batch + 2)):
                raise ShapeError(f"a mask of lengths for a batch of {batch} cannot have {mask.size} elements")
        elif mask.rank == 2:
            sizes.match_broadcast("the mask", mask, "batch", total)
        else:
            sizes.match("the mask", mask, "batch", "queries", total)

    def total_bias(self, b: Builder, query: Value, key: Value, mask: Value | None, bias: Value | None) -> Value | None:
        """What the padding mask and the attention bias add to the scores."""
        if mask is None:
            return bias
        if mask.rank == 1:
            is_token = self.within_lengths(b, indices_along(b, key, 2), mask, query)
        else:
            is_token = b.Unsqueeze(mask, [1, 2] if mask.rank == 2 else [1]) > 0
        padding = b.Where(is_token, b.like(0, query), b.like(self.mask_filter_value, query))
        return padding if bias is None else padding + bias

    @property
    def after(self) -> int | None:
        """How many later keys a query sees."""
        return 0 if self.unidirectional else None

    @staticmethod
    def within_lengths(b: Builder, keys: Value, mask: Value, query: Value) -> Value:
        """The mask begins with each sequence's end. If it is twice as long as the batch, the starts follow."""
        if dims.equal(mask.dims[0], query.dims[0]):
            return keys < per_batch(b, mask)
        batch, mask = b.size(query, 0), b.cast(mask, dtypes.INT64)
        second = b.Slice(b.Concat(mask, mask, axis=0), batch, batch * 2)
        starts = b.Where(b.Equal(b.size(mask, 0), batch * 2), second, 0)
        return (keys >= per_batch(b, starts)) & (keys < per_batch(b, b.Slice(mask, [0], batch)))


@register
class Attention(PaddedAttention):
    """Self-attention, with its input projection."""

    input_names: ClassVar[Sequence[str]] = (
        "input",
        "weights",
        "bias",
        "mask_index",
        "past",
        "attention_bias",
        "past_sequence_length",
    )
    optional_inputs = ("bias", "mask_index", "past", "attention_bias")
    unsupported_inputs: ClassVar[Sequence[str]] = ("past_sequence_length",)
    integer_inputs: ClassVar[Sequence[str]] = ("mask_index",)
    output_names = ("output", "present")
    fixed_attributes: ClassVar = {"do_rotary": 0, "rotary_embedding_dim": 0, "past_present_share_buffer": 0}
    qkv_hidden_sizes: tuple[int, ...] = ()

    def validate(self) -> None:
        super().validate()
        widths = list(self.qkv_hidden_sizes)
        if widths and (len(widths) != 3 or widths[0] != widths[1] or min(widths) <= 0):
            raise ModelError(f"qkv_hidden_sizes must be three positive sizes, the first two equal, but is {widths}")

    def infer(
        self,
        x: TensorType,
        weights: TensorType,
        bias: TensorType | None = None,
        mask: TensorType | None = None,
        past: TensorType | None = None,
        attention_bias: TensorType | None = None,
        *_: None,
    ) -> tuple[TensorType, TensorType]:
        sizes, heads = Sizes(self), self.num_heads
        sizes.match("input", x, "batch", "queries", "input width")
        sizes.match("weights", weights, "input width", "projected width")
        sizes.match("bias", bias, "projected width")
        if self.qkv_hidden_sizes:
            sizes["projected width"] = sum(self.qkv_hidden_sizes)
        _query, sizes["key width"], sizes["value width"] = (
            self.qkv_hidden_sizes or [sizes.divide("projected width", 3)] * 3
        )
        sizes["head size"], value_size = sizes.divide("key width", heads), sizes.divide("value width", heads)
        if past is not None or self.wants(1):
            sizes["head size"] = value_size
        sizes.match("past", past, 2, "batch", heads, "past", "head size")
        total = sizes["queries"] if past is None else sizes["past"] + sizes["queries"]
        self.match_masks(sizes, mask, attention_bias, total)
        return (
            x.with_shape(sizes.shape("batch", "queries", "value width")),
            x.with_shape(sizes.shape(2, "batch", heads, total, "head size")),
        )

    def build(
        self,
        b: Builder,
        x: Value,
        weights: Value,
        bias: Value | None = None,
        mask: Value | None = None,
        past: Value | None = None,
        attention_bias: Value | None = None,
        *_: None,
    ) -> tuple[Value, Value | None]:
        return self.attend(b, x @ weights if bias is None else x @ weights + bias, mask, past, attention_bias)

    def attend(
        self, b: Builder, projected: Value, mask: Value | None, past: Value | None, attention_bias: Value | None = None
    ) -> tuple[Value, Value | None]:
        """The outputs, from the queries, keys and values side by side."""
        widths = self.qkv_hidden_sizes or [b.size(projected, 2) / 3] * 3
        parts = b.multi("Split", projected, widths, outputs=3, axis=2)
        query, key, value = (split_heads(b, part, self.num_heads) for part in parts)
        if past is not None:
            key, value = append(b, b.Gather(past, 0), key), append(b, b.Gather(past, 1), value)
        bias, offsets = self.total_bias(b, query, key, mask, attention_bias), None if past is None else b.size(past, 3)
        output = attend(b, query, key, value, bias, offsets, scale=self.scale or None, after=self.after)
        present = b.Concat(b.Unsqueeze(key, [0]), b.Unsqueeze(value, [0]), axis=0) if self.wants(1) else None
        return merge_heads(b, output), present


@register
class MultiHeadAttention(PaddedAttention):
    """Self- or cross-attention on inputs that are already projected, apart from the bias.

    Keys and values come like the queries, or already split into heads (and then with their bias added), or packed
    as [batch, sequence, heads, parts, size]: together in `key`, or with the queries in `query`.
    """

    input_names = (
        *("query", "key", "value", "bias", "key_padding_mask", "attention_bias", "past_key", "past_value"),
        *("past_sequence_length", "cache_indirection"),
    )
    optional_inputs = input_names[1:8]
    unsupported_inputs = input_names[8:]
    integer_inputs = ("key_padding_mask",)
    output_names = ("output", "present_key", "present_value", "qk")

    def match_inputs(self, query: TensorType, key: TensorType | None, value: TensorType | None) -> Sizes:
        sizes, heads = Sizes(self), self.num_heads
        if key is None:
            require_together(key=key, value=value)
            sizes.match("query", query, "batch", "queries", heads, 3, "head size")
            sizes["keys"] = sizes["queries"]
        else:
            sizes.match("query", query, "batch", "queries", "width")
            sizes["head size"] = sizes.divide("width", heads)
        if value is None:
            sizes.match("key", key, "batch", "keys", heads, 2, "head size")
            sizes["value size"] = sizes["head size"]
        elif 4 in (rank_of(key), rank_of(value)):
            sizes.match("key", key, "batch", heads, "keys", "head size")
            sizes.match("value", value, "batch", heads, "keys", "value size")
        else:
            sizes.match("key", key, "batch", "keys", "width")
            sizes.match("value", value, "batch", "keys", "value width")
            sizes["value size"] = sizes.divide("value width", heads)
        return sizes

    def infer(
        self,
        query: TensorType,
        key: TensorType | None = None,
        value: TensorType | None = None,
        bias: TensorType | None = None,
        mask: TensorType | None = None,
        attention_bias: TensorType | None = None,
        past_key: TensorType | None = None,
        past_value: TensorType | None = None,
        *_: None,
    ) -> tuple[TensorType, ...]:
        require_together(past_key=past_key, past_value=past_value)
        sizes, heads = self.match_inputs(query, key, value), self.num_heads
        sizes.match("bias", bias, heads * (2 * sizes["head size"] + sizes["value size"]))
        sizes.match("past_key", past_key, "batch", heads, "past", "head size")
        sizes.match("past_value", past_value, "batch", heads, "past", "value size")
        total = sizes["keys"] if past_key is None else sizes["past"] + sizes["keys"]
        self.match_masks(sizes, mask, attention_bias, total)
        return (
            query.with_shape(sizes.shape("batch", "queries", heads * sizes["value size"])),
            query.with_shape(sizes.shape("batch", heads, total, "head size")),
            query.with_shape(sizes.shape("batch", heads, total, "value size")),
            query.with_shape(sizes.shape("batch", heads, "queries", total)),
        )

    def split_inputs(self, b: Builder, inputs: list[Value], bias: Value | None) -> list[Value]:
        """Queries, keys and values as [batch, heads, sequence, size]."""
        parts: list[Value] = []
        for x in inputs:
            if x.rank == 5:
                count = 4 - len(inputs)
                parts += (b.Transpose(b.Gather(x, at, axis=3), perm=SWAP_HEADS_AND_SEQUENCE) for at in range(count))
            else:
                parts.append(x if x.rank == 4 else split_heads(b, x, self.num_heads))
        if bias is not None:
            biases = b.multi("Split", bias, [b.size(part, 3) * self.num_heads for part in parts], outputs=3)
            for at in range(1 if inputs[-1].rank == 4 else 3):
                parts[at] = parts[at] + reshape(b, biases[at], self.num_heads, 1, b.size(parts[at], 3))
        return parts

    def build(
        self,
        b: Builder,
        query: Value,
        key: Value | None = None,
        value: Value | None = None,
        bias: Value | None = None,
        mask: Value | None = None,
        attention_bias: Value | None = None,
        past_key: Value | None = None,
        past_value: Value | None = None,
        *_: None,
    ) -> tuple[Value | None, ...]:
        query, key, value = self.split_inputs(b, [each for each in (query, key, value) if each is not None], bias)
        offset = b.constant([0], dtypes.INT64) if past_key is None else b.size(past_key, 2)
        is_uneven = self.unidirectional and not dims.equal(query.dims[2], key.dims[2])
        key_count, key, value = b.size(key, 2), append(b, past_key, key), append(b, past_value, value)
        bias = self.total_bias(b, query, key, mask, attention_bias)
        if not (is_uneven or self.wants(3)):
            output = attend(b, query, key, value, bias, offset, scale=self.scale or None, after=self.after)
            return merge_heads(b, output), key, value, None
        if is_uneven:  # ONNX Runtime takes the last query for the newest token, which sees every key.
            is_last = b.Equal(indices_along(b, query, 2), b.size(query, 2) - 1)
            offset = offset + b.Unsqueeze(b.Where(is_last, key_count, 0), [1])
        scores = Scores(b, query, key, self.scale or None)
        scores.mask(bias, None, None, None, None)
        scores.keep_window(offset, None, self.after)
        before_softmax = scores.read()
        scores.softmax()
        return merge_heads(b, scores.mix(value)), key, value, before_softmax
