"""Showing how training goes, on standard error: a bar on a terminal, and a line for each epoch."""

from __future__ import annotations

import sys
import time
from dataclasses import asdict
from typing import Self

from sardonyx.training.state import History

_SECONDS_BETWEEN_DRAWS = 0.1
_WIDTH = 24


class ProgressBar:
    def __init__(self, epochs: int, batches: int | None, shown: bool | None) -> None:
        """With `shown` None, it is shown only on a terminal."""
        is_terminal = sys.stderr is not None and sys.stderr.isatty()
        self._epochs, self._batches = epochs, batches
        self._has_lines = is_terminal if shown is None else shown
        self._has_bar = is_terminal and self._has_lines
        self._next_draw = 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._draw("")

    def advance(self, epoch: int, position: int, loss: float) -> None:
        if not self._has_bar or (now := time.monotonic()) < self._next_draw:
            return
        self._next_draw = now + _SECONDS_BETWEEN_DRAWS
        done = f"batch {position}"
        if self._batches:
            done = f"[{'#' * (_WIDTH * position // self._batches):{_WIDTH}}] {position}/{self._batches}"
        self._draw(f"epoch {epoch + 1}/{self._epochs}  {done}  loss {loss:.4g}")

    def finish_epoch(self, epoch: int, history: History) -> None:
        if self._has_lines:
            self._draw("")
            figures = (f"{name.replace('_', ' ')} {each[-1]:.4g}" for name, each in asdict(history).items() if each)
            print(f"epoch {epoch}/{self._epochs}", *figures, sep="  ", file=sys.stderr, flush=True)

    def _draw(self, text: str) -> None:
        if self._has_bar:
            print(f"\r\x1b[K{text}", end="", file=sys.stderr, flush=True)
