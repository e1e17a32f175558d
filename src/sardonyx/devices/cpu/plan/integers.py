"""Products of bytes, summed in int32. They are exact: an instruction that could saturate is used only if it cannot."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from sardonyx.devices.cpu.plan.emitter import Emitter, require
from sardonyx.devices.cpu.plan.steps import Loop, Product, Store, load
from sardonyx.devices.cpu.plan.tensors import Tensor
from sardonyx.graph import dims
from sardonyx.graph.dtypes import INT32, Array

_INT16 = np.dtype(np.int16)


def write_product(emitter: Emitter, into: Tensor, product: Product, left_zero: Tensor, right_zero: Tensor) -> None:
    """The product of each side less its zero point, which has that side's shape."""
    require(len(product.left.shape) == len(into.shape), "a quantized product without a depth")
    left, right = product.left, _centred(emitter, product.right, right_zero)
    weights = right.array
    if weights is not None and left.dtype == np.uint8 and left_zero.strides[-1] == 0 and _suit_bytes(emitter, weights):
        # The left side stays as it is, and its zero point is taken out afterwards, by the weights' column sums.
        group, right = 4, Tensor.of_array(weights.astype(np.int8))
        sums = Tensor.of_array(weights.sum(-2, dtype=INT32))
        *batches, columns = sums.axes
        sums = sums.with_axes([*batches, *((size, 0) for size in into.shape[len(batches) : -1]), columns])
        excess = load(left_zero.with_axes([*left_zero.axes[:-1], (into.shape[-1], 0)])).astype(INT32) * load(sums)
    else:
        group, left, excess = 2, _centred(emitter, left, left_zero), None
    left, right = _grouped(emitter, left, -1, group), _grouped(emitter, right, -2, group)
    product = replace(product, left=left, right=right, group=group)
    value = product.result() if excess is None else product.result() - excess
    emitter.loops.append(Loop(into.shape, [Store(into, value)], product=product))


def _suit_bytes(emitter: Emitter, weights: Array) -> bool:
    """Without VNNI, two neighbouring products are summed in int16: safe for weights of seven bits, as many are."""
    if not emitter.target.has_integer_products or weights.min() < -128 or weights.max() > 127:
        return False
    pairs = np.abs(weights[..., :-1:2, :]) + np.abs(weights[..., 1::2, :])
    return emitter.target.has_vnni or int(pairs.max(initial=0)) * 255 < 2**15


def _centred(emitter: Emitter, side: Tensor, zero: Tensor) -> Tensor:
    if (known := side.array) is not None and (known_zero := zero.array) is not None:
        return Tensor.of_array(np.subtract(known, known_zero, dtype=_INT16))
    return emitter.write(Tensor.fresh(_INT16, side.shape), load(side).astype(_INT16) - load(zero).astype(_INT16))


def _grouped(emitter: Emitter, side: Tensor, axis: int, group: int) -> Tensor:
    """The first of each `group` elements along `axis`, in a layout where the others follow it in memory."""
    rank = len(side.shape)
    axis %= rank
    order = [*(each for each in range(rank) if each != axis), axis]
    groups = dims.ceil_divide(side.shape[axis], group)
    shape = (*side.shape[:axis], groups * group, *side.shape[axis + 1 :])
    return emitter.arranged(emitter.padded(side, (0,) * rank, shape, 0, order), order).sliced(axis, 0, groups, group)
