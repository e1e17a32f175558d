"""Random inputs that a real model accepts.

A model does not declare what its inputs mean. The tables that they index say some of it, and the names that
exporters give them say the rest.
"""

from __future__ import annotations

import bisect
import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from sardonyx.errors import InputError
from sardonyx.formats.reading import required_inputs
from sardonyx.ir import dims, dtypes
from sardonyx.ir.dtypes import Array, DType
from sardonyx.ir.graph import Model
from sardonyx.ir.types import MapType, OptionalType, SequenceType, TensorType, ValueType, static, type_of
from sardonyx.ops.operator import Operator
from sardonyx.ops.registry import Registry
from sardonyx.shapes.index_limits import index_limits
from sardonyx.shapes.spelling import parse

#: A number for a symbolic dimension, or a whole shape for an input.
Sizes = Mapping[str, int | tuple[int, ...]]

_USUAL_SIZES = {"batch": 1, "past": 0, "channel": 3, "height": 224, "width": 224}
_OTHER_SIZE = 16
_WORDS = np.array(["agate", "beryl", "flint", "jade", "onyx", "opal", "quartz"], object)


def random_feeds(
    model: Model,
    sizes: Sizes | None = None,
    seed: int = 0,
    given: Mapping[str, Any] | None = None,
    new_ops: Iterable[type[Operator]] = (),
    float_range: tuple[float, float] | None = None,
) -> dict[str, Any]:
    """`given`, and a random value for every other required input. Floats are normal, or uniform in `float_range`."""
    given = given or {}
    declared = required_inputs(model.graph)
    shapes = _Shapes(declared, sizes or {}, given)
    types = {name: shapes.settle(name, each) for name, each in declared.items() if name not in given}
    limits = {}
    if any(isinstance(each, TensorType) and dtypes.is_integer(each.dtype) for each in types.values()):
        known = {**types, **{name: type_of(value) for name, value in given.items()}}
        limits = index_limits(model.graph, Registry(model.functions, new_ops), known)
    draw = _Draw(np.random.default_rng(seed), limits, shapes.sequence_length(), float_range)
    return {**{name: draw.value(name, each) for name, each in types.items()}, **given}


class _Shapes:
    """Gives each symbolic dimension one size: that of a given value, the one asked for, or a usual one."""

    def __init__(self, declared: Mapping[str, ValueType], sizes: Sizes, given: Mapping[str, Any]) -> None:
        self._declared = {name: each for name, whole in declared.items() if (each := _tensor_in(whole))}
        self._whole = {name: value.shape for name, value in given.items() if isinstance(value, np.ndarray)}
        self._sizes: dict[str, int] = {}
        named = [dim for each in self._declared.values() for dim in each.shape or () if dims.is_determined(dim)]
        self._axis_names = set(map(str, named))
        symbols = {name for text in self._axis_names for name in (text, *self._variables(text)) if not name.isdigit()}
        for name, size in sizes.items():
            if name in symbols and isinstance(size, int):
                self._sizes[name] = size
            elif name in declared:
                self._whole[name] = (size,) if isinstance(size, int) else size
            else:
                choices = ", ".join(map(repr, (*sorted(symbols), *declared)))
                raise InputError(f"{name!r} is no symbolic dimension and no input; the model has {choices}")
        for name in self._whole.keys() & self._declared.keys():
            for dim, size in zip(self._declared[name].shape or (), self._whole[name], strict=False):
                if not isinstance(dim, int) and self._sizes.setdefault(str(dim), size) != size:
                    raise InputError(f"{dim} is {self._sizes[str(dim)]}, but input {name!r} makes it {size}")
        for text, size in list(self._sizes.items()):
            self._solve(text, size)

    def settle(self, name: str, declared: ValueType) -> ValueType:
        """`declared` with a number for every dimension."""
        match declared:
            case OptionalType(content):
                return self.settle(name, content)
            case SequenceType(item):
                return SequenceType(self.settle(name, item))
            case MapType():
                raise InputError(f"input {name!r} is a {declared}, whose keys cannot be guessed: give its value")
        if declared.dtype is None:
            raise InputError(f"input {name!r} has no declared type: give its value")
        if name in self._whole:
            return declared.with_shape(self._whole[name])
        if declared.shape is None:
            raise InputError(f"input {name!r} has no declared shape: give its shape or its value")
        return declared.with_shape(
            dim if isinstance(dim, int) else self._size(dim, axis) for axis, dim in enumerate(declared.shape)
        )

    def sequence_length(self) -> int:
        """The size of the first second axis, which is what an input of lengths describes."""
        for name, declared in self._declared.items():
            if len(shape := self._whole.get(name) or declared.shape or ()) > 1:
                return shape[1] if isinstance(shape[1], int) else self._size(shape[1], 1)
        return 1

    def _size(self, dim: dims.Dim | str, axis: int) -> int:
        text = str(dim)
        if text not in self._sizes:
            size = parse(text, {name: self._size(name, axis) for name in self._variables(text)})
            usual = (each for word, each in _USUAL_SIZES.items() if word in text.lower())
            self._sizes[text] = max(size, 0) if isinstance(size, int) else next(usual, _OTHER_SIZE if axis else 1)
        return self._sizes[text]

    def _variables(self, text: str) -> list[str]:
        """The names in a size that is written as arithmetic, such as "past + new" or "2*n"; else none.

        Without a sum or a product, they must name other axes: "batch-size" is no difference.
        """
        names = list(dict.fromkeys(re.findall(r"\b[^\W\d]\w*\b(?!\()", text)))
        if text.isidentifier() or not (self._axis_names.issuperset(names) or re.fullmatch(r"[^-]*[+*][^-]*", text)):
            return []
        return [] if parse(text, {name: dims.symbol(name) for name in names}) is None else names

    def _solve(self, text: str, size: int) -> None:
        """Give an unset variable of a growing expression the value at which that has `size`. Others stay usual."""
        if unset := [name for name in self._variables(text) if name not in self._sizes]:
            chosen = min(unset, key=lambda name: "past" in name.lower())
            known = {name: self._size(name, 1) for name in self._variables(text) if name != chosen}

            def reaches(value: int) -> bool:
                return isinstance(result := parse(text, {**known, chosen: value}), int) and result >= size

            value = bisect.bisect_left(range(2**31), True, key=reaches)
            if parse(text, {**known, chosen: value}) == size:
                self._sizes[chosen] = value


def _tensor_in(declared: ValueType) -> TensorType | None:
    match declared:
        case OptionalType(inner) | SequenceType(inner):
            return _tensor_in(inner)
    return declared if isinstance(declared, TensorType) else None


class _Draw:
    def __init__(
        self,
        generator: np.random.Generator,
        limits: Mapping[str, int],
        sequence_length: int,
        float_range: tuple[float, float] | None,
    ) -> None:
        self._generator = generator
        self._limits = limits
        self._sequence_length = sequence_length
        self._float_range = float_range

    def value(self, name: str, settled: ValueType) -> Any:
        if isinstance(settled, SequenceType):
            return [self.value(name, settled.item) for _ in range(3)]
        assert isinstance(settled, TensorType)
        try:
            shape = tuple(map(static, settled.dims))
            return np.asarray(self._elements(name, settled.element, shape)).astype(settled.element)
        except (MemoryError, ValueError) as error:
            raise InputError(f"cannot generate {settled} for input {name!r}: {error}") from error

    def _elements(self, name: str, dtype: DType, shape: tuple[int, ...]) -> Any:
        words = {word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+", name)}
        if dtype == dtypes.STRING:
            return self._generator.choice(_WORDS, shape)
        if words & {"mask", "masks"} and shape:
            return self._mask(shape)
        if dtype == dtypes.BOOL:
            return np.zeros(shape) if not shape or "cache" in words else self._generator.random(shape) < 0.5
        if not dtypes.is_integer(dtype):
            is_positive = words & {"scale", "scales", "var", "variance", "std", "temperature", "speed", "lr"}
            bounds = (0.5, 1.0) if is_positive else self._float_range
            return self._generator.uniform(*bounds, shape) if bounds else self._generator.standard_normal(shape)
        limit = self._limits.get(name)
        if words & {"position", "positions"} and shape:
            return np.broadcast_to(np.arange(shape[-1]) % max(limit or shape[-1], 1), shape)
        if limit is not None:
            most = np.iinfo(dtype).max + 1 if dtype.kind in "iu" else 2
            return self._generator.integers(0, np.clip(limit, 1, min(most, dims.UNREACHABLE)), shape)
        if words & {"len", "lens", "length", "lengths"}:
            return np.full(shape, self._sequence_length)
        if dtype.itemsize == 1:  # Pixels or quantized data, for which the cast wraps into the type's range.
            return self._generator.integers(0, 256, shape)
        return self._generator.integers(1, 4, shape)  # Safe as a divisor, a count, a size and most indices.

    def _mask(self, shape: tuple[int, ...]) -> Array:
        """Each row starts with ones and may end in padding. None is empty, and the first is full."""
        lengths = self._generator.integers(1, max(shape[-1], 1) + 1, (*shape[:-1], 1))
        lengths.flat[:1] = shape[-1]
        return np.arange(shape[-1]) < lengths
