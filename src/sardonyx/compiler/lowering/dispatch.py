"""From each primitive to views and loops. After `Unknown` from here, the node is decomposed or falls back."""

from __future__ import annotations

from collections.abc import Sequence
from functools import singledispatch

from sardonyx import scalar
from sardonyx.compiler.loop_ir.steps import identity, load
from sardonyx.compiler.loop_ir.tensors import Tensor
from sardonyx.compiler.lowering import (
    contractions,
    convolutions,
    integers,
    lookups,
    maps,
    pooling,
    routines,
    transposed,
)
from sardonyx.compiler.lowering.emitter import Emitter, broadcast, layout_like, require
from sardonyx.compiler.lowering.operands import Operands
from sardonyx.compiler.lowering.reductions import reduce_axes
from sardonyx.compiler.lowering.statistics import reduce_statistic
from sardonyx.host import import_submodules
from sardonyx.ir import dims, primitives
from sardonyx.ir.dims import Dim, Shape


@singledispatch
def lower(primitive: primitives.Primitive, emitter: Emitter, operands: Operands) -> Sequence[Tensor | None]:
    """The tensors of the node's outputs."""
    raise NotImplementedError(primitive)


def _is_empty(operands: Operands, index: int) -> bool:
    return (tensor := operands.optional(index)) is not None and 0 in tensor.shape


@lower.register
def _map(primitive: primitives.Map, emitter: Emitter, operands: Operands) -> Sequence[Tensor | None]:
    space = operands.output.dims
    used = [(result, output) for result, output in zip(primitive.results, operands.outputs, strict=False) if output]
    require(all(output.shape == space and output.dtype == result.dtype for result, output in used), "mixed outputs")
    tensors = iter(maps.compute(emitter, [result for result, _ in used], operands.__getitem__, space))
    return [next(tensors) if output else None for output in operands.outputs]


@lower.register
def _reshaping(primitive: primitives.Reshaping, emitter: Emitter, operands: Operands) -> Sequence[Tensor | None]:
    return [emitter.reshaped(operands[0], operands.output.dims)]


@lower.register
def _view(primitive: primitives.View, emitter: Emitter, operands: Operands) -> Sequence[Tensor | None]:
    source, pairs = operands[0], zip(primitive.outputs, operands.outputs, strict=False)
    views = [_sliced(source, slices, output.dims) if output else None for slices, output in pairs]
    order = [each.axis for each in primitive.outputs[0] if each]
    is_transpose = sorted(order) == [*range(len(source.shape))] and views == [source.permuted(order)]
    if is_transpose and source in emitter.finer:
        emitter.finer[source.permuted(order)] = emitter.finer[source].permuted(order)
    return views


def _sliced(source: Tensor, slices: Sequence[primitives.AxisSlice | None], shape: Shape) -> Tensor:
    axes: list[tuple[Dim, Dim]] = []
    shift: Dim = 0
    for each, length in zip(slices, shape, strict=True):
        if each is None or source.shape[each.axis] == 1:
            axes.append((length, 0))
            continue
        whole, stride = source.axes[each.axis]
        first, last = each.start, each.start + (length - 1) * each.step
        low, high = (first, last) if each.step > 0 else (last, first)
        if (length, each.start, each.step) != (whole, 0, 1) and not (
            dims.at_most(0, low) and dims.at_most(high + 1, whole)
        ):
            require(dims.equal(whole, 1), "the bounds of a view")
            stride = 0
        axes.append((length, stride * each.step))
        shift += first * stride
    return source.with_axes(axes, shift)


@lower.register
def _reduction(
    primitive: primitives.Reduction | primitives.Statistic, emitter: Emitter, operands: Operands
) -> Sequence[Tensor | None]:
    if isinstance(primitive, primitives.Reduction) and _is_empty(operands, 0):
        output = operands.output
        start = scalar.constant(identity(primitive.combine, output.element), output.element)
        return [emitter.write(Tensor.fresh(output.element, output.dims), start)]
    source = operands[0]
    require(source.dtype == operands.output.dtype, "a reduction that changes type")
    axes = primitive.axes
    if finer := emitter.finer.get(source):
        source, axes = finer.view, tuple(axis for axis, owner in enumerate(finer.owners) if owner in axes)
    if isinstance(primitive, primitives.Statistic):
        result = reduce_statistic(emitter, primitive, source, axes)
    else:
        result = reduce_axes(emitter, source, axes, primitive.combine)
    return [emitter.reshaped(result, operands.output.dims)]


@lower.register
def _lookup(primitive: primitives.Lookup, emitter: Emitter, operands: Operands) -> Sequence[Tensor | None]:
    data, indices, output = operands[0], operands[1], operands.output
    narrow = data.buffer.narrow
    if narrow is None or not emitter.capabilities.converts_float16:
        return [lookups.gather(emitter, primitive, data, indices, output.dims)]
    rows = lookups.gather(emitter, primitive, data._replace(buffer=narrow), indices, output.dims)
    return [emitter.mapped(rows, lambda each: each.astype(data.dtype))]


@lower.register
def _scatter(primitive: primitives.Scatter, emitter: Emitter, operands: Operands) -> Sequence[Tensor | None]:
    if _is_empty(operands, 1) and _is_empty(operands, 2):
        return [operands[0]]
    return [lookups.scatter(emitter, primitive, operands[0], operands[1], operands[2])]


@lower.register
def _routine(primitive: primitives.Routine, emitter: Emitter, operands: Operands) -> Sequence[Tensor | None]:
    import_submodules(routines.__name__)
    return routines.lower_routine(primitive, emitter, operands)


@lower.register
def _concatenation(
    primitive: primitives.Concatenation, emitter: Emitter, operands: Operands
) -> Sequence[Tensor | None]:
    shape = operands.output.dims
    parts = [part for part in map(operands.optional, range(operands.count)) if part and 0 not in part.shape]
    if len(parts) == 1:
        return [broadcast(parts[0], shape)]
    result = Tensor.fresh(operands.output.element, shape, layout_like(parts, len(shape)))
    start: Dim = 0
    for part in parts:
        into = result.sliced(primitive.axis, start, part.shape[primitive.axis])
        emitter.write(into, load(broadcast(part, into.shape)))
        start += part.shape[primitive.axis]
    require(dims.equal(start, shape[primitive.axis]), "the length of a concatenation")
    return [result]


@lower.register
def _padding(primitive: primitives.Padding, emitter: Emitter, operands: Operands) -> Sequence[Tensor | None]:
    source = operands[0]
    return [emitter.padded(source, primitive.before, operands.output.dims, primitive.fill, source.memory_order())]


@lower.register
def _contraction(primitive: primitives.Contraction, emitter: Emitter, operands: Operands) -> Sequence[Tensor | None]:
    zero_points = [None if index is None else operands.optional(index) for index in primitive.zero_points]
    return [contractions.contract(emitter, primitive, (operands[0], operands[1]), zero_points, operands.output)]


@lower.register
def _convolution(primitive: primitives.Convolution, emitter: Emitter, operands: Operands) -> Sequence[Tensor | None]:
    require(operands[0].dtype == operands.output.dtype, "a convolution that changes type")
    convolve = transposed.convolve_transposed if primitive.transposed else convolutions.convolve
    return [convolve(emitter, primitive, operands[0], operands[1], operands.optional(2), operands.output.dims)]


@lower.register
def _integer_convolution(
    primitive: primitives.IntegerConvolution, emitter: Emitter, operands: Operands
) -> Sequence[Tensor | None]:
    zero_points = operands.optional(2), operands.optional(3)
    return [integers.convolve(emitter, primitive, operands[0], operands[1], zero_points, operands.output.dims)]


@lower.register
def _pooling(primitive: primitives.Pooling, emitter: Emitter, operands: Operands) -> Sequence[Tensor | None]:
    require(not any(operands.outputs[1:]), "the indices of a pooling")
    return [pooling.pool(emitter, primitive, operands[0], operands.output.dims)]
