"""The embedding look-ups of a BERT model, fused with the layer normalization after them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

from sardonyx.errors import ShapeError
from sardonyx.ir import dims, dtypes
from sardonyx.ir.builder import Builder, Value
from sardonyx.ir.types import TensorType
from sardonyx.ops.building import indices_along, total
from sardonyx.ops.checks import require_together
from sardonyx.ops.composite import Sizes
from sardonyx.ops.contrib.normalization import Normalization
from sardonyx.ops.quantization.qoperator import dequantize
from sardonyx.ops.registry import register

_QUANTIZED = ("word_embedding", "position_embedding", "segment_embedding", "gamma", "beta")


@register
class EmbedLayerNormalization(Normalization):
    input_names: ClassVar[Sequence[str]] = (
        *("input_ids", "segment_ids", "word_embedding", "position_embedding", "segment_embedding"),
        *("gamma", "beta", "mask", "position_ids"),
    )
    optional_inputs: ClassVar[Sequence[str]] = ("segment_ids", "segment_embedding", "mask", "position_ids")
    integer_inputs: ClassVar[Sequence[str]] = ("input_ids", "segment_ids", "mask", "position_ids")
    output_names: ClassVar[Sequence[str]] = ("output", "mask_index", "embedding_sum")
    #: A hint to ONNX Runtime's shape inference, with no effect on a run.
    mask_index_type: int = 1

    def infer(
        self,
        ids: TensorType,
        segment_ids: TensorType | None,
        words: TensorType,
        places: TensorType,
        segments: TensorType | None,
        gamma: TensorType,
        beta: TensorType,
        mask: TensorType | None = None,
        position_ids: TensorType | None = None,
    ) -> tuple[TensorType, ...]:
        require_together(segment_ids=segment_ids, segment_embedding=segments)
        sizes = Sizes(self)
        for name, tokens in (("input_ids", ids), ("segment_ids", segment_ids), ("mask", mask)):
            sizes.match(name, tokens, "batch", "sequence")
        for name, table in (("word", words), ("position", places), ("segment", segments)):
            sizes.match(f"{name}_embedding", table, f"{name}s", "width")
        sizes.match("gamma", gamma, "width")
        sizes.match("beta", beta, "width")
        sizes.match_broadcast("position_ids", position_ids, "batch", "sequence")
        if position_ids is None and dims.at_most(sizes["sequence"], sizes["positions"]) is False:
            raise ShapeError(f"{sizes['sequence']} tokens are given, but there are {sizes['positions']} positions")
        embedded = words.with_shape(sizes.shape("batch", "sequence", "width"))
        return embedded, TensorType(dtypes.INT32, sizes.shape("batch")), embedded

    def build(
        self,
        b: Builder,
        ids: Value,
        segment_ids: Value | None,
        words: Value,
        places: Value,
        segments: Value | None,
        gamma: Value,
        beta: Value,
        mask: Value | None = None,
        position_ids: Value | None = None,
    ) -> tuple[Value, ...]:
        if position_ids is None:
            position_ids = indices_along(b, ids, 1)
        summed = b.Gather(words, ids) + b.Gather(places, position_ids)
        if segments is not None:
            summed = summed + b.Gather(segments, segment_ids)
        return self.normalize(b, summed, gamma, beta), _count_tokens(b, ids, mask), summed


@register
class QEmbedLayerNormalization(EmbedLayerNormalization):
    """The three tables, gamma and beta are bytes. Only the rows that are looked up are dequantized."""

    input_names = (
        *("input_ids", "segment_ids", *_QUANTIZED, "mask"),
        *(f"{name}_scale" for name in _QUANTIZED),
        *(f"{name}_zero_point" for name in _QUANTIZED),
    )
    optional_inputs = ("mask", *(name for name in input_names if name.startswith("segment")))
    integer_inputs = tuple(name for name in input_names if not name.endswith("scale"))
    output_names = ("output", "mask_index")

    def infer(self, *inputs: Any) -> tuple[TensorType, ...]:
        ids, segment_ids, words, places, segments, gamma, beta, mask = inputs[:8]
        require_together(segment_embedding=segments, segment_embedding_scale=inputs[10])
        return super().infer(ids, segment_ids, words.with_dtype(inputs[8].dtype), places, segments, gamma, beta, mask)

    def build(self, b: Builder, *inputs: Any) -> tuple[Value, ...]:
        ids, segment_ids, mask = *inputs[:2], inputs[7]
        words, places, segments, gamma, beta = zip(inputs[2:7], inputs[8:13], inputs[13:], strict=True)
        lookups = (words, ids), (places, indices_along(b, ids, 1)), (segments, segment_ids)
        rows = (dequantize(b, b.Gather(table, at), *grid) for (table, *grid), at in lookups if table is not None)
        return self.normalize(b, total(rows), dequantize(b, *gamma), dequantize(b, *beta)), _count_tokens(b, ids, mask)


def _count_tokens(b: Builder, ids: Value, mask: Value | None) -> Value:
    """How many tokens of each sequence are not padding. Without a mask, ONNX Runtime gives zeros."""
    if mask is None:
        return b.Expand(b.constant(0, dtypes.INT32), b.size(ids, 0))
    return b.ReduceSum(b.cast(b.Equal(mask, b.like(1, mask)), dtypes.INT32), [1], keepdims=0)
