"""`sx.with_new_head`: a pretrained model with a new last layer, for other classes."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterable
from numbers import Integral
from typing import Any

import onnx

from sardonyx.errors import InputError
from sardonyx.formats.load import ModelSource, read_container
from sardonyx.generation.folder import open_folder
from sardonyx.training.data import metadata
from sardonyx.training.heads.batch_axis import with_open_batch_axis
from sardonyx.training.heads.replacement import replace_head
from sardonyx.training.rates import NEW_WEIGHTS


def with_new_head(
    model: ModelSource,
    classes: int | Iterable[str],
    preprocessing: metadata.Preprocessing | None = None,
    *,
    output: str | None = None,
) -> onnx.ModelProto:
    """A copy of `model` whose only output is a score for each class, from a new and untrained layer.

    That layer takes the place of a classifier's last one. An encoder gets it after the mean over its positions, by
    the attention mask where there is one. A fixed batch size is opened, if the results show that to be safe.

    Args:
        model: a file, a folder with one, bytes or a `ModelProto`, which is left as it is.
        classes: their number, or their names in the order of the labels. Names are stored in the metadata.
        preprocessing: that of the examples, to store there now. Otherwise `Trainer.fit` records it.
        output: the value to start from; by default, the first output of floating-point numbers.
    """
    count, names = _count_and_names(classes)
    if isinstance(model, str | os.PathLike) and os.path.isdir(model):
        model = open_folder(model).decoder
    container = read_container(model)
    metadata.set_entry(container.proto, NEW_WEIGHTS, replace_head(container, count, output))
    metadata.store_classes(container.proto, names)
    metadata.store_preprocessing(container.proto, preprocessing)
    return with_open_batch_axis(container).inline()


def _count_and_names(classes: Any) -> tuple[int, list[str]]:
    if isinstance(classes, Integral) and not isinstance(classes, bool) and int(classes) > 0:
        return int(classes), []
    is_ordered = isinstance(classes, Iterable) and not isinstance(classes, str | bytes | set | frozenset)
    if not (names := [str(name) for name in classes] if is_ordered else []):
        raise InputError(f"classes must be a positive number or a list of names, not {classes!r:.80}")
    for name, times in Counter(names).items():
        if times > 1:
            raise InputError(f"classes must name each class once, but has {name!r} {times} times")
    return len(names), names
