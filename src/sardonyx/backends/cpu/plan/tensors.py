"""Buffers, and strided views of them. Transposes, slices, broadcasts and most reshapes only make new views."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from sardonyx.ir import algebra, dims
from sardonyx.ir.dims import Dim, Shape
from sardonyx.ir.dtypes import INT64, Array, DType
from sardonyx.ir.types import static

_NOMINAL_SYMBOL, _NOMINAL_CALL = 64, 47


@dataclass(eq=False, slots=True)
class Buffer:
    """Memory for `size` elements, each of which is written once, except by a scatter or in a recurrence."""

    dtype: DType
    size: Dim
    #: The elements, if they are known when planning.
    constant: Array | None = None
    #: The elements, if they follow from the input shapes.
    symbolic: Shape | None = None


#: Not memory: a "view" of this is a linear function of the loop's indices, such as a position or a size.
COUNTING = Buffer(INT64, 0)


class Tensor(NamedTuple):
    """Strides and offset are in elements. An axis of length 1 always has stride 0."""

    buffer: Buffer
    shape: Shape
    strides: Shape
    offset: Dim = 0

    @staticmethod
    def fresh(dtype: DType, shape: Sequence[Dim], order: Sequence[int] | None = None) -> Tensor:
        """A new buffer whose axes lie in memory in `order`, outermost first."""
        strides: list[Dim] = [0] * len(shape)
        size: Dim = 1
        for axis in reversed(range(len(shape)) if order is None else order):
            if shape[axis] != 1:
                strides[axis], size = size, size * shape[axis]
        return Tensor(Buffer(dtype, size), tuple(shape), tuple(strides))

    @staticmethod
    def of_array(array: Array) -> Tensor:
        if any(stride % array.itemsize for stride in array.strides):
            array = array.copy()
        strides = (
            0 if size == 1 else step // array.itemsize for size, step in zip(array.shape, array.strides, strict=True)
        )
        return Tensor(Buffer(array.dtype, array.size, array), array.shape, tuple(strides))

    @property
    def dtype(self) -> DType:
        return self.buffer.dtype

    @property
    def size(self) -> Dim:
        return dims.product(self.shape)

    @property
    def axes(self) -> list[tuple[Dim, Dim]]:
        """The size and stride of each axis."""
        return list(zip(self.shape, self.strides, strict=True))

    @property
    def array(self) -> Array | None:
        """The elements, if they are known when planning."""
        known = self.buffer.constant
        if known is None or not all(isinstance(dim, int) for dim in (self.offset, *self.shape, *self.strides)):
            return None
        return strided_view(known, [*map(static, self.shape)], [*map(static, self.strides)], static(self.offset))

    def with_axes(self, axes: Iterable[tuple[Dim, Dim]], shift: Dim = 0) -> Tensor:
        axes = list(axes)
        strides = tuple(0 if size == 1 else stride for size, stride in axes)
        return Tensor(self.buffer, tuple(size for size, _ in axes), strides, self.offset + shift)

    def permuted(self, order: Sequence[int]) -> Tensor:
        shape, strides = (tuple(each[axis] for axis in order) for each in (self.shape, self.strides))
        return Tensor(self.buffer, shape, strides, self.offset)

    def distinct(self) -> Tensor:
        """With length 1 on the axes along which it only repeats."""
        return self.with_axes((1 if stride == 0 else size, stride) for size, stride in self.axes)

    def sliced(self, axis: int, start: Dim, length: Dim, step: int = 1) -> Tensor:
        axes = self.axes
        axes[axis] = length, self.strides[axis] * step
        return self.with_axes(axes, start * self.strides[axis])

    def reshaped(self, shape: Sequence[Dim]) -> Tensor | None:
        """The same elements in the same order under another shape, if strides can express that."""
        if self.shape == shape:
            return self
        runs = merged_axes(self.axes)
        rest: Dim | None = 1
        stride: Dim = 0
        strides: list[Dim] = []
        for size in reversed(shape):
            if size == 1:
                strides.append(0)
                continue
            if rest == 1 and runs:
                rest, stride = runs.pop()
            assert rest is not None
            if (rest := quotient(rest, size)) is None:
                return None
            strides.append(stride)
            stride = stride * size
        return Tensor(self.buffer, tuple(shape), tuple(strides[::-1]), self.offset) if rest == 1 and not runs else None

    def memory_order(self) -> list[int]:
        """The axes from outermost to innermost. One that does not move keeps its place."""
        moving = [axis for axis, stride in enumerate(self.strides) if stride != 0]
        ranked = iter(sorted(moving, key=lambda axis: -abs(nominal(self.strides[axis]))))
        return [axis if stride == 0 else next(ranked) for axis, stride in enumerate(self.strides)]

    def covers_buffer(self) -> bool:
        """Whether the moving axes reach each element of the buffer exactly once."""
        runs = merged_axes(axis for axis in self.permuted(self.memory_order()).axes if axis[1] != 0)
        return self.offset == 0 and (runs or [(1, 1)]) == [(self.buffer.size, 1)]


def strided_view(origin: Array, shape: Sequence[int], strides: Sequence[int], offset: int) -> Array:
    """Read-only, and counted in elements from the first of `origin`, which need not be contiguous."""
    # NumPy takes no offset here, so a leading axis makes that one step.
    steps = [step * origin.itemsize for step in (offset, *strides)]
    return np.lib.stride_tricks.as_strided(origin, (2, *shape), steps, writeable=False)[1, ...]


def merged_axes(axes: Iterable[tuple[Dim, Dim]]) -> list[tuple[Dim, Dim]]:
    """The fewest axes that visit the same places in the same order."""
    runs: list[tuple[Dim, Dim]] = []
    for size, stride in axes:
        if size == 1:
            continue
        if runs and runs[-1][1] == stride * size:
            size = runs.pop()[0] * size
        runs.append((size, stride))
    return runs


def nominal(dim: Dim) -> int:
    """A typical value. Layouts are chosen by this and not by the first run's sizes, which may well be 1."""
    return dim if isinstance(dim, int) else _nominal(dim)


@lru_cache(maxsize=4096)
def _nominal(dim: Dim) -> int:
    """A symbolic size counts as large, also one that a model gets by dividing another many times."""
    terms = (
        coefficient
        * math.prod(_NOMINAL_SYMBOL if isinstance(atom, algebra.Symbol) else _NOMINAL_CALL for atom in atoms)
        for atoms, coefficient in algebra.terms_of(dim).items()
    )
    return abs(sum(terms)) or _NOMINAL_CALL


def quotient(dividend: Dim, divisor: Dim) -> Dim | None:
    if dividend == divisor:
        return 1
    if isinstance(dividend, int) and isinstance(divisor, int):
        return None if divisor == 0 or dividend % divisor else dividend // divisor
    return algebra.exact_quotient(dividend, divisor)


def count_of(shape: Sequence[Dim], start: Dim = 0, axis: int | None = None) -> Tensor:
    """`start`, plus the index along `axis` if one is given."""
    return Tensor(COUNTING, (), (), start).with_axes((size, int(each == axis)) for each, size in enumerate(shape))
