"""The `sardonyx` command: argument parsing and display, one file for each command.

A command imports the engine inside its function, so that `--help` answers at once.
"""

from __future__ import annotations

import sys
import traceback
from collections.abc import Sequence

import typer

from sardonyx.cli import compare, generate, inspect, profile, run, train
from sardonyx.cli.display import plain
from sardonyx.errors import Error

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command()(run.run)
app.command()(generate.generate)
app.command()(inspect.inspect)
app.command()(profile.profile)
app.command()(train.train)
app.command()(compare.compare)


@app.callback()
def _commands() -> None:
    """Run, train and check ONNX models."""


def main(arguments: Sequence[str] | None = None) -> None:
    """Exits with 2, after one line, when a command cannot do its job."""
    try:
        app(arguments, prog_name="sardonyx")
    except (Error, MemoryError, OSError, RecursionError) as error:
        print(f"error: {plain(' '.join(str(error).split()) or type(error).__name__)}", file=sys.stderr)
        sys.exit(2)
    except Exception:  # A bug of ours. Python would exit with 1, which for `compare` is a verdict.
        traceback.print_exc()
        sys.exit(2)
