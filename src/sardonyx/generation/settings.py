"""The settings of one generation: the caller's arguments where they are given, and otherwise the folder's."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from numbers import Integral, Real
from typing import Any

from sardonyx.errors import InputError
from sardonyx.generation.bans import Bans
from sardonyx.generation.sampling import Sampling

#: Where nothing else limits the length of a result.
_MOST_NEW_TOKENS = 1024


def sampling_from(
    search: Mapping[str, Any],
    temperature: float | None,
    top_k: int | None,
    top_p: float | None,
    repetition_penalty: float | None,
) -> Sampling:
    """A folder that is greedy by default still samples if the caller gives any of the first three."""
    if temperature is None:
        samples = search.get("do_sample") or top_k is not None or top_p is not None
        temperature = search.get("temperature", 1.0) if samples else 0.0
    if top_k is None:
        top_k = search.get("top_k", 50)  # transformers' default, which it leaves out of the files that it writes.
    if top_p is None:
        top_p = search.get("top_p") or 1.0
    if repetition_penalty is None:
        repetition_penalty = search.get("repetition_penalty", 1.0)
    if not _is_number(temperature) or temperature < 0:
        raise InputError(f"temperature must be a number, at least 0, not {temperature!r}")
    if not _is_number(top_p) or not 0 < top_p <= 1:
        raise InputError(f"top_p must be above 0 and at most 1, not {top_p!r}")
    if not _is_number(repetition_penalty) or repetition_penalty <= 0:
        raise InputError(f"repetition_penalty must be a positive number, not {repetition_penalty!r}")
    return Sampling(float(temperature), checked_count("top_k", top_k), float(top_p), float(repetition_penalty))


def bans_from(search: Mapping[str, Any], stops: list[int], length: int, vocabulary_size: int) -> Bans:
    """The folder's bans, after a prompt of `length` tokens."""

    def count(key: str) -> int:
        return checked_count(key, search.get(key, 0))

    def tokens(key: str, given: Any) -> list[int]:
        return checked_tokens(key, given, vocabulary_size)

    if not isinstance(bad_words := search.get("bad_words_ids", []), list):
        raise InputError(f"bad_words_ids must be a list of lists of token ids, not {bad_words!r:.80}")
    phrases = [tokens("bad_words_ids", each) for each in bad_words]
    phrases = [each for each in phrases if each and (len(each) > 1 or each[0] not in stops)]
    phrases += ([token] for token in tokens("suppress_tokens", search.get("suppress_tokens", [])))
    shortest = length + count("min_new_tokens") if "min_new_tokens" in search else count("min_length")
    forced = search.get("forced_bos_token_id")
    second = None if forced is None else tokens("forced_bos_token_id", [forced])[0]
    return Bans(phrases, count("no_repeat_ngram_size"), stops, shortest, second)


def new_token_limit(search: Mapping[str, Any], given: int | None, length: int, context: int | None) -> int:
    """How many tokens may follow `length` of them."""
    room = None if context is None else context - length
    if given is None:
        given = search.get("max_new_tokens")
    if given is None:  # A prompt that is already longer than the folder's `max_length` is still continued.
        total = checked_count("max_length", search.get("max_length", 0))
        given = total - length if total > length else room or _MOST_NEW_TOKENS
    limit = checked_count("max_new_tokens", given)
    return limit if room is None else min(limit, room)


def checked_count(name: str, value: Any) -> int:
    if not _is_integer(value) or value < 0:
        raise InputError(f"{name} must be a whole number, at least 0, not {value!r:.80}")
    return int(value)


def checked_tokens(name: str, given: Any, vocabulary_size: int) -> list[int]:
    try:
        is_list = isinstance(given, Iterable) and not isinstance(given, str | bytes | Mapping)
        tokens = list(given) if is_list else None
    except TypeError:  # An array of rank 0.
        tokens = None
    if tokens is None or not all(map(_is_integer, tokens)):
        raise InputError(f"{name} must be a list of token ids, not {given!r:.80}")
    for token in tokens:
        if not 0 <= token < vocabulary_size:
            raise InputError(f"{name} has the token {token}, but the model knows 0 to {vocabulary_size - 1}")
    return [*map(int, tokens)]


def _is_integer(value: Any) -> bool:
    return type(value) is int or (isinstance(value, Integral) and not isinstance(value, bool))


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)
