"""`sardonyx generate`."""

from __future__ import annotations

import re
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from sardonyx.cli import options
from sardonyx.cli.display import plain
from sardonyx.errors import InputError

if TYPE_CHECKING:
    from sardonyx.generation.generator import Generator

#: What a terminal would obey, but for tabs and line breaks.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def generate(
    folder: Annotated[
        str, Argument(metavar="FOLDER", help="A GenAI folder, an Optimum export, or a name on the Hugging Face Hub.")
    ],
    prompt: Annotated[
        str | None, Argument(metavar="[PROMPT]", help="Without one, chat. With -, read it from standard input.")
    ] = None,
    system: Annotated[str | None, Option(metavar="TEXT", help="The chat's system message.")] = None,
    raw: Annotated[bool, Option("--raw", help="Continue the prompt as it is, without the chat template.")] = False,
    max_new_tokens: Annotated[int | None, Option(metavar="N", help="The most tokens of one answer.")] = None,
    temperature: Annotated[float | None, Option(metavar="T", help="0 always takes the likeliest token.")] = None,
    top_k: Annotated[int | None, Option(metavar="K", help="Draw from the K likeliest tokens; 0 is all.")] = None,
    top_p: Annotated[float | None, Option(metavar="P", help="Draw from the likeliest tokens that make up P.")] = None,
    repetition_penalty: Annotated[float | None, Option(metavar="X", help="Above 1, repeat less.")] = None,
    seed: Annotated[int | None, Option(metavar="N", help="Makes the draws repeatable.")] = None,
    stop_tokens: Annotated[
        list[int] | None, Option("--stop-token", metavar="ID", help="End before this token. Repeatable.")
    ] = None,
    threads: options.Threads = None,
) -> None:
    """Generate text with a language model, or chat with it. Options default to the folder's settings."""
    from sardonyx.generation.generator import Generator

    generator = Generator(folder, threads)
    is_chat = generator.tokenizer.has_chat_template and not (raw or generator.has_encoder)
    if system is not None and not is_chat:
        raise InputError("--system needs a model with a chat template, and no --raw")
    stream = partial(
        generator.stream,
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        seed=seed,
        stop_tokens=stop_tokens or None,
        repetition_penalty=repetition_penalty,
    )
    stream([0])  # It computes nothing, but refuses bad options before anything is typed.
    messages = [] if system is None else [{"role": "system", "content": system}]
    dialogue = _Dialogue(generator, stream, messages if is_chat else None)
    if prompt is not None:
        dialogue.answer(sys.stdin.read() if prompt == "-" else prompt)
    else:
        dialogue.converse()


@dataclass
class _Dialogue:
    generator: Generator
    stream: Callable[[Sequence[int]], Iterator[int]]
    #: The chat so far. None if each prompt stands by itself.
    messages: list[dict[str, str]] | None

    def converse(self) -> None:
        """Answers each line of standard input. At a terminal, Ctrl-C and a refused message end only that turn."""
        is_typed = sys.stdin.isatty()
        if is_typed:
            print("Ctrl-C stops an answer, and Ctrl-D ends the chat.", file=sys.stderr)
        while True:
            if is_typed:
                print("> ", end="", file=sys.stderr, flush=True)
            if not (line := sys.stdin.readline()):
                return
            try:
                if line.strip():
                    self.answer(line.rstrip("\r\n"))
            except (KeyboardInterrupt, InputError) as error:
                if not is_typed:
                    raise
                if isinstance(error, InputError):
                    print(f"error: {plain(error)}", file=sys.stderr)

    def answer(self, text: str) -> None:
        generator, tokenizer = self.generator, self.generator.tokenizer
        question = {"role": "user", "content": text}
        if self.messages is None:
            prompt = tokenizer.encode(text)
            continued = [] if generator.has_encoder else prompt
        else:
            prompt, continued = tokenizer.encode_prompt([*self.messages, question]), []
        times: list[float] = []
        tokens = _timed(self.stream(prompt), times)
        pieces = []
        try:
            for piece in tokenizer.decode_stream(tokens, after=continued):
                pieces.append(piece)
                print(_printable(piece), end="", flush=True)
        finally:
            print(flush=True)
            if self.messages is not None and pieces:
                self.messages += [question, {"role": "assistant", "content": "".join(pieces)}]
        start, *arrivals = times
        report = _speed(len(prompt), start, arrivals)
        if not generator.has_encoder and len(prompt) + len(arrivals) == generator.context_length:
            report += "; the context is full"
        print(report, file=sys.stderr)


def _timed(tokens: Iterator[int], times: list[float]) -> Iterator[int]:
    """`tokens`. `times` gets the time of the start, and then that of each token."""
    times.append(time.perf_counter())
    for token in tokens:
        times.append(time.perf_counter())
        yield token


def _speed(prompt_length: int, start: float, arrivals: Sequence[float]) -> str:
    text = f"{prompt_length:,} tokens of prompt, {len(arrivals):,} generated"
    if arrivals:
        text += f"; the first after {arrivals[0] - start:.2f} s"
        # The first token waits for the prompt, and the second for the decoding plan, so later ones tell the speed.
        steady = arrivals[1:] if len(arrivals) > 2 else [start, *arrivals]
        text += f"; {(len(steady) - 1) / (steady[-1] - steady[0]):,.1f} tokens/s"
    return text


def _printable(text: str) -> str:
    """A model's text cannot drive the terminal. A file or a pipe gets it as it is."""
    if sys.stdout.isatty():
        text = _CONTROL.sub(lambda found: plain(found[0]), text)
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)
