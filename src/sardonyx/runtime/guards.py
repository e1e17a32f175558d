"""Which inputs a specialization serves: element types, symbolic shapes, and the guards that lowering relied on."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from sardonyx.ir import algebra, dims
from sardonyx.ir.dims import Dim, Guard
from sardonyx.ir.types import UNKNOWN, SequenceType, TensorType, ValueType

_LAYOUT = attrgetter("shape", "dtype")


@dataclass(frozen=True)
class Signature:
    types: Sequence[ValueType]
    guards: Sequence[Guard] = ()

    def sizes_for(self, inputs: Sequence[Any], inherited: Mapping[str, int]) -> dict[str, int] | None:
        """The value of each symbol, if the plan serves these inputs."""
        kinds, first_axes, distinct = self._pattern
        if kinds != [
            (each.dtype, each.ndim) if isinstance(each, np.ndarray) else _opaque_type(each) for each in inputs
        ]:
            return None
        found = [size for each in inputs if isinstance(each, np.ndarray) for size in each.shape]
        if found != [found[axis] for axis in first_axes]:
            return None
        sizes = dict(inherited)
        is_served = all(_unify(dim, found[axis], sizes) for dim, axis in distinct.items())
        return sizes if is_served and all(guard.holds(sizes) for guard in self.guards) else None

    @cached_property
    def _pattern(self) -> _Pattern:
        kinds: list[Any] = []
        first_axes: list[int] = []
        distinct: dict[Dim, int] = {}
        for each in self.types:
            if isinstance(each, TensorType) and each.shape is not None:
                kinds.append((each.dtype, each.rank))
                for dim in each.shape:
                    first_axes.append(distinct.setdefault(dim, len(first_axes)))
            else:
                kinds.append(each)
        return _Pattern(kinds, first_axes, distinct)


class _Pattern(NamedTuple):
    """A signature's types, arranged so that a dimension is unified once, however many inputs have it."""

    #: For each input, its element type and rank, or its type if it is no tensor.
    kinds: Sequence[Any]
    #: The axes of all inputs are numbered in one series. For each axis, the first that has the same dimension.
    first_axes: Sequence[int]
    #: For each dimension, its first axis.
    distinct: Mapping[Dim, int]


def generalize(
    names: Iterable[str], expected: Sequence[ValueType], inputs: Sequence[Any], inherited: Mapping[str, int]
) -> list[ValueType]:
    """The `expected` types, with a new symbol wherever the inputs differ from them.

    An input of unknown rank is first taken to be static; those of its axes that then change become symbolic.
    """
    sizes = dict(inherited)
    types: list[ValueType] = []
    for name, known, value in zip(names, expected, inputs, strict=True):
        if not isinstance(value, np.ndarray):
            types.append(_opaque_type(value))
        elif not isinstance(known, TensorType) or known.shape is None or known.rank != value.ndim:
            types.append(TensorType(value.dtype, value.shape))
        else:
            pairs = zip(known.shape, value.shape, strict=True)
            shape = tuple(
                dim if _unify(dim, size, sizes) else _new_symbol(name, axis, size, sizes)
                for axis, (dim, size) in enumerate(pairs)
            )
            keeps_value = known.is_symbolic and all(
                symbol.text in inherited for element in known.elements() for symbol in algebra.symbols(element)
            )
            types.append(TensorType(value.dtype, shape, known.value if keeps_value else None))
    return types


def with_named_axes(names: Iterable[str], types: Iterable[ValueType]) -> list[ValueType]:
    """`types` with each unnamed axis called after its input, so that it has the same name in every process."""
    renamed: dict[Dim, Dim] = {}

    def named(name: str, axis: int, dim: Dim) -> Dim:
        return dim if dims.is_determined(dim) else renamed.setdefault(dim, dims.symbol(f"{name}[{axis}]"))

    return [
        replace(each, shape=tuple(named(name, *pair) for pair in enumerate(each.shape)))
        if isinstance(each, TensorType) and each.shape
        else each
        for name, each in zip(names, types, strict=True)
    ]


def _new_symbol(name: str, axis: int, size: int, sizes: dict[str, int]) -> Dim:
    text = f"{name}[{axis}]"
    while text in sizes:
        text += "'"
    sizes[text] = size
    return dims.symbol(text)


def with_equalities(types: Sequence[ValueType], guards: Iterable[Guard]) -> list[ValueType]:
    """`types` with a symbol replaced wherever `guards` say that it equals a number or another symbol.

    Axes merge and loops fuse only if their sizes are the same expression. A guard that they are equal is not enough.
    """
    same: dict[Dim, Dim] = {}

    def resolved(dim: Dim) -> Dim:
        return resolved(same[dim]) if dim in same else dim

    for difference, relation, expected in guards:
        if relation == "==" and expected:
            for symbol in map(algebra.from_atom, algebra.symbols(difference)):
                for other in (symbol - difference, symbol + difference):
                    is_simple = isinstance(other, int) or isinstance(other.atom, algebra.Symbol)
                    if is_simple and symbol not in same and resolved(other) != symbol:
                        same[symbol] = other
    plain = {dim for each in types if isinstance(each, TensorType) for dim in each.shape or ()}
    in_formulas = {
        algebra.from_atom(symbol)
        for dim in plain
        if not isinstance(dim, int) and not isinstance(dim.atom, algebra.Symbol)
        for symbol in algebra.symbols(dim)
    }
    same = {symbol: other for symbol, other in same.items() if symbol not in in_formulas}
    return [
        replace(each, shape=tuple(map(resolved, each.shape))) if isinstance(each, TensorType) and each.shape else each
        for each in types
    ]


def key_of(inputs: Sequence[Any]) -> tuple[Any, ...]:
    """The shapes and types of `inputs`, which identify their binding."""
    try:
        return tuple(map(_LAYOUT, inputs))
    except AttributeError:
        return tuple(_LAYOUT(value) if isinstance(value, np.ndarray) else type(value) for value in inputs)


def _opaque_type(value: Any) -> ValueType:
    return SequenceType(UNKNOWN) if isinstance(value, list) else UNKNOWN


def _unify(dim: Dim, size: int, sizes: dict[str, int]) -> bool:
    if isinstance(dim, int):
        return dim == size
    if isinstance(atom := dim.atom, algebra.Symbol):
        return sizes.setdefault(atom.text, size) == size
    try:
        return algebra.evaluate(dim, sizes) == size
    except KeyError:
        return False
