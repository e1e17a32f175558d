"""Tensors that are known at compile time. They are named by a digest, and computed only when they are needed.

A chain such as dequantize, transpose and pack is a chain of `Constant`s. Only its end is ever kept, so a quantized
model's weights exist as floats one at a time, and not at all if the end is found under its key in a cache.
"""

from __future__ import annotations

import hashlib
import math
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from sardonyx.ir.dtypes import Array, DType


def digest(*parts: object) -> str:
    """Names `parts`, whose `repr` must say all that matters about them."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def array_digest(array: Array) -> str:
    if array.dtype.hasobject:
        return digest(array.shape, array.tolist())
    hasher = hashlib.sha256(f"{array.dtype.type.__name__}{array.itemsize}{array.shape}".encode())
    hasher.update(array.ravel().view(np.uint8).data)
    return hasher.hexdigest()


class Origin(NamedTuple):
    """The weight that a constant was made from without loss, so that a packed copy of the one can replace the other."""

    weight: Constant
    #: Computes the weight from the constant's elements. It is pickled with the artifact.
    restore: Callable[[Array], Array]


class Constant:
    __slots__ = ("_compute", "_key", "_last_result", "_operands", "dtype", "origin", "shape")

    def __init__(
        self,
        dtype: DType,
        shape: tuple[int, ...],
        compute: Callable[..., Array],
        operands: Sequence[Constant] = (),
        key: str | None = None,
    ) -> None:
        self.dtype, self.shape = dtype, shape
        self._compute, self._operands, self._key = compute, operands, key
        self._last_result: Callable[[], Array | None] = _nothing
        self.origin: Origin | None = None

    @staticmethod
    def of(array: Array, key: str | None = None) -> Constant:
        """A constant that holds its elements."""
        return Constant(array.dtype, array.shape, partial(np.asanyarray, array), (), key)

    @staticmethod
    def derived(
        recipe: object,
        compute: Callable[..., Array],
        operands: Sequence[Constant],
        dtype: DType,
        shape: tuple[int, ...],
    ) -> Constant:
        """`compute` of the operands' elements. `recipe` must tell `compute` from every other function."""
        return Constant(dtype, shape, compute, operands, digest(recipe, shape, [each.key for each in operands]))

    @property
    def key(self) -> str:
        """Constants with the same key have the same elements, in any process."""
        if self._key is None:
            self._key = array_digest(self.evaluate())
        return self._key

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def evaluate(self) -> Array:
        """The elements. A computed result is reused for as long as somebody else holds it."""
        if not self._operands:
            return self._from(())
        results: dict[Constant, Array] = {}
        order = self._missing(results)
        uses = Counter(operand for each in order for operand in each._operands)
        for each in order:
            results[each] = each._from([results[operand] for operand in each._operands])
            for operand in each._operands:
                uses[operand] -= 1
                if not uses[operand]:
                    del results[operand]
        return results[self]

    def release(self, restore: Callable[[], Array]) -> None:
        """Lets go of the elements, because a packed copy exists. If they are needed again, `restore` unpacks it."""
        self._key, self._compute, self._operands = self.key, restore, ()

    def _from(self, operands: Sequence[Array]) -> Array:
        if (array := self._last_result()) is None:
            self._last_result = weakref.ref(array := self._compute(*operands))
        return array

    def _missing(self, results: dict[Constant, Array]) -> list[Constant]:
        """The constants that must be computed for this one, each after its operands. The others go into `results`."""
        order: dict[Constant, None] = {}
        stack = [self]
        while stack:
            if (array := stack[-1]._last_result()) is not None:
                results[stack.pop()] = array
            elif waiting := [each for each in stack[-1]._operands if each not in order and each not in results]:
                stack += waiting
            else:
                order[stack.pop()] = None
        return list(order)


def _nothing() -> None:
    return None


class Initializers(MutableMapping[str, Array]):
    """A graph's initializers as `Constant`s, which all graphs that are made from it share."""

    def __init__(self, constants: Mapping[str, Constant]) -> None:
        self.constants = dict(constants)

    @staticmethod
    def of(arrays: Mapping[str, Array]) -> Initializers:
        if isinstance(arrays, Initializers):
            return Initializers(arrays.constants)
        return Initializers({name: Constant.of(array) for name, array in arrays.items()})

    def __getitem__(self, name: str) -> Array:
        return self.constants[name].evaluate()

    def __setitem__(self, name: str, array: Array) -> None:
        self.constants[name] = Constant.of(array)

    def __delitem__(self, name: str) -> None:
        del self.constants[name]

    def __contains__(self, name: object) -> bool:
        return name in self.constants

    def __iter__(self) -> Iterator[str]:
        return iter(self.constants)

    def __len__(self) -> int:
        return len(self.constants)


def select(initializers: Mapping[str, Array], names: Iterable[str]) -> MutableMapping[str, Array]:
    """Some of `initializers`, without evaluating any."""
    if isinstance(initializers, Initializers):
        return Initializers({name: initializers.constants[name] for name in names})
    return {name: initializers[name] for name in names}
