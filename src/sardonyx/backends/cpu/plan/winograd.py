"""Winograd's convolution for 3x3 kernels, as three ordinary steps.

Tiles of the input and the kernels are taken as polynomials and evaluated at a few points. There, a convolution
is one matrix product for each point, and interpolation gives the output tiles. With 4x4 outputs from 6x6
points that is a quarter of the multiplications, for about ten times the rounding error.

With a dilation, the pixels that lie so far apart form images of their own, the *phases*, which are convolved plainly.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from sardonyx.backends.cpu.plan.emitter import Emitter, broadcast
from sardonyx.backends.cpu.plan.images import channels_last
from sardonyx.backends.cpu.plan.steps import Loop, Product, Store, load
from sardonyx.backends.cpu.plan.tensors import Tensor
from sardonyx.ir import dims
from sardonyx.ir.dims import Dim, Shape
from sardonyx.ir.dtypes import FLOAT32, Array
from sardonyx.ir.primitives import Convolution, Window
from sardonyx.scalar import Scalar

#: For each size of output tile, the points besides infinity. Ones near 1 in size keep the error small.
_POINTS = {2: (0, 1, -1), 4: (0, 5 / 8, -5 / 8, 3 / 2, -3 / 2)}
_CHANNELS_LAST = channels_last(4)
_GAP = 48
#: Each band reads all the kernels again, so it needs enough tiles; and each takes time to plan.
_BAND_BYTES, _LEAST_TILES, _MOST_BANDS = 2 << 20, 96, 8

#: What other work costs, in multiply-adds: fetching a weight, transforming an element, preparing a trained weight.
_FETCH, _TRANSFORM, _PREPARE = 20, 22, 56


class _Matrices(NamedTuple):
    data: Array
    weights: Array
    output: Array


def best_tile(emitter: Emitter, kind: Convolution, weights: Tensor, shape: Shape) -> int | None:
    """The size of output tile that would be fastest, or None if a direct convolution would be."""
    is_plain = kind.groups == 1 and kind.window.strides == (1, 1)
    if not is_plain or weights.shape[2:] != (3, 3) or weights.dtype != FLOAT32:
        return None
    batch, outputs, height, width, inputs = map(emitter.estimate, (*shape, weights.shape[1]))
    preparing = 0 if weights.array is not None else _PREPARE

    def cost(tile: int | None) -> float:
        if tile is None:
            return 0.85 * 9 * inputs * outputs * (max(batch * height * width, _FETCH) + preparing / 2)
        spans = zip((height, width), kind.window.dilations, strict=True)
        tiles = batch * math.prod(-(-length // (tile * dilation)) * dilation for length, dilation in spans)
        products = inputs * outputs * (max(tiles, _FETCH) + preparing)
        return (tile + 2) ** 2 * (products + tiles * (inputs + outputs) * _TRANSFORM)

    return min((None, *_POINTS), key=cost)


def convolve(
    emitter: Emitter, tile: int, window: Window, data: Tensor, weights: Tensor, bias: Tensor | None, shape: Shape
) -> Tensor:
    matrices, (batch, outputs), inputs = _matrices(tile), shape[:2], weights.shape[1]
    tall, wide = window.dilations
    down, across = dims.ceil_divide(shape[2], tile * tall), dims.ceil_divide(shape[3], tile * wide)
    height, width = down * tile * tall, across * tile * wide

    def by_tile(image: Tensor, size: int) -> Tensor:
        """The axes: row and column within a tile, batch, the tile's row and phase, its column and phase, channel."""
        _, channels, (_, row), (_, column) = image.axes
        rows, columns = ((down, row * tile * tall), (tall, row)), ((across, column * tile * wide), (wide, column))
        within = (size, row * tall), (size, column * wide)
        return image.with_axes([*within, (batch, image.strides[0]), *rows, *columns, channels])

    extent = (data.shape[0], inputs, height + 2 * tall, width + 2 * wide)
    padded = emitter.arranged(emitter.padded(data, (0, 0, *window.before), extent, 0, _CHANNELS_LAST), _CHANNELS_LAST)
    result = Tensor.fresh(FLOAT32, (batch, outputs, height, width), _CHANNELS_LAST)
    source, into = by_tile(padded, tile + 2), by_tile(result, tile)
    kernels = _evaluated_weights(emitter, matrices.weights, weights)
    for band in _bands(emitter, source, outputs) if weights.array is not None else [(2, 0, batch)]:
        _convolve_tiles(emitter, matrices, source.sliced(*band), kernels, bias, into.sliced(*band))
    return result.sliced(2, 0, shape[2]).sliced(3, 0, shape[3])


def _bands(emitter: Emitter, tiles: Tensor, outputs: Dim) -> list[tuple[int, Dim, Dim]]:
    """Slices of the batch or of the rows, for each of which the values at the points stay in cache."""
    points, _, batch, *grid, inputs = map(emitter.estimate, tiles.shape)
    size = 4 * points**2 * batch * math.prod(grid) * (inputs + emitter.estimate(outputs))
    count = min(size // _BAND_BYTES, batch * math.prod(grid) // _LEAST_TILES, _MOST_BANDS)
    axis = 2 if batch >= count else 3
    length = tiles.shape[axis]
    if count < 2 or not dims.at_most(count, length):
        return [(axis, 0, length)]
    bounds = itertools.pairwise(length * band // count for band in range(count + 1))
    return [(axis, start, end - start) for start, end in bounds]


def _convolve_tiles(
    emitter: Emitter, matrices: _Matrices, source: Tensor, kernels: Tensor, bias: Tensor | None, into: Tensor
) -> None:
    points, _, batch, *grid, inputs = source.shape

    def at_points(channels: Dim) -> Tensor:
        """A matrix for each point. A gap between them keeps a tile's entries out of each other's cache sets."""
        matrix = Tensor.fresh(FLOAT32, (*grid, channels))
        whole = Tensor.fresh(FLOAT32, (batch, points, points, matrix.size + _GAP))
        return whole.with_axes([*whole.axes[1:3], whole.axes[0], *matrix.axes])

    evaluated, products = at_points(inputs), at_points(into.shape[-1])
    _store(emitter, evaluated, _transformed(matrices.data, source))
    emitter.write_product(products, Product(evaluated, kernels, 2, 1 + len(grid)))

    values = _transformed(matrices.output, products)
    # An infinity would become NaN all over its tile. Between them the corners see every point, and report it.
    for row, column in itertools.product((0, -1), repeat=2):
        values[row][column] = Scalar("finite", FLOAT32, (values[row][column],))
    if bias is not None:
        shift = load(broadcast(bias, products.shape[2:]))
        values = [[value + shift for value in row] for row in values]
    _store(emitter, into, values)


def _evaluated_weights(emitter: Emitter, matrix: Array, weights: Tensor) -> Tensor:
    """The axes: two for the point, input channel, output channel."""
    taps = weights.permuted((2, 3, 1, 0))
    if (known := weights.array) is not None:
        evaluated = np.kron(matrix, matrix).astype(FLOAT32) @ known.reshape(-1, 9).T
        return Tensor.of_array(evaluated.reshape(len(matrix), len(matrix), *known.shape[:2]).swapaxes(2, 3))
    result = Tensor.fresh(FLOAT32, (len(matrix), len(matrix), *taps.shape[2:]), (3, 0, 1, 2))
    _store(emitter, result, _transformed(matrix, taps))
    return result


@cache
def _matrices(tile: int) -> _Matrices:
    points = np.array(_POINTS[tile], float)
    others = [np.delete(points, index) for index in range(len(points))]
    data = [np.append(np.poly(roots)[::-1], 0) for roots in others] + [np.poly(points)[::-1]]
    scales = np.array([[np.prod(point - rest)] for point, rest in zip(points, others, strict=True)])
    weights = np.vstack([np.vander(points, 3, increasing=True) / scales, np.eye(3)[-1]])
    output = np.vstack([np.vander(points, tile, increasing=True), np.eye(tile)[-1]]).T
    return _Matrices(np.array(data), weights, output)


def _transformed(matrix: Array, square: Tensor) -> list[list[Scalar]]:
    """matrix @ square @ matrix.T, over the first two axes of `square`."""
    size = matrix.shape[1]
    columns = [_apply(matrix, [load(_entry(square, row, column)) for row in range(size)]) for column in range(size)]
    return [_apply(matrix, row) for row in zip(*columns, strict=True)]


def _apply(matrix: Array, vector: Sequence[Scalar]) -> list[Scalar]:
    """The points come in opposite pairs. Written as sums and differences, each pair shares most of its work."""
    if matrix.shape[0] < matrix.shape[1]:
        results = []
        for row in matrix.tolist():
            pairs = range(1, len(row) - 1, 2)
            terms = [
                (row[i], vector[i] + vector[i + 1] if row[i] == row[i + 1] else vector[i] - vector[i + 1])
                for i in pairs
            ]
            results.append(_combination([(row[0], vector[0]), *terms, (row[-1], vector[-1])]))
        return results
    rows = [list(zip(row, vector, strict=True)) for row in matrix.tolist()]
    results = [_combination(rows[0])]
    for positive, negative in zip(rows[1:-1:2], rows[2:-1:2], strict=True):
        same, opposite = (
            _combination([a for a, b in zip(positive, negative, strict=True) if a[0] * b[0] * sign > 0])
            for sign in (1, -1)
        )
        results += [same + opposite, same - opposite]
    return [*results, _combination(rows[-1])]


def _combination(terms: Sequence[tuple[float, Scalar]]) -> Scalar:
    first, *rest = (value if factor == 1 else value * factor for factor, value in terms if factor != 0)
    return sum(rest, start=first)


def _entry(square: Tensor, row: int, column: int) -> Tensor:
    return square.with_axes(square.axes[2:], row * square.strides[0] + column * square.strides[1])


def _store(emitter: Emitter, square: Tensor, values: Sequence[Sequence[Scalar]]) -> None:
    stores = [Store(_entry(square, i, j), value) for i, row in enumerate(values) for j, value in enumerate(row)]
    emitter.loops.append(Loop(square.shape[2:], stores))
