"""Choosing the next token from its logits: repetition penalty, bans, temperature, top-k and top-p, in that order."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from sardonyx.errors import RunError
from sardonyx.generation.bans import Bans
from sardonyx.ir.dtypes import Array

#: Long vectors are searched and summed in this many groups, since NumPy is slow to partition or accumulate them whole.
_GROUPS = 512


@dataclass(frozen=True)
class Sampling:
    #: 0 always takes the likeliest token.
    temperature: float = 0.0
    #: 0 sets no limit.
    top_k: int = 0
    top_p: float = 1.0
    repetition_penalty: float = 1.0


class Sampler:
    """Chooses the tokens of one sequence, which starts with `prompt`."""

    def __init__(self, sampling: Sampling, seed: int | None, prompt: Iterable[int], bans: Bans | None = None) -> None:
        self._sampling, self._bans, self._tokens = sampling, bans or Bans(), list(prompt)
        is_greedy = sampling.temperature == 0 or sampling.top_k == 1
        self._random = None if is_greedy else np.random.default_rng(seed)
        self._seen = None if sampling.repetition_penalty == 1 else np.unique(np.array(self._tokens, np.intp))

    def choose(self, logits: Array) -> int:
        if self._seen is not None:
            logits = penalized(logits, self._seen, self._sampling.repetition_penalty)
        logits = self._bans.apply(logits, self._tokens)
        token = int(logits.argmax())  # If there is a NaN, this is its position.
        if not math.isfinite(largest := logits[token]):
            raise RunError(f"the model gives a logit of {largest}")
        if self._random is not None:
            tokens, weights = candidates(logits, largest, self._sampling)
            index = _draw(weights, self._random.random())
            token = index if tokens is None else int(tokens[index])
        if self._seen is not None and token not in self._seen:
            self._seen = np.append(self._seen, token)
        self._tokens.append(token)
        return token


def penalized(logits: Array, seen: Array, penalty: float) -> Array:
    """Makes the tokens in `seen` less likely, as in CTRL: positive logits are divided, and negative ones multiplied."""
    logits, values = logits.copy(), logits[seen]
    logits[seen] = np.where(values > 0, values / penalty, values * penalty)
    return logits


def candidates(logits: Array, largest: float, sampling: Sampling) -> tuple[Array | None, Array]:
    """The tokens that may be chosen, or None for all, and weights in proportion to their probabilities."""
    tokens = _top_k(logits, sampling.top_k) if 0 < sampling.top_k < len(logits) else None
    weights = (logits if tokens is None else logits[tokens]) - largest
    with np.errstate(over="ignore"):
        weights *= min(1 / sampling.temperature, 1e30)
    np.exp(weights, out=weights)
    if sampling.top_p < 1:
        kept = _nucleus(weights, sampling.top_p)
        tokens, weights = kept if tokens is None else tokens[kept], weights[kept]
    return tokens, weights


def _top_k(logits: Array, k: int) -> Array:
    """The k largest logits' positions in order, with any that tie with the last."""
    if 2 * k > _GROUPS or len(logits) < 2 * _GROUPS:
        return np.flatnonzero(logits >= np.partition(logits, -k)[-k])
    # k groups each have an element that reaches the k-th largest maximum, so no smaller element matters.
    maxima = logits[: len(logits) // _GROUPS * _GROUPS].reshape(-1, _GROUPS).max(axis=0)
    tokens = np.flatnonzero(logits >= np.partition(maxima, -k)[-k])
    values = logits[tokens]
    return tokens.compress(values >= np.partition(values, -k)[-k])


def _nucleus(weights: Array, share: float) -> Array:
    """The positions of the fewest weights that make up `share` of the sum, with any that tie with the last."""
    total = float(weights.sum())
    # The weights below this bound add up to less than what is left out, so they need no sorting.
    likely = np.flatnonzero(weights >= min((1 - share) * total / len(weights), 1.0))
    values = weights[likely]
    descending = np.sort(values)[::-1]
    last = min(int(descending.cumsum(dtype=np.float64).searchsorted(share * total)), len(values) - 1)
    return likely.compress(values >= descending[last])


def _draw(weights: Array, uniform: float) -> int:
    """The position at which the running sum of `weights` passes the share `uniform` of the whole."""
    if len(weights) <= _GROUPS:
        sums = weights.cumsum(dtype=np.float64)
        return int(sums.searchsorted(min(uniform * sums[-1], math.nextafter(sums[-1], 0)), "right"))
    size = -(-len(weights) // _GROUPS)
    totals = np.add.reduceat(weights, np.arange(0, len(weights), size))
    sums = totals.cumsum(dtype=np.float64)
    target = min(uniform * sums[-1], math.nextafter(sums[-1], 0))
    group = int(sums.searchsorted(target, "right"))
    rest = (target - (sums[group - 1] if group else 0)) / totals[group]
    return group * size + _draw(weights[group * size : (group + 1) * size], rest)
