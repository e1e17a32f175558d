"""Chats for a language model, through its own template, with the loss on the answers."""

from __future__ import annotations

import os
import unicodedata
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from sardonyx.errors import InputError
from sardonyx.formats.tables.files import TableOptions, open_table
from sardonyx.formats.tables.rows import Header, Rows
from sardonyx.generation.tokenizer import EncodedChat, Message, Tokenizer
from sardonyx.ir.dtypes import Array
from sardonyx.training.data.examples import Examples, Spool
from sardonyx.training.data.model import ModelPlace, outline_of
from sardonyx.training.data.tokens import padded, rounded_length

#: The label of a token that is no part of the loss.
IGNORED = -100
_USUAL_LENGTH = 1024
_CHAT_COLUMNS = ("messages", "conversations", "conversation")
_QUESTION_COLUMNS = ("prompt", "instruction", "question", "input")
_ANSWER_COLUMNS = ("completion", "response", "answer", "output")
_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant"}


def read_chats(
    path: str | os.PathLike[str],
    model: ModelPlace,
    *,
    max_length: int | None = None,
    options: TableOptions | None = None,
) -> Examples:
    """The chats in a JSON Lines file or another table, for the loss "next_token". All are checked before this returns.

    A row has a list of "messages", a "prompt" and a "completion", or a plain "text" of which every token is learned.

    Args:
        model: the folder of the language model, with its tokenizer and its chat template.
        max_length: the tokens that a chat is cut to; by default 1024, or the model's context if that is shorter.
    """
    folder = outline_of(model).folder
    tokenizer, spool = Tokenizer(folder), Spool()
    limit = min(max_length or _USUAL_LENGTH, folder.context_length or max_length or _USUAL_LENGTH)
    longest = cut_count = 0
    with open_table(Path(path), (*_CHAT_COLUMNS, *_QUESTION_COLUMNS, *_ANSWER_COLUMNS, "text"), options) as table:
        contents_of = _layout_of(table.header)
        for rows in table.batches(64):
            for row, content in enumerate(contents_of(rows)):
                try:
                    chat = _encoded(content, tokenizer, folder.stop_tokens)
                    labels = _labels(chat, limit)
                except InputError as error:
                    raise InputError(f"{rows.where(row)}: {error}") from error
                spool.append((chat.tokens[: len(labels)], labels))
                longest, cut_count = max(longest, len(labels)), cut_count + (chat.answers[-1].stop > limit)
        notes = [*table.notes(), *[f"chats cut to {limit} tokens (--max-length): {cut_count}"] * bool(cut_count)]

    def load(numbers: Array, _: object) -> tuple[dict[str, Array], Array]:
        tokens, labels = zip(*(spool[number] for number in numbers), strict=True)
        length = min(rounded_length(max(map(len, tokens))), limit)
        return {"input_ids": padded(tokens, length, 0)}, padded(labels, length, IGNORED)

    return Examples(load, np.arange(len(spool)), notes=notes, longest=longest)


def _layout_of(header: Header) -> Callable[[Rows], list[Any]]:
    """A function that gives each row's list of messages, or its text."""

    def present(*names: str) -> list[int]:
        return [index for index in map(header.find, names) if index is not None]

    def asked_and_answered(rows: Rows) -> list[Any]:
        if isinstance(rows.cells(questions[0])[0], list):  # The messages before the answer, and the answer's.
            halves = zip(rows.cells(questions[0]), rows.cells(answers[0]), strict=True)
            return [
                first + last if isinstance(first, list) and isinstance(last, list) else None for first, last in halves
            ]
        parts = {"system": present("system"), "user": [*questions, *present("context")], "assistant": answers[:1]}
        texts = {role: [rows.texts(index, from_numbers=True) for index in own] for role, own in parts.items()}
        chats = []
        for row in range(len(rows)):
            said = {role: "\n\n".join(filter(None, (each[row] for each in own))) for role, own in texts.items()}
            chats.append([{"role": role, "content": text} for role, text in said.items() if text or role != "system"])
        return chats

    questions, answers = present(*_QUESTION_COLUMNS), present(*_ANSWER_COLUMNS)
    if whole := present(*_CHAT_COLUMNS):
        return lambda rows: [cell if isinstance(cell, list) else None for cell in rows.cells(whole[0])]
    if questions and answers:
        return asked_and_answered
    if plain := present("text"):
        return lambda rows: rows.texts(plain[0], from_numbers=True)
    raise InputError(
        f"a chat is a list of 'messages', a 'prompt' and a 'completion', or a 'text', but {header.table} has {header}"
    )


def _encoded(content: Any, tokenizer: Tokenizer, stop_tokens: tuple[int, ...]) -> EncodedChat:
    if not content:
        raise InputError("it has no text, and no list of messages")
    if isinstance(content, str):
        tokens = tokenizer.encode(content)
        tokens += [] if tokens and tokens[-1] in stop_tokens else stop_tokens[:1]
        return EncodedChat(tokens, [range(1, len(tokens))])
    messages = list(map(_message, content))
    chat = tokenizer.encode_chat(messages)
    for number, message in enumerate(messages, 1):
        if message["role"] not in ("system", "developer", "user", "assistant", "tool"):
            raise InputError(f"message {number} has the role {message['role']!r}, not system, user or assistant")
    if not any(message["role"] == "assistant" and message["content"].strip() for message in messages):
        raise InputError("it has no answer of the assistant to learn from")
    return chat


def _message(given: Any) -> Message:
    """In OpenAI's form, also from ShareGPT's. What is in neither is left for the tokenizer to refuse."""
    if not isinstance(given, dict):
        return {"content": given}
    fields = {{"from": "role", "value": "content"}.get(key.lower(), key.lower()): each for key, each in given.items()}
    if isinstance(role := fields.get("role"), str):
        fields["role"] = _ROLES.get(role.strip().lower(), role.strip().lower())
    parts = fields.get("content")
    if isinstance(parts, list) and all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in parts):
        fields["content"] = "".join(part["text"] for part in parts)
    if isinstance(text := fields.get("content"), str):
        fields["content"] = unicodedata.normalize("NFC", text)
    return fields


def _labels(chat: EncodedChat, limit: int) -> list[int]:
    """Up to the end of the last answer, after which there is nothing to learn."""
    if chat.answers[0].start >= limit:
        raise InputError(f"its first answer starts after {chat.answers[0].start} tokens: raise --max-length")
    labels = [IGNORED] * chat.answers[-1].stop
    for answer in chat.answers:
        labels[answer.start : answer.stop] = chat.tokens[answer.start : answer.stop]
    return labels[:limit]
