"""Reshapes that strides cannot express, as when a group of channels joins the pixels of a channels-last image.

Such a reshape is a copy. But with some of its axes split, the result is still a view of the source. Maps and
reductions work on that *finer* view, so that a copy which would transpose is often never read, and is dropped.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from sardonyx.compiler.loop_ir.tensors import Tensor, merged_axes, nominal, quotient
from sardonyx.ir.dims import Dim, Shape


class Finer(NamedTuple):
    view: Tensor
    #: For each axis of the view, the axis of the reshaped tensor that it is a part of.
    owners: tuple[int, ...]

    @property
    def innermost(self) -> int:
        """The axis of the view that moves fastest."""
        return [axis for axis in self.view.memory_order() if self.view.strides[axis] != 0][-1]

    def order(self, rank: int) -> Sequence[int]:
        """The layout for a copy: where one of its axes lies within all others in the source, it does so again."""
        last, moves = self.owners[self.innermost], [abs(nominal(stride)) for stride in self.view.strides]
        own = [move for move, owner in zip(moves, self.owners, strict=True) if owner == last]
        is_within = all(move == 0 or move in own or move > max(own) for move in moves)
        return sorted(range(rank), key=lambda axis: is_within and axis == last)

    def permuted(self, order: Sequence[int]) -> Finer:
        """The view for a transpose of the reshaped tensor, so that a further reshape can start from the source."""
        axes = sorted(range(len(self.owners)), key=lambda axis: order.index(self.owners[axis]))
        return Finer(self.view.permuted(axes), tuple(order.index(self.owners[axis]) for axis in axes))

    def split(self, tensor: Tensor) -> Tensor:
        """A tensor of the reshaped shape, with its axes split as in the view."""
        strides, axes = list(tensor.strides), []
        for size, owner in zip(reversed(self.view.shape), reversed(self.owners), strict=True):
            axes.append((size, strides[owner]))
            strides[owner] *= size
        return tensor.with_axes(reversed(axes))


def finer_view(source: Tensor, shape: Shape) -> Finer | None:
    """None unless the sizes nest: six elements as 2 x 3 have no common parts with six as 3 x 2."""
    runs = merged_axes(source.axes)
    axes: list[tuple[Dim, Dim]] = []
    owners = []
    for owner in reversed(range(len(shape))):
        rest: Dim | None = shape[owner]
        while rest != 1:
            if rest is None or not runs:
                return None
            size, stride = runs.pop()
            if (others := quotient(size, rest)) not in (None, 1):
                assert others is not None
                runs.append((others, stride * rest))
                size = rest
            axes.append((size, stride))
            owners.append(owner)
            rest = quotient(rest, size)
    if runs or not any(stride != 0 for _, stride in axes):
        return None
    return Finer(source.with_axes(reversed(axes)), tuple(reversed(owners)))
