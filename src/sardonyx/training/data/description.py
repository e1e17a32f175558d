"""What a trainer knows of the meaning of its model's scores and inputs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import onnx

from sardonyx.errors import InputError
from sardonyx.training.data import metadata
from sardonyx.training.data.classes import head_classes
from sardonyx.training.data.examples import Examples


class Description:
    """Class names and preprocessing. Each set of examples numbers its own classes, so all are relabelled by these."""

    def __init__(self, classes: Sequence[str], width: int | None) -> None:
        """`classes` are those in the model's metadata. `width` is its number of scores for an example, if known."""
        self._classes, self._width = classes, width
        self._preprocessing: metadata.Preprocessing | None = None

    def learn(self, data: Any) -> None:
        """Take from training data what the model does not say yet."""
        if not isinstance(data, Examples):
            return
        if data.classes:
            fitting = head_classes(self._classes, self._width, data.classes)
            if fitting is None and self._classes:
                raise InputError(
                    f"the data has the classes {data.classes!r:.100}, but the model has {list(self._classes)!r:.100}: "
                    "give it a head for them with sx.with_new_head"
                )
            self._classes = fitting or data.classes
        self._preprocessing = data.preprocessing or self._preprocessing

    def relabelled(self, data: Any) -> Any:
        if not (isinstance(data, Examples) and data.classes):
            return data
        return data.with_classes(self._classes or head_classes((), self._width, data.classes) or data.classes)

    def store(self, model: onnx.ModelProto) -> None:
        if len(self._classes) == self._width:
            metadata.store_classes(model, self._classes)
        metadata.store_preprocessing(model, self._preprocessing)
