"""The tokens that a folder's settings rule out at each step, by the rules of transformers' `generate`."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from sardonyx.ir.dtypes import Array


@dataclass(frozen=True)
class Bans:
    #: Runs of tokens that may not be completed.
    phrases: Sequence[list[int]] = ()
    #: No run of so many tokens may occur twice. 0 sets no limit.
    repeat_size: int = 0
    #: The `stops` may only follow at least `shortest` tokens, the prompt's included.
    stops: Collection[int] = ()
    shortest: int = 0
    #: The only token that may come second. That is how a translation model is told its language.
    second: int | None = None

    def apply(self, logits: Array, tokens: list[int]) -> Array:
        """`logits`, with -inf for all that may not follow `tokens`."""
        if self.second is not None and len(tokens) == 1:
            return np.where(np.arange(len(logits)) == self.second, logits, -np.inf)
        if banned := list(self._after(tokens)):
            logits = logits.copy()
            logits[banned] = -np.inf
        return logits

    def _after(self, tokens: list[int]) -> Iterator[int]:
        if len(tokens) < self.shortest:
            yield from self.stops
        starts = range(len(tokens) - self.repeat_size + 1) if self.repeat_size else ()
        for *start, last in (*self.phrases, *(tokens[at : at + self.repeat_size] for at in starts)):
            if not start or tokens[-len(start) :] == start:
                yield last
