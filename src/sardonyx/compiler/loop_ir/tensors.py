"""Buffers, and strided views of them. Transposes, slices, broadcasts and most reshapes only make new views."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from sardonyx.ir import algebra, dims
from sardonyx.ir.constants import Constant
from sardonyx.ir.dims import Dim, Shape
from sardonyx.ir.dtypes import INT64, Array, DType
from sardonyx.ir.types import static

_NOMINAL_SYMBOL, _NOMINAL_CALL = 64, 47


class BlockScales(NamedTuple):
    """What turns the codes of a block-quantized matrix into numbers. Both have the axes N and block."""

    scales: Constant
    zero_points: Constant | None


@dataclass(eq=False, slots=True)
class Buffer:
    """Memory for `size` elements. Each is written once, except by a scatter, a routine or a for loop."""

    dtype: DType
    size: Dim
    #: The elements in C order, if they are known at compile time.
    constant: Constant | None = None
    #: The elements, if they follow from the input shapes. They are int64.
    symbolic: Shape | None = None
    #: For the codes of a block-quantized matrix, which are bytes with the axes N, block and byte.
    blocks: BlockScales | None = None
    #: For a constant that was widened to float32: the same elements in their own type, at the same positions.
    narrow: Buffer | None = None
    _elements: Array | None = None

    @property
    def elements(self) -> Array:
        """Evaluates `constant`, and keeps the result for as long as the buffer lives."""
        if self._elements is None:
            assert self.constant is not None
            self._elements = np.asarray(self.constant.evaluate(), order="C")
        return self._elements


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
    def of_constant(constant: Constant) -> Tensor:
        tensor = Tensor.fresh(constant.dtype, constant.shape)
        tensor.buffer.constant = constant
        return tensor

    @staticmethod
    def of_array(array: Array) -> Tensor:
        """A constant tensor. Axes along which `array` is broadcast take no memory."""
        if all(array.strides):
            return Tensor.of_constant(Constant.of(array))
        distinct = array[(*(slice(None) if stride else slice(1) for stride in array.strides), ...)]
        return Tensor.of_constant(Constant.of(distinct))._replace(shape=array.shape)

    @staticmethod
    def derived(
        recipe: object, compute: Callable[..., Array], sources: Sequence[Tensor], dtype: DType, shape: Shape
    ) -> Tensor:
        """A constant that `compute` makes from constant `sources`, once it is needed; see `Constant.derived`."""
        views = [source.geometry for source in sources]
        operands = [source.buffer.constant for source in sources if source.buffer.constant]

        def from_buffers(*arrays: Array) -> Array:
            pairs = zip(arrays, views, strict=True)
            return np.asarray(compute(*(strided_view(array, *view) for array, view in pairs)), dtype, "C")

        sizes = tuple(map(static, shape))
        return Tensor.of_constant(Constant.derived((recipe, views), from_buffers, operands, dtype, sizes))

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
    def is_constant(self) -> bool:
        """Whether the elements are known at compile time."""
        numbers = self.offset, *self.shape, *self.strides
        return self.buffer.constant is not None and all(isinstance(each, int) for each in numbers)

    @property
    def geometry(self) -> tuple[list[int], list[int], int]:
        """The shape, strides and offset of a constant."""
        return [*map(static, self.shape)], [*map(static, self.strides)], static(self.offset)

    def evaluate(self) -> Array:
        """The elements of a constant, for a decision that depends on them."""
        return strided_view(self.buffer.elements, *self.geometry)

    def with_axes(self, axes: Iterable[tuple[Dim, Dim]], shift: Dim = 0) -> Tensor:
        axes = list(axes)
        strides = tuple(0 if size == 1 else stride for size, stride in axes)
        return Tensor(self.buffer, tuple(size for size, _ in axes), strides, self.offset + shift)

    def permuted(self, order: Sequence[int]) -> Tensor:
        shape, strides = (tuple(each[axis] for axis in order) for each in (self.shape, self.strides))
        return Tensor(self.buffer, shape, strides, self.offset)

    def distinct(self) -> Tensor:
        """This view with each broadcast axis reduced to length 1."""
        return self.with_axes((1 if stride == 0 else size, stride) for size, stride in self.axes)

    def sliced(self, axis: int, start: Dim, length: Dim, step: int = 1) -> Tensor:
        axes = self.axes
        axes[axis] = length, self.strides[axis] * step
        return self.with_axes(axes, start * self.strides[axis])

    def reshaped(self, shape: Sequence[Dim]) -> Tensor | None:
        """The same elements in the same order under another shape, if strides can express that."""
        if self.shape == shape:
            return self
        merged = merged_axes(self.axes)
        rest: Dim | None = 1
        stride: Dim = 0
        strides: list[Dim] = []
        for size in reversed(shape):
            if size == 1:
                strides.append(0)
                continue
            if rest == 1 and merged:
                rest, stride = merged.pop()
            assert rest is not None
            if (rest := quotient(rest, size)) is None:
                return None
            strides.append(stride)
            stride = stride * size
        return (
            Tensor(self.buffer, tuple(shape), tuple(strides[::-1]), self.offset) if rest == 1 and not merged else None
        )

    def memory_order(self) -> list[int]:
        """The axes from outermost to innermost. A broadcast axis keeps its position."""
        return list(_memory_order(self.strides))

    def covers_buffer(self) -> bool:
        """Whether the axes that are not broadcast reach each element of the buffer exactly once."""
        merged = merged_axes(axis for axis in self.permuted(self.memory_order()).axes if axis[1] != 0)
        return self.offset == 0 and (merged or [(1, 1)]) == [(self.buffer.size, 1)]


def strided_view(array: Array, shape: Sequence[int], strides: Sequence[int], offset: int) -> Array:
    """A read-only view of the elements of `array` in C order. Strides and offset are in elements."""
    steps = [stride * array.itemsize for stride in strides]
    view = np.ndarray(shape, array.dtype, np.asarray(array, order="C"), offset * array.itemsize, steps)
    view.flags.writeable = False
    return view


@lru_cache(maxsize=4096)
def _memory_order(strides: Shape) -> tuple[int, ...]:
    moving = [axis for axis, stride in enumerate(strides) if stride != 0]
    ranked = iter(sorted(moving, key=lambda axis: -abs(nominal(strides[axis]))))
    return tuple(axis if stride == 0 else next(ranked) for axis, stride in enumerate(strides))


def merged_axes(axes: Iterable[tuple[Dim, Dim]]) -> list[tuple[Dim, Dim]]:
    """Coalesces adjacent axes: the fewest (size, stride) pairs that visit the same elements in the same order."""
    merged: list[tuple[Dim, Dim]] = []
    for size, stride in axes:
        if size == 1:
            continue
        if merged and merged[-1][1] == stride * size:
            size = merged.pop()[0] * size
        merged.append((size, stride))
    return merged


def nominal(dim: Dim) -> int:
    """A typical value of `dim`, for heuristics. The first run's sizes are a poor guide, since they may well be 1."""
    return dim if isinstance(dim, int) else _nominal(dim)


@lru_cache(maxsize=4096)
def _nominal(dim: Dim) -> int:
    """Every symbolic size counts as large, even one that a model gets by dividing another many times."""
    terms = (
        coefficient
        * math.prod(_NOMINAL_SYMBOL if isinstance(atom, algebra.Symbol) else _NOMINAL_CALL for atom in atoms)
        for atoms, coefficient in algebra.terms_of(dim).items()
    )
    return abs(sum(terms)) or _NOMINAL_CALL


@lru_cache(maxsize=4096)
def quotient(dividend: Dim, divisor: Dim) -> Dim | None:
    if dividend == divisor:
        return 1
    if isinstance(dividend, int) and isinstance(divisor, int):
        return None if divisor == 0 or dividend % divisor else dividend // divisor
    return algebra.exact_quotient(dividend, divisor)


def count_of(shape: Sequence[Dim], start: Dim = 0, axis: int | None = None) -> Tensor:
    """A view of `COUNTING` whose value is `start`, plus the index along `axis` if one is given."""
    return Tensor(COUNTING, (), (), start).with_axes((size, int(each == axis)) for each, size in enumerate(shape))
