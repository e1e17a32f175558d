"""Chat templates. One is a Jinja program that comes with the model, so it runs in a sandbox.

The sandbox gives it no files, no Python objects beyond the messages, and a bounded number of iterations and calls.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from contextvars import ContextVar
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from sardonyx.errors import InputError, ModelError

_MAX_STEPS = 1_000_000
_MAX_REPEATED_LENGTH = 100_000

_steps_left: ContextVar[Iterator[int]] = ContextVar("steps_left")


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        """`special_tokens` are the template's variables, such as `bos_token`."""
        sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag])
        sandbox.filters.update(tojson=_to_json, counted=_counted)
        sandbox.globals.update(special_tokens, raise_exception=_refuse, strftime_now=_format_now)
        try:
            tree = sandbox.parse(source)
            for loop in list(tree.find_all(nodes.For)):
                loop.iter = nodes.Filter(loop.iter, "counted", [], [], None, None, lineno=loop.lineno)
            tree.set_environment(sandbox)
            self._template = sandbox.from_string(tree)
        except Exception as error:
            raise ModelError(f"the chat template is not valid: {error}") from error

    def render(self, messages: Sequence[Mapping[str, Any]], *, add_generation_prompt: bool) -> str:
        _steps_left.set(iter(range(_MAX_STEPS, 0, -1)))
        try:
            return self._template.render(
                messages=messages, add_generation_prompt=add_generation_prompt, tools=None, documents=None
            )
        except InputError:
            raise
        except Exception as error:  # A template can raise whatever Python's operators can.
            raise ModelError(f"the chat template failed: {error}") from error


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**"})

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        _count_step()
        return super().call(context, function, *args, **kwargs)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        a, b = (len(each) if isinstance(each, Sized) else abs(each) for each in (left, right))
        repeats = isinstance(left, Sized) or isinstance(right, Sized)
        if (operator == "**" and (b > 64 or a > 2**64)) or (repeats and a * b > _MAX_REPEATED_LENGTH):
            raise SecurityError(f"the result of {operator} would be too large")
        return super().call_binop(context, operator, left, right)


class _GenerationTag(Extension):
    """transformers' `{% generation %}` block, which marks an answer and renders as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _count_step() -> None:
    if not next(_steps_left.get(), 0):
        raise SecurityError(f"it took more than {_MAX_STEPS:,} steps")


def _counted(items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        _count_step()
        yield item


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML, which no model saw in training."""
    allowed = {name: options[name] for name in ("indent", "separators", "sort_keys") if name in options}
    return json.dumps(value, ensure_ascii=ensure_ascii, **allowed)


def _refuse(reason: str) -> NoReturn:
    raise InputError(f"the model's chat template refuses these messages: {reason}")


def _format_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)
