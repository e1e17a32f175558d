"""Winograd's convolution for 3x3 kernels, as three ordinary steps.

Tiles of the input and the kernels are taken as polynomials and evaluated at a few points. There, a convolution
is one GEMM for each point, and interpolation gives the output tiles. With 4x4 outputs from 6x6
points that is a quarter of the multiplications, for about ten times the rounding error.

With a dilation, the pixels that lie so far apart form images of their own, the *phases*, which are convolved plainly.

A last step repairs the tiles that hold an outlier, an infinity or a NaN; see `WinogradRepair`.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from sardonyx import scalar
from sardonyx.compiler.loop_ir.steps import GemmOp, LoopNest, RoutineStep, Store, fusable_multiply, load
from sardonyx.compiler.loop_ir.tensors import Tensor, nominal
from sardonyx.compiler.lowering.emitter import Emitter, broadcast
from sardonyx.compiler.lowering.images import channels_last
from sardonyx.compiler.lowering.size_classes import choose_by_size, typical_pixels
from sardonyx.ir import dims
from sardonyx.ir.dims import Dim, Shape
from sardonyx.ir.dtypes import FLOAT32, Array
from sardonyx.ir.primitives import Convolution, Window
from sardonyx.ir.routines.winograd_repair import WinogradRepair
from sardonyx.ir.types import static
from sardonyx.scalar import Scalar

#: For each size of output tile, the points besides infinity. Ones near 1 in size keep the error small.
_POINTS = {2: (0, 1, -1), 4: (0, 5 / 8, -5 / 8, 3 / 2, -3 / 2)}
_CHANNELS_LAST = channels_last(4)
_GAP = 48
#: Weights must be smaller than this, so that no transform overflows on a pixel whose energy is finite.
_LARGEST_WEIGHT = 1e10


class _Matrices(NamedTuple):
    data: Array
    weights: Array
    output: Array


def best_tile(emitter: Emitter, primitive: Convolution, weights: Tensor, shape: Shape) -> int | None:
    """The size of output tile that would be fastest, or None if a direct convolution would be."""
    is_plain = primitive.groups == 1 and primitive.window.strides == (1, 1)
    if not is_plain or weights.shape[2:] != (3, 3) or weights.dtype != FLOAT32:
        return None
    tuning, pixels = emitter.tuning, (shape[0], *shape[2:])
    outputs, inputs = nominal(shape[1]), nominal(weights.shape[1])
    preparing = 0 if weights.is_constant else tuning.weight_transform_cost

    def cost(sizes: Sequence[float], tile: int | None) -> float:
        batch, height, width = sizes
        if tile is None:
            return 0.85 * 9 * inputs * outputs * (max(batch * height * width, tuning.weight_fetch_cost) + preparing / 2)
        spans = zip((height, width), primitive.window.dilations, strict=True)
        tiles = batch * math.prod(math.ceil(length / (tile * dilation)) * dilation for length, dilation in spans)
        products = inputs * outputs * (max(tiles, tuning.weight_fetch_cost) + preparing)
        return (tile + 2) ** 2 * (products + tiles * (inputs + outputs) * tuning.transform_cost)

    def cheapest(open_size: int) -> int | None:
        return min((None, *_POINTS), key=partial(cost, typical_pixels(pixels, open_size)))

    tile = choose_by_size(dims.product(each for each in pixels if not isinstance(each, int)), cheapest)
    if tile and weights.is_constant and not _channel_peaks(weights.evaluate()).max() < _LARGEST_WEIGHT:
        return None
    return tile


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
    scales = _channel_scales(weights)
    for band in _bands(emitter, source, outputs) if weights.is_constant else [(2, 0, batch)]:
        _convolve_tiles(emitter, matrices, source.sliced(*band), kernels, bias, into.sliced(*band))
        axis, start, count = band
        if axis == 2:
            image, part, used = padded.sliced(0, start, count), result.sliced(0, start, count), shape[2:]
        else:
            top, rows = start * tile * tall, count * tile * tall
            image, part, used = (
                padded.sliced(2, top, rows + 2 * tall),
                result.sliced(2, top, rows),
                (shape[2] - top, shape[3]),
            )
        repair = WinogradRepair(tile, window.dilations)
        emitter.steps.append(RoutineStep(repair, [image, scales, weights, bias, part], [part], used))
    return result.sliced(2, 0, shape[2]).sliced(3, 0, shape[3])


def _bands(emitter: Emitter, tiles: Tensor, outputs: Dim) -> list[tuple[int, Dim, Dim]]:
    """Slices of the batch or of the rows, each so small that its transformed tiles stay in cache."""
    tuning, (points, _, batch, *grid, inputs) = emitter.tuning, tiles.shape
    tile_bytes = 4 * static(points) ** 2 * nominal(inputs + outputs)

    def band_count(tile_count: int) -> int:
        size = tile_count * tile_bytes
        wanted = max(min(size // tuning.band_bytes, tuning.cheap_bands), size // tuning.max_band_bytes)
        return max(min(wanted, tile_count // tuning.min_band_tiles, tuning.max_bands), 1)

    count = choose_by_size(batch * dims.product(grid), band_count)
    axis = 2 if dims.at_most(count, batch) else 3
    length = tiles.shape[axis]
    if count == 1 or not dims.at_most(count, length):
        return [(2, 0, batch)]
    bounds = itertools.pairwise(length * band // count for band in range(count + 1))
    return [(axis, start, end - start) for start, end in bounds]


def _channel_scales(weights: Tensor) -> Tensor | None:
    """How much each input channel counts. One of large numbers and small weights must not hide another's outlier."""
    if not weights.is_constant:
        return None

    def relative_peaks(known: Array) -> Array:
        peaks = _channel_peaks(known)
        return np.maximum(peaks / (peaks.max() or 1), np.float32(1e-6))

    return Tensor.derived("channel scales", relative_peaks, [weights], FLOAT32, weights.shape[1:2])


def _channel_peaks(weights: Array) -> Array:
    return np.asarray(np.maximum(weights.max(axis=0), -weights.min(axis=0)).max(axis=(1, 2)))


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
    emitter.write_gemm(products, GemmOp(evaluated, kernels, 2, 1 + len(grid)))

    values = _transformed(matrices.output, products)
    if bias is not None:
        shift = load(broadcast(bias, products.shape[2:]))
        values = [[value + shift for value in row] for row in values]
    _store(emitter, into, values)


def _evaluated_weights(emitter: Emitter, matrix: Array, weights: Tensor) -> Tensor:
    """The axes: two for the point, input channel, output channel."""
    taps = weights.permuted((2, 3, 1, 0))
    shape = (len(matrix), len(matrix), *taps.shape[2:])
    if weights.is_constant:
        transform = np.kron(matrix, matrix).astype(FLOAT32)
        by_output = (*shape[:2], *weights.shape[:2])
        evaluated = Tensor.derived(
            ("winograd", len(matrix)),
            lambda known: (transform @ known.reshape(-1, 9).T).reshape(*shape[:2], *known.shape[:2]),
            [weights],
            FLOAT32,
            by_output,
        )
        return evaluated.permuted((0, 1, 3, 2))
    result, values = Tensor.fresh(FLOAT32, shape, (3, 0, 1, 2)), _transformed(matrix, taps)
    every_tap = values[1][1]
    values[1][1] = Scalar("finite", FLOAT32, (scalar.where(abs(every_tap) < _LARGEST_WEIGHT, every_tap, math.inf),))
    _store(emitter, result, values)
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
    """A chain of fused multiply-adds. It starts from a term whose factor is 1, if there is one."""
    (factor, first), *rest = sorted((term for term in terms if term[0] != 0), key=lambda term: term[0] != 1)
    total = first if factor == 1 else first * factor
    for factor, value in rest:
        total = (value if factor == 1 else fusable_multiply(value, scalar.constant(factor, FLOAT32))) + total
    return total


def _entry(square: Tensor, row: int, column: int) -> Tensor:
    return square.with_axes(square.axes[2:], row * square.strides[0] + column * square.strides[1])


def _store(emitter: Emitter, square: Tensor, values: Sequence[Sequence[Scalar]]) -> None:
    stores = [Store(_entry(square, i, j), value) for i, row in enumerate(values) for j, value in enumerate(row)]
    emitter.steps.append(LoopNest(square.shape[2:], stores))
