"""For `sardonyx train`: where its results go, and how they are shown."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from sardonyx.cli.curve import write_curve
from sardonyx.cli.display import show, show_table
from sardonyx.cli.training_data import Job
from sardonyx.errors import InputError
from sardonyx.formats.atomic import check_writable
from sardonyx.training.evaluation import Evaluation
from sardonyx.training.trainer import Trainer


@dataclass(frozen=True)
class Destinations:
    model: Path
    is_folder: bool
    #: Whether such a folder gets the settings and the tokenizer too. A classifier has all that in its metadata.
    has_settings: bool
    curve: Path
    checkpoint: Path
    adapters: Path | None

    @staticmethod
    def choose(
        model: Path, job: Job, save: Path | None, curve: Path | None, checkpoint: Path | None, adapters: Path | None
    ) -> Destinations:
        name = model.resolve().name if model.is_dir() else model.stem
        is_chats = job.loss == "next_token" and job.is_from_files
        save = save or Path(f"{name}.trained" if is_chats else f"{name}.trained.onnx")
        is_folder = (job.is_from_files or model.is_dir()) and save.suffix.lower() != ".onnx"
        beside = (Path(f"{save}.onnx") if save.name else save / "model.onnx") if is_folder else save
        curve = curve or beside.with_suffix(".loss.svg")
        checkpoint = checkpoint or beside.with_suffix(".checkpoint.safetensors")
        return Destinations(save, is_folder, isinstance(job.model, Path), curve, checkpoint, adapters)

    def check(self, trainer: Trainer, model: Path, data: Mapping[str, Path | None]) -> None:
        """Fail now, and not after hours of training, if a result cannot be written or would replace what is read."""
        if self.is_folder and self.model.is_file():
            raise InputError(f"--save names a folder unless it ends in .onnx, but {str(self.model)!r} is a file")
        if self.is_folder and not self.has_settings and not self.model.exists():
            check_writable(self.model)
        else:
            trainer.check_export(self._export_path)
        if self.curve.suffix.lower() != ".svg":
            raise InputError(
                f"the loss curve is an SVG picture, so its name must end in .svg, unlike {str(self.curve)!r}"
            )
        check_writable(self.curve)
        _check_apart({"MODEL": model, **data}, "--checkpoint", self.checkpoint)
        others = {**data, "--checkpoint": self.checkpoint}
        _check_apart(others, "--save", self.model)
        for path in (self.model, Path(self._export_path)) if self.is_folder else ():
            _check_apart({"MODEL": model}, "--save", path)
        if self.adapters:
            if self.adapters.suffix.lower() == ".safetensors" or not self.adapters.is_dir():
                check_writable(self.adapters)
            _check_apart({"MODEL": model, "--save": self.model, **others}, "--adapters", self.adapters)

    def check_no_earlier_run(self) -> None:
        if self.checkpoint.is_file():
            raise InputError(
                f"{str(self.checkpoint)!r} holds an earlier run: add --resume to go on with it, or, to start anew, "
                "remove it or choose another --save or --checkpoint"
            )

    def export(self, trainer: Trainer) -> None:
        if self.is_folder:
            self.model.mkdir(exist_ok=True)
        trainer.export(self._export_path)
        if self.adapters:
            trainer.export_adapters(self.adapters)

    @property
    def _export_path(self) -> str:
        """To the trainer, a closing separator says that a folder is meant."""
        if not self.is_folder:
            return str(self.model)
        return os.path.join(self.model, "" if self.has_settings else "model.onnx")


def _check_apart(others: Mapping[str, Path | None], option: str, written: Path) -> None:
    for name, path in others.items():
        if path and path.resolve() == written.resolve():
            raise InputError(f"{option} would overwrite {name}, which is {str(path)!r} too")


def show_weights(trainer: Trainer) -> None:
    aliases = trainer.aliases
    rows = [(name, list(array.shape), array.size, ", ".join(aliases[name])) for name, array in trainer.weights.items()]
    show_table(("weight", "shape", "elements", "also known as"), rows, numeric=["elements"])


def report(trainer: Trainer, job: Job, written: Destinations, *, is_shown: bool) -> None:
    """Every process must call this, since they share the evaluation."""
    result = None
    if job.classes and job.validation:
        result = trainer.evaluate(job.validation, batch_size=job.batch_size, drop_last=job.drop_last)
    if is_shown:
        write_curve(written.curve, trainer.history)
        if trainer.best_epoch:
            show(f"kept epoch {trainer.best_epoch} of {trainer.epoch}")
        if result:
            _show_accuracy(result, job.classes)
        show(f"wrote {written.model}, {written.curve} and {written.checkpoint}")


def _show_accuracy(result: Evaluation, classes: Sequence[str]) -> None:
    counts = [(classes[label], *each) for label, each in sorted(result.by_class.items())]
    counts.append(("all", sum(each[1] for each in counts), sum(each[2] for each in counts)))
    rows = [(name, right, count, f"{right / count:.1%}") for name, right, count in counts if count]
    show_table(("class", "right", "held out", "accuracy"), rows, numeric=("right", "held out", "accuracy"))
