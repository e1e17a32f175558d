"""`sx.Trainer`: the public face of training."""

from __future__ import annotations

import copy
import math
import os
import threading
from collections.abc import Iterable, Sequence
from functools import partial
from numbers import Integral, Real
from pathlib import Path
from typing import Any, TypeAlias

from sardonyx.backends import open_device
from sardonyx.backends.protocol import StepReport
from sardonyx.errors import InputError
from sardonyx.formats.atomic import check_writable
from sardonyx.formats.load import ModelSource
from sardonyx.ir.dtypes import Array
from sardonyx.limits import Limits
from sardonyx.ops.operator import Operator
from sardonyx.optim.optimizers import AdamW, DefaultRate, Optimizer
from sardonyx.training.adapter_files import holds_adapters, read_adapters, write_adapters
from sardonyx.training.assembly import assemble
from sardonyx.training.batch import fixed_size
from sardonyx.training.callbacks import Callbacks
from sardonyx.training.checkpoint import load_checkpoint, load_weights, save_checkpoint, set_aside
from sardonyx.training.datasets import Arrays, Batching, Stream, check_first_batch, dataset
from sardonyx.training.distributed import join
from sardonyx.training.early_stopping import early_stopping
from sardonyx.training.epochs import Fit
from sardonyx.training.evaluation import Evaluation, evaluate
from sardonyx.training.learner import Learner
from sardonyx.training.losses import LossSource, find_loss
from sardonyx.training.origin import Origin
from sardonyx.training.parameters import selection
from sardonyx.training.state import History
from sardonyx.transforms.lora import LoRA

PathLike: TypeAlias = str | os.PathLike[str]


class Trainer:
    """Trains the weights of an ordinary ONNX model.

        trainer = sx.Trainer("model.onnx", loss="cross_entropy", optimizer=sx.optim.AdamW(lr=1e-3))
        trainer.fit({"x": images}, labels, epochs=10)
        trainer.export("trained.onnx")

    Args:
        model: a file, a folder such as ONNX Runtime GenAI's, bytes or a `ModelProto`. It is left as it is.
        loss: "cross_entropy", "mse", "l1", "bce_with_logits", "ctc" or "next_token"; a function `(output, target)`
            over graph values; an ONNX graph or model with those two inputs; or the name of a value of the model that
            is its loss. None says that `output` is the loss.
        optimizer: one of `sx.optim`; by default, `AdamW()`. If it is given no `lr`, a pretrained body, a new head and
            adapters each get a rate that suits them.
        trainable: names or glob patterns, of weights or of the modules that use them; by default, all weights.
            With `lora`, the weights to train in full beside the adapters; by default, only a new head.
        output: the value that the loss judges; by default, the first output.
        device: "cpu" or "reference".
        threads: how many threads "cpu" may use.
        lora: an `sx.LoRA`, to train adapters and leave the model's weights frozen.
        clip_norm: gradients are scaled down together, so that their norm is at most this.
        accumulate: how many batches make one update.
        ignore_index: the label that cross-entropy leaves out.
        class_axis: the output's axis of classes, for cross-entropy; by default, as the model and the target show.
        class_weights: how much each class counts in cross-entropy.
        label_smoothing: the share of each target that cross-entropy spreads evenly over the classes.
        blank: the class that "ctc" takes for no label.
        dropout: whether Dropout nodes drop, as `seed` decides.
        update_statistics: whether BatchNormalization uses each batch's statistics and updates the stored ones.
        distributed: whether to train together with the other processes of an MPI job.
        new_ops: subclasses of `Operator` that the model uses, each with a gradient rule or a decomposition.
        limits: as for `Evaluator`.
        fallback: as for `Evaluator`.
    """

    def __init__(
        self,
        model: ModelSource,
        loss: LossSource = "cross_entropy",
        optimizer: Optimizer | None = None,
        trainable: str | Iterable[str] | None = None,
        output: str | None = None,
        device: str = "cpu",
        threads: int | None = None,
        *,
        lora: LoRA | None = None,
        clip_norm: float | None = None,
        accumulate: int = 1,
        ignore_index: int = -100,
        class_axis: int | None = None,
        class_weights: Sequence[float] | Array | None = None,
        label_smoothing: float = 0.0,
        blank: int = 0,
        dropout: bool = False,
        update_statistics: bool = False,
        seed: int = 0,
        distributed: bool = False,
        new_ops: Iterable[type[Operator]] = (),
        limits: Limits | None = None,
        fallback: bool = True,
    ) -> None:
        group = join(distributed)
        optimizer = AdamW() if optimizer is None else optimizer
        if not isinstance(optimizer, Optimizer):
            raise InputError(f"optimizer must be one of sardonyx.optim, such as AdamW(lr=1e-3), not {optimizer!r}")
        if clip_norm is not None and not (isinstance(clip_norm, Real) and clip_norm > 0):
            raise InputError(f"clip_norm must be a positive number or None, not {clip_norm!r}")
        _check_counts(1, accumulate=accumulate)
        _check_counts(0, seed=seed)
        if not isinstance(lora, LoRA | None):
            raise InputError(f"lora must be a sardonyx.LoRA, such as LoRA(rank=8), not {lora!r:.80}")
        patterns = selection.as_patterns(trainable)
        configured_loss = partial(
            find_loss,
            ignore_index=ignore_index,
            class_axis=class_axis,
            class_weights=class_weights,
            label_smoothing=label_smoothing,
            blank=blank,
        )
        self._origin = Origin(model)
        network, network_with, criterion, self._template, self._description, body_share = assemble(
            self._origin,
            loss,
            configured_loss,
            output,
            patterns,
            lora=lora,
            seed=seed,
            dropout=dropout,
            update_statistics=update_statistics,
            needs_default_rates=isinstance(optimizer.lr, DefaultRate),
            new_ops=new_ops,
            limits=limits,
        )
        threads = group.threads() if threads is None else threads
        new_learner = partial(
            Learner,
            loss=criterion,
            optimizer=optimizer,
            device=open_device(device, network.inference.registry, threads, fallback=fallback),
            group=group,
            clip_norm=clip_norm,
            accumulate=accumulate,
            seed=seed,
            body_share=body_share,
        )
        self._learner = new_learner(network)
        self._rebuild = lambda inheritance: new_learner(network_with(inheritance))
        self._stop = threading.Event()
        self._best_epoch: int | None = None
        #: The checkpoints that this trainer has loaded or saved, and which `fit` may therefore replace.
        self._checkpoints: set[Path] = set()

    @property
    def input_names(self) -> list[str]:
        """The inputs that must be fed."""
        return list(self._learner.network.required)

    @property
    def trainable(self) -> list[str]:
        """The names of the weights that are trained."""
        return list(self._learner.state.weights)

    @property
    def aliases(self) -> dict[str, list[str]]:
        """For each trained weight, the other names that `trainable` finds it by, such as that of its module."""
        return {name: selection.aliases(self._learner.network.parameters, name) for name in self.trainable}

    @property
    def weights(self) -> dict[str, Array]:
        """A copy of each trained weight, as it is now."""
        return {name: array.copy() for name, array in self._learner.state.weights.items()}

    @property
    def optimizer(self) -> Optimizer:
        return self._learner.optimizer

    @property
    def learning_rates(self) -> dict[str, float]:
        """The rate of each trained weight in the next update, before the optimizer's `schedule` multiplies it."""
        rates = self._learner.rates
        found = {name: rates.rate(cohort, self.steps) for cohort, names in rates.cohorts.items() for name in names}
        return {name: found[name] for name in self.trainable}

    @property
    def best_epoch(self) -> int | None:
        """With `keep_best` or `patience`: the best epoch of the present or the last `fit`, counted from 1."""
        best = self._learner.state.best
        return best.epoch if best else self._best_epoch

    @property
    def steps(self) -> int:
        """How many updates have been made."""
        return self._learner.state.counters.steps

    @property
    def epoch(self) -> int:
        """How many epochs have been finished."""
        return self._learner.state.counters.epoch

    @property
    def history(self) -> History:
        return copy.deepcopy(self._learner.state.history)

    @property
    def gradient_norm(self) -> float | None:
        """The norm of the last update's gradient, before clipping."""
        return self._learner.gradient_norm

    def step(self, feeds: Any, target: Any = None) -> float:
        """Learn from one batch, and return the loss that it had. `feeds` is a dict, or the only input's array.

        If the loss or a gradient is not finite, this raises and changes no weight. If Ctrl-C interrupts it, the
        step has either happened and been counted, or has changed nothing.
        """
        total, terms = self._learner.learn((feeds, target))
        return total / terms if terms else math.nan

    def fit(
        self,
        data: Any,
        target: Any = None,
        *,
        epochs: int = 1,
        batch_size: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        validation: Any = None,
        keep_best: bool | str = False,
        patience: int | None = None,
        callbacks: Any = (),
        checkpoint: PathLike | None = None,
        checkpoint_every: int | None = None,
        progress: bool | None = None,
    ) -> History:
        """Train for `epochs` more epochs, of which one that is under way is the first.

        Args:
            data: arrays, as for `step` but with all examples; an iterable of `(feeds, target)` batches; a function
                from an epoch's number to such an iterable; or examples from `sardonyx.training.data`, whose class
                names and preprocessing `export` then stores.
            target: the targets that go with arrays.
            batch_size: by default 32, or the size that the model fixes. Like `shuffle`, `seed` and `drop_last`,
                it applies to arrays only.
            validation: a pair `(data, target)` of arrays, batches or examples, to evaluate after each epoch.
            keep_best: whether to end with the weights of the best epoch: that with the lowest validation loss for True
                or "loss", and with the highest validation accuracy for "accuracy".
            patience: stop after so many epochs in a row that are not the best. It implies `keep_best`.
            callbacks: functions of the trainer, called after each epoch; or objects with `on_step(trainer, loss)`,
                `on_epoch(trainer)` or both. They may call `stop`.
            checkpoint: a file to save after each epoch, after each `checkpoint_every` updates, and on Ctrl-C.
            progress: whether to report on standard error; by default, only if that is a terminal.
        """
        _check_counts(0, epochs=epochs, seed=seed)
        _check_counts(1, batch_size=batch_size, checkpoint_every=checkpoint_every, patience=patience, may_be_none=True)
        stopping = early_stopping(keep_best, patience, has_validation=validation is not None)
        if checkpoint is None and checkpoint_every:
            raise InputError("checkpoint_every needs a checkpoint path")
        if checkpoint is not None:
            check_writable(_as_path("checkpoint", checkpoint))
        learner = self._learner
        self._description.learn(data)
        training = self._dataset(data, target, Batching(batch_size, shuffle, seed, drop_last))
        if validation is not None:
            is_fixed = any(map(fixed_size, learner.network.inputs.values()))
            batching = Batching(batch_size, shuffle=False, drop_last=drop_last and is_fixed)
            validation = self._dataset(validation, None, batching)
            for each in (training, validation):
                check_first_batch(learner, each)

        def save() -> None:
            if checkpoint is not None:
                if learner.group.rank == 0 and Path(checkpoint).resolve() not in self._checkpoints:
                    set_aside(Path(checkpoint))
                self.save_checkpoint(checkpoint)

        self._stop.clear()
        self._best_epoch = None
        loop = Fit(
            learner, training, validation, save, checkpoint_every, stopping, Callbacks(callbacks, self), self._stop
        )
        loop.run(epochs, progress)
        self._best_epoch = learner.state.restore_best()
        return self.history

    def stop(self) -> None:
        """End the `fit` that is under way, after the present update. For callbacks and other threads."""
        self._stop.set()

    def steps_per_epoch(
        self, data: Any, target: Any = None, *, batch_size: int | None = None, drop_last: bool = False
    ) -> int:
        """How many updates `fit` makes in one epoch over `data`, as a schedule needs to know."""
        _check_counts(1, batch_size=batch_size, may_be_none=True)
        batches = dataset(self._learner, data, target, Batching(batch_size, drop_last=drop_last)).length
        if batches is None:
            raise InputError("the data has no length, so its batches cannot be counted")
        return -(-batches // self._learner.accumulate)

    def evaluate(
        self, data: Any, target: Any = None, *, batch_size: int | None = None, drop_last: bool = False
    ) -> Evaluation:
        """The mean loss over `data`, which is as for `fit`, and the accuracy if the targets are labels."""
        _check_counts(1, batch_size=batch_size, may_be_none=True)
        batching = Batching(batch_size, shuffle=False, drop_last=drop_last)
        return evaluate(self._learner, self._dataset(data, target, batching))

    def predict(self, feeds: Any) -> Any:
        """The value of `output` with the present weights."""
        return self._learner.predict(feeds)

    def plan(self, feeds: Any, target: Any = None) -> list[StepReport]:
        """The steps that the device would take to train on this batch. Nothing is run."""
        return self._learner.plan((feeds, target))

    def explain(self, feeds: Any, target: Any = None) -> str:
        """`plan` as text."""
        return self._learner.explain((feeds, target))

    def save_checkpoint(self, path: PathLike) -> None:
        """Write the weights, the optimizer's state and the position in the data. Under MPI, rank 0 writes."""
        learner = self._learner
        if learner.group.size > 1 and learner.state.counters.pending:
            raise InputError("each process holds gradients of its own until the next update: save after that")
        if learner.group.rank == 0:
            save_checkpoint(_as_path("path", path), learner)
            self._checkpoints.add(Path(path).resolve())

    def load_checkpoint(self, path: PathLike) -> None:
        """Go on from a checkpoint. Settings, such as the learning rate, stay this trainer's own."""
        self._learner = load_checkpoint(_as_path("path", path), self._learner, self._rebuild)
        self._checkpoints.add(Path(path).resolve())

    def load_weights(self, path: PathLike) -> None:
        """Take only the weights of a checkpoint, whose run may have trained fewer of them: a head alone, say.

        `path` may also hold adapters, from `export_adapters` or from PEFT.
        """
        path = _as_path("path", path)
        (read_adapters if holds_adapters(path) else load_weights)(path, self._learner.network)

    def export(self, path: PathLike, external_data: bool | None = None) -> None:
        """Write the original model with the present weights. Under MPI, rank 0 writes.

        Adapters are merged into floating-point weights, and stay beside quantized or shared ones. If the model came
        in a folder and `path` does not end in .onnx, it becomes a folder with the same tokenizer and settings.
        Large tensors go to a second file if `external_data` says so; by default, when the model exceeds 2 GB.
        """
        if self._learner.group.rank == 0:
            self.check_export(path)
            model = self._template.filled(self._learner.network)
            self._description.store(model.proto)
            self._origin.write(path, model, external_data)

    def check_export(self, path: PathLike) -> None:
        """Raise now, and not after hours of training, if `export` cannot write to `path`."""
        _as_path("path", path)
        self._origin.check(path)

    def export_adapters(self, path: PathLike) -> None:
        """Write the adapters, and whatever is trained beside them, to a .safetensors file or to a folder for PEFT."""
        if self._learner.group.rank == 0:
            write_adapters(_as_path("path", path), self._learner.network)

    def _dataset(self, data: Any, target: Any, batching: Batching) -> Arrays | Stream:
        return dataset(self._learner, self._description.relabelled(data), target, batching)


def _as_path(name: str, path: PathLike) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"{name} must be a file's path, not {path!r:.80}")
    return Path(path)


def _check_counts(least: int, *, may_be_none: bool = False, **counts: int | None) -> None:
    for name, count in counts.items():
        if not (may_be_none if count is None else isinstance(count, Integral) and count >= least):
            raise InputError(f"{name} must be an integer of at least {least}, not {count!r}")
