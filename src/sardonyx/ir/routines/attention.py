"""Attention, and the cache of keys and values that a decoder attends to."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, TypeAlias

from sardonyx.ir.primitives import Routine

#: Which queries get zeros in place of NaN: none, those that see no key, or those with a NaN among their scores too.
ZeroRows: TypeAlias = Literal["none", "hidden", "nan"]


@dataclass(frozen=True)
class Attention(Routine):
    """softmax(cap(scale * Q @ K.T) + bias) @ V, with an online softmax, so that the scores are never stored.

    Q, K, V and the output have the axes batch, head, position and feature. Consecutive heads of Q share one of K and V.
    The further inputs are optional:

        bias      broadcasts to the scores; if it is boolean, a query sees only the keys where it is true
        offsets   for each entry of the batch, the position of its first query among the keys; otherwise 0
        ends      for each entry of the batch, how many keys there are; the others are never read
        sinks     for each head, one more score, which takes its share of the weight and has no value
    """

    name = "attention"

    scale: float
    #: If it is positive, cap(x) = softcap * tanh(x / softcap).
    softcap: float = 0
    #: How far before and after its own position a query sees. Keys beyond that are skipped.
    before: int | None = None
    after: int | None = None
    zero_rows: ZeroRows = "none"
    #: Lowering sets these: whether a bias of -inf also hides a NaN, and whether there are too few queries for a GEMM.
    bias_hides: bool = False
    is_decoding: bool = False


@dataclass(frozen=True)
class AttentionGradient(Routine):
    """The gradients of Q, K and V, for attention in float32 with no soft cap and no sinks.

    The inputs are those of `Attention`, and then the gradient of its output. The gradients of K and V have a head for
    each head of Q, so those of a group are still to be summed.
    """

    name = "attention gradient"

    forward: Attention


@dataclass(frozen=True)
class CacheUpdate(Routine):
    """A cache with new rows written into it. Inputs are the optional past, the new rows, and where they start.

    The axes are those of `Attention`, and there is a start for each entry of the batch. The rows before it come from
    the past. Those after the new ones do too if `keeps_rest`, and otherwise are zeros, unless the update is in place.
    """

    name = "cache update"
    may_overwrite_input = True

    keeps_rest: bool = False
