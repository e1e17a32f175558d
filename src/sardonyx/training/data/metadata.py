"""Class names and preprocessing, as JSON in a model's metadata, so that the file alone can classify."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, ClassVar, TypeAlias

import onnx

from sardonyx.errors import ModelError
from sardonyx.training.data.model import ModelOutline
from sardonyx.training.data.pixels import PicturePreprocessing
from sardonyx.training.data.tokens import TextPreprocessing

CLASSES, PREPROCESSING = "sardonyx.classes", "sardonyx.preprocessing"


@dataclass(frozen=True)
class TablePreprocessing:
    kind: ClassVar[str] = "table"
    #: The columns that the model's lone input takes, in order.
    columns: Sequence[str]


Preprocessing: TypeAlias = PicturePreprocessing | TextPreprocessing | TablePreprocessing
_KINDS = {each.kind: each for each in (PicturePreprocessing, TextPreprocessing, TablePreprocessing)}


def store_classes(model: onnx.ModelProto, classes: Sequence[str]) -> None:
    """An empty list is stored too, so that the names in a config.json beside the model no longer count."""
    set_entry(model, CLASSES, list(classes))


def store_preprocessing(model: onnx.ModelProto, preprocessing: Preprocessing | None) -> None:
    """With None, the earlier entry stays."""
    if preprocessing is not None:
        set_entry(model, PREPROCESSING, {"kind": preprocessing.kind, **asdict(preprocessing)})


def set_entry(model: onnx.ModelProto, key: str, value: Any) -> None:
    entries = {entry.key: entry.value for entry in model.metadata_props}
    onnx.helper.set_model_props(model, entries | {key: json.dumps(value)})


def known_classes(model: ModelOutline) -> list[str]:
    """The names in the metadata, or else those that the config.json of a classifier from the hub gives."""
    if CLASSES in model.metadata or model.model.graph.outputs[:1] != ("logits",):
        return stored_classes(model.metadata)
    by_label = model.folder.config.get("id2label")
    names: list[Any] = (
        [by_label.get(str(label)) for label in range(len(by_label))] if isinstance(by_label, dict) else []
    )
    return names if all(isinstance(name, str) and not name.startswith("LABEL_") for name in names) else []


def stored_classes(metadata: Mapping[str, str]) -> list[str]:
    names = _entry(metadata, CLASSES) or []
    if not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
        raise ModelError(f"the metadata {CLASSES!r} must be a list of names, not {names!r:.80}")
    return names


def stored_preprocessing(model: ModelOutline) -> Preprocessing | None:
    if (settings := _entry(model.metadata, PREPROCESSING)) is None:
        return None
    try:
        preprocessing: Preprocessing = _KINDS[settings.pop("kind")](**settings)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ModelError(f"the metadata {PREPROCESSING!r} is damaged, or from a later version: {error}") from error
    return preprocessing


def _entry(metadata: Mapping[str, str], key: str) -> Any:
    try:
        return json.loads(metadata.get(key, "null"))
    except ValueError as error:
        raise ModelError(f"the metadata {key!r} is not JSON: {error}") from error
