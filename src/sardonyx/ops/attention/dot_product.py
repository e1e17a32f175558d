"""The standard's softmax attention: Attention and FlexAttention."""

from __future__ import annotations

import math
from typing import Any

from sardonyx.errors import ModelError, ShapeError
from sardonyx.ir import dims, dtypes
from sardonyx.ir.builder import Builder, Value
from sardonyx.ir.dtypes import DType
from sardonyx.ir.graph import Graph
from sardonyx.ir.routines.attention import ZeroRows
from sardonyx.ir.types import TensorType
from sardonyx.ops.attention.fused import attend
from sardonyx.ops.attention.heads import append, merge_heads, split_heads
from sardonyx.ops.attention.scores import Scores, pad_keys
from sardonyx.ops.checks import require_positive, require_together
from sardonyx.ops.composite import Composite, Sizes, bounded, rank_of
from sardonyx.ops.operator import TypeScope
from sardonyx.ops.registry import register


class SoftmaxAttention(Composite):
    scale: float | None
    softmax_precision: int | None

    def validate(self) -> None:
        if self.softmax_precision is not None and not dtypes.is_float(dtypes.from_code(self.softmax_precision)):
            raise ModelError(f"softmax_precision {self.softmax_precision} is not a floating-point type")

    def precision(self, query: DType) -> DType:
        return dtypes.working(query) if self.softmax_precision is None else dtypes.from_code(self.softmax_precision)

    def match_split_heads(self, query: TensorType, key: TensorType, value: TensorType) -> Sizes:
        sizes = Sizes(self)
        sizes.match("Q", query, "batch", "heads", "queries", "head size")
        sizes.match("K", key, "batch", "key heads", "keys", "head size")
        sizes.match("V", value, "batch", "key heads", "keys", "value size")
        sizes.divide("heads", "key heads")
        return sizes


@register
class Attention(SoftmaxAttention):
    since = 25
    q_num_heads: int | None
    kv_num_heads: int | None
    is_causal: int
    softcap: float
    qk_matmul_output_mode: int
    left_window_size: int = -1
    right_window_size: int = -1

    def validate(self) -> None:
        super().validate()
        if not self.is_outdated:  # Earlier opsets ignore the counts if the inputs have an axis of heads.
            require_positive(self, "q_num_heads", "kv_num_heads")
        if self.qk_matmul_output_mode not in range(4):
            raise ModelError(f"qk_matmul_output_mode must be 0 to 3, but is {self.qk_matmul_output_mode}")
        if (window := min(self.left_window_size, self.right_window_size)) < -1:
            raise ModelError(f"a window size must be -1 or more, but is {window}")

    def upgrade(self, b: Builder, query: Value, key: Value, value: Value, *rest: Value | None) -> tuple[Value, ...]:
        attributes = dict(self.attributes)
        if rank_of(query.tensor) == 4:
            attributes.update(q_num_heads=None, kv_num_heads=None)
        mask, past_key, *others = (*rest, None, None)
        # Opset 23 repeats a mask for a single key, where later ones pad it.
        if self.node.version < 24 and mask is not None and rank_of(mask.tensor):
            keys = b.size(key, -2) if past_key is None else b.size(key, -2) + b.size(past_key, 2)
            mask = mask if dims.equal(mask.dims[-1], 1) is False else b.Expand(mask, keys)
        inputs = query, key, value, mask, past_key, *others
        return tuple(b.multi("Attention", *inputs, outputs=len(self.node.outputs), **attributes))

    def match_packed_heads(self, query: TensorType, key: TensorType, value: TensorType) -> Sizes:
        if self.q_num_heads is None or self.kv_num_heads is None:
            raise ShapeError("inputs of rank 3 need q_num_heads and kv_num_heads")
        sizes = Sizes(self)
        sizes["heads"], sizes["key heads"] = self.q_num_heads, self.kv_num_heads
        sizes.match("Q", query, "batch", "queries", "query width")
        sizes.match("K", key, "batch", "keys", "key width")
        sizes.match("V", value, "batch", "keys", "value width")
        sizes["head size"] = sizes.divide("query width", "heads")
        sizes["head size"] = sizes.divide("key width", "key heads")
        sizes["value size"] = sizes.divide("value width", "key heads")
        sizes.divide("heads", "key heads")
        return sizes

    def infer(
        self,
        query: TensorType,
        key: TensorType,
        value: TensorType,
        mask: TensorType | None = None,
        past_key: TensorType | None = None,
        past_value: TensorType | None = None,
        lengths: TensorType | None = None,
    ) -> tuple[TensorType, ...]:
        require_together(past_key=past_key, past_value=past_value)
        if lengths is not None and past_key is not None:
            raise ModelError("nonpad_kv_seqlen cannot be given with past_key and past_value")
        rank = rank_of(query) or rank_of(key) or rank_of(value)
        if rank == 4 and (self.q_num_heads or self.kv_num_heads):
            raise ShapeError("q_num_heads and kv_num_heads are only for inputs of rank 3")
        sizes = (self.match_packed_heads if rank == 3 else self.match_split_heads)(query, key, value)
        sizes.match("past_key", past_key, "batch", "key heads", "past", "head size")
        sizes.match("past_value", past_value, "batch", "key heads", "past", "value size")
        sizes.match("nonpad_kv_seqlen", lengths, "batch")
        total = sizes["keys"] if past_key is None else sizes["past"] + sizes["keys"]
        if mask is not None and mask.shape:
            if dims.at_most(mask.dims[-1], total) is False:
                raise ShapeError(f"attn_mask covers {mask.dims[-1]} keys, but there are only {total}")
            sizes.match_broadcast("attn_mask", mask, "batch", "heads", "queries", mask.dims[-1])
        packed = sizes.shape("batch", "queries", sizes["heads"] * sizes["value size"])
        split = sizes.shape("batch", "heads", "queries", "value size")
        return (
            query.with_shape(None if rank is None else packed if rank == 3 else split),
            query.with_shape(sizes.shape("batch", "key heads", total, "head size")),
            value.with_shape(sizes.shape("batch", "key heads", total, "value size")),
            query.with_shape(sizes.shape("batch", "heads", "queries", total)),
        )

    def build(
        self,
        b: Builder,
        query: Value,
        key: Value,
        value: Value,
        mask: Value | None = None,
        past_key: Value | None = None,
        past_value: Value | None = None,
        lengths: Value | None = None,
    ) -> tuple[Value | None, ...]:
        is_packed = query.rank == 3
        if is_packed:
            assert self.q_num_heads and self.kv_num_heads
            query = split_heads(b, query, self.q_num_heads)
            key, value = (split_heads(b, each, self.kv_num_heads) for each in (key, value))
        key, value = append(b, past_key, key), append(b, past_value, value)
        if mask is not None:
            fill, mask = (False, mask) if mask.dtype == dtypes.BOOL else (-math.inf, b.cast(mask, query.dtype))
            mask = pad_keys(b, mask, key, fill) if mask.rank else mask
        ends = None if lengths is None else bounded(b, "nonpad_kv_seqlen", lengths, b.size(key, 2))
        offsets = None if past_key is None else b.size(past_key, 2)
        offsets = offsets if ends is None else ends - b.size(query, 2)
        before, after = (None if size < 0 else size for size in (self.left_window_size, self.right_window_size))
        after = 0 if self.is_causal else after
        zero_rows: ZeroRows = "none" if mask is None and ends is None and before is None else "hidden"
        if self.wants(3) or not self.precision(query.dtype) == query.dtype == value.dtype:
            scores = Scores(b, query, key, self.scale)
            stages = [scores.read()]
            scores.cap(self.softcap)
            stages.append(scores.read())
            scores.mask(mask, offsets, ends, before, after)
            stages.append(scores.read())
            scores.cast(self.precision(query.dtype))
            scores.softmax(zero_rows)
            output, chosen = scores.mix(value), [*stages, scores.read()][self.qk_matmul_output_mode]
        else:
            attributes: dict[str, Any] = {
                "scale": self.scale,
                "softcap": self.softcap,
                "before": before,
                "after": after,
            }
            output, chosen = attend(b, query, key, value, mask, offsets, ends, zero_rows=zero_rows, **attributes), None
        return merge_heads(b, output) if is_packed else output, key, value, chosen


@register
class FlexAttention(SoftmaxAttention):
    domain = "ai.onnx.preview"
    score_mod: Graph | None
    prob_mod: Graph | None

    @property
    def modifiers(self) -> dict[str, Graph]:
        return {name: graph for name in ("score_mod", "prob_mod") if (graph := self.attributes[name]) is not None}

    def validate(self) -> None:
        super().validate()
        for name, graph in self.modifiers.items():
            if (len(graph.inputs), len(graph.outputs)) != (1, 1):
                counts = f"{len(graph.inputs)} and {len(graph.outputs)}"
                raise ModelError(f"{name} must have one input and one output, but has {counts}")

    def infer(
        self, query: TensorType, key: TensorType, value: TensorType, scope: TypeScope | None = None
    ) -> TensorType:
        sizes = self.match_split_heads(query, key, value)
        if scope is not None and query.dtype is not None:
            scores = TensorType(self.precision(query.dtype), sizes.shape("batch", "heads", "queries", "keys"))
            for name, graph in self.modifiers.items():
                self.check_modified(name, scores, scope.infer(graph, [scores])[0])
        return query.with_shape(sizes.shape("batch", "heads", "queries", "value size"))

    def check_modified(self, name: str, before: TensorType, after: object) -> None:
        if not isinstance(after, TensorType) or (after.dtype is not None and after.dtype != before.dtype):
            raise ShapeError(f"{name} must give {before}, but gives {after}")
        Sizes(self).match(f"the result of {name}", after, *before.dims)

    def build(self, b: Builder, query: Value, key: Value, value: Value) -> Value:
        scores = Scores(b, query, key, self.scale)

        def modify(name: str) -> None:
            if name in self.modifiers:
                (modified,) = b.inline(self.modifiers[name], [given := scores.read()])
                self.check_modified(name, given.tensor, modified.type)
                scores.write(modified)

        scores.cast(self.precision(query.dtype))
        modify("score_mod")
        scores.softmax()
        modify("prob_mod")
        return scores.mix(value)
