"""Keeping the weights of the epoch that does best on the validation data, and stopping once none does better."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from sardonyx.errors import InputError
from sardonyx.training.evaluation import Evaluation
from sardonyx.training.state import Best, State


@dataclass(frozen=True)
class EarlyStopping:
    #: Whether the highest accuracy wins, with the loss breaking ties. Otherwise the lowest loss does.
    by_accuracy: bool
    #: How many epochs may follow the best one; None for any number.
    patience: int | None

    def record(self, state: State, epoch: int, result: Evaluation) -> None:
        """Keep the present weights if `result`, which is theirs, is the best so far."""
        if self.by_accuracy and result.accuracy is None:
            raise InputError('keep_best="accuracy" needs targets that are labels; use keep_best="loss"')
        if not np.isfinite(result.loss) or (state.best and self._score(result) <= self._score(state.best)):
            return
        arrays = {name: array.copy() for name, array in (state.weights | state.statistics).items()}
        state.best = Best(epoch, result.loss, result.accuracy, arrays)

    def is_over(self, state: State) -> bool:
        if self.patience is None or state.best is None:
            return False
        return state.counters.epoch - state.best.epoch >= self.patience

    def _score(self, result: Evaluation | Best) -> tuple[float, float]:
        return (result.accuracy or 0 if self.by_accuracy else 0), -result.loss


def early_stopping(keep_best: bool | str, patience: int | None, *, has_validation: bool) -> EarlyStopping | None:
    if keep_best not in (False, True, "loss", "accuracy"):
        raise InputError(f'keep_best must be True, False, "loss" or "accuracy", not {keep_best!r}')
    if not keep_best and patience is None:
        return None
    if not has_validation:
        raise InputError("keep_best and patience need validation data, by which to compare the epochs")
    return EarlyStopping(keep_best == "accuracy", patience)
