"""Moving tensors from one loop's space to another's, by way of a buffer that both loops cover."""

from __future__ import annotations

from collections.abc import Callable

from sardonyx.backends.cpu.plan.tensors import Tensor


class Misfit(Exception):
    """A tensor cannot be expressed in another loop's space."""


def change_of_space(source: Tensor, target: Tensor) -> Callable[[Tensor], Tensor]:
    """What turns `source` into `target`, two views that each cover the same buffer.

    Their moving axes are matched through the order in memory, and their repeating axes in turn. If only the
    target repeats, so does everything that is moved to its space.
    """
    if source == target:
        return lambda tensor: tensor
    if not (source.covers_buffer() and target.covers_buffer()):
        raise Misfit
    source_order, target_order = (
        sorted(tensor.memory_order(), key=lambda axis: tensor.strides[axis] == 0) for tensor in (source, target)
    )
    source_repeats = any(size != 1 and stride == 0 for size, stride in source.axes)
    shape = tuple(size if source_repeats or stride != 0 else 1 for size, stride in target.permuted(target_order).axes)
    back = sorted(range(len(shape)), key=target_order.__getitem__)

    def view(tensor: Tensor) -> Tensor:
        if (reshaped := tensor.permuted(source_order).reshaped(shape)) is None:
            raise Misfit
        return reshaped.permuted(back)._replace(shape=target.shape)

    return view
