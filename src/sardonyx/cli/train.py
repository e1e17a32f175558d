"""`sardonyx train`."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Exit, Option

from sardonyx.cli import options
from sardonyx.cli.display import note, plain, show
from sardonyx.errors import Error, InputError

if TYPE_CHECKING:
    from sardonyx.training.distributed import Group

_INTERRUPTED = 130


def train(
    model: Annotated[Path, Argument(metavar="MODEL", help="An ONNX model, or a folder with one.")],
    data: Annotated[
        Path | None,
        Argument(
            metavar="DATA",
            help="A folder of pictures for each class; a table or chats (.csv, .parquet, .xlsx, .jsonl); "
            "or arrays (.npz, .safetensors): each input by name, and the targets.",
        ),
    ] = None,
    target: Annotated[
        str | None, Option(metavar="NAME", help="The column or the array to predict, if that is not evident.")
    ] = None,
    new_head: Annotated[bool, Option("--new-head", help="Give the model a last layer for the data's classes.")] = False,
    lora: Annotated[int | None, Option(min=1, metavar="RANK", help="Train adapters, and freeze the weights.")] = None,
    lora_alpha: Annotated[float | None, Option(metavar="N", help="By default, twice the rank.")] = None,
    lora_target: Annotated[
        list[str] | None, Option(metavar="PATTERN", help="The modules to adapt; by default, the linear layers.")
    ] = None,
    save: Annotated[
        Path | None,
        Option(
            "--save", "-o", metavar="PATH", help="The trained model's file or folder; by default, NAME.trained here."
        ),
    ] = None,
    epochs: Annotated[
        int | None, Option(min=1, metavar="N", help="Also those before --resume. By default 3 to 10, or 1 for arrays.")
    ] = None,
    batch_size: Annotated[
        int | None, Option(min=1, metavar="N", help="By default 8 or 16; for chats up to 4, and for arrays 32.")
    ] = None,
    columns: options.Columns = None,
    drop: options.Drop = None,
    max_length: Annotated[int | None, Option(min=4, metavar="TOKENS", help="Cut longer texts and chats.")] = None,
    flip: Annotated[bool, Option("--flip", help="Mirror half of the training pictures.")] = False,
    crop: Annotated[bool, Option("--crop", help="Train on random parts of the pictures.")] = False,
    decimal: options.DecimalMark = None,
    header: options.HasHeader = None,
    sheet: options.Sheet = None,
    encoding: options.Encoding = "utf-8-sig",
    validation: Annotated[Path | None, Option(metavar="DATA", help="Data to evaluate after each epoch.")] = None,
    validation_share: Annotated[
        float | None,
        Option(metavar="SHARE", help="How much of DATA to hold out instead; by default 0.1. Not for arrays."),
    ] = None,
    keep_best: Annotated[
        bool | None,
        Option("--keep-best/--keep-last", help="The epoch to write; by default the best, but for arrays the last."),
    ] = None,
    patience: Annotated[
        int | None, Option(min=1, metavar="EPOCHS", help="Stop after so many that are no better.")
    ] = None,
    loss: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="cross_entropy (the default), next_token (that for chats), mse, l1, bce_with_logits, ctc, "
            "a model output or an ONNX file.",
        ),
    ] = None,
    class_weights: Annotated[
        str | None, Option(metavar="LIST", help="balanced, or a number for each class, as in 1,5,2.")
    ] = None,
    label_smoothing: Annotated[float, Option(metavar="SHARE", help="For cross_entropy.")] = 0.0,
    ignore_index: Annotated[int, Option(help="The label that cross_entropy leaves out.")] = -100,
    class_axis: Annotated[
        int | None, Option(metavar="AXIS", help="The output's axis of classes, if the model and DATA leave it open.")
    ] = None,
    blank: Annotated[int, Option(metavar="CLASS", help="The class that ctc takes for no label.")] = 0,
    output: Annotated[
        str | None,
        Option(metavar="NAME", help="The value to train, or to put a new head on; by default, the first output."),
    ] = None,
    trainable: Annotated[
        list[str] | None, Option(metavar="PATTERN", help="Train only the weights or modules that match. Repeatable.")
    ] = None,
    list_weights: Annotated[bool, Option("--list", help="List the weights that would be trained, and stop.")] = False,
    optimizer: Annotated[
        Literal["sgd", "adam", "adamw", "adagrad", "adadelta", "rmsprop"], Option(case_sensitive=False)
    ] = "adamw",
    lr: Annotated[
        float | None, Option(help="The learning rate of all weights; by default, each kind gets a fitting one.")
    ] = None,
    group_lr: Annotated[
        list[str] | None, Option(metavar="PATTERN=RATE", help="The rate of the weights that match. Repeatable.")
    ] = None,
    weight_decay: float | None = None,
    momentum: Annotated[float | None, Option(help="For sgd and rmsprop.")] = None,
    schedule: Annotated[
        Literal["constant", "linear", "cosine"] | None,
        Option(help="By default linear with a warm-up, but constant with --lr or for arrays."),
    ] = None,
    warmup: Annotated[
        int | None, Option(min=0, metavar="STEPS", help="Raise the rate over so many updates first.")
    ] = None,
    clip_norm: Annotated[float | None, Option(help="The largest norm of all gradients together.")] = None,
    accumulate: Annotated[int, Option(min=1, metavar="N", help="How many batches make one update.")] = 1,
    drop_last: Annotated[bool, Option("--drop-last", help="Leave out a short last batch.")] = False,
    shuffle: bool = True,
    seed: Annotated[
        int, Option(min=0, metavar="N", help="The seed of the split, shuffling, augmentation and dropout.")
    ] = 0,
    dropout: Annotated[bool, Option("--dropout", help="Let Dropout nodes drop.")] = False,
    update_statistics: Annotated[bool, Option("--update-statistics", help="Unfreeze BatchNormalization.")] = False,
    adapters: Annotated[
        Path | None,
        Option(metavar="FILE", help="Also write the adapters alone: a .safetensors file, or a folder for PEFT."),
    ] = None,
    curve: Annotated[
        Path | None, Option(metavar="FILE", help="The loss curve, as SVG; by default beside --save.")
    ] = None,
    checkpoint: Annotated[
        Path | None, Option(metavar="FILE", help="Written after each epoch and on Ctrl-C; by default beside --save.")
    ] = None,
    checkpoint_every: Annotated[int | None, Option(min=1, metavar="STEPS", help="Also write it this often.")] = None,
    resume: Annotated[bool, Option("--resume", help="Go on from the checkpoint.")] = False,
    start_from: Annotated[
        Path | None, Option(metavar="FILE", help="Begin with the weights in another run's checkpoint.")
    ] = None,
    distributed: Annotated[bool, Option("--distributed", help="Share the work among mpiexec's processes.")] = False,
    device: options.Device = "cpu",
    threads: options.Threads = None,
) -> None:
    """Train a model's weights, and write the model with the new ones."""
    from sardonyx.cli import training_data, training_rates, training_results
    from sardonyx.formats.tables.files import TableOptions
    from sardonyx.training.data.model import outline_of
    from sardonyx.training.distributed import join
    from sardonyx.training.trainer import Trainer
    from sardonyx.transforms.lora import LoRA

    group = join(distributed)
    with _ending_the_job(group), _plain_warnings():
        rule = training_rates.optimizer(optimizer, group_lr or (), lr=lr, weight_decay=weight_decay, momentum=momentum)
        if not lora and (lora_alpha or lora_target or adapters):
            raise InputError("--lora-alpha, --lora-target and --adapters need --lora RANK")
        if data is None and (new_head or not list_weights):
            raise InputError("give the DATA to train on" + ", or --list" * (not new_head))
        if data is None or (list_weights and not new_head):
            job = training_data.Job(model, loss or "cross_entropy", output)
            class_weights = None
        else:
            request = training_data.Request(
                data=data,
                validation=validation,
                validation_share=validation_share,
                target=target,
                loss=loss,
                output=output,
                new_head=new_head,
                batch_size=batch_size,
                columns=columns or (),
                drop=drop or (),
                max_length=max_length,
                flip=flip,
                crop=crop,
                table=TableOptions(decimal, header, sheet, encoding),
                seed=seed,
            )
            job = training_data.prepare(model, outline_of(model), request)
        trainer = Trainer(
            job.model,
            job.loss,
            rule,
            trainable=trainable or None,
            output=job.output,
            device=device,
            threads=threads,
            lora=LoRA(lora, lora_alpha, lora_target or None) if lora else None,
            clip_norm=clip_norm,
            accumulate=accumulate * job.accumulate,
            ignore_index=ignore_index,
            class_axis=class_axis,
            class_weights=training_data.class_weights(class_weights, job),
            label_smoothing=label_smoothing,
            blank=blank,
            dropout=dropout,
            update_statistics=update_statistics,
            seed=seed,
            distributed=distributed,
        )
        if list_weights:
            training_results.show_weights(trainer)
            return
        written = training_results.Destinations.choose(model, job, save, curve, checkpoint, adapters)
        written.check(trainer, model, {"DATA": data, "--validation": validation, "--start-from": start_from})
        job = replace(job, model=model)  # The trainer has its own copy of the weights.
        epochs = epochs or job.epochs
        batching: dict[str, Any] = {"batch_size": job.batch_size, "drop_last": drop_last or job.drop_last}
        steps = epochs * trainer.steps_per_epoch(job.training, **batching)
        decays = lr is None and job.is_from_files
        rule.schedule = training_rates.schedule(schedule, warmup, steps, decays_by_default=decays)
        if resume:
            trainer.load_checkpoint(written.checkpoint)
        else:
            written.check_no_earlier_run()
            if start_from:
                trainer.load_weights(start_from)
        if keep_best is None:
            keep_best = job.validation is not None and (job.is_from_files or patience is not None)
        if group.rank == 0 and job.is_from_files:
            note(*job.notes, training_rates.describe(trainer))
        try:
            trainer.fit(
                job.training,
                epochs=max(epochs - trainer.epoch, 0),
                shuffle=shuffle,
                seed=seed,
                validation=job.validation,
                keep_best=keep_best and ("accuracy" if job.classes else "loss"),
                patience=patience,
                checkpoint=written.checkpoint,
                checkpoint_every=checkpoint_every,
                progress=True,
                **batching,
            )
        except KeyboardInterrupt:
            if group.rank == 0 and written.checkpoint.exists():
                show(f"interrupted; add --resume to go on from {written.checkpoint}")
            raise Exit(_INTERRUPTED) from None
        written.export(trainer)
        training_results.report(trainer, job, written, is_shown=group.rank == 0)


@contextmanager
def _plain_warnings() -> Iterator[None]:
    """Show a warning as one line, without the source code that Python would quote."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: print(f"warning: {plain(message)}", file=sys.stderr)
        yield


@contextmanager
def _ending_the_job(group: Group) -> Iterator[None]:
    """The command handles its errors itself, so a failing process must end the others itself too."""
    try:
        yield
    except (Error, MemoryError, OSError) as error:
        if group.size > 1:
            print(f"error on rank {group.rank}: {plain(error)}", file=sys.stderr)
            group.abort(2)
        raise
