"""Runs the programs: one batch in, its loss out, and the state moved on."""

from __future__ import annotations

import math
from contextlib import suppress
from functools import cache
from typing import Any, NoReturn

from sardonyx.backends.protocol import Device, Executable, StepReport
from sardonyx.errors import Error, InputError, RunError
from sardonyx.ir.types import TensorType
from sardonyx.optim import Optimizer
from sardonyx.training.batch import BatchReader
from sardonyx.training.distributed import Group
from sardonyx.training.losses.base import Hits, Loss
from sardonyx.training.network import Network
from sardonyx.training.programs import Program, Programs
from sardonyx.training.rates import Rates
from sardonyx.training.state import State

#: Feeds and a target.
Batch = tuple[Any, Any]


class Learner:
    """Where a batch may be None, this process has no share of it, but still joins the others' sums."""

    def __init__(
        self,
        network: Network,
        loss: Loss,
        optimizer: Optimizer,
        device: Device,
        group: Group,
        *,
        clip_norm: float | None,
        accumulate: int,
        seed: int,
        body_share: float | None,
    ) -> None:
        self.network, self.loss, self.optimizer, self.group = network, loss, optimizer, group
        self.state = State(network, optimizer)
        self.rates = Rates(optimizer, network, body_share)
        self.reader = BatchReader(network, loss)
        self.gradient_norm: float | None = None
        #: What `learn` found for the last batch that it counted.
        self.latest_loss = 0.0, 0.0
        self.accumulate, self._seed = accumulate, seed
        self._is_fused = accumulate == 1 and group.size == 1
        self._programs = programs = Programs(network, loss, optimizer, self.rates, self.state, device, clip_norm)
        # Each is compiled at its first use, when the target's type is known.
        self._training = cache(programs.step if self._is_fused else programs.accumulation)
        self._application, self._evaluation = cache(programs.application), cache(programs.evaluation)
        self._prediction = cache(programs.prediction)
        self._latest: tuple[TensorType | None, Program] | None = None
        group.broadcast(self.state.arrays(accumulators=False).values())

    def learn(self, batch: Batch | None) -> tuple[float, float]:
        """The total loss of the batch, over all processes, and its number of terms.

        Wherever Ctrl-C strikes, the batch has either been learned and counted, or has changed nothing.
        """
        counters, report = self.state.counters, self._programs.batch_report
        before = counters.steps, counters.batches, counters.pending, counters.pending_terms
        report.fill(0)
        if batch is None:
            return self._count(before, None)
        values, target_type = self.reader.read(*batch)
        if self._latest is None or self._latest[0] is not target_type:  # Hashing a type takes a microsecond.
            self._latest = target_type, self._training(target_type)
            if not self._is_fused:
                self._application()  # Compiling takes long, and must not come between a batch and its update.
        self._set_scalars()
        try:
            self._latest[1].run(values)
            return self._count(before, batch)
        except BaseException:
            if report[0] and self.group.size == 1:  # Other processes would not join in a second time.
                with suppress(Error):
                    self._count(before, batch)
            raise

    def flush(self) -> None:
        """Update the weights from the gradients that have accumulated, if any have."""
        counters, report = self.state.counters, self._programs.update_report
        if not counters.pending_terms:
            self.state.clear_accumulators()
            return
        program, steps = self._application(), counters.steps
        self.group.add_up(self.state.blocks)
        self._set_scalars()
        self._programs.scale[()] = 1 / counters.pending_terms
        report.fill(0)
        try:
            program.run([])
            self._count_update(steps)
        except BaseException:
            if report[0]:
                with suppress(Error):
                    self._count_update(steps)
            raise

    def _count(self, before: tuple[int, int, int, float], batch: Batch | None) -> tuple[float, float]:
        """Bring the counters, which were at `before`, in line with a batch that has run. Repeating it does no harm."""
        counters = self.state.counters
        steps, batches, pending, pending_terms = before
        _, total, terms, is_finite, norm = self._programs.batch_report.tolist()
        if self._is_fused:
            self.gradient_norm = norm
            if not is_finite:
                self._stop(total / terms if terms else None, batch)
            counters.steps = steps + 1
        else:
            total, terms = self.group.sum(total, terms)
            if not math.isfinite(total):
                self._stop(total, batch)
            if counters.steps == steps:
                counters.pending, counters.pending_terms = pending + 1, pending_terms + terms
                if counters.pending >= self.accumulate:
                    self.flush()
        self.latest_loss, counters.batches = (total, terms), batches + 1
        return total, terms

    def _count_update(self, steps: int) -> None:
        """The same for an update from the accumulators."""
        _, is_finite, self.gradient_norm = self._programs.update_report.tolist()
        if not is_finite:
            self._stop(0, None)
        self.state.counters.steps = steps + 1
        self.state.clear_accumulators()

    def measure(self, batch: Batch, *, has_failed: bool = False) -> tuple[float, float, Hits | None]:
        """The total loss, its number of terms and, if the targets are labels, which of them are predicted.

        If the loss is not finite, or the batch `has_failed` in training, this raises where the target is the cause.
        """
        values, target_type = self.reader.read(*batch)
        total, terms, scores = self._evaluation(target_type).run(values)
        if target_type is None:
            return float(total), float(terms), None
        if has_failed or not math.isfinite(total):
            self.loss.check(scores, values[-1])
        return float(total), float(terms), self.loss.hits(scores, values[-1])

    def predict(self, feeds: Any) -> Any:
        return self._prediction().run(self.reader.inputs(feeds))[0]

    def plan(self, batch: Batch) -> list[StepReport]:
        executable, inputs = self._step_on(batch)
        return executable.plan(inputs)

    def explain(self, batch: Batch) -> str:
        executable, inputs = self._step_on(batch)
        return executable.explain(inputs)

    def _step_on(self, batch: Batch) -> tuple[Executable, list[Any]]:
        values, target_type = self.reader.read(*batch)
        program = self._training(target_type)
        return program.executable, values + program.bound

    def _set_scalars(self) -> None:
        programs, counters = self._programs, self.state.counters
        programs.set_rates(*self.rates.scalars(counters.steps))
        if self.network.dropout:
            programs.key[()] = hash((self._seed, self.group.rank, counters.batches)) % 2**32

    def _stop(self, loss: float | None, batch: Batch | None) -> NoReturn:
        """Say why no update was made. A `loss` of None is the mean of no terms."""
        self.state.clear_accumulators()
        self._programs.batch_report[0] = 0  # Nothing is left to count.
        if batch is not None and (loss is None or not math.isfinite(loss)):
            self.measure(batch, has_failed=True)
        if loss is None:
            raise InputError("the batch is empty, or all its labels are ignored, so it has no mean loss")
        cause = f"the gradient's norm is {self.gradient_norm}" if math.isfinite(loss) else f"the loss is {loss}"
        steps = self.state.counters.steps
        raise RunError(
            f"training stopped at step {steps + 1}: {cause}, which is not finite. The weights are those of step "
            f"{steps}. Look for NaN or infinity in the data, or lower the learning rate"
        )
