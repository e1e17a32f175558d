"""Generates text from a language model's folder."""

from __future__ import annotations

import os
import threading
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cached_property

from sardonyx.errors import InputError, ModelError
from sardonyx.generation.folder import open_folder
from sardonyx.generation.language_model import LanguageModel
from sardonyx.generation.sampling import Sampler
from sardonyx.generation.session import Session
from sardonyx.generation.settings import bans_from, checked_count, checked_tokens, new_token_limit, sampling_from
from sardonyx.generation.tokenizer import Message, Tokenizer
from sardonyx.limits import exhausted


class Generator:
    """Generates text. Threads may share one; each has its own KV cache, and reuses it for a prompt that starts alike.

    Args:
        folder: what ONNX Runtime GenAI's builder or Optimum wrote, one of the model files in it, or a name on the
            Hugging Face Hub.
        threads: how many threads a run may use; by default, as many as the process has cores.
    """

    def __init__(self, folder: str | os.PathLike[str], threads: int | None = None) -> None:
        self._folder = open_folder(folder)
        self._model = LanguageModel(self._folder, threads)
        #: Each thread's `session`, while no stream uses it.
        self._idle = threading.local()

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """The folder's tokenizer and chat template. They are read on first use, so token ids need neither."""
        return Tokenizer(self._folder)

    @property
    def context_length(self) -> int | None:
        """The most tokens that a prompt and its continuation may have together, if the folder says."""
        return self._model.context_length

    @property
    def has_encoder(self) -> bool:
        """Whether the result is a text of its own, as a translation is, and does not continue the prompt."""
        return self._model.has_encoder

    def stream(
        self,
        prompt: str | Sequence[int],
        max_new_tokens: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        stop_tokens: Iterable[int] | None = None,
        *,
        repetition_penalty: float | None = None,
    ) -> Iterator[int]:
        """The ids of the tokens that follow `prompt`, each computed when it is asked for.

        None stands for the folder's setting.

        Args:
            prompt: text, or token ids.
            max_new_tokens: the stream also ends when the context is full.
            temperature: what the logits are divided by. 0 always takes the likeliest token.
            top_k: only so many of the likeliest tokens may be drawn. 0 sets no limit.
            top_p: only the fewest tokens whose probabilities add up to this may be drawn.
            seed: makes the draws repeatable.
            stop_tokens: the stream ends before any of these. `()` never stops early.
            repetition_penalty: above 1, it makes the tokens that have occurred less likely.
        """
        search, size = self._folder.search, self._model.vocabulary_size
        sampling = sampling_from(search, temperature, top_k, top_p, repetition_penalty)
        stops = self._folder.stop_tokens if stop_tokens is None else checked_tokens("stop_tokens", stop_tokens, size)
        tokens, source = self._prompt_tokens(prompt), list[int]()
        if self.has_encoder:
            tokens, source = self._decoder_start(), tokens
        limit = new_token_limit(search, max_new_tokens, len(tokens), self.context_length)
        # Exports with a cut-down vocabulary keep stop tokens that lie beyond it.
        bans = bans_from(search, [token for token in stops if 0 <= token < size], len(tokens), size)
        sampler = Sampler(sampling, None if seed is None else checked_count("seed", seed), tokens, bans)
        return self._continue(tokens, tuple(source), limit, sampler, frozenset(stops))

    def generate(
        self,
        prompt: str | Sequence[int],
        max_new_tokens: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        stop_tokens: Iterable[int] | None = None,
        *,
        repetition_penalty: float | None = None,
    ) -> str:
        """The text that follows `prompt`, without the prompt. The arguments are those of `stream`."""
        tokenizer, tokens = self.tokenizer, self._prompt_tokens(prompt)
        stream = self.stream(
            tokens, max_new_tokens, temperature, top_k, top_p, seed, stop_tokens, repetition_penalty=repetition_penalty
        )
        return "".join(tokenizer.decode_stream(stream, after=() if self.has_encoder else tokens))

    def chat(
        self,
        messages: Sequence[Message],
        max_new_tokens: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        stop_tokens: Iterable[int] | None = None,
        *,
        repetition_penalty: float | None = None,
    ) -> str:
        """The assistant's answer to `messages`, which are dicts with a "role" and a "content"."""
        tokens = self.tokenizer.encode_prompt(messages)
        stream = self.stream(
            tokens, max_new_tokens, temperature, top_k, top_p, seed, stop_tokens, repetition_penalty=repetition_penalty
        )
        return self.tokenizer.decode(list(stream))

    def _prompt_tokens(self, prompt: str | Sequence[int]) -> list[int]:
        given = self.tokenizer.encode(prompt) if isinstance(prompt, str) else prompt
        tokens = checked_tokens("the prompt", given, self._model.vocabulary_size)
        if not tokens:
            raise InputError("the prompt is empty")
        needed = len(tokens) if self.has_encoder else len(tokens) + 1
        if self.context_length is not None and needed > self.context_length:
            raise InputError(
                f"the prompt has {len(tokens):,} tokens, which leaves no room in the model's context of "
                f"{self.context_length:,}"
            )
        return tokens

    def _decoder_start(self) -> list[int]:
        search = self._folder.search
        start = search.get("decoder_start_token_id", search.get("bos_token_id"))
        if start is None:
            raise ModelError(f"the settings in {str(self._folder.path)!r} give no decoder_start_token_id")
        return checked_tokens("decoder_start_token_id", [start], self._model.vocabulary_size)

    def _continue(
        self, prompt: list[int], source: Sequence[int], limit: int, sampler: Sampler, stops: Collection[int]
    ) -> Iterator[int]:
        # A stream takes the thread's session for as long as it lives, so that streams can be interleaved.
        session = vars(self._idle).pop("session", None) or Session(self._model)
        try:
            token = None
            for _ in range(limit):
                token = sampler.choose(session.read(prompt, source) if token is None else session.append(token))
                if token in stops:
                    return
                yield token
        except MemoryError as error:
            raise exhausted(error) from error
        finally:
            self._idle.session = session
