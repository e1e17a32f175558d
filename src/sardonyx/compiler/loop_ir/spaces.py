"""Moving tensors from one loop's iteration space to another's, by way of a buffer that both loops cover."""

from __future__ import annotations

from collections.abc import Callable, Collection

from sardonyx.compiler.loop_ir.tensors import Tensor


class IncompatibleSpace(Exception):
    """Strides cannot express a tensor in another iteration space."""


def change_of_space(source: Tensor, target: Tensor) -> Callable[[Tensor], Tensor]:
    """A function that moves any tensor from the iteration space of `source` to that of `target`.

    Both must be views that cover the same buffer, and the function turns the one into the other. Strided axes are
    matched by their order in memory, and broadcast axes by their position. If only `target` has broadcast axes, every
    tensor that is moved is broadcast along them too.
    """
    if source == target:
        return lambda tensor: tensor
    if not (source.covers_buffer() and target.covers_buffer()):
        raise IncompatibleSpace
    source_order, target_order = _axis_order(source), _axis_order(target)
    source_broadcasts = any(size != 1 and stride == 0 for size, stride in source.axes)
    shape = tuple(
        size if source_broadcasts or stride != 0 else 1 for size, stride in target.permuted(target_order).axes
    )
    back = sorted(range(len(shape)), key=target_order.__getitem__)

    def view(tensor: Tensor) -> Tensor:
        if (reshaped := tensor.permuted(source_order).reshaped(shape)) is None:
            raise IncompatibleSpace
        return reshaped.permuted(back)._replace(shape=target.shape)

    return view


def moved_axes(axes: Collection[int], source: Tensor, target: Tensor) -> frozenset[int]:
    """The axes of the target's space that some `axes` of the source's space become."""
    others = [1 if axis in axes else size for axis, size in enumerate(source.shape)]
    probe = Tensor.fresh(source.dtype, others, _axis_order(source))._replace(shape=source.shape)
    moved = change_of_space(source, target)(probe)
    return frozenset(axis for axis, (size, stride) in enumerate(moved.axes) if size != 1 and stride == 0)


def _axis_order(tensor: Tensor) -> list[int]:
    return sorted(tensor.memory_order(), key=lambda axis: tensor.strides[axis] == 0)
