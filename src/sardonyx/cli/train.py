"""`sardonyx train`."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Exit, Option

from sardonyx.cli import options
from sardonyx.cli.display import plain, show, show_table
from sardonyx.errors import Error, InputError

if TYPE_CHECKING:
    from sardonyx.optim import Optimizer
    from sardonyx.training.distributed import Group

_INTERRUPTED = 130


def train(
    model: options.ModelPath,
    data: Annotated[
        Path | None, Argument(metavar="DATA", help="An .npz or .safetensors file: each input by name, and the targets.")
    ] = None,
    target: Annotated[
        str | None, Option(metavar="NAME", help="The array of targets; by default, the one that is no input.")
    ] = None,
    loss: Annotated[
        str, Option(metavar="NAME", help="cross_entropy, mse, l1, bce_with_logits, a model output or an ONNX file.")
    ] = "cross_entropy",
    output: Annotated[
        str | None, Option(metavar="NAME", help="The value to train; by default, the first output.")
    ] = None,
    trainable: Annotated[
        list[str] | None, Option(metavar="PATTERN", help="Train only the weights or modules that match. Repeatable.")
    ] = None,
    list_weights: Annotated[bool, Option("--list", help="List the weights that would be trained, and stop.")] = False,
    optimizer: Annotated[
        Literal["sgd", "adam", "adamw", "adagrad", "adadelta", "rmsprop"], Option(case_sensitive=False)
    ] = "adamw",
    lr: Annotated[float | None, Option(help="The learning rate; by default, the optimizer's own.")] = None,
    weight_decay: float | None = None,
    momentum: Annotated[float | None, Option(help="For sgd and rmsprop.")] = None,
    schedule: Literal["constant", "linear", "cosine"] = "constant",
    warmup: Annotated[int, Option(min=0, metavar="STEPS", help="Raise the rate over so many updates first.")] = 0,
    clip_norm: Annotated[float | None, Option(help="The largest norm of all gradients together.")] = None,
    accumulate: Annotated[int, Option(min=1, metavar="N", help="How many batches make one update.")] = 1,
    epochs: Annotated[int, Option(min=1, metavar="N", help="Epochs in all, also those before --resume.")] = 1,
    batch_size: Annotated[
        int | None, Option(min=1, metavar="N", help="By default 32, or the model's fixed size.")
    ] = None,
    drop_last: Annotated[bool, Option("--drop-last", help="Leave out a short last batch.")] = False,
    shuffle: bool = True,
    seed: Annotated[int, Option(min=0, metavar="N", help="The seed of shuffling and of dropout.")] = 0,
    ignore_index: Annotated[int, Option(help="The label that cross_entropy leaves out.")] = -100,
    class_axis: Annotated[
        int | None, Option(metavar="AXIS", help="The output's axis of classes, if the model and DATA leave it open.")
    ] = None,
    dropout: Annotated[bool, Option("--dropout", help="Let Dropout nodes drop.")] = False,
    update_statistics: Annotated[bool, Option("--update-statistics", help="Unfreeze BatchNormalization.")] = False,
    validation: Annotated[Path | None, Option(metavar="FILE", help="Data to evaluate after each epoch.")] = None,
    save: Annotated[
        Path | None,
        Option("--save", "-o", metavar="FILE", help="The trained model; by default NAME.trained.onnx, here."),
    ] = None,
    curve: Annotated[
        Path | None, Option(metavar="FILE", help="The loss curve, as SVG; by default beside --save.")
    ] = None,
    checkpoint: Annotated[
        Path | None, Option(metavar="FILE", help="Written after each epoch and on Ctrl-C; by default beside --save.")
    ] = None,
    checkpoint_every: Annotated[int | None, Option(min=1, metavar="STEPS", help="Also write it this often.")] = None,
    resume: Annotated[bool, Option("--resume", help="Go on from the checkpoint.")] = False,
    distributed: Annotated[bool, Option("--distributed", help="Share the work among mpiexec's processes.")] = False,
    device: options.Device = "cpu",
    threads: options.Threads = None,
) -> None:
    """Train a model's weights, and write the model with the new ones."""
    from sardonyx import optim
    from sardonyx.cli.curve import write_curve
    from sardonyx.formats.atomic import check_writable
    from sardonyx.formats.examples import read_examples
    from sardonyx.training.distributed import join
    from sardonyx.training.trainer import Trainer

    group = join(distributed)
    with _ending_the_job(group), _plain_warnings():
        rule = _optimizer(optimizer, lr=lr, weight_decay=weight_decay, momentum=momentum)
        trainer = Trainer(
            model,
            loss,
            rule,
            trainable=trainable or None,
            output=output,
            device=device,
            threads=threads,
            clip_norm=clip_norm,
            accumulate=accumulate,
            ignore_index=ignore_index,
            class_axis=class_axis,
            dropout=dropout,
            update_statistics=update_statistics,
            seed=seed,
            distributed=distributed,
        )
        if list_weights:
            aliases = trainer.aliases
            rows = [
                (name, list(array.shape), array.size, ", ".join(aliases[name]))
                for name, array in trainer.weights.items()
            ]
            show_table(("weight", "shape", "elements", "also known as"), rows, numeric=["elements"])
            return
        if data is None:
            raise InputError("give the DATA to train on, or --list")
        save = save or Path(f"{model.stem}.trained.onnx")
        check_writable(save)
        curve = curve or save.with_suffix(".loss.svg")
        checkpoint = checkpoint or save.with_suffix(".checkpoint.safetensors")
        if curve.suffix.lower() != ".svg":
            raise InputError(f"the loss curve is an SVG picture, so its name must end in .svg, unlike {str(curve)!r}")
        check_writable(curve)
        _check_apart({"MODEL": model, "DATA": data, "--validation": validation}, "--checkpoint", checkpoint)
        _check_apart({"DATA": data, "--validation": validation, "--checkpoint": checkpoint}, "--save", save)
        examples = read_examples(data, trainer.input_names, target)
        held_out = validation and read_examples(validation, trainer.input_names, target)
        peak = rule.learning_rate(0)
        if schedule == "constant":
            rule.lr = optim.Warmup(peak, warmup=warmup)
        else:
            steps = epochs * trainer.steps_per_epoch(*examples, batch_size=batch_size, drop_last=drop_last)
            rule.lr = (optim.LinearDecay if schedule == "linear" else optim.CosineDecay)(peak, steps, warmup=warmup)
        if resume:
            trainer.load_checkpoint(checkpoint)
        elif checkpoint.is_file():
            raise InputError(
                f"{str(checkpoint)!r} holds an earlier run: add --resume to go on with it, or, to start anew, "
                "remove it or choose another --save or --checkpoint"
            )
        try:
            history = trainer.fit(
                *examples,
                epochs=max(epochs - trainer.epoch, 0),
                batch_size=batch_size,
                shuffle=shuffle,
                seed=seed,
                drop_last=drop_last,
                validation=held_out,
                checkpoint=checkpoint,
                checkpoint_every=checkpoint_every,
                progress=True,
            )
        except KeyboardInterrupt:
            if group.rank == 0 and checkpoint.exists():
                show(f"interrupted; add --resume to go on from {checkpoint}")
            raise Exit(_INTERRUPTED) from None
        trainer.export(save)
        if group.rank == 0:
            write_curve(curve, history)
            show(f"wrote {save}, {curve} and {checkpoint}")


def _check_apart(others: Mapping[str, Path | None], option: str, written: Path) -> None:
    for name, path in others.items():
        if path and path.resolve() == written.resolve():
            raise InputError(f"{option} would overwrite {name}, which is {str(path)!r} too")


def _optimizer(name: str, **settings: Any) -> Optimizer:
    from dataclasses import fields

    from sardonyx import optim

    kind = next(getattr(optim, each) for each in optim.__all__ if each.lower() == name.lower())
    given = {setting: value for setting, value in settings.items() if value is not None}
    for setting in given.keys() - {field.name for field in fields(kind)}:
        raise InputError(f"{name} takes no --{setting}")
    optimizer: Optimizer = kind(**given)
    return optimizer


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
