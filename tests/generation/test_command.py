"""`sardonyx generate`."""

import io
import re
import sys

import pytest

from sardonyx.cli.generate import _printable
from sardonyx.generation.session import Session
from tests.support.command import run_command

OPTIONS = ("--max-new-tokens", 12, "--stop-token", 287)


def message(role, content):
    return {"role": role, "content": content}


def test_a_prompt_goes_through_the_chat_template(capsys, folder, generator):
    status, out, err = run_command(capsys, "generate", folder, "Hi", "--system", "Be brief", *OPTIONS)
    messages = [message("system", "Be brief"), message("user", "Hi")]
    assert (status, out) == (0, generator.chat(messages, 12, stop_tokens=[287]) + "\n")
    assert re.fullmatch(r"39 tokens of prompt, 12 generated; the first after [\d.]+ s; [\d,.]+ tokens/s\n", err)


def test_a_raw_prompt_from_standard_input_with_sampling(capsys, monkeypatch, folder, generator):
    monkeypatch.setattr(sys, "stdin", io.StringIO("One\nTwo"))
    sampling = "--temperature", 2, "--top-k", 9, "--top-p", 0.9, "--seed", 4, "--repetition-penalty", 1.5
    out = run_command(capsys, "generate", folder, "-", "--raw", *sampling, *OPTIONS).out
    assert out == generator.generate("One\nTwo", 12, 2, 9, 0.9, 4, [287], repetition_penalty=1.5) + "\n"


def test_without_a_prompt_it_is_a_chat(capsys, monkeypatch, folder, generator):
    monkeypatch.setattr(sys, "stdin", io.StringIO("Hi\n\nAnd?\n"))
    status, out, err = run_command(capsys, "generate", folder, *OPTIONS)
    first = generator.chat([message("user", "Hi")], 12, stop_tokens=[287])
    messages = [message("user", "Hi"), message("assistant", first), message("user", "And?")]
    assert (status, out) == (0, f"{first}\n{generator.chat(messages, 12, stop_tokens=[287])}\n")
    assert err.count("tokens/s") == 2


def test_at_a_terminal_a_chat_outlives_ctrl_c_and_a_long_message(capsys, monkeypatch, folder):
    keyboard, append = io.StringIO(f"Hi\n{'x' * 800}\nAnd?\n"), Session.append

    def interrupt_once(*_):
        monkeypatch.setattr(Session, "append", append)
        raise KeyboardInterrupt

    keyboard.isatty = lambda: True
    monkeypatch.setattr(sys, "stdin", keyboard)
    monkeypatch.setattr(Session, "append", interrupt_once)
    status, _, err = run_command(capsys, "generate", folder, *OPTIONS)
    assert (status, err.count("12 generated"), err.count("leaves no room")) == (0, 1, 1)


def test_a_full_context_is_reported(capsys, folder):
    assert "; the context is full" in run_command(capsys, "generate", folder, "x" * 695, "--raw", *OPTIONS).err


def test_a_models_text_cannot_drive_the_terminal(monkeypatch):
    assert _printable("\x1b[2J\ta\n") == "\x1b[2J\ta\n"
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert _printable("\x1b[2J\ta\n") == "\\x1b[2J\ta\n"


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        (["x" * 800], "leaves no room"),
        (["--top-p", 2], "top_p must be"),
        (["--raw", "--system", "a"], "--system needs"),
    ],
)
def test_a_refusal_is_one_line(capsys, folder, arguments, error):
    status, out, err = run_command(capsys, "generate", folder, *arguments)
    assert (status, out, err.count("\n")) == (2, "", 1) and error in err
