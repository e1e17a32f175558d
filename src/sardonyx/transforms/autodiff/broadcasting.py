"""The gradient of broadcasting: a sum over the axes along which a value was repeated."""

from __future__ import annotations

import numpy as np

from sardonyx.ir import dims
from sardonyx.ir.builder import Builder, Value


def unbroadcast(b: Builder, grad: Value, operand: Value) -> Value:
    """`grad`, whose shape `operand` broadcasts to, summed down to the shape of `operand`."""
    if operand.tensor.shape == ():
        return grad if grad.tensor.shape == () else b.ReduceSum(grad, keepdims=0)
    if grad.tensor.shape is None or operand.tensor.shape is None:
        return _with_unknown_ranks(b, grad, operand)
    added = grad.rank - operand.rank
    repeated = list(range(added))
    undecided: list[int] = []
    for axis, (own, full) in enumerate(zip(operand.dims, grad.dims[added:], strict=True), added):
        if own == full or full == 1 or dims.equal(own, 1) is False:
            continue
        (repeated if own == 1 else undecided).append(axis)
    if undecided:
        return _with_undecided_axes(b, grad, operand, repeated, undecided)
    if not repeated:
        return grad
    if len(repeated) == added or not added:
        return b.ReduceSum(grad, repeated, keepdims=not added)
    return b.Unsqueeze(b.ReduceSum(grad, repeated, keepdims=0), [axis - added for axis in repeated[added:]])


def _with_undecided_axes(b: Builder, grad: Value, operand: Value, repeated: list[int], undecided: list[int]) -> Value:
    """Each axis whose size is either 1 or the full one is split in two: (full, 1) or (1, full).

    The first of the two is then summed in either case, so a compiler sees constant axes and no branch. Its size is
    written as a quotient, which stays one term when all the sizes are multiplied.
    """
    sizes: list[Value] = []
    summed = []
    for axis in range(grad.rank):
        size = b.size(grad, axis)
        if axis in repeated or axis in undecided:
            summed.append(len(sizes))
        if axis in undecided:
            own = b.size(operand, axis - grad.rank)
            sizes.append(size / b.Max(own, 1))
            size = own
        sizes.append(size)
    total = b.ReduceSum(b.Reshape(grad, sizes, allowzero=1), summed, keepdims=0)
    return b.Reshape(total, b.shape(operand), allowzero=1)


def _with_unknown_ranks(b: Builder, grad: Value, operand: Value) -> Value:
    own = b.shape(operand)
    added = b.Shape(b.shape(grad)) - b.Shape(own)
    padded = b.Concat(b.Expand(np.ones(1, np.int64), added), own, axis=0)
    axes = b.Squeeze(b.NonZero(b.Equal(padded, 1)), [0])
    return b.Reshape(b.ReduceSum(grad, axes, noop_with_empty_axes=1), own, allowzero=1)
