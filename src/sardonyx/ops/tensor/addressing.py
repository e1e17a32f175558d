"""The two ways in which indices address elements, each shared by a gather and a scatter."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from sardonyx.errors import ShapeError
from sardonyx.ir import dims
from sardonyx.ir.dims import Shape
from sardonyx.ir.dtypes import Array
from sardonyx.ir.primitives import Indexed, Lookup
from sardonyx.ir.types import normalize_axis, static
from sardonyx.ops.tensor.parameters import checked_indices


class Addressing:
    """Maps data and indices, given by their shapes, to the elements that the indices select."""

    def selection(self, data: Shape, indices: Shape) -> Shape:
        """The shape of the selected elements. Raises `ShapeError` if the indices do not fit the data."""
        raise NotImplementedError

    def lookup(self, data: Shape, indices: Shape) -> Lookup:
        raise NotImplementedError

    def coordinates(self, data: tuple[int, ...], indices: Array) -> tuple[list[Array], tuple[int, ...]]:
        """An array of checked indices for each leading axis of the data, and the shape that they broadcast to."""
        raise NotImplementedError

    def rows(self, data: Array, indices: Array) -> tuple[Array, Array]:
        """`data` as a matrix, and the numbers of the rows that are selected."""
        coordinates, shape = self.coordinates(data.shape, indices)
        numbers = np.zeros(shape, np.intp)
        for size, coordinate in zip(data.shape, coordinates, strict=False):
            numbers *= size
            numbers += coordinate
        depth = len(coordinates)
        return data.reshape(math.prod(data.shape[:depth]), math.prod(data.shape[depth:])), numbers.reshape(-1)


@dataclass(frozen=True)
class AlongAxis(Addressing):
    """Each index replaces one coordinate of its own position."""

    axis: int

    def selection(self, data: Shape, indices: Shape) -> Shape:
        indexed = normalize_axis(self.axis, len(data))
        if len(indices) != len(data):
            raise ShapeError(f"data and indices must have one rank, but have {len(data)} and {len(indices)}")
        for axis, (size, used) in enumerate(zip(data, indices, strict=True)):
            if axis != indexed and dims.at_most(used, size) is False:
                message = f"along axis {axis} there are {used} indices, but the data has only {size} elements"
                raise dims.DimensionClash(message, used, size)
        return indices

    def lookup(self, data: Shape, indices: Shape) -> Lookup:
        axes = range(len(data))
        return Lookup(tuple(Indexed() if axis == self.axis % len(data) else axis for axis in axes), tuple(axes))

    def coordinates(self, data: tuple[int, ...], indices: Array) -> tuple[list[Array], tuple[int, ...]]:
        axis = self.axis % len(data)
        coordinates: list[Array] = list(np.indices(indices.shape, sparse=True))
        coordinates[axis] = checked_indices(indices, data[axis], axis)
        return coordinates, indices.shape


@dataclass(frozen=True)
class ByTuples(Addressing):
    """The last axis of the indices holds coordinates, for the axes that follow the shared batch axes."""

    batch_axes: int = 0

    def selection(self, data: Shape, indices: Shape) -> Shape:
        batch = self.batch_axes
        if not 0 <= batch < min(len(data), len(indices)):
            raise ShapeError(f"data and indices of ranks {len(data)} and {len(indices)} need more than {batch} axes")
        if (depth := batch + static(indices[-1])) > len(data):
            raise ShapeError(f"tuples of {indices[-1]} indices are too long for {len(data) - batch} axes")
        shared = (dims.agree(data[axis], indices[axis], f"the sizes of batch axis {axis}") for axis in range(batch))
        return (*shared, *indices[batch:-1], *data[depth:])

    def lookup(self, data: Shape, indices: Shape) -> Lookup:
        length, leading = static(indices[-1]), len(indices) - 1
        trailing = range(leading, leading + len(data) - self.batch_axes - length)
        return Lookup((*range(self.batch_axes), *map(Indexed, range(length)), *trailing), tuple(range(leading)))

    def coordinates(self, data: tuple[int, ...], indices: Array) -> tuple[list[Array], tuple[int, ...]]:
        batch = np.indices(indices.shape[:-1], sparse=True)[: self.batch_axes]
        components = enumerate(np.moveaxis(indices, -1, 0), self.batch_axes)
        return [*batch, *(checked_indices(each, data[axis], axis) for axis, each in components)], indices.shape[:-1]
