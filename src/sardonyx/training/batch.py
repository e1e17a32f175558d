"""Turning a batch into the first inputs of a compiled step."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from typing import Any

import numpy as np

from sardonyx.errors import InputError
from sardonyx.formats.feeds import as_array, conform
from sardonyx.ir import algebra, dims
from sardonyx.ir.dtypes import BOOL, Array
from sardonyx.ir.types import OptionalType, TensorType, ValueType
from sardonyx.training.losses.base import Loss
from sardonyx.training.network import Network

_MOST_SIGNATURES = 1024
_LOOKS = operator.attrgetter("__class__", "dtype", "shape")


class BatchReader:
    """Checks and converts batches. One that looks like an earlier, clean one costs next to nothing."""

    def __init__(self, network: Network, loss: Loss) -> None:
        self._network = network
        self._loss = loss
        self._names = list(network.inputs)
        self._targets: dict[tuple[Any, int], tuple[TensorType, TensorType]] = {}
        self._clean: dict[tuple[Any, ...], TensorType | None] = {}
        self._latest: tuple[tuple[Any, ...] | None, TensorType | None] = None, None
        #: The ranks that the first accepted batch had, for the inputs that declare none.
        self._ranks: dict[str, int] = {}
        #: Whether the loss has been prepared on a batch that was then accepted.
        self._is_prepared = False

    def read(self, feeds: Any, target: Any) -> tuple[list[Any], TensorType | None]:
        """The model's inputs followed by the target, if there is one; and the target's type in the graph."""
        if type(feeds) is not dict:
            feeds = self.named(feeds)
        feeds, target = self._loss.adapt(feeds, target)
        if self._network.decoder:
            feeds = self._network.decoder.completed(feeds)
        values: list[Any] = [*map(feeds.get, self._names)]
        if target is not None:
            values.append(target)
        signature: tuple[Any, ...]
        try:
            signature = (len(feeds), *map(_LOOKS, values))
        except AttributeError:
            signature = ()
        if signature == self._latest[0]:  # Comparing is quicker than hashing.
            return values, self._latest[1]
        if signature in self._clean:
            self._latest = signature, self._clean[signature]
            return values, self._latest[1]
        inputs = self.inputs(feeds)
        ranks = self._assume_ranks(inputs)
        conformed, target_type = self._with_target(inputs, target)
        self._ranks = ranks
        if signature and all(map(operator.is_, values, conformed)):
            if len(self._clean) >= _MOST_SIGNATURES:
                self._clean.clear()
            self._clean[signature] = target_type
        return conformed, target_type

    def named(self, feeds: Any) -> Mapping[str, Any]:
        """A lone array stands for the model's only input."""
        if isinstance(feeds, Mapping):
            return feeds
        if len(names := self._network.required) != 1:
            raise InputError(f"the model has the inputs {names}: give a dict of them by name")
        return {names[0]: feeds}

    def inputs(self, feeds: Any) -> list[Any]:
        """The model's inputs alone."""
        feeds = self.named(feeds)
        if self._network.decoder:
            feeds = self._network.decoder.completed(feeds)
        for name in feeds.keys() - self._network.model_inputs:
            raise InputError(f"the model has no input named {name!r}; it has {self._network.model_inputs}")
        values = []
        for name, declared in self._network.inputs.items():
            if name not in feeds and not isinstance(declared, OptionalType):
                raise InputError(f"input {name!r} ({declared}) is missing")
            value = feeds.get(name)
            shape: tuple[int, ...] = getattr(value, "shape", ())
            size = fixed_size(declared)
            if size and len(shape) == len(getattr(declared, "shape", ())) and shape[0] != size:
                raise fixed_size_error(name, size, shape[0])
            values.append(conform(name, value, declared))
        return values

    @property
    def _types(self) -> Mapping[str, ValueType]:
        return {**self._network.inputs, **self._network.ranked}

    def _assume_ranks(self, values: list[Any]) -> dict[str, int]:
        """The ranks of the inputs that declare none. Until a batch has been accepted, any will do."""
        ranks = {
            name: value.ndim
            for (name, declared), value in zip(self._network.inputs.items(), values, strict=True)
            if isinstance(declared, TensorType) and declared.shape is None and isinstance(value, np.ndarray)
        }
        for name, rank in self._ranks.items():
            if ranks.get(name) != rank:
                raise InputError(
                    f"input {name!r} has rank {ranks.get(name)}, but had rank {rank} in the first batch. "
                    "The model declares no rank for it, so all batches must have that of the first"
                )
        if ranks and not self._ranks:
            self._targets.clear()
            self._network.assume_ranks(ranks)
        return ranks

    def _with_target(self, values: list[Any], target: Any) -> tuple[list[Any], TensorType | None]:
        sizes: dict[str, int] = {}
        for (name, declared), value in zip(self._types.items(), values, strict=True):
            _check_sizes(f"input {name!r}", value, declared, sizes)
        if target is None:
            if self._loss.needs_target:
                raise InputError("the loss needs a target")
            return values, None
        target = as_array("target", target)
        if not self._is_prepared:
            self._prepare_loss(target, sizes)
        required, entered = self._target_types(target)
        is_indicator = target.dtype == BOOL and required.dtype != BOOL
        target = conform("target", target.astype(np.uint8) if is_indicator else target, required)
        _check_sizes("the target", target, required, sizes)
        self._is_prepared = True
        return [*values, target], entered

    def _prepare_loss(self, target: Array, sizes: Mapping[str, int]) -> None:
        network, declared = self._network, self._network.output_type.shape
        shape = None if declared is None else [_size(dim, sizes) for dim in declared]
        self._targets.clear()
        self._loss.prepare(network, shape, target)

    def _target_types(self, target: Array) -> tuple[TensorType, TensorType]:
        """What such a target must be, and how the graph declares it: an input's sizes are numbers or names."""
        key = target.dtype, target.ndim
        if key not in self._targets:
            required = self._loss.target_type(self._network.output_type, target)
            given = {dim for each in self._types.values() for dim in getattr(each, "shape", None) or ()}
            shape = [dim if isinstance(dim, int) or dim in given else dims.unknown("target") for dim in required.dims]
            self._targets[key] = required, required.with_shape(shape)
        return self._targets[key]


def fixed_size(declared: ValueType) -> int | None:
    """The batch size that an input insists on."""
    first = declared.shape[0] if isinstance(declared, TensorType) and declared.shape else None
    return first if isinstance(first, int) else None


def fixed_size_error(name: str, size: int, given: int) -> InputError:
    return InputError(
        f"the model was exported with a fixed batch size: input {name!r} takes {size} examples, not {given}. "
        f"Use batch_size={size} and drop_last, with accumulate for a larger effective batch, "
        "or export the model again with a dynamic first axis"
    )


def _check_sizes(what: str, value: Any, declared: ValueType, sizes: dict[str, int]) -> None:
    """The backward pass takes dimensions of one name to be equal, so they must be."""
    if not isinstance(declared, TensorType):
        return
    for axis, dim in enumerate(declared.shape or ()):
        if isinstance(dim, dims.Expression) and isinstance(dim.atom, algebra.Symbol):
            sizes.setdefault(dim.atom.text, value.shape[axis])
        if isinstance(size := _size(dim, sizes), int) and size != value.shape[axis]:
            raise InputError(f"{what} has shape {list(value.shape)}, but the other inputs make axis {axis} {size} long")


def _size(dim: dims.Dim, sizes: Mapping[str, int]) -> dims.Dim:
    """The length of an axis in this batch, if the sizes of the inputs determine it."""
    return algebra.evaluate(dim, sizes) if all(symbol.text in sizes for symbol in algebra.symbols(dim)) else dim
