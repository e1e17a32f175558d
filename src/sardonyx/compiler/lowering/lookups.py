"""Lowering of gathers and scatters: loads and stores at an offset that a checked index gives."""

from __future__ import annotations

import numpy as np

from sardonyx import scalar
from sardonyx.compiler.loop_ir.steps import LoopNest, Store, load, size
from sardonyx.compiler.loop_ir.tensors import COUNTING, Tensor, nominal
from sardonyx.compiler.lowering.emitter import Emitter, broadcast, require, stretched
from sardonyx.ir import dims
from sardonyx.ir.dims import Dim, Shape
from sardonyx.ir.dtypes import INT64, Array
from sardonyx.ir.primitives import Lookup, Scatter
from sardonyx.scalar import Scalar

#: So many constant indices are checked at compile time. More would slow compiling down.
_MAX_CHECKED_INDICES = 1 << 16


def gather(emitter: Emitter, primitive: Lookup, data: Tensor, indices: Tensor, space: Shape) -> Tensor:
    must_transpose = emitter.is_delivering and data.memory_order() != sorted(data.memory_order())
    if must_transpose and dims.at_most(2 * data.size, dims.product(space)):
        data = emitter.shared_copy(data, range(len(data.shape)))  # An image is transposed before it is enlarged.
    start, offset = _addresses(primitive, data, indices, space)
    if offset is None:
        return start
    # The output keeps the data's layout, with the axes of the indices where the indexed axis was.
    indexed = next(
        stride for stride, source in zip(data.strides, primitive.data, strict=True) if not isinstance(source, int)
    )
    guide = start.with_axes((length, indexed if stride == 0 else stride) for length, stride in start.axes)
    if len(data.shape) == 1 and indices.shape == space:  # A function of each index, which keeps their layout.
        guide = indices
    return emitter.write(Tensor.fresh(data.dtype, space, guide.memory_order()), load(start, offset))


def scatter(emitter: Emitter, primitive: Scatter, data: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    if data.dtype.kind == "b" and primitive.combine in ("add", "multiply"):
        primitive = Scatter(primitive.lookup, "maximum" if primitive.combine == "add" else "minimum")
    if _is_sparse(emitter, primitive.lookup, data, updates):
        return _scatter_sparsely(emitter, primitive, data, indices, updates)
    # Among the axes of the indices, the order decides which write is the last. Into a constant, such as
    # a gradient's zeros, the others go as the updates lie.
    lookup, indexing = primitive.lookup, iter(sorted(primitive.lookup.indices))
    order = [next(indexing) if axis in lookup.indices else axis for axis in updates.memory_order()]
    positions = [order.index(source) if isinstance(source, int) else -1 for source in lookup.data]
    layout = None if any(data.strides) else sorted(range(len(positions)), key=positions.__getitem__)
    result = emitter.write(Tensor.fresh(data.dtype, data.shape, layout), load(data))
    loop = _storing(*_addresses(lookup, result, indices, updates.shape), load(updates), primitive.combine)
    emitter.steps.append(loop if layout is None else loop.viewed(lambda tensor: tensor.permuted(order)))
    return result


def _is_sparse(emitter: Emitter, lookup: Lookup, data: Tensor, updates: Tensor) -> bool:
    """Whether a few whole rows go into a tensor of equal rows, as they go into zeros for an embedding's gradient."""
    rank, row = len(lookup.indices), data.shape[1:]
    by_rows = lookup.indices == tuple(range(rank)) and lookup.data[1:] == tuple(range(rank, rank + len(row)))
    return (
        by_rows
        and not isinstance(lookup.data[0], int)
        and updates.shape[rank:] == row
        and data.strides[0] == 0
        and nominal(dims.product(row)) >= emitter.tuning.sparse_row
        and bool(dims.at_most(emitter.tuning.sparse_ratio * updates.size, data.size))
    )


def _scatter_sparsely(emitter: Emitter, primitive: Scatter, data: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    """The rows that change lie in a small table, after one that stands for all others.

    The result is a lookup in that table. Its readers can do that themselves, and then it is never stored.
    """
    rank, row = len(primitive.lookup.indices), data.shape[1:]
    numbers = Tensor.fresh(INT64, updates.shape[:rank])
    table = Tensor.fresh(data.dtype, (numbers.size + 1, *row))
    emitter.write(table, load(broadcast(data.sliced(0, 0, 1), table.shape)))
    # Of the updates to one row, the last gives its number to the entry in which they all meet.
    entries = emitter.write(Tensor.fresh(INT64, data.shape[:1]), scalar.constant(0, INT64))
    entry = Lookup(primitive.lookup.data[:1], primitive.lookup.indices)
    number = load(numbers._replace(buffer=COUNTING, offset=1))
    emitter.steps.append(_storing(*_addresses(entry, entries, indices, numbers.shape), number, None))

    def in_table(space: Shape, entry: Scalar) -> tuple[Tensor, Scalar]:
        return broadcast(table.sliced(0, 0, 1), space), entry * size(table.strides[0] * table.dtype.itemsize, space)

    address = in_table(updates.shape, load(*_addresses(entry, entries, indices, updates.shape)))
    emitter.steps.append(_storing(*address, load(updates), primitive.combine))
    own_entry = load(entries.with_axes([*entries.axes, *((length, 0) for length in row)]))
    return emitter.write(Tensor.fresh(data.dtype, data.shape), load(*in_table(data.shape, own_entry)))


def _storing(start: Tensor, offset: Scalar | None, value: Scalar, combine: str | None) -> LoopNest:
    return LoopNest(
        start.shape, [Store(start, value, scalar.constant(0, INT64) if offset is None else offset, combine)]
    )


def _addresses(primitive: Lookup, data: Tensor, indices: Tensor, space: Shape) -> tuple[Tensor, Scalar | None]:
    """Where each point of `space` lies in `data`: a view, and bytes to add if strides cannot express the indices."""
    strides: list[Dim] = [0] * len(space)
    index_axes: list[tuple[Dim, Dim]] = [(length, 0) for length in space]
    for axis, own in zip(primitive.indices, indices.axes, strict=False):
        index_axes[axis] = stretched(own, space[axis])
    shift: Dim = 0
    offset = None
    for source, (length, stride) in zip(primitive.data, data.axes, strict=True):
        if isinstance(source, int):
            require(dims.at_most(space[source], length), "the bounds of a lookup")
            strides[source] += stride
            continue
        spread = indices.with_axes(index_axes, (source.component or 0) * indices.strides[-1] if source.component else 0)
        index = load(spread)
        if isinstance(known := index.detail, int):
            known = known + length if known < 0 else known
            require(dims.at_most(0, known) and dims.at_most(known + 1, length), "an index out of range")
            shift += known * stride
            continue
        checked = index.astype(INT64)
        if (table := _valid_constants(spread, length)) is None:
            checked = Scalar("index", INT64, (checked, size(length, space)))
        elif (steps := _even_steps(table)) is not None:
            shift += int(table.flat[0]) * stride
            strides = [each + step * stride for each, step in zip(strides, steps, strict=True)]
            continue
        term = checked * size(stride * data.dtype.itemsize, space)
        offset = term if offset is None else offset + term
    return data.with_axes(zip(space, strides, strict=True), shift), offset


def _valid_constants(indices: Tensor, length: Dim) -> Array | None:
    """The distinct indices, if they are few, constant and between 0 and `length`. Then no kernel checks them."""
    indices = indices.distinct()
    if not indices.is_constant or nominal(indices.size) > _MAX_CHECKED_INDICES:
        return None
    table = indices.evaluate().astype(INT64)
    return table if table.min() >= 0 and dims.at_most(int(table.max()) + 1, length) else None


def _even_steps(table: Array) -> list[int] | None:
    """The difference of neighbours along each axis, if it is the same everywhere. Such a lookup is a slice."""
    differences = [np.unique(np.diff(table, axis=axis)) for axis in range(table.ndim)]
    return None if any(len(each) > 1 for each in differences) else [int(each.sum()) for each in differences]
