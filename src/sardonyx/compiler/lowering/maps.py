"""Lowering of element-wise math: one loop, in a layout that suits its operands."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from sardonyx.compiler.loop_ir.steps import LoopNest, Store, load, size
from sardonyx.compiler.loop_ir.tensors import Tensor, count_of, nominal
from sardonyx.compiler.lowering.emitter import Emitter, broadcast, layout_like
from sardonyx.compiler.options import Capabilities
from sardonyx.ir import dims
from sardonyx.ir.dims import Shape
from sardonyx.ir.dtypes import FLOAT16, FLOAT64
from sardonyx.ir.narrow import BYTE_CODED, NARROW_FLOATS
from sardonyx.ir.scalar import Scalar, ordered, substitute
from sardonyx.ir.types import Unknown


def compute(
    emitter: Emitter, results: Sequence[Scalar], operand: Callable[[int], Tensor], shape: Shape
) -> list[Tensor]:
    """A tensor of `shape` for each of `results`, whose arguments `operand` gives."""
    arguments: dict[object, Tensor] = {}
    has_positions = False
    for each in ordered(results):
        if not _is_computable(each, emitter.capabilities):
            raise Unknown(f"arithmetic in {each.dtype}")
        has_positions |= each.operation == "position"
        if each.operation == "argument":
            assert isinstance(each.detail, int)
            arguments[each.detail] = broadcast(operand(each.detail), shape)

    space = shape
    views = () if has_positions or not emitter.finer else map(emitter.finer.get, arguments.values())
    finer = next(filter(None, views), None)
    if finer:
        space = finer.view.shape
        for index, tensor in arguments.items():
            own = emitter.finer.get(tensor)
            arguments[index] = own.view if own and own.view.shape == space else finer.split(tensor)
    order = layout_like(list(arguments.values()), len(space))
    arguments = {index: _suited(emitter, tensor, order) for index, tensor in arguments.items()}

    def replacement(leaf: Scalar) -> Scalar:
        if leaf.operation == "position":
            assert isinstance(leaf.detail, int)
            return load(count_of(space, axis=leaf.detail))
        if leaf.operation != "argument":
            return leaf
        buffer = arguments[leaf.detail].buffer
        if buffer.symbolic is not None and buffer.size == 1:
            return size(buffer.symbolic[0], space).astype(leaf.dtype)
        return load(arguments[leaf.detail])

    stores = [Store(Tensor.fresh(value.dtype, space, order), value) for value in substitute(results, replacement)]
    emitter.steps.append(LoopNest(space, stores))
    return [emitter.reshaped(store.tensor, shape) if finer else store.tensor for store in stores]


def _is_computable(expression: Scalar, capabilities: Capabilities) -> bool:
    """Narrow floats are only converted to and from. `narrow_floats` converts float64, which must be rounded once."""
    types = [expression.dtype, *[each.dtype for each in expression.operands]]
    if expression.operation in ("bitcast", "constant"):
        return capabilities.element_types.issuperset(types)
    if not BYTE_CODED.isdisjoint(types):
        return expression.operation == "argument" and expression.dtype in capabilities.element_types
    if any(each in NARROW_FLOATS for each in types):
        can_convert = capabilities.converts_float16 or FLOAT16 not in types
        return expression.operation == "cast" and FLOAT64 not in types and can_convert
    return expression.dtype in capabilities.element_types


def _suited(emitter: Emitter, tensor: Tensor, order: Sequence[int]) -> Tensor:
    """`tensor`, or a copy of it that a loop in `order` reads in whole vectors.

    A transposed operand, such as a bias that all layers of attention share, is transposed once for all its readers;
    with only one, fusion removes the copy again. A small one that stands still along a short innermost axis, such
    as the mean of a group of channels, is spelled out along it, so that this axis merges with the next.
    """
    if tensor.strides and tensor.strides[order[-1]] == 1:
        return tensor
    axes = [axis for axis in order if tensor.shape[axis] != 1]
    if len(axes) < 2:
        return tensor
    *_, outer, inner = axes
    length, stride = tensor.shape[inner], tensor.strides[inner]
    repeating = [axis for axis in axes[:-1] if tensor.strides[axis] == 0]
    if stride == 0:
        is_short = isinstance(length, int) and length < 2 * emitter.capabilities.lanes and outer not in repeating
        reuse = nominal(dims.product(tensor.shape[axis] for axis in repeating))
        needs_copy = is_short and reuse >= emitter.tuning.small_operand_reuse
    else:
        needs_copy = stride != 1 and 1 in tensor.strides
    if not needs_copy:
        return tensor
    distinct = tensor.with_axes((1, 0) if index in repeating else axis for index, axis in enumerate(tensor.axes))
    return broadcast(emitter.shared_copy(distinct, order), tensor.shape)
