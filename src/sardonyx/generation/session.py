"""One sequence at a time through a language model, with a cache that the next sequence may reuse."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from sardonyx.generation.kv_cache import Filled
from sardonyx.generation.language_model import LanguageModel
from sardonyx.ir.dtypes import Array


class Session:
    """For one thread at a time. The logits that it returns are those of the next token, and must not be changed."""

    def __init__(self, model: LanguageModel) -> None:
        self._model, self._cache = model, model.new_cache()
        #: The cache holds the first `filled.length` of these.
        self._tokens: list[int] = []
        #: See `LanguageModel.regime`.
        self._regime = 0
        #: The encoder's input, and what the decoder reads of it.
        self._source: Sequence[int] = ()
        self._encoded: dict[str, Array] = {}
        #: The last prompt and its logits, so that the same prompt gives the same bits again.
        self._last: tuple[list[int], Array] | None = None
        #: For one token (True) and for several: a step with the buffers held, and whether its length is a value.
        self._runs: dict[bool, tuple[Callable[[Sequence[Any]], list[Any]], bool]] = {}

    def read(self, prompt: Sequence[int], source: Sequence[int] = ()) -> Array:
        """Starts a sequence. `source` is the encoder's input, if the model has one."""
        prompt, cache = list(prompt), self._cache
        if source != self._source:
            self._forget()
            self._source = ()  # In case Ctrl-C stops the encoder.
            self._encoded, self._source = self._model.encode(source), source
        self._enter(self._model.regime(len(prompt)))
        shared = _shared_length(self._tokens, prompt)
        last, self._last = self._last, None
        known = last[1] if last and last[0] == prompt else None
        # Unless its logits are known, the last token has to run again.
        cache.rewind(min(shared, len(prompt) - 1) if known is None else shared)
        self._tokens = prompt.copy()
        logits = self._catch_up() if known is None or cache.filled.length < len(prompt) else known
        self._last = prompt, logits
        return logits

    def append(self, token: int) -> Array:
        self._tokens.append(token)
        self._enter(self._model.regime(len(self._tokens)))
        return self._catch_up()

    def _enter(self, regime: int) -> None:
        if regime != self._regime:
            self._forget()
            self._regime = regime

    def _forget(self) -> None:
        self._last = None
        self._cache.rewind(0)
        self._runs.clear()

    def _catch_up(self) -> Array:
        """Runs the tokens that the cache lacks."""
        model, cache, end = self._model, self._cache, len(self._tokens)
        if end > cache.capacity:
            self._runs.clear()
            cache.grow(end + 1)
        bounds = model.chunk_bounds(cache.filled.length, end)
        if bounds[0] < cache.filled.length:
            self._forget()
        if model.has_first_step and not bounds[0]:
            logits, *presents = model.run_first_step(self._tokens, self._encoded)
            cache.fill(end, presents)
            return logits
        for start, stop in pairwise(bounds):
            logits = self._step(start, stop)
        return logits

    def _step(self, start: int, end: int) -> Array:
        cache, one_token = self._cache, end - start == 1
        if one_token not in self._runs:
            source, executable = self._model.step(self._regime, one_token=one_token)
            held = [*cache.buffers, *(self._encoded[name] for name in source.encoded)]
            self._runs[one_token] = executable.holding(held), source.length_is_value
        run, length_is_value = self._runs[one_token]
        tokens, passed = np.array([self._tokens[start:end]], np.int64), cache.filled.passed
        results = run([tokens, np.array([end], np.int64) if length_is_value else np.empty(end, np.int64), *passed])
        cache.filled = Filled(end, results[1 : 1 + len(passed)])
        logits: Array = results[0]
        return logits


def _shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    differences = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))
