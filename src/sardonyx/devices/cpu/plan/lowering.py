"""From each kind of operator to views and loops. `Unknown` from here sends a node to its next best way."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import singledispatch

from sardonyx import scalar
from sardonyx.devices.cpu.plan import contractions, maps, windows
from sardonyx.devices.cpu.plan.emitter import Emitter, broadcast, layout_like, require, stretched
from sardonyx.devices.cpu.plan.reductions import reduce_axes
from sardonyx.devices.cpu.plan.steps import Loop, Store, load, size
from sardonyx.devices.cpu.plan.tensors import Tensor
from sardonyx.graph import dims
from sardonyx.graph.dims import Dim, Shape
from sardonyx.graph.dtypes import INT64
from sardonyx.graph.types import TensorType
from sardonyx.ops import kinds
from sardonyx.scalar.expression import Scalar

#: The tensor for an input of the node, or None if it is absent. Inputs that are never asked for may be of any type.
Inputs = Callable[[int], Tensor | None]


class Operands:
    """A node's inputs as tensors, and the types that its outputs must have."""

    def __init__(self, fetch: Inputs, count: int, outputs: Sequence[TensorType | None]) -> None:
        self.optional, self.count, self.outputs = fetch, count, outputs

    def __getitem__(self, index: int) -> Tensor:
        tensor = self.optional(index)
        assert tensor is not None
        require(0 not in tensor.shape, "an empty input")
        return tensor

    @property
    def output(self) -> TensorType:
        return next(filter(None, self.outputs))


@singledispatch
def lower(kind: kinds.Kind, emitter: Emitter, operands: Operands) -> Sequence[Tensor | None]:
    """The tensors of the node's outputs."""
    raise NotImplementedError(kind)


@lower.register
def _map(kind: kinds.Map, emitter: Emitter, operands: Operands) -> Sequence[Tensor | None]:
    space = operands.output.dims
    used = [(result, output) for result, output in zip(kind.results, operands.outputs, strict=False) if output]
    require(all(output.shape == space and output.dtype == result.dtype for result, output in used), "mixed outputs")
    tensors = iter(maps.compute(emitter, [result for result, _ in used], operands.__getitem__, space))
    return [next(tensors) if output else None for output in operands.outputs]


@lower.register
def _reshaping(kind: kinds.Reshaping, emitter: Emitter, operands: Operands) -> Sequence[Tensor | None]:
    return [emitter.reshaped(operands[0], operands.output.dims)]


@lower.register
def _view(kind: kinds.View, emitter: Emitter, operands: Operands) -> Sequence[Tensor | None]:
    pairs = zip(kind.outputs, operands.outputs, strict=False)
    return [_walked(operands[0], walks, output.dims) if output else None for walks, output in pairs]


def _walked(source: Tensor, walks: Sequence[kinds.Walk | None], shape: Shape) -> Tensor:
    axes: list[tuple[Dim, Dim]] = []
    shift: Dim = 0
    for walk, length in zip(walks, shape, strict=True):
        if walk is None or source.shape[walk.axis] == 1:
            axes.append((length, 0))
            continue
        whole, stride = source.axes[walk.axis]
        first, last = walk.start, walk.start + (length - 1) * walk.step
        low, high = (first, last) if walk.step > 0 else (last, first)
        if (length, walk.start, walk.step) != (whole, 0, 1) and not (
            dims.at_most(0, low) and dims.at_most(high + 1, whole)
        ):
            require(dims.equal(whole, 1), "the bounds of a view")
            stride = 0
        axes.append((length, stride * walk.step))
        shift += first * stride
    return source.with_axes(axes, shift)


@lower.register
def _reduction(kind: kinds.Reduction, emitter: Emitter, operands: Operands) -> Sequence[Tensor | None]:
    source = operands[0]
    require(source.dtype == operands.output.dtype, "a reduction that changes type")
    axes = kind.axes
    if finer := emitter.finer.get(source):
        source, axes = finer.view, tuple(axis for axis, owner in enumerate(finer.owners) if owner in axes)
    return [emitter.reshaped(reduce_axes(emitter, source, axes, kind.combine), operands.output.dims)]


@lower.register
def _lookup(kind: kinds.Lookup, emitter: Emitter, operands: Operands) -> Sequence[Tensor | None]:
    data, space = operands[0], operands.output.dims
    start, offset = _places(kind, data, operands[1], space)
    if offset is None:
        return [start]
    # The output keeps the data's layout, with the axes of the indices where the indexed axis was.
    indexed = next(
        stride for stride, source in zip(data.strides, kind.data, strict=True) if not isinstance(source, int)
    )
    guide = start.with_axes((length, indexed if stride == 0 else stride) for length, stride in start.axes)
    return [emitter.write(Tensor.fresh(data.dtype, space, guide.memory_order()), load(start, offset))]


@lower.register
def _scatter(kind: kinds.Scatter, emitter: Emitter, operands: Operands) -> Sequence[Tensor | None]:
    data, updates = operands[0], operands[2]
    require(data.dtype.kind != "b" or kind.combine is None, "combining booleans")
    result = emitter.write(Tensor.fresh(data.dtype, data.shape), load(data))
    start, offset = _places(kind.places, result, operands[1], updates.shape)
    store = Store(start, load(updates), scalar.constant(0, INT64) if offset is None else offset, kind.combine)
    emitter.loops.append(Loop(updates.shape, [store]))
    return [result]


def _places(kind: kinds.Lookup, data: Tensor, indices: Tensor, space: Shape) -> tuple[Tensor, Scalar | None]:
    """Where each point of `space` lies in `data`: a view, and the bytes to add if the indices are not constant."""
    strides: list[Dim] = [0] * len(space)
    index_axes: list[tuple[Dim, Dim]] = [(length, 0) for length in space]
    for axis, own in zip(kind.indices, indices.axes, strict=False):
        index_axes[axis] = stretched(own, space[axis])
    shift: Dim = 0
    offset = None
    for source, (length, stride) in zip(kind.data, data.axes, strict=True):
        if isinstance(source, int):
            require(dims.at_most(space[source], length), "the bounds of a lookup")
            strides[source] = stride
            continue
        index = load(
            indices.with_axes(index_axes, (source.component or 0) * indices.strides[-1] if source.component else 0)
        )
        if isinstance(known := index.detail, int):
            known = known + length if known < 0 else known
            require(dims.at_most(0, known) and dims.at_most(known + 1, length), "an index out of range")
            shift += known * stride
            continue
        checked = Scalar("index", INT64, (index.astype(INT64), size(length, space)))
        term = checked * size(stride * data.dtype.itemsize, space)
        offset = term if offset is None else offset + term
    return data.with_axes(zip(space, strides, strict=True), shift), offset


@lower.register
def _concatenation(kind: kinds.Concatenation, emitter: Emitter, operands: Operands) -> Sequence[Tensor | None]:
    shape = operands.output.dims
    parts = [part for part in map(operands.optional, range(operands.count)) if part and 0 not in part.shape]
    if len(parts) == 1:
        return [broadcast(parts[0], shape)]
    result = Tensor.fresh(operands.output.element, shape, layout_like(parts, len(shape)))
    start: Dim = 0
    for part in parts:
        into = result.sliced(kind.axis, start, part.shape[kind.axis])
        emitter.write(into, load(broadcast(part, into.shape)))
        start += part.shape[kind.axis]
    require(dims.equal(start, shape[kind.axis]), "the length of a concatenation")
    return [result]


@lower.register
def _padding(kind: kinds.Padding, emitter: Emitter, operands: Operands) -> Sequence[Tensor | None]:
    source = operands[0]
    return [emitter.padded(source, kind.before, operands.output.dims, kind.fill, source.memory_order())]


@lower.register
def _contraction(kind: kinds.Contraction, emitter: Emitter, operands: Operands) -> Sequence[Tensor | None]:
    zero_points = [None if index is None else operands.optional(index) for index in kind.zero_points]
    return [contractions.contract(emitter, kind, (operands[0], operands[1]), zero_points, operands.output)]


@lower.register
def _convolution(kind: kinds.Convolution, emitter: Emitter, operands: Operands) -> Sequence[Tensor | None]:
    require(operands[0].dtype == operands.output.dtype, "a convolution that changes type")
    convolve = windows.convolve_transposed if kind.transposed else windows.convolve
    return [convolve(emitter, kind, operands[0], operands[1], operands.optional(2), operands.output.dims)]


@lower.register
def _pooling(kind: kinds.Pooling, emitter: Emitter, operands: Operands) -> Sequence[Tensor | None]:
    require(not any(operands.outputs[1:]), "the indices of a pooling")
    return [windows.pool(emitter, kind, operands[0], operands.output.dims)]
