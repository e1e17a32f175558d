"""Moving between [batch, sequence, heads * size] and [batch, heads, sequence, size]."""

from __future__ import annotations

from sardonyx.errors import ModelError
from sardonyx.graph.builder import Builder, Value
from sardonyx.graph.dtypes import INT64
from sardonyx.ops.operator import Operator

SWAP_HEADS_AND_SEQUENCE = (0, 2, 1, 3)


def require_positive(operator: Operator, *attributes: str) -> None:
    """Refuse a count of zero or less in any of these attributes that the node has."""
    for name in attributes:
        if (count := getattr(operator, name)) is not None and count <= 0:
            raise ModelError(f"{name} must be positive, but is {count}")


def require_together(**inputs: object) -> None:
    if len({each is None for each in inputs.values()}) > 1:
        raise ModelError(f"{' and '.join(inputs)} must be given together")


def reshape(b: Builder, x: Value, *shape: int | Value) -> Value:
    """A Reshape that also holds for empty tensors."""
    return b.Reshape(x, shape, allowzero=1)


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


def positions(b: Builder, length: Value) -> Value:
    """0, 1, ... up to a length that is a vector of one element."""
    return b.Range(0, b.Squeeze(length, [0]), 1)


def per_batch(b: Builder, counts: Value) -> Value:
    """One integer for each entry of the batch, as [batch, 1, 1, 1]."""
    return b.Unsqueeze(b.cast(counts, INT64), [1, 2, 3])
