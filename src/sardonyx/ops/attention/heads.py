"""Moving between [batch, sequence, heads * size] and [batch, heads, sequence, size]."""

from __future__ import annotations

from sardonyx.ir.builder import Builder, Value
from sardonyx.ir.dtypes import INT64
from sardonyx.ops.building import reshape

SWAP_HEADS_AND_SEQUENCE = (0, 2, 1, 3)


def unpack_heads(b: Builder, x: Value, heads: int | Value) -> Value:
    """[batch, sequence, heads * size] as [batch, sequence, heads, size]."""
    return reshape(b, x, b.shape(x, 0, 2), heads, b.size(x, 2) / heads)


def split_heads(b: Builder, x: Value, heads: int) -> Value:
    return b.Transpose(unpack_heads(b, x, heads), perm=SWAP_HEADS_AND_SEQUENCE)


def merge_heads(b: Builder, x: Value) -> Value:
    swapped = b.Transpose(x, perm=SWAP_HEADS_AND_SEQUENCE)
    return reshape(b, swapped, b.size(x, 0), b.size(x, 2), b.size(x, 1) * b.size(x, 3))


def append(b: Builder, past: Value | None, new: Value) -> Value:
    """The keys or values of the past and of this step, in one sequence."""
    return new if past is None else b.Concat(past, new, axis=2)


def per_batch(b: Builder, counts: Value) -> Value:
    """One integer for each entry of the batch, as [batch, 1, 1, 1]."""
    return b.Unsqueeze(b.cast(counts, INT64), [1, 2, 3])
