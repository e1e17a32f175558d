"""Text and chats to tokens and back, with a folder's own tokenizer and chat template."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from sardonyx.errors import InputError, ModelError
from sardonyx.generation.extras import text_extra
from sardonyx.generation.folder import ModelFolder

if TYPE_CHECKING:
    from sardonyx.generation.chat_template import ChatTemplate

#: A dict with a "role", such as "system", "user" or "assistant", and a "content".
Message: TypeAlias = Mapping[str, Any]

#: Unicode reserves these characters for a program's own use. They mark places in a message while it passes through
#: the template: where a special token's name is broken up, and where an answer starts and ends.
_BREAK, _START, _END = "\ufdd0", "\ufdd1", "\ufdd2"
_UNFINISHED = "\N{REPLACEMENT CHARACTER}"
#: A character has at most four bytes, and so four tokens. Special tokens, which have no text, may follow it.
_MOST_LOOKED_BACK = 8


class EncodedChat(NamedTuple):
    tokens: list[int]
    #: For each of the assistant's messages, the positions of its tokens and of the token that ends its turn.
    answers: list[range]


class Tokenizer:
    def __init__(self, folder: ModelFolder) -> None:
        path = folder.path / "tokenizer.json"
        if not path.is_file():
            raise InputError(f"{str(folder.path)!r} has no tokenizer.json, which text needs; copy it from the model")
        with text_extra("text"):
            import tokenizers
        try:
            self._tokenizer = tokenizers.Tokenizer.from_file(str(path))
        except Exception as error:  # The library raises nothing narrower.
            raise ModelError(f"cannot read {str(path)!r}: {error}") from error
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._folder = folder

    def encode(self, text: str) -> list[int]:
        """The tokens of `text`, with those that the tokenizer adds, such as one that begins a sequence."""
        return list(self._tokenizer.encode(_checked_text(text)).ids)

    def decode(self, tokens: Sequence[int]) -> str:
        """The text of `tokens`, without special tokens."""
        return str(self._tokenizer.decode(list(tokens)))

    def decode_stream(self, tokens: Iterable[int], after: Sequence[int] = ()) -> Iterator[str]:
        """The text of `tokens` in pieces, each as soon as its characters are whole.

        A token's text can depend on those before it, as its leading space does, so `after` gives what came before.
        """
        window = self._last_characters(after)
        # The window holds the last piece's tokens, whose text is `shown`, and then those that wait.
        settled, shown = len(window), self.decode(window)
        text = shown
        for token in tokens:
            window.append(token)
            text = self.decode(window)
            if len(text) > len(shown) and not text.endswith(_UNFINISHED):
                yield text[len(shown) :]
                window = window[settled:]
                settled, shown = len(window), self.decode(window)
                text = shown
        if len(text) > len(shown):
            yield text[len(shown) :]

    def _last_characters(self, tokens: Sequence[int]) -> list[int]:
        """The fewest of the last `tokens` that decode to whole characters by themselves, or none."""
        for count in range(1, _MOST_LOOKED_BACK + 1):
            if (text := self.decode(tokens[-count:])) and _UNFINISHED not in text:
                return list(tokens[-count:])
        return []

    @property
    def has_chat_template(self) -> bool:
        return self._template_source is not None

    def encode_prompt(self, messages: Sequence[Message]) -> list[int]:
        """The tokens of a chat, up to where the assistant's next answer starts."""
        return self._encode_rendered(self._template.render(self._escaped(messages), add_generation_prompt=True))[0]

    def encode_chat(self, messages: Sequence[Message]) -> EncodedChat:
        """The tokens of a finished chat, and where the assistant's answers are among them."""
        messages = self._escaped(messages)
        text = self._template.render(messages, add_generation_prompt=False)
        tokens, spans = self._encode_rendered(text)
        answers = []
        for index in (index for index, message in enumerate(messages) if message["role"] == "assistant"):
            start, end = self._locate_answer(messages, index, text)
            first = next((at for at, span in enumerate(spans) if span[1] > start), len(spans))
            stop = next((at for at, span in enumerate(spans) if span[0] >= end and span[1] > end), len(spans))
            closing = next((at for at in range(stop, len(spans)) if text[slice(*spans[at])].strip()), None)
            answers.append(range(first, closing + 1 if closing and tokens[closing] in self._added else stop))
        return EncodedChat(tokens, answers)

    def _locate_answer(self, messages: list[Message], index: int, text: str) -> tuple[int, int]:
        """Where the content of `messages[index]` is in `text`, found by rendering again with marks around it."""
        content = re.sub(r"(?s)\A(\s*)(.*?)(\s*)\Z", rf"\1{_START}\2{_END}\3", messages[index]["content"], count=1)
        marked = [*messages[:index], {**messages[index], "content": content}, *messages[index + 1 :]]
        rendered = self._template.render(marked, add_generation_prompt=False)
        start, end = rendered.find(_START), rendered.replace(_START, "").find(_END)
        if start < 0:  # A template that takes an answer's reasoning apart loses the first mark.
            prompt = self._template.render(messages[:index], add_generation_prompt=True)
            start = len(prompt) if text.startswith(prompt) else -1
        if not 0 <= start <= end or rendered.replace(_START, "").replace(_END, "") != text:
            raise InputError(f"the chat template rewrites message {index + 1}, so that its tokens cannot be told")
        return start, end

    def _escaped(self, messages: Sequence[Message]) -> list[Message]:
        """`messages`, checked. A special token's name in one stays text, so that it cannot end the turn."""
        if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
            raise InputError(f"messages must be a list of dicts with a 'role' and a 'content', not {messages!r:.80}")
        escaped: list[Message] = []
        for number, message in enumerate(messages, 1):
            if not isinstance(message, Mapping) or not all(
                type(message.get(key)) is str for key in ("role", "content")
            ):
                raise InputError(
                    f"message {number} must be a dict with a 'role' and a 'content' as text: {message!r:.80}"
                )
            content = re.sub(f"[{_BREAK}{_START}{_END}]", "", _checked_text(message["content"]))
            escaped.append({**message, "content": self._special_names.sub(rf"\g<0>{_BREAK}", content)})
        return escaped

    def _encode_rendered(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        """The tokens of a template's output, and the characters that each stands for."""
        tokens: list[int] = []
        spans: list[tuple[int, int]] = []
        offset = 0
        for piece in text.split(_BREAK):
            encoding = self._tokenizer.encode(piece, add_special_tokens=False)
            tokens += encoding.ids
            spans += [(offset + start, offset + end) for start, end in encoding.offsets]
            offset += len(piece) + 1
        return tokens, spans

    @cached_property
    def _added(self) -> dict[int, Any]:
        return dict(self._tokenizer.get_added_tokens_decoder())

    @cached_property
    def _special_names(self) -> re.Pattern[str]:
        """Matches the first character of a special token's name."""
        names = [re.escape(token.content) for token in self._added.values() if token.special]
        return re.compile(f"(?s)(?={'|'.join(names) or '(?!)'}).")

    @cached_property
    def _settings(self) -> dict[str, Any]:
        return {**self._folder.read_json("special_tokens_map.json"), **self._folder.read_json("tokenizer_config.json")}

    @cached_property
    def _template_source(self) -> str | None:
        if (path := self._folder.path / "chat_template.jinja").is_file():
            return path.read_text("utf-8", "replace")
        source = {**self._folder.read_json("chat_template.json"), **self._settings}.get("chat_template")
        if isinstance(source, list):
            named = (each for each in source if isinstance(each, dict) and each.get("name") == "default")
            source = next(named, {}).get("template")
        return source if isinstance(source, str) and source else None

    @cached_property
    def _template(self) -> ChatTemplate:
        if self._template_source is None:
            raise InputError(f"{str(self._folder.path)!r} has no chat template, so its model can only continue a text")
        with text_extra("a chat"):
            from sardonyx.generation.chat_template import ChatTemplate
        values = {key: each.get("content") if isinstance(each, dict) else each for key, each in self._settings.items()}
        tokens = {key: each for key, each in values.items() if key.endswith("_token") and isinstance(each, str)}
        return ChatTemplate(self._template_source, tokens)


def _checked_text(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"the text is not valid Unicode at character {error.start}") from error
    return text
