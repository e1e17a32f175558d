"""Cutting data into the batches of an epoch, and each batch into the shares of the processes."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass
from typing import Any

import numpy as np

from sardonyx.errors import InputError
from sardonyx.formats.feeds import as_array
from sardonyx.ir.dtypes import Array
from sardonyx.training.batch import fixed_size, fixed_size_error
from sardonyx.training.data.examples import Examples
from sardonyx.training.learner import Batch, Learner

_DEFAULT_BATCH_SIZE = 32


@dataclass(frozen=True)
class Batching:
    #: Examples for each process. None is the model's fixed size, if it has one.
    batch_size: int | None = None
    shuffle: bool = True
    seed: int = 0
    drop_last: bool = False


def dataset(learner: Learner, data: Any, target: Any, batching: Batching) -> Arrays | Stream:
    if isinstance(data, Examples):
        if target is not None:
            raise InputError("examples that are read from files bring their own targets")
        return Arrays(learner, data, batching)
    if target is None and _is_pair(data, learner.loss.needs_target):
        data, target = data
    if target is not None or isinstance(data, Mapping) or hasattr(data, "__array__"):
        return Arrays(learner, _InMemory(learner.reader.named(data), target), batching)
    if not (callable(data) or isinstance(data, Iterable)) or isinstance(data, str | bytes):
        raise InputError(f"data must be arrays or an iterable of batches, not {type(data).__name__}")
    return Stream(learner, data)


def _is_pair(data: Any, needs_target: bool) -> bool:
    """Whether `data` is (feeds, target), and not two batches. A list of two arrays is, if batches need a target."""
    if isinstance(data, list):
        return needs_target and len(data) == 2 and not isinstance(data[0], tuple | list)
    return isinstance(data, tuple) and len(data) == 2 and not isinstance(data[0], tuple)


def check_first_batch(learner: Learner, data: Arrays | Stream) -> None:
    """Refuse unfit arrays now, and not after an epoch of training. Looking into a stream could use it up."""
    if isinstance(data, Arrays) and (batch := next(data.epoch(0))) is not None:
        learner.reader.read(*batch)


class _InMemory:
    """Arrays with one example in each row."""

    def __init__(self, feeds: Mapping[str, Any], target: Any) -> None:
        self._feeds = {name: as_array(name, value) for name, value in feeds.items()}
        self._target = None if target is None else as_array("target", target)
        # A scalar, such as a temperature, goes with every batch.
        lengths = {name: len(array) for name, array in self._feeds.items() if array.ndim}
        if self._target is not None:
            lengths["the target"] = len(self._target) if self._target.ndim else 0
        if len(set(lengths.values())) != 1:
            raise InputError(f"the arrays must hold equally many examples, but their lengths are {lengths}")
        self._count = next(iter(lengths.values()))

    def __len__(self) -> int:
        return self._count

    def batch(self, rows: Array, seeds: Sequence[int]) -> Batch:
        feeds = {name: array[rows] if array.ndim else array for name, array in self._feeds.items()}
        return feeds, None if self._target is None else self._target[rows]


class Arrays:
    """Batches of arrays, from examples in memory or in files. An epoch follows from the seed and its number alone."""

    def __init__(self, learner: Learner, examples: _InMemory | Examples, batching: Batching) -> None:
        self._group, self._batching = learner.group, batching
        self._examples, self._count = examples, len(examples)
        fixed = {name: size for name, declared in learner.network.inputs.items() if (size := fixed_size(declared))}
        size = next(iter(fixed.values()), _DEFAULT_BATCH_SIZE) if batching.batch_size is None else batching.batch_size
        self._stride = size * self._group.size
        self.length: int | None = self._count // self._stride if batching.drop_last else -(-self._count // self._stride)
        if not self.length:
            raise InputError(f"{self._count} examples make no batch of {self._stride}")
        last = 0 if batching.drop_last else self._count % size
        for name, required in fixed.items():
            if size != required or last:
                raise fixed_size_error(name, required, size if size != required else last)
        self._size = size
        order = f"shuffled with seed {batching.seed}" if batching.shuffle else "in order"
        #: A position within an epoch means the same only while this stays the same.
        self.description = f"{self._count} examples {order}, in batches of {self._stride}"

    def epoch(self, number: int, skip: int = 0) -> Iterator[Batch | None]:
        generator = np.random.default_rng([self._batching.seed, number])
        order = generator.permutation(self._count) if self._batching.shuffle else np.arange(self._count)
        for index in range(skip, self.length or 0):
            rows = order[index * self._stride + self._group.rank * self._size :][: self._size]
            # Each batch has random numbers of its own, so that a resumed epoch is augmented as an unbroken one is.
            seeds = [self._batching.seed, number, index, self._group.rank]
            yield self._examples.batch(rows, seeds) if rows.size else None


class Stream:
    """Ready-made batches, from an iterable or a function of the epoch's number. Processes take them in turn."""

    description = "an iterable of batches"

    def __init__(self, learner: Learner, source: Any) -> None:
        self._group, self._source = learner.group, source
        self.length = -(-len(source) // self._group.size) if isinstance(source, Sized) else None
        self.is_single_use = isinstance(source, Iterator)

    def epoch(self, number: int, skip: int = 0) -> Iterator[Batch | None]:
        source = self._source if isinstance(self._source, Iterable) else self._source(number)
        if not isinstance(source, Iterable):
            raise InputError(f"the data's function must give an iterable of batches, not {type(source).__name__}")
        batches = itertools.islice(source, skip * self._group.size, None)
        while turn := list(itertools.islice(batches, self._group.size)):
            yield _as_batch(turn[self._group.rank]) if self._group.rank < len(turn) else None


def _as_batch(item: Any) -> Batch:
    if not isinstance(item, tuple | list):
        return item, None
    if len(item) != 2:
        raise InputError(f"a batch is a pair (feeds, target), or feeds alone, but this one has {len(item)} items")
    return item[0], item[1]
