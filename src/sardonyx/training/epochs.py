"""The loop over epochs and batches, which can be left and taken up again at any batch."""

from __future__ import annotations

import math
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from sardonyx.errors import InputError
from sardonyx.training.callbacks import Callbacks
from sardonyx.training.datasets import Arrays, Stream
from sardonyx.training.early_stopping import EarlyStopping
from sardonyx.training.evaluation import evaluate
from sardonyx.training.learner import Batch, Learner
from sardonyx.training.progress import ProgressBar


@dataclass
class Fit:
    learner: Learner
    data: Arrays | Stream
    validation: Arrays | Stream | None
    #: Writes a checkpoint, if they are wanted.
    save: Callable[[], None]
    save_every: int | None
    stopping: EarlyStopping | None
    callbacks: Callbacks
    #: Once this is set, the loop ends at the next update or epoch.
    stop: threading.Event

    def run(self, epochs: int, show_progress: bool | None) -> None:
        counters = self.learner.state.counters
        if epochs > 1 and any(isinstance(each, Stream) and each.is_single_use for each in (self.data, self.validation)):
            raise InputError("an iterator lasts for one epoch; give a list, or a function from an epoch to its batches")
        if counters.position and counters.batching != self.data.description:
            raise InputError(
                f"an epoch over {counters.batching} is under way, and cannot go on over {self.data.description}"
            )
        counters.batching = self.data.description
        if self.stopping is None:
            self.learner.state.best = None
        last = counters.epoch + epochs
        show_progress = show_progress if self.learner.group.rank == 0 else False
        with _postponed_interrupt() as interrupt, ProgressBar(last, self.data.length, show_progress) as bar:
            while counters.epoch < last and not self._is_over():
                if not self._train(interrupt, bar):
                    return
                self._finish_epoch()
                bar.finish_epoch(counters.epoch, self.learner.state.history)
                self.save()
                self.callbacks.after_epoch()
                if self._is_set(interrupt):
                    raise KeyboardInterrupt

    def _is_over(self) -> bool:
        return self._is_set(self.stop) or bool(self.stopping and self.stopping.is_over(self.learner.state))

    def _train(self, interrupt: threading.Event, bar: ProgressBar) -> bool:
        """Learn from the rest of the epoch's batches. False if `stop` came first."""
        counters = self.learner.state.counters
        for batch in self.data.epoch(counters.epoch, counters.position):
            steps = counters.steps
            self._learn(batch)
            bar.advance(counters.epoch, counters.position, counters.epoch_total / (counters.epoch_terms or math.nan))
            if counters.pending:
                continue
            self._report_update(steps)
            if self._is_set(interrupt):
                self.save()
                raise KeyboardInterrupt
            if self._is_set(self.stop):
                self.save()
                return False
            if self.save_every and counters.steps % self.save_every == 0:
                self.save()
        steps = counters.steps
        self.learner.flush()
        self._report_update(steps)
        return True

    def _report_update(self, steps_before: int) -> None:
        if self.learner.state.counters.steps != steps_before:
            total, terms = self.learner.latest_loss
            self.callbacks.after_step(total / (terms or math.nan))

    def _learn(self, batch: Batch | None) -> None:
        counters = self.learner.state.counters
        batches = counters.batches
        try:
            self.learner.learn(batch)
        finally:  # A second Ctrl-C raises at once, perhaps after the batch has been learned.
            if counters.batches != batches:
                total, terms = self.learner.latest_loss
                counters.position += 1
                counters.epoch_total += total
                counters.epoch_terms += terms

    def _finish_epoch(self) -> None:
        counters, history = self.learner.state.counters, self.learner.state.history
        if not counters.epoch_terms:
            raise InputError(f"the data gave nothing to learn from in epoch {counters.epoch + 1}")
        if self.validation is not None:
            result = evaluate(self.learner, self.validation)
            if self.stopping:
                self.stopping.record(self.learner.state, counters.epoch + 1, result)
            history.validation_loss.append(result.loss)
            if result.accuracy is not None:
                history.validation_accuracy.append(result.accuracy)
        history.loss.append(counters.epoch_total / counters.epoch_terms)
        counters.epoch += 1
        counters.position = counters.epoch_total = counters.epoch_terms = 0

    def _is_set(self, event: threading.Event) -> bool:
        """Whether it is set in any process. A signal reaches each at another batch, and all must stop at the same."""
        return bool(self.learner.group.sum(event.is_set())[0])


@contextmanager
def _postponed_interrupt() -> Iterator[threading.Event]:
    """A first Ctrl-C only sets the event, so that the loop can stop where its state is whole. A second raises."""
    event = threading.Event()
    is_ours = threading.current_thread() is threading.main_thread()
    if not is_ours or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield event
        return

    def postpone(*_: object) -> None:
        event.set()
        signal.signal(signal.SIGINT, signal.default_int_handler)

    signal.signal(signal.SIGINT, postpone)
    try:
        yield event
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
