"""Pictures with a folder for each class."""

from __future__ import annotations

import os
import unicodedata
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from sardonyx.errors import InputError
from sardonyx.formats.pictures import check_picture, files_under, is_hidden, is_picture
from sardonyx.ir.dtypes import Array
from sardonyx.training.data.classes import classes_in
from sardonyx.training.data.examples import Examples
from sardonyx.training.data.metadata import stored_preprocessing
from sardonyx.training.data.model import ModelOutline, ModelPlace, outline_of
from sardonyx.training.data.pixels import PicturePreprocessing, find_picture_preprocessing, picture_input

_SPLITS = {"train", "training", "val", "valid", "validation", "test"}


class PictureEncoder:
    """Makes a model's feeds from picture files."""

    def __init__(self, model: ModelOutline, *, flip: bool = False, crop: bool = False) -> None:
        self._name, self._declared = picture_input(model)
        self._augmentation = {"flip": flip, "crop": crop}
        if isinstance(stored := stored_preprocessing(model), PicturePreprocessing):
            self.preprocessing, origin = stored, "from the model's metadata"
        else:
            self.preprocessing, origin = find_picture_preprocessing(model)
        self.is_stored = self.preprocessing is stored
        self.note = f"preprocessing {origin}: {self.preprocessing}"

    def feeds(self, paths: Sequence[Path], generator: np.random.Generator | None = None) -> dict[str, Array]:
        examples = [self.preprocessing.pixels(path, generator, **self._augmentation) for path in paths]
        return {self._name: np.array(examples, self._declared.dtype, order="C")}


def read_pictures(
    folder: str | os.PathLike[str], model: ModelPlace, *, flip: bool = False, crop: bool = False
) -> Examples:
    """The pictures under `folder`, each in the class that its first subfolder names.

    Args:
        model: the file or the folder of the model that they are for.
        flip: whether half of the training pictures are mirrored from left to right.
        crop: whether a random part of each training picture is taken.
    """
    folder = Path(folder)
    encoder = PictureEncoder(outline_of(model), flip=flip, crop=crop)
    by_class, strays = _find_pictures(folder)
    if by_class and {name.lower() for name in by_class} <= _SPLITS:
        raise InputError(
            f"the folders {', '.join(by_class)} in {str(folder)!r} seem to be splits and not classes: "
            "give the one to train on, and another as --validation"
        )
    if not by_class:
        raise InputError(f"{str(folder)!r} must hold a folder of pictures for each class")
    classes = classes_in({name: len(own) for name, own in by_class.items()})
    folders = sorted(by_class, key=classes.labels.__getitem__)
    paths = [path for name in folders for path in by_class[name]]
    _check_all(paths)
    notes = [encoder.note, *classes.notes]
    if strays:
        notes.append(f"files left out, as no pictures or in no class: {len(strays)}, such as {str(strays[0])!r}")
    return Examples(
        lambda numbers, generator: (encoder.feeds([Path(paths[number]) for number in numbers], generator), None),
        np.arange(len(paths)),
        np.repeat([classes.labels[name] for name in folders], [len(by_class[name]) for name in folders]),
        classes.names,
        encoder.preprocessing,
        notes,
        is_augmented=flip or crop,
    )


def _find_pictures(folder: Path) -> tuple[dict[str, list[str]], list[Path]]:
    if not folder.is_dir():
        raise InputError(f"there is no folder {str(folder)!r}")
    by_class: dict[str, list[str]] = {}
    strays = []
    for entry in sorted(each for each in folder.iterdir() if not is_hidden(each.name)):
        for path in files_under(entry) if entry.is_dir() else [entry]:
            if path is not entry and is_picture(path):
                by_class.setdefault(unicodedata.normalize("NFC", entry.name), []).append(str(path))
            else:
                strays.append(path)
    return by_class, strays


def _check_all(paths: Sequence[str]) -> None:
    """Name the damaged pictures now, and not one by one in the middle of an epoch."""
    errors = []
    for path in paths:
        try:
            check_picture(Path(path))
        except InputError as error:
            errors.append(str(error))
    if errors:
        raise InputError("; ".join(errors[:10]) + f"; and {len(errors) - 10} more" * (len(errors) > 10))
