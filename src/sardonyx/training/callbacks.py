"""The user's code that `fit` calls after each update and after each epoch."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from sardonyx.errors import InputError


class Callbacks:
    """Each is an object with `on_step(trainer, loss)`, `on_epoch(trainer)` or both. A function counts as `on_epoch`."""

    def __init__(self, given: Any, trainer: object) -> None:
        self._trainer = trainer
        self._on_step, self._on_epoch = [], []
        for each in given if isinstance(given, Iterable) and not isinstance(given, str) else [given]:
            on_step, on_epoch = getattr(each, "on_step", None), getattr(each, "on_epoch", None)
            if isinstance(each, type) or not (on_step or on_epoch or callable(each)):
                raise InputError(f"a callback is a function, or an object with on_step or on_epoch, not {each!r:.80}")
            if on_step:
                self._on_step.append(on_step)
            if on_epoch or not on_step:
                self._on_epoch.append(on_epoch or each)

    def after_step(self, loss: float) -> None:
        for each in self._on_step:
            each(self._trainer, loss)

    def after_epoch(self) -> None:
        for each in self._on_epoch:
            each(self._trainer)
