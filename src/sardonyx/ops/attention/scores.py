"""Scaled dot-product attention, step by step.

Between its two matrix products there are only element-wise steps and reductions over the last axis, and masks
stay comparisons of positions. That is the form which a device can run without storing the scores.
"""

from __future__ import annotations

import math

from sardonyx.ir import dims
from sardonyx.ir.builder import Builder, Value
from sardonyx.ir.dtypes import BOOL, DType
from sardonyx.ir.routines.attention import ZeroRows
from sardonyx.ops.attention.heads import per_batch
from sardonyx.ops.building import along, indices_along, reshape


def scaled(b: Builder, x: Value, scale: float | None, head_size: Value) -> Value:
    """`x` times `scale`, which is by default 1 / sqrt(head size)."""
    if scale is not None:
        return x * scale
    if (size := head_size.constant) is not None:
        return x * (1 / math.sqrt(size.item() or 1))
    return x / b.Sqrt(b.CastLike(head_size, x))


class Scores:
    """The scores of queries against keys. Each method updates them, and `mix` gives the output.

    To callers, all tensors are [batch, heads, sequence, size], and masks broadcast to [batch, heads, queries, keys].
    Where several query heads share a key head, the heads axis is split in two inside, so that keys and values
    broadcast over each group and are never copied.
    """

    def __init__(self, b: Builder, query: Value, key: Value, scale: float | None) -> None:
        self._b = b
        self._query, self._key = query, key
        self._is_grouped = not dims.equal(query.dims[1], key.dims[1])
        columns = self._shared(b.Transpose(key, perm=[0, 1, 3, 2]))
        self._scores = scaled(b, self._grouped(query) @ columns, scale, b.size(query, 3))

    def read(self) -> Value:
        return self._ungrouped(self._scores)

    def write(self, scores: Value) -> None:
        self._scores = self._grouped(scores)

    def cast(self, dtype: DType) -> None:
        self._scores = self._b.cast(self._scores, dtype)

    def cap(self, limit: float) -> None:
        """Soft-cap the scores to (-limit, limit), if the limit is positive."""
        if limit > 0:
            self._scores = self._b.Tanh(self._scores / limit) * limit

    def mask(
        self, bias: Value | None, offsets: Value | None, ends: Value | None, before: int | None, after: int | None
    ) -> None:
        """Applies the bias, the lengths and the window, as the `Attention` routine describes them."""
        b = self._b
        if bias is not None and bias.dtype == BOOL:
            self._keep(self._grouped(bias))
        elif bias is not None:
            self._scores = self._scores + self._grouped(b.cast(bias, self._scores.dtype))
        if ends is not None:
            self._keep(indices_along(b, self._key, 2) < self._grouped(per_batch(b, ends)))
        self.keep_window(None if offsets is None else per_batch(b, offsets), before, after)

    def keep_window(self, offset: Value | None, before: int | None, after: int | None) -> None:
        """Let query i see the keys from `before` to `after` around position i + `offset`. None is no bound."""
        if before is None and after is None:
            return
        b, keys = self._b, indices_along(self._b, self._key, 2)
        queries = along(b, indices_along(b, self._query, 2), 1)
        if offset is not None:
            queries = queries + self._grouped(offset)
        # A distance cannot overflow, as a position plus a huge bound would.
        if before is not None:
            self._keep(queries - keys <= before)
        if after is not None:
            self._keep(keys <= queries if after == 0 else keys - queries <= after)

    def softmax(self, zero_rows: ZeroRows = "none") -> None:
        """Turn the scores into weights. A query that sees no key gets NaN, unless zeros are asked for."""
        b, scores = self._b, self._scores
        if zero_rows != "hidden":
            weights = b.Softmax(scores, axis=-1)
            self._scores = b.Where(b.IsNaN(weights), 0.0, weights) if zero_rows == "nan" else weights
            return
        # Such rows are cleared before the Softmax too, or their NaN would come back in the gradient.
        hidden = b.Equal(b.ReduceMax(scores, [-1]), -math.inf)
        self._scores = b.Where(hidden, 0.0, b.Softmax(b.Where(hidden, 0.0, scores), axis=-1))

    def softmax_with_sink(self, sink: Value) -> None:
        """A softmax in which one more score, `sink`, takes its share of the weight and is then dropped."""
        b, sink = self._b, self._grouped(sink)
        peak = b.Max(b.ReduceMax(self._scores, [-1]), sink)
        weights = b.Exp(self._scores - peak)
        self._scores = weights / (b.ReduceSum(weights, [-1]) + b.Exp(sink - peak))

    def mix(self, value: Value) -> Value:
        """The weighted sum of the values for each query."""
        return self._ungrouped(self._b.cast(self._scores, value.dtype) @ self._shared(value))

    def _keep(self, allowed: Value) -> None:
        self._scores = self._b.Where(allowed, self._scores, -math.inf)

    def _shared(self, x: Value) -> Value:
        return self._b.Unsqueeze(x, [2]) if self._is_grouped else x

    def _grouped(self, x: Value) -> Value:
        if not self._is_grouped or x.rank < 3:
            return x
        b = self._b
        if dims.equal(x.dims[-3], 1):
            return b.Unsqueeze(x, [-3])
        heads, groups = b.size(self._query, 1), b.size(self._key, 1)
        if not dims.equal(x.dims[-3], self._query.dims[1]):
            x = b.Expand(x, [heads, 1, 1])
        batch = [b.size(x, 0)] if x.rank == 4 else []
        return reshape(b, x, *batch, groups, heads / groups, b.shape(x, -2))

    def _ungrouped(self, x: Value) -> Value:
        b = self._b
        return reshape(b, x, b.shape(self._query, 0, 3), b.size(x, -1)) if self._is_grouped else x


def pad_keys(b: Builder, mask: Value, key: Value, fill: float) -> Value:
    """A mask whose last axis may end early, filled up to the number of keys."""
    if dims.equal(mask.dims[-1], key.dims[2]):
        return mask
    return b.Pad(mask, [0, b.size(key, 2) - b.size(mask, -1)], b.like(fill, mask), [-1])
