"""For `sardonyx train`: reading DATA, fitting the model to it, and the defaults that go with each kind of data."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from sardonyx.errors import InputError
from sardonyx.formats.examples import read_examples
from sardonyx.formats.load import check_names, read_container
from sardonyx.formats.reading import required_inputs
from sardonyx.formats.tables.files import TABLE_FORMATS, TableOptions, is_table_file
from sardonyx.ir.dtypes import Array
from sardonyx.ops.registry import Registry
from sardonyx.shapes.interface import describe_outputs
from sardonyx.training.data import Examples, metadata, read_chats, read_pictures, read_table
from sardonyx.training.data.classes import head_classes
from sardonyx.training.data.model import ModelOutline
from sardonyx.training.decoder import has_cache
from sardonyx.training.heads import with_new_head
from sardonyx.training.heads.batch_axis import with_open_batch_axis
from sardonyx.transforms.pruning import prune

_REGRESSION_LOSSES = ("mse", "l1", "bce_with_logits")
_VALIDATION_SHARE = 0.1
#: A small set is cut into smaller batches. Its few epochs would otherwise end before the model has fitted it.
_BATCH_SIZE, _SMALL_BATCH_SIZE, _FEW_PICTURES, _FEW_ROWS = 16, 8, 400, 1000
#: An update learns from so many chats, in batches of at most so many tokens, since memory grows with those.
_CHATS_PER_UPDATE, _TOKENS_PER_BATCH = 4, 1024
#: A small set gets more epochs than the least, to reach about so many updates.
_LEAST_EPOCHS, _MOST_EPOCHS, _WANTED_UPDATES = 3, 10, 100


@dataclass(frozen=True)
class Request:
    """The options that bear on the data."""

    data: Path
    validation: Path | None
    validation_share: float | None
    target: str | None
    loss: str | None
    output: str | None
    new_head: bool
    batch_size: int | None
    columns: Sequence[str]
    drop: Sequence[str]
    max_length: int | None
    flip: bool
    crop: bool
    table: TableOptions
    seed: int


@dataclass(frozen=True)
class Job:
    #: For the trainer: a file, a language model's folder, or the model with its new head and metadata.
    model: Path | onnx.ModelProto
    loss: str
    output: str | None
    #: `Examples`, or a pair of feeds and targets.
    training: Any = None
    validation: Any = None
    batch_size: int | None = None
    #: How many of the model's batches make one of the size that was wanted.
    accumulate: int = 1
    drop_last: bool = False
    epochs: int = 1
    classes: Sequence[str] = ()
    notes: Sequence[str] = ()

    @property
    def is_from_files(self) -> bool:
        """Whether the data is pictures, a table or chats, and not ready arrays."""
        return isinstance(self.training, Examples)

    @property
    def labels(self) -> Array | None:
        labels: Array | None = self.training.targets if self.is_from_files else self.training[1]
        return labels if labels is not None and labels.dtype.kind in "iu" else None


def prepare(path: Path, model: ModelOutline, request: Request) -> Job:
    """`path` is the MODEL as it was given."""
    data = request.data
    if not data.exists():
        raise InputError(f"there is no file or folder {str(data)!r}")
    if request.validation and request.validation_share is not None:
        raise InputError("give --validation or --validation-share, not both")
    if data.is_dir():
        _refuse(request, "pictures", "target", "columns", "drop", "max_length")
        return _supervised(model, request, read_pictures(data, model, flip=request.flip, crop=request.crop))
    if data.suffix.lower() in (".npz", ".safetensors"):
        _refuse(request, "arrays", "flip", "crop", "columns", "drop", "max_length", "validation_share")
        return _arrays(path, model, request)
    if not is_table_file(data):
        raise InputError(
            f"training data is a folder of pictures, a {TABLE_FORMATS} file, "
            f"or an .npz or .safetensors file of named arrays, unlike {str(data)!r}"
        )
    if request.loss == "next_token" or (not request.loss and not request.new_head and _is_language_model(model)):
        _refuse(request, "chats", "flip", "crop", "columns", "drop", "target", "new_head")
        return _chats(path, model, request)
    _refuse(request, "a table", "flip", "crop")
    return _supervised(model, request, _table(data, model, request, request.columns))


def _refuse(request: Request, kind: str, *names: str) -> None:
    for name in names:
        if getattr(request, name):
            raise InputError(f"--{name.replace('_', '-').replace('columns', 'column')} does not apply to {kind}")


def _is_language_model(model: ModelOutline) -> bool:
    if has_cache(model.model.graph):
        return True
    architectures = str(model.folder.config.get("architectures"))
    is_causal = "CausalLM" in architectures or "LMHead" in architectures
    return is_causal and "input_ids" in model.inputs and not metadata.stored_preprocessing(model)


def _arrays(path: Path, model: ModelOutline, request: Request) -> Job:
    graph, loss = model.model.graph, request.loss or "cross_entropy"
    # The file need not hold an input that only other outputs depend on.
    judged = loss if loss in graph.defined else request.output or next(iter(graph.outputs), "")
    check_names(graph, [judged])
    read = {
        judged,
        *(name for node in prune(graph, list(required_inputs(graph)), [judged]).nodes for name in node.reads),
    }
    inputs = ["input_ids"] if loss == "next_token" else [name for name in required_inputs(graph) if name in read]
    training, validation = (
        file and read_examples(file, inputs, request.target) for file in (request.data, request.validation)
    )
    job = Job(path, loss, request.output, training, validation, request.batch_size)
    if not request.new_head:
        return job
    if (targets := job.training[1]) is None or not targets.size:
        raise InputError(f"a new head needs targets, but {str(request.data)!r} has none")
    are_labels = targets.dtype.kind in "iu" and loss not in _REGRESSION_LOSSES
    count = int(targets.max()) + 1 if are_labels else math.prod(targets.shape[1:])
    return replace(job, model=with_new_head(model.file, count, output=request.output), output=None)


def _table(path: Path, model: ModelOutline, request: Request, columns: Sequence[str]) -> Examples:
    return read_table(
        path,
        model,
        request.target,
        columns=columns,
        drop=request.drop if path == request.data else (),
        is_regression=request.loss in _REGRESSION_LOSSES,
        max_length=request.max_length,
        options=request.table,
    )


def _supervised(model: ModelOutline, request: Request, examples: Examples) -> Job:
    if len(examples.classes) == 1:
        raise InputError(f"{str(request.data)!r} has only the class {examples.classes[0]!r}, and needs at least two")
    if examples.classes and request.loss in _REGRESSION_LOSSES:
        raise InputError(f"--loss {request.loss} needs numbers to predict, but folders of pictures give classes")
    if request.new_head:
        classes = examples.classes or math.prod(getattr(examples.targets, "shape", ())[1:])
        proto = with_new_head(model.file, classes, output=request.output)
    else:
        container = read_container(model.file)
        if examples.classes:
            examples = examples.with_classes(_classes_of(model, request, examples))
        metadata.store_classes(container.proto, examples.classes)
        proto = with_open_batch_axis(container).inline()

    held_out = None
    if request.validation:
        if request.data.is_dir():
            held_out = read_pictures(request.validation, model)
        else:
            held_out = _table(request.validation, model, request, getattr(examples.preprocessing, "columns", ()))
        held_out = held_out.with_classes(examples.classes) if examples.classes else held_out
    job = Job(proto, request.loss or "cross_entropy", None if request.new_head else request.output)
    first = next(each for each in proto.graph.input if each.name in model.inputs).type.tensor_type.shape.dim
    is_small = len(examples) < (_FEW_PICTURES if request.data.is_dir() else _FEW_ROWS)
    size = _SMALL_BATCH_SIZE if is_small else _BATCH_SIZE
    return _with_data(job, request, examples, held_out, size, fixed=first[0].dim_value if first else 0)


def _classes_of(model: ModelOutline, request: Request, examples: Examples) -> Sequence[str]:
    """The classes of a head that is kept."""
    graph = model.model.graph
    judged = replace(graph, outputs=(request.output or graph.outputs[0],))
    shape = describe_outputs(judged, Registry(model.model.functions))[0].shape or ()
    width = shape[1] if len(shape) == 2 and isinstance(shape[1], int) else None
    known, own = metadata.known_classes(model), examples.classes
    if classes := head_classes(known, width, own):
        return classes
    has = f"the classes {known!r:.100}" if known else f"the output {list(shape)}"
    raise InputError(f"the data has the classes {own!r:.100}, but the model has {has}: add --new-head")


def _chats(path: Path, model: ModelOutline, request: Request) -> Job:
    read = partial(read_chats, model=model, max_length=request.max_length, options=request.table)
    examples, held_out = read(request.data), read(request.validation) if request.validation else None
    job = _with_data(Job(path, "next_token", request.output), request, examples, held_out, _CHATS_PER_UPDATE)
    if request.batch_size is None:
        size = next((size for size in (4, 2) if size * examples.longest <= _TOKENS_PER_BATCH), 1)
        job = replace(job, batch_size=size, accumulate=_CHATS_PER_UPDATE // size)
    return job


def _with_data(
    job: Job, request: Request, training: Examples, held_out: Examples | None, usual_size: int, fixed: int = 0
) -> Job:
    """`fixed` is the only batch size that the model takes, if it has one."""
    notes = list(dict.fromkeys((*training.notes, *(held_out.notes if held_out else ()))))
    share = _VALIDATION_SHARE if request.validation_share is None else request.validation_share
    if held_out is None and share:
        rest, held_out = training.split(share, request.seed)
        training, held_out = (rest, held_out) if len(held_out) >= max(fixed, 1) else (training, None)
    counts = f"{len(training):,} examples to train on, and {len(held_out or ()):,} to validate on"
    notes.append(counts + f", in {len(training.classes)} classes" * bool(training.classes))
    size = request.batch_size or usual_size
    epochs = min(max(math.ceil(_WANTED_UPDATES / math.ceil(len(training) / size)), _LEAST_EPOCHS), _MOST_EPOCHS)
    job = replace(job, training=training, validation=held_out, batch_size=size, epochs=epochs, classes=training.classes)
    if fixed > 0:
        job = replace(job, batch_size=fixed, accumulate=max(size // fixed, 1), drop_last=fixed > 1)
        notes.append(f"the model takes only batches of {fixed}, so {job.accumulate} of them make an update")
    return replace(job, notes=notes)


def class_weights(text: str | None, job: Job) -> Array | None:
    """From "balanced", or from numbers in the order of the classes."""
    if text is None:
        return None
    if text != "balanced":
        try:
            return np.array(text.split(","), np.float64)
        except ValueError as error:
            raise InputError(f"--class-weights takes 'balanced' or numbers such as 1,5,2.5, not {text!r}") from error
    if (labels := job.labels) is None:
        raise InputError("--class-weights balanced needs labels")
    counts = np.bincount(labels[labels >= 0], minlength=len(job.classes))
    weights: Array = counts.sum() / np.count_nonzero(counts) / np.where(counts, counts, counts.max())
    return weights
