"""Lowering of contractions: labelled axes are sorted into batch, rows, depth and columns."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from sardonyx.devices.cpu.plan.emitter import Emitter, broadcast, require, stretched
from sardonyx.devices.cpu.plan.steps import Product, load
from sardonyx.devices.cpu.plan.tensors import Tensor
from sardonyx.graph import dims
from sardonyx.graph.dims import Dim
from sardonyx.graph.dtypes import INT32
from sardonyx.graph.types import TensorType
from sardonyx.ops.kinds import Contraction

_INT16 = np.dtype(np.int16)


def contract(
    emitter: Emitter,
    kind: Contraction,
    sides: Sequence[Tensor],
    zero_points: Sequence[Tensor | None],
    output: TensorType,
) -> Tensor:
    is_quantized = all(side.dtype.kind in "iu" and side.dtype.itemsize == 1 for side in sides) and output.dtype == INT32
    if is_quantized:
        sides = _centred(emitter, sides, zero_points)
    else:
        require(sides[0].dtype == sides[1].dtype == output.dtype and output.element.kind != "b", "mixed types")

    sizes: dict[int | str, Dim] = dict(zip(kind.result, output.dims, strict=True))
    for labels, side in zip((kind.left, kind.right), sides, strict=True):
        for label, length in zip(labels, side.shape, strict=True):
            if label not in kind.result:
                sizes[label] = dims.broadcast(sizes.get(label, 1), length)
    left, right = (_strides(labels, side, sizes) for labels, side in zip((kind.left, kind.right), sides, strict=True))

    free = [label for label in kind.result if sizes[label] != 1]
    depth = [label for label in sizes if label not in kind.result and sizes[label] != 1]
    columns = [label for label in free if label not in left and label in right][-1:]
    batch = [label for label in free if label in right and label not in columns]
    rows = [label for label in free if label not in right]

    def view(side: Tensor, strides: dict[int | str, Dim], labels: Sequence[int | str], last: bool) -> Tensor:
        axes = [(sizes[label], strides.get(label, 0)) for label in labels]
        return side.with_axes([*axes, (1, 0)] if last and not columns else axes)

    left_view = view(sides[0], left, [*batch, *rows, *depth], False)
    right_view = view(sides[1], right, [*batch, *depth, *columns], True)
    if is_quantized:
        require(len(depth) == 1, "a quantized product without a depth")
        left_view, right_view = _paired(emitter, left_view, -1), _paired(emitter, right_view, -2)

    order = sorted(range(output.rank), key=lambda axis: kind.result[axis] in columns)
    result = Tensor.fresh(output.element, output.dims, order)
    into = view(result, dict(zip(kind.result, result.strides, strict=True)), [*batch, *rows, *columns], True)
    emitter.write_product(into, Product(left_view, right_view, len(batch), len(rows), is_quantized))
    return result


def _strides(labels: Sequence[int | str], side: Tensor, sizes: dict[int | str, Dim]) -> dict[int | str, Dim]:
    """The stride for each label along which `side` moves. A repeated label walks a diagonal."""
    strides: dict[int | str, Dim] = {}
    for label, axis in zip(labels, side.axes, strict=True):
        if (stride := stretched(axis, sizes[label])[1]) != 0:
            strides[label] = strides.get(label, 0) + stride
    return strides


def _centred(emitter: Emitter, sides: Sequence[Tensor], zero_points: Sequence[Tensor | None]) -> list[Tensor]:
    """Bytes less their zero points, as int16. Sums of their products in int32 are exact, with no saturation."""
    centred = []
    for index, (side, zero) in enumerate(zip(sides, zero_points, strict=True)):
        if zero is None:
            zero = Tensor.of_array(np.zeros((), side.dtype))
        elif index == 0 and len(zero.shape) == 1 and len(side.shape) > 1:
            zero = zero.with_axes([*zero.axes, (1, 0)])
        zero = broadcast(zero, side.shape)
        if (known := side.array) is not None and (known_zero := zero.array) is not None:
            centred.append(Tensor.of_array(np.subtract(known, known_zero, dtype=_INT16)))
        else:
            value = load(side).astype(_INT16) - load(zero).astype(_INT16)
            centred.append(emitter.write(Tensor.fresh(_INT16, side.shape), value))
    return centred


def _paired(emitter: Emitter, side: Tensor, axis: int) -> Tensor:
    """Every other element along `axis`, in a layout where each is followed in memory by the one left out."""
    rank = len(side.shape)
    axis %= rank
    order = [*(each for each in range(rank) if each != axis), axis]
    pairs = dims.ceil_divide(side.shape[axis], 2)
    shape = (*side.shape[:axis], pairs * 2, *side.shape[axis + 1 :])
    return emitter.arranged(emitter.padded(side, (0,) * rank, shape, 0, order), order).sliced(axis, 0, pairs, 2)
